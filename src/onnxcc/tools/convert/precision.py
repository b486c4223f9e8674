"""Refuses float64 arithmetic, which LiteRT and OpenVINO would do in float32 without a word."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import FLOAT32
from onnxcc.base.errors import UnsupportedError
from onnxcc.frontend.infer.tracer import origin_of

_DOUBLE = ir.DataType.DOUBLE


def refuse_float64(model: ir.Model, runtime: str) -> None:
    """The values of the model must have their types. Casts at its borders lose nothing."""
    for node in model.graph.all_nodes():
        types = [value.dtype for value in (*node.inputs, *node.outputs) if value is not None]
        if _DOUBLE in types and not (node.op_type == "Cast" and _fits_float32(types)):
            raise UnsupportedError(
                f"{origin_of(node)} computes in float64, and {runtime} would round that to "
                "float32.\n  Export the model from its framework in float32, or cut that part off "
                "with --input or --output."
            )


def _fits_float32(types: list[ir.DataType | None]) -> bool:
    """Whether a cast rounds to float32 or less anyway, or starts from what float32 holds."""
    source, target = types
    if source == _DOUBLE:
        return target in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
    return source is not None and np.can_cast(source.numpy(), FLOAT32)
