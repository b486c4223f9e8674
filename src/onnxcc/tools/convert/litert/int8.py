"""int8: a float operator between a DEQUANTIZE and a QUANTIZE becomes an integer one.

What LiteRT cannot compute on the model's own steps stays in float, so nothing is calibrated anew.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxcc.base.dtypes import FLOAT32, INT8, INT32, UINT8, Array, integer_range
from onnxcc.loops import normalize_axis
from onnxcc.tools.convert.litert import arrays
from onnxcc.tools.convert.litert.calls import Call
from onnxcc.tools.convert.litert.fields import Field
from onnxcc.tools.convert.litert.fusion import LAYERS
from onnxcc.tools.convert.litert.network import Node, Steps, constant, ordered, rewritten
from onnxcc.tools.convert.litert.values import Values

# These give some of their first input's elements, or zeros, and so keep its steps.
_MOVING = (
    *("RESHAPE", "TRANSPOSE", "STRIDED_SLICE", "GATHER", "PAD", "MIRROR_PAD"),
    *("MAX_POOL_2D", "RESIZE_NEAREST_NEIGHBOR"),
)
_ON_SAME_STEPS = ("AVERAGE_POOL_2D", "RESIZE_BILINEAR")
_ON_ANY_STEPS = ("ADD", "SUB", "MUL", "BATCH_MATMUL", "RELU", "RELU6", "LEAKY_RELU", "HARD_SWISH")
_ON_FIXED_STEPS = {"LOGISTIC": (1 / 256, -128), "SOFTMAX": (1 / 256, -128), "TANH": (1 / 128, 0)}
_FEWEST_PACKED = 64  # smaller constants are not worth an operator to unpack them
_LEAST_SAVING = 1 << 20  # bytes


def _steps(scale: object, zero: object) -> Steps:
    return Steps(np.asarray(scale, FLOAT32), np.asarray(zero, INT32))


def _parameters(call: Call) -> Steps | None:
    """The steps of a quantization's integers as int8, shaped to broadcast with them."""
    x, scale, zero = call.inputs
    dtype = (call.result if call.op_type == "QuantizeLinear" else x).dtype
    fixed = scale.foldable and (zero is None or zero.foldable)
    if not fixed or dtype not in (INT8, UINT8) or call.attributes["block_size"]:
        return None
    shape: tuple[int, ...] = ()
    if scale.size != 1:
        shape = (-1, *[1] * (x.rank - 1 - normalize_axis(call.attributes["axis"], x.rank)))
    zeros = np.zeros(scale.numpy().shape) if zero is None else zero.numpy().astype(INT32)
    steps = _steps(scale.numpy().reshape(shape), zeros.reshape(shape) - 128 * (dtype == UINT8))
    return steps if (steps.scale > 0).all() else None


def dequantize_rule(values: Values, call: Call) -> Sequence[Field] | None:
    if (steps := _parameters(call)) is None:
        return None
    if call.result.is_constant:
        return [Field.plain(constant(call.result.numpy(), FLOAT32, steps))]
    if steps.scale.ndim:
        return None
    source = values.calls.get(call.input)
    paired = source and source.op_type == "QuantizeLinear" and _parameters(source)
    if source and paired and paired.equals(steps):
        real = values[source.input]
    else:
        real = values.by_definition(call.result)

    def rounded(x: Node) -> Node:
        return _dequantized(_quantized(arrays.cast(x, FLOAT32), steps))

    return [real.map(lambda x: arrays.each(rounded, x))]


def _quantized(x: Node, steps: Steps) -> Node:
    if x.steps and x.dtype == INT8 and x.steps.equals(steps):
        return x
    return Node("QUANTIZE", (x,), x.shape, INT8, steps=steps)


def _dequantized(x: Node) -> Node:
    return Node("DEQUANTIZE", (x,), x.shape, FLOAT32)


def packed(x: Node) -> Node | None:
    """A float constant as the int8 that it came from, with steps that vary on one axis at most."""
    if x.array is None or x.dtype != FLOAT32:
        return None
    if x.steps is None:  # Any single number is one step.
        return None if x.number is None else packed(replace(x, steps=_lone_steps(x.number)))
    parts = [np.broadcast_to(part, x.shape) for part in x.steps]
    varying = [a for a in range(x.rank) if any((p != p.take([0], a)).any() for p in parts)]
    if len(varying) > 1:
        return None
    line = tuple(slice(None if axis in varying else 1) for axis in range(x.rank))
    steps = _steps(*(part[line] if varying else part.flat[0] for part in parts))
    return constant(np.rint(x.array / steps.scale) + steps.zero, INT8, steps)


def _lone_steps(number: float) -> Steps:
    return _steps(abs(number) / 127 or 1, 0)


def pack_weights(outputs: list[Node]) -> list[Node]:
    """Store as int8 the quantized weights that float operators read, if that saves much."""
    candidates = (x for x in ordered(outputs) if x.steps and x.size >= _FEWEST_PACKED)
    stored = {x: small for x in candidates if (small := packed(x))}
    if 3 * sum(x.size for x in stored) < _LEAST_SAVING:
        return outputs
    return rewritten(outputs, lambda x, _: _dequantized(stored[x]) if x in stored else x)


