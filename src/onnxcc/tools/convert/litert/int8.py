"""QDQ fusion: a float operator between a DEQUANTIZE and a QUANTIZE becomes an int8 one.

Nothing is calibrated again: what LiteRT cannot compute with the model's scales stays in float.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from onnxcc.base.dtypes import FLOAT32, INT8, INT32, UINT8, Array, integer_range
from onnxcc.frontend.graph.port_scales import PortScale
from onnxcc.loops import Tensor, normalize_axis
from onnxcc.tools.convert.litert import arrays
from onnxcc.tools.convert.litert.calls import Call
from onnxcc.tools.convert.litert.fusion import LAYERS
from onnxcc.tools.convert.litert.labeled import Labeled
from onnxcc.tools.convert.litert.network import Node, QParams, constant, rewritten, topological
from onnxcc.tools.convert.litert.values import Results, Values

# These only move their first input's elements, or add zeros, so they keep its scale.
_MOVING = (
    *("RESHAPE", "TRANSPOSE", "STRIDED_SLICE", "GATHER", "PAD", "MIRROR_PAD"),
    *("MAX_POOL_2D", "RESIZE_NEAREST_NEIGHBOR"),
)
_SAME_QPARAMS = ("AVERAGE_POOL_2D", "RESIZE_BILINEAR")
_ANY_QPARAMS = ("ADD", "SUB", "MUL", "BATCH_MATMUL", "RELU", "RELU6", "LEAKY_RELU", "HARD_SWISH")
_FIXED_QPARAMS = {"LOGISTIC": (1 / 256, -128), "SOFTMAX": (1 / 256, -128), "TANH": (1 / 128, 0)}
_MIN_PACKED = 64  # smaller constants are not worth an operator to unpack them
_MIN_SAVING = 1 << 20  # bytes


def _qparams(scale: object, zero: object) -> QParams:
    return QParams(np.asarray(scale, FLOAT32), np.asarray(zero, INT32))


def _parameters(call: Call) -> QParams | None:
    """The int8 scale and zero point of a QuantizeLinear or DequantizeLinear, if constant."""
    x, scale, zero = call.inputs
    dtype = (call.result if call.op_type == "QuantizeLinear" else x).dtype
    fixed = scale.foldable and (zero is None or zero.foldable)
    if not fixed or dtype not in (INT8, UINT8) or call.attributes["block_size"]:
        return None
    shape: tuple[int, ...] = ()
    if scale.size != 1:
        shape = (-1, *[1] * (x.rank - 1 - normalize_axis(call.attributes["axis"], x.rank)))
    zeros = np.zeros(scale.numpy().shape) if zero is None else zero.numpy().astype(INT32)
    qparams = _qparams(scale.numpy().reshape(shape), zeros.reshape(shape) - 128 * (dtype == UINT8))
    return qparams if (qparams.scale > 0).all() else None


def dequantize_rule(values: Values, call: Call) -> Results:
    if (qparams := _parameters(call)) is None:
        return None
    if call.result.is_constant:
        return [Labeled.plain(constant(call.result.numpy(), FLOAT32, qparams))]
    if qparams.scale.ndim:
        return None
    source = values.calls.get(call.input)
    paired = source and source.op_type == "QuantizeLinear" and _parameters(source)
    if port := values.quantized_inputs.get(call.input):
        return [Labeled.plain(_dequantized(_quantized(port, qparams)))]
    if source and paired and paired.equals(qparams):
        real = values[source.input]
    else:
        real = values.by_definition(call.result)

    def rounded(x: Node) -> Node:
        return _dequantized(_quantized(arrays.cast(x, FLOAT32), qparams))

    return [real.map(lambda x: arrays.each(rounded, x))]


def port_qparams(port: PortScale | None, tensor: Tensor) -> QParams | None:
    """The parameters of an input or output, if LiteRT can compute with them."""
    if port is None or port.axis is not None or tensor.dtype not in (INT8, UINT8):
        return None
    return _qparams(port.scale, port.zero_point)


def quantized_output(values: Values, tensor: Tensor, qparams: QParams) -> Node:
    """An output that a QuantizeLinear makes, as a quantized tensor of its own type."""
    real = arrays.cast(values.in_layout(values.calls[tensor].input), FLOAT32)
    if tensor.dtype == INT8:
        return _quantized(real, qparams)
    signed = _quantized(real, _qparams(qparams.scale, qparams.zero - 128))
    return Node("QUANTIZE", (signed,), real.shape, UINT8, qparams=qparams)


def _quantized(x: Node, qparams: QParams) -> Node:
    if x.qparams and x.dtype == INT8 and x.qparams.equals(qparams):
        return x
    return Node("QUANTIZE", (x,), x.shape, INT8, qparams=qparams)


def _dequantized(x: Node) -> Node:
    return Node("DEQUANTIZE", (x,), x.shape, FLOAT32)


def packed(x: Node) -> Node | None:
    """Convert a dequantized constant back to int8, if its scale varies on at most one axis."""
    if x.qparams is None and x.number is not None:  # A scalar is exact with a scale of its own.
        x = replace(x, qparams=_qparams(abs(x.number) / 127 or 1, 0))
    if x.qparams is None or x.array is None or x.dtype != FLOAT32:
        return None
    parts = [np.broadcast_to(part, x.shape) for part in x.qparams]
    varying = [a for a in range(x.rank) if any((p != p.take([0], a)).any() for p in parts)]
    if len(varying) > 1:
        return None
    line = tuple(slice(None if axis in varying else 1) for axis in range(x.rank))
    qparams = _qparams(*(part[line] if varying else part.flat[0] for part in parts))
    return constant(np.rint(x.array / qparams.scale) + qparams.zero, INT8, qparams)


def pack_weights(outputs: list[Node]) -> list[Node]:
    """Store the quantized weights of float operators as int8, if that saves much."""
    candidates = (x for x in topological(outputs) if x.qparams and x.size >= _MIN_PACKED)
    stored = {x: small for x in candidates if (small := packed(x))}
    if 3 * sum(x.size for x in stored) < _MIN_SAVING:
        return outputs
    return rewritten(outputs, lambda x, _: _dequantized(stored[x]) if x in stored else x)


class QdqFusion:
    """The rewrite, for `rewritten`, that turns float operators into int8 ones."""

    def __init__(self) -> None:
        self._exact: dict[Node, Node] = {}  # for a float tensor, an int8 one of equal values

    def __call__(self, node: Node, _: Counter[Node]) -> Node:
        if node.op == "DEQUANTIZE":
            self._exact[node] = node.inputs[0]
        elif node.op in _MOVING and (source := self._exact.get(node.inputs[0])):
            self._exact[node] = _like(node, source, *node.inputs[1:], qparams=source.qparams)
        elif node.op == "QUANTIZE" and node.qparams and node.inputs[0].dtype == FLOAT32:
            return self._computed(node.inputs[0], node.qparams) or node
        return node

    def _operand(self, x: Node) -> Node | None:
        found = self._exact.get(x) or packed(x)
        return found if found and found.qparams and not found.qparams.scale.ndim else None

    def _computed(self, x: Node, qparams: QParams) -> Node | None:
        """Compute a float tensor with int8 operators and these `qparams`, if possible."""
        if x in self._exact:
            return _quantized(self._exact[x], qparams)
        if x.op in _MOVING:
            inner = self._computed(x.inputs[0], qparams)
            return inner and _like(x, inner, *x.inputs[1:], qparams=qparams)
        if x.op == "CONCATENATION":
            parts = [self._computed(part, qparams) for part in x.inputs]
            every = (part or _requantized(real, qparams) for part, real in zip(parts, x.inputs))
            return _like(x, *every, qparams=qparams) if any(parts) else None
        if x.op in LAYERS and x.op != "CONV_3D":
            return self._layer(x, qparams)
        operands = [self._operand(each) if each.dtype == FLOAT32 else each for each in x.inputs]
        if not (inputs := list(filter(None, operands))) or len(inputs) < len(operands):
            return None
        same = inputs[0].qparams and inputs[0].qparams.equals(qparams)
        if _is_global_average(x) and not same:
            mean = replace(x, op="MEAN", options={"keepDims": True})  # which can rescale
            return _like(mean, *inputs, constant([1, 2]), qparams=qparams)
        if x.op in _FIXED_QPARAMS:
            fixed = _qparams(*_FIXED_QPARAMS[x.op])
            fine_enough = fixed.scale <= 1.01 * qparams.scale
            return _quantized(_like(x, *inputs, qparams=fixed), qparams) if fine_enough else None
        if x.op in (*_ANY_QPARAMS, "MEAN") or (same and x.op in _SAME_QPARAMS):
            return _like(x, *inputs, qparams=qparams)
        return None

    def _layer(self, layer: Node, qparams: QParams) -> Node | None:
        at = 2 if layer.op == "TRANSPOSE_CONV" else 0
        x, weights = self._exact.get(layer.inputs[at]), packed(layer.inputs[1])
        bias = layer.inputs[-1].array
        if not (x and x.qparams and weights and weights.qparams) or bias is None:
            return None
        scale, channels = weights.qparams.scale, 3 if layer.op == "DEPTHWISE_CONV_2D" else 0
        if weights.qparams.zero.any() or (scale.ndim and scale.shape[channels] != scale.size):
            return None
        bias_scale: Array = x.qparams.scale * (scale.ravel() if scale.ndim else scale)
        counts = np.rint(bias / bias_scale.astype(np.float64))
        if np.abs(counts).max() > integer_range(INT32)[1]:
            return None
        inputs = list(layer.inputs)
        inputs[at], inputs[1] = x, weights
        inputs[-1] = constant(counts, INT32, _qparams(bias_scale, np.zeros(bias_scale.shape)))
        if layer.op == "FULLY_CONNECTED" and scale.ndim:
            return _pointwise(_like(layer, *inputs, qparams=qparams))
        return _like(layer, *inputs, qparams=qparams)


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
    result = Node("CONV_2D", (image, filters, bias), (1, 1, *layer.shape), INT8, options)
    result.qparams = layer.qparams
    return arrays.reshape(result, layer.shape)


def _requantized(x: Node, qparams: QParams) -> Node:
    if x.array is None:
        return _quantized(x, qparams)
    counts = np.rint(x.array.astype(np.float64) / qparams.scale)
    return constant(np.clip(counts + qparams.zero, -128, 127), INT8, qparams)


def _like(node: Node, *inputs: Node, qparams: QParams | None) -> Node:
    return replace(node, inputs=inputs, dtype=INT8, qparams=qparams)
