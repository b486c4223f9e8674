"""Gives quantized tensors the signedness that the target multiplies, so no kernel converts them.

A byte and its zero point that both move by 128 stand for the same number.
"""

import numpy as np

from onnxcc.base.dtypes import INT8, INT32, UINT8
from onnxcc.compiler.passes.blocks import redefine, revise
from onnxcc.compiler.schedule import Schedule
from onnxcc.frontend.ops.quantization import dequantize, quantize
from onnxcc.loops import Tensor
from onnxcc.loops.structures import Dequantized, Quantized


def match_signedness(schedule: Schedule) -> None:
    wanted = {"int8": INT8, "uint8": UINT8}.get(schedule.target.isa.multiplies["int8"].left or "")
    if wanted is None:
        return
    other, shift = (UINT8, -128) if wanted == INT8 else (INT8, 128)
    twins: dict[Tensor, Tensor] = {}

    def moved(zero: Tensor | None) -> Tensor:
        value = int(zero.numpy().item()) if zero else 0
        return Tensor.constant(np.array(value + shift, wanted))

    def visit(tensor: Tensor) -> None:
        form = tensor.structure
        if isinstance(form, Quantized) and form.scale.size != 1:
            return
        if isinstance(form, Quantized) and tensor.dtype == other and form.zero.foldable:
            twin = twins[tensor] = quantize(form.source, form.scale, moved(form.zero))
            twin.name = tensor.name
            redefine(tensor, lambda i: (twin[i].cast(INT32) - shift).cast(other))
        elif isinstance(form, Dequantized) and form.values in twins and form.scale:
            known = form.zero is None or (form.zero.foldable and form.zero.size == 1)
            if known and form.scale.size == 1 and form.scale.dtype == tensor.dtype:
                same = dequantize(twins[form.values], form.scale, moved(form.zero))
                redefine(tensor, same.at)
                tensor.structure = same.structure

    revise(schedule.facts.scope, schedule.facts.scope.root, visit)