class Integers:
    """A change for `rewritten`."""

    def __init__(self) -> None:
        self._exact: dict[Node, Node] = {}  # for a float tensor, an int8 one of equal values

    def __call__(self, node: Node, _: Counter[Node]) -> Node:
        if node.op == "DEQUANTIZE":
            self._exact[node] = node.inputs[0]
        elif node.op in _MOVING and (source := self._exact.get(node.inputs[0])):
            self._exact[node] = _like(node, source, *node.inputs[1:], steps=source.steps)
        elif node.op == "QUANTIZE" and node.steps:
            return self._computed(node.inputs[0], node.steps) or node
        return node

    def _operand(self, x: Node) -> Node | None:
        found = self._exact.get(x) or packed(x)
        return found if found and found.steps and not found.steps.scale.ndim else None

    def _computed(self, x: Node, steps: Steps) -> Node | None:
        """The float tensor on the given steps, by integer operators."""
        if x in self._exact:
            return _quantized(self._exact[x], steps)
        if x.op in _MOVING:
            inner = self._computed(x.inputs[0], steps)
            return inner and _like(x, inner, *x.inputs[1:], steps=steps)
        if x.op == "CONCATENATION":
            parts = [self._computed(part, steps) for part in x.inputs]
            every = (part or _requantized(real, steps) for part, real in zip(parts, x.inputs))
            return _like(x, *every, steps=steps) if any(parts) else None
        if x.op in LAYERS:
            return self._layer(x, steps)
        operands = [self._operand(each) if each.dtype == FLOAT32 else each for each in x.inputs]
        if not (inputs := list(filter(None, operands))) or len(inputs) < len(operands):
            return None
        first = inputs[0].steps
        if _is_global_average(x) and not (first and first.equals(steps)):
            mean = replace(x, op="MEAN", options={"keepDims": True})  # which may change the steps
            return _like(mean, *inputs, constant([1, 2]), steps=steps)
        if x.op in _ON_FIXED_STEPS:
            fixed = _steps(*_ON_FIXED_STEPS[x.op])
            fine_enough = fixed.scale <= 1.01 * steps.scale
            return _quantized(_like(x, *inputs, steps=fixed), steps) if fine_enough else None
        if x.op in (*_ON_ANY_STEPS, "MEAN") or (
            x.op in _ON_SAME_STEPS and first and first.equals(steps)
        ):
            return _like(x, *inputs, steps=steps)
        return None

    def _layer(self, layer: Node, steps: Steps) -> Node | None:
        at = 2 if layer.op == "TRANSPOSE_CONV" else 0
        x, weights = self._exact.get(layer.inputs[at]), packed(layer.inputs[1])
        bias = layer.inputs[-1].array
        if (
            not (x and x.steps and weights and weights.steps)
            or bias is None
            or layer.op == "CONV_3D"
        ):
            return None
        scale, channels = weights.steps.scale, 3 if layer.op == "DEPTHWISE_CONV_2D" else 0
        if weights.steps.zero.any() or (scale.ndim and scale.shape[channels] != scale.size):
            return None
        bias_scale: Array = x.steps.scale * (scale.ravel() if scale.ndim else scale)
        counts = np.rint(bias / bias_scale.astype(np.float64))
        if np.abs(counts).max() > integer_range(INT32)[1]:
            return None
        inputs = list(layer.inputs)
        inputs[at], inputs[1] = x, weights
        inputs[-1] = constant(counts, INT32, _steps(bias_scale, np.zeros(bias_scale.shape)))
        if layer.op == "FULLY_CONNECTED" and scale.ndim:
            return _pointwise(_like(layer, *inputs, steps=steps))
        return _like(layer, *inputs, steps=steps)


def _is_global_average(x: Node) -> bool:
    window = x.options.get("filterHeight"), x.options.get("filterWidth")
    whole = x.op == "AVERAGE_POOL_2D" and window == x.inputs[0].shape[1:3]
    return whole and x.options["padding"] == "VALID"


def _pointwise(layer: Node) -> Node:
    """A product as a convolution, the only layer with a scale per channel in Arm NN and NNAPI."""
    x, weights, bias = layer.inputs
    assert weights.steps
    image = arrays.reshape(x, (1, 1, *x.shape))
    filters = arrays.reshape(weights, (weights.shape[0], 1, 1, -1))
    filters.steps = Steps(*(part[:, None, None] for part in weights.steps))
    options = {**layer.options, "padding": "VALID", "strideH": 1, "strideW": 1}
    result = Node("CONV_2D", (image, filters, bias), (1, 1, *layer.shape), INT8, options)
    result.steps = layer.steps
    return arrays.reshape(result, layer.shape)


def _requantized(x: Node, steps: Steps) -> Node:
    if x.array is None:
        return _quantized(x, steps)
    counts = np.rint(x.array.astype(np.float64) / steps.scale)
    return constant(np.clip(counts + steps.zero, -128, 127), INT8, steps)


def _like(node: Node, *inputs: Node, steps: Steps | None) -> Node:
    return replace(node, inputs=inputs, dtype=INT8, steps=steps)
