"""QDQ fusion: a float operator between a DEQUANTIZE and a QUANTIZE becomes an integer one.

Activations are int8, or int16 for LiteRT's 16x8 kernels. Nothing is calibrated again: what LiteRT
cannot compute with the model's scales stays in float.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxcc.base.dtypes import FLOAT32, INT8, INT16, INT32, INT64, Array, DType, integer_range
from onnxcc.tools.convert.litert import arrays
from onnxcc.tools.convert.litert.fusion import LAYERS
from onnxcc.tools.convert.litert.network import Node, QParams, constant, rewritten, topological

# These only pick among their first input's elements, or add zeros, so they keep its scale.
MOVING = (
    *("RESHAPE", "TRANSPOSE", "STRIDED_SLICE", "GATHER", "PAD", "MIRROR_PAD"),
    *("MAX_POOL_2D", "RESIZE_NEAREST_NEIGHBOR", "REDUCE_MAX", "REDUCE_MIN"),
)
# These pick among several inputs, which must have the result's scale.
_PICKING = ("CONCATENATION", "MINIMUM", "MAXIMUM", "SELECT_V2", "PADV2")
_SAME_QPARAMS = ("AVERAGE_POOL_2D", "RESIZE_BILINEAR")
_ANY_QPARAMS = ("ADD", "SUB", "MUL", "BATCH_MATMUL", "MEAN", "RELU", "RELU6", "LEAKY_RELU")
_ANY_QPARAMS_IN_INT8 = ("HARD_SWISH", "GELU")
_FIXED_QPARAMS = {"LOGISTIC": (1 / 256, -128), "SOFTMAX": (1 / 256, -128), "TANH": (1 / 128, 0)}
_FIXED_IN_INT16 = (2.0**-15, 0)
_MIN_PACKED = 64  # smaller constants are not worth an operator to unpack them
_MIN_SAVING = 1 << 20  # bytes


class Format(NamedTuple):
    """The scale, zero point and type of a quantized tensor."""

    qparams: QParams
    dtype: DType

    @staticmethod
    def of(x: Node) -> Format:
        assert x.qparams
        return Format(x.qparams, x.dtype)

    def holds(self, x: Node) -> bool:
        return bool(x.qparams and x.dtype == self.dtype and x.qparams.equals(self.qparams))

    def widened(self) -> Format:
        """An int16 format that has all the values of this one."""
        return (
            self if self.dtype == INT16 else Format(qparams_of(self.qparams.scale / 128, 0), INT16)
        )


def qparams_of(scale: object, zero: object) -> QParams:
    return QParams(np.asarray(scale, FLOAT32), np.asarray(zero, INT32))


def quantized(x: Node, to: Format) -> Node:
    """A float or quantized tensor in this format."""
    if to.holds(x):
        return x
    if x.array is None:
        return Node("QUANTIZE", (x,), x.shape, to.dtype, qparams=to.qparams)
    real = x.array.astype(np.float64)
    if x.qparams and x.dtype != FLOAT32:
        real = (real - x.qparams.zero) * x.qparams.scale
    counts = np.rint(real / to.qparams.scale) + to.qparams.zero
    return constant(np.clip(counts, *integer_range(to.dtype)), to.dtype, to.qparams)


def dequantized(x: Node) -> Node:
    return Node("DEQUANTIZE", (x,), x.shape, FLOAT32)


def packed(x: Node) -> Node | None:
    """Convert a dequantized constant back to int8, if its scale varies on at most one axis."""
    if x.qparams is None and x.array is not None and (x.array == x.array.flat[0]).all():
        size = abs(float(x.array.flat[0]))  # One number is exact with a scale of its own.
        x = replace(x, qparams=qparams_of(size / 127 or 1, 0)) if np.isfinite(size) else x
    if x.qparams is None or x.array is None or x.dtype != FLOAT32:
        return None
    parts = [np.broadcast_to(part, x.shape) for part in x.qparams]
    varying = [a for a in range(x.rank) if any((p != p.take([0], a)).any() for p in parts)]
    if len(varying) > 1:
        return None
    line = tuple(slice(None if axis in varying else 1) for axis in range(x.rank))
    qparams = qparams_of(*(part[line] if varying else part.flat[0] for part in parts))
    return constant(np.rint(x.array / qparams.scale) + qparams.zero, INT8, qparams)


def pack_weights(outputs: list[Node]) -> list[Node]:
    """Store the quantized weights of float operators as int8, if that saves much."""
    candidates = (x for x in topological(outputs) if x.qparams and x.size >= _MIN_PACKED)
    stored = {x: small for x in candidates if (small := packed(x))}
    if 3 * sum(x.size for x in stored) < _MIN_SAVING:
        return outputs
    return rewritten(outputs, lambda x, _: dequantized(stored[x]) if x in stored else x)


class QdqFusion:
    """The rewrite, for `rewritten`, that turns float operators into integer ones."""

    def __init__(self) -> None:
        self._exact: dict[Node, Node] = {}  # for a float tensor, a quantized one of equal values

    def __call__(self, node: Node, _: Counter[Node]) -> Node:
        if node.op == "DEQUANTIZE":
            self._exact[node] = node.inputs[0]
        elif node.op in MOVING and (source := self._exact.get(node.inputs[0])):
            self._exact[node] = _like(node, [source, *node.inputs[1:]], Format.of(source))
        elif node.op == "QUANTIZE" and node.inputs[0].dtype == FLOAT32:
            one_scale = node.qparams and not node.qparams.scale.ndim
            return (one_scale and self._computed(node.inputs[0], Format.of(node))) or node
        return node

    def _operand(self, x: Node) -> Node | None:
        found = self._exact.get(x) or packed(x)
        return found if found and found.qparams and not found.qparams.scale.ndim else None

    def _computed(self, x: Node, to: Format) -> Node | None:
        """Compute a float tensor in this format with integer operators, if possible."""
        if x in self._exact:
            return quantized(self._exact[x], to)
        if x.op in MOVING:
            source = x.inputs[0]
            inner = self._computed(source, to) if source.array is None else quantized(source, to)
            return inner and _like(x, [inner, *x.inputs[1:]], to)
        if x.op in _PICKING:
            return self._picked(x, to)
        operands = [self._operand(each) if each.dtype == FLOAT32 else each for each in x.inputs]
        if to.dtype == INT8 and any(each and each.dtype == INT16 for each in operands):
            wide = self._computed(x, to.widened())
            return wide and quantized(wide, to)
        if x.op in LAYERS and x.op != "CONV_3D":
            return self._layer(x, to)
        if x.op in ("RELU", "RELU6") and not operands[0]:
            operands = [self._computed(x.inputs[0], to)]
        if not (inputs := list(filter(None, operands))) or len(inputs) < len(operands):
            return None
        return _operator(x, [_as_wide_as(each, to) for each in inputs], to)

    def _picked(self, x: Node, to: Format) -> Node | None:
        reals = [each for each in x.inputs if each.dtype == FLOAT32]
        parts = {real: self._computed(real, to) for real in reals}
        if not any(parts.values()):
            return None
        every = [
            parts.get(each) or (quantized(each, to) if each in parts else each) for each in x.inputs
        ]
        idle = dict(zip(("MAXIMUM", "MINIMUM"), integer_range(to.dtype))).get(x.op)
        if idle is not None and every[1].number == idle:  # Saturation clips it already.
            return arrays.reshape(every[0], x.shape)
        return _like(x, every, to)

    def _layer(self, layer: Node, to: Format) -> Node | None:
        at = 2 if layer.op == "TRANSPOSE_CONV" else 0
        x, weights = self._exact.get(layer.inputs[at]), packed(layer.inputs[1])
        bias = layer.inputs[-1].array
        if not (x and weights and weights.qparams) or bias is None:
            return None
        scale, channels = weights.qparams.scale, 3 if layer.op == "DEPTHWISE_CONV_2D" else 0
        if weights.qparams.zero.any() or (scale.ndim and scale.shape[channels] != scale.size):
            return None
        x, sums = _as_wide_as(x, to), INT64 if to.dtype == INT16 else INT32
        bias_scale: Array = Format.of(x).qparams.scale * (scale.ravel() if scale.ndim else scale)
        counts = np.rint(bias / bias_scale.astype(np.float64))
        if np.abs(counts).max() > integer_range(sums)[1]:
            return None
        inputs = list(layer.inputs)
        inputs[at], inputs[1] = x, weights
        inputs[-1] = constant(counts, sums, qparams_of(bias_scale, np.zeros(bias_scale.shape)))
        if layer.op == "FULLY_CONNECTED" and scale.ndim:
            return _pointwise(_like(layer, inputs, to))
        return _like(layer, inputs, to)


def _as_wide_as(x: Node, to: Format) -> Node:
    return quantized(x, Format.of(x).widened()) if x.qparams and to.dtype == INT16 else x


def _operator(x: Node, inputs: Sequence[Node], to: Format) -> Node | None:
    """A float operator on these quantized inputs, if LiteRT has it."""
    same, wide = to.holds(inputs[0]), to.dtype == INT16
    if _is_global_average(x) and not same:
        mean = replace(x, op="MEAN", options={"keepDims": True})  # which can rescale
        return _like(mean, [*inputs, constant([1, 2])], to)
    if x.op in _FIXED_QPARAMS:
        fixed = Format(qparams_of(*_FIXED_IN_INT16 if wide else _FIXED_QPARAMS[x.op]), to.dtype)
        fine_enough = fixed.qparams.scale <= 1.01 * to.qparams.scale
        return quantized(_like(x, inputs, fixed), to) if fine_enough else None
    if wide and x.op in ("ADD", "SUB"):
        x = replace(x, options={**x.options, "potScaleInt16": False})
    possible = (*_ANY_QPARAMS, *_ANY_QPARAMS_IN_INT8 * (not wide), *_SAME_QPARAMS * same)
    return _like(x, inputs, to) if x.op in possible else None


def _is_global_average(x: Node) -> bool:
    window = x.options.get("filterHeight"), x.options.get("filterWidth")
    whole = x.op == "AVERAGE_POOL_2D" and window == x.inputs[0].shape[1:3]
    return whole and x.options["padding"] == "VALID"


def _pointwise(layer: Node) -> Node:
    """FULLY_CONNECTED as a 1x1 CONV_2D, where Arm NN and NNAPI allow per-channel scales."""
    x, weights, bias = layer.inputs
    assert weights.qparams
    image = arrays.reshape(x, (1, 1, *x.shape))
    filters = arrays.reshape(weights, (weights.shape[0], 1, 1, -1))
    filters.qparams = QParams(*(part[:, None, None] for part in weights.qparams))
    options = {**layer.options, "padding": "VALID", "strideH": 1, "strideW": 1}
    result = Node("CONV_2D", (image, filters, bias), (1, 1, *layer.shape), layer.dtype, options)
    result.qparams = layer.qparams
    return arrays.reshape(result, layer.shape)


def _like(node: Node, inputs: Sequence[Node], to: Format) -> Node:
    return replace(node, inputs=tuple(inputs), dtype=to.dtype, qparams=to.qparams)
