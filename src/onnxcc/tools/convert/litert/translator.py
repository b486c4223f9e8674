"""Translates a traced model into a LiteRT network: its inputs, its steps and its outputs.

A run-time check, such as that an index is in range, becomes an assertion.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from onnxcc.base.dtypes import FLOAT32, INT32, INT64
from onnxcc.frontend.graph.port_scales import PortScale
from onnxcc.frontend.infer import Facts
from onnxcc.loops import Tensor
from onnxcc.tools.convert.litert import arrays, quantizers
from onnxcc.tools.convert.litert.control import Structured
from onnxcc.tools.convert.litert.int8 import Format, quantized
from onnxcc.tools.convert.litert.labeled import Labeled
from onnxcc.tools.convert.litert.network import Network, Node, compute_type, constant, operator
from onnxcc.tools.convert.litert.steps import Steps
from onnxcc.tools.convert.litert.values import Values
from onnxcc.tools.convert.litert.vectorizer import pointwise


def translate(facts: Facts, values: Values, batch: int, flat: bool) -> Network:
    """The network for this size of the inputs' free axes. A `flat` one has no IF or WHILE."""
    inputs, encodings = {}, {}
    for name, tensor in facts.inputs.items():
        shape = tuple(size if isinstance(size, int) else batch for size in tensor.shape)
        node = inputs[name] = Node("INPUT", (), shape, tensor.dtype)
        values.known[tensor] = Labeled.plain(arrays.cast(node, compute_type(tensor.dtype)))
        encoding = quantizers.port_encoding(facts.scales.get(name), tensor)
        if encoding and quantizers.can_cross(encoding):
            node.qparams, encodings[tensor] = encoding.qparams, encoding
            values.known[tensor] = Labeled.plain(quantizers.integers_of(values, node, encoding))
    for size, (name, axis) in facts.sizes.items():
        values.sizes.define(size, Labeled.plain(constant(inputs[name].shape[axis])))
    steps = Steps(values) if flat else Structured(values, facts.scope.root, encodings)
    for item in (*facts.scope.plan, *facts.scope.root.items):
        steps.step(item, None)
    outputs = {
        name: _output(values, tensor, facts.scales.get(name)) for name, tensor in facts.outputs
    }
    return Network(inputs, outputs, [_assertion(steps.failures)] if steps.failures else [])


def _assertion(failures: Sequence[Labeled]) -> Node:
    """An operator that stops the run if any of the conditions is true.

    It gathers past the end of a table. The table is int64, so that the gather stays on the CPU:
    accelerators' delegates do not check indices.
    """
    failed = reduce(partial(pointwise, "or"), failures).in_layout([None])
    return arrays.gather(constant([0], INT64), 0, arrays.cast(failed, INT32))


def _output(values: Values, tensor: Tensor, scale: PortScale | None) -> Node:
    node, encoding = values.in_layout(tensor), quantizers.port_encoding(scale, tensor)
    sizes = [values.sizes.simplified(size) for size in tensor.shape]
    if tuple(sizes) == node.shape:
        if encoding and quantizers.can_cross(encoding):
            own = Format(encoding.qparams, encoding.dtype)
            return quantized(quantizers.as_quantized(values, node, encoding), own)
        if encoding and encoding.dtype.itemsize == 1 and (call := values.calls.get(tensor)):
            real = arrays.cast(values.in_layout(call.input), FLOAT32)  # with a scale by position
            return Node("QUANTIZE", (real,), real.shape, tensor.dtype, qparams=encoding.qparams)
        return arrays.cast(node, tensor.dtype)
    elements = values.elements()
    true = arrays.concatenate([elements.index(size).in_layout([None]) for size in sizes], 0)
    shape = [size if isinstance(size, int) else most for size, most in zip(sizes, node.shape)]
    cut = operator("SLICE", node, constant(np.zeros(node.rank)), true, shape=shape)
    cut.varying = tuple(axis for axis, size in enumerate(sizes) if not isinstance(size, int))
    # LiteRT's Python binding cannot return an empty SLICE result, so a CAST copies it.
    return replace(cut, op="CAST", inputs=(cut,), dtype=tensor.dtype)
