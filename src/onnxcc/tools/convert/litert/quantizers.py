"""Rules for QuantizeLinear and DequantizeLinear, which become QUANTIZE and DEQUANTIZE.

A quantized tensor is translated as plain integers, for the readers that compute with those. Beside
them `Values.quantized` keeps the real numbers that they stand for. A DequantizeLinear takes these,
also through a Clip or a rearrangement, and `int8.QdqFusion` then finds the integer operators.
"""

from dataclasses import replace

import numpy as np

from onnxcc.base.dtypes import FLOAT32, INT8, INT16, INT32, INTEGERS, UINT8
from onnxcc.frontend.graph.port_scales import PortScale
from onnxcc.loops import Tensor, normalize_axis
from onnxcc.tools.convert.litert import arrays
from onnxcc.tools.convert.litert.arithmetic import apply
from onnxcc.tools.convert.litert.calls import Call
from onnxcc.tools.convert.litert.encoding import Encoding
from onnxcc.tools.convert.litert.int8 import MOVING, Format, dequantized, qparams_of, quantized
from onnxcc.tools.convert.litert.labeled import Labeled
from onnxcc.tools.convert.litert.network import Node, constant
from onnxcc.tools.convert.litert.values import Results, Rule, Values

# The positions of the inputs among whose elements these operators choose.
_CHOOSING = {
    **dict.fromkeys(set(MOVING) - {"PAD"}, slice(1)),
    **dict.fromkeys(("MINIMUM", "MAXIMUM", "CONCATENATION"), slice(None)),
    "SELECT_V2": slice(1, None),
    "PADV2": slice(0, None, 2),
}


def encoding_of(call: Call) -> Encoding | None:
    """That of a QuantizeLinear or DequantizeLinear, if it is constant and has at most 16 bits."""
    x, scale, zero = call.inputs
    dtype = (call.result if call.op_type == "QuantizeLinear" else x).dtype
    fixed = scale.foldable and (zero is None or zero.foldable)
    if not fixed or dtype not in INTEGERS or dtype.itemsize > 2 or call.attributes["block_size"]:
        return None
    shape: tuple[int, ...] = ()
    if scale.size != 1:
        shape = (-1, *[1] * (x.rank - 1 - normalize_axis(call.attributes["axis"], x.rank)))
    zeros = np.zeros(scale.numpy().shape) if zero is None else zero.numpy().astype(INT32)
    qparams = qparams_of(scale.numpy().reshape(shape), zeros.reshape(shape))
    return Encoding(qparams, dtype) if (qparams.scale > 0).all() else None


def _record(values: Values, integers: Node, encoding: Encoding, real: Node) -> None:
    if integers.op == "RESHAPE":  # A later reshape would bypass it.
        integers = integers.inputs[0]
    values.quantized[integers] = encoding, arrays.reshape(real, integers.shape)


def _quantize(values: Values, call: Call) -> Results:
    if (encoding := encoding_of(call)) is None or encoding.qparams.scale.ndim:
        return None
    result = values.by_definition(call.result)
    _record(
        values, result.node, encoding, encoding.rounded(values[call.input].in_layout(result.axes))
    )
    return [result]


def _dequantize(values: Values, call: Call) -> Results:
    if (encoding := encoding_of(call)) is None:
        return None
    if call.result.is_constant:
        qparams = encoding.format.qparams if encoding.dtype.itemsize == 1 else None
        return [Labeled.plain(constant(call.result.numpy(), FLOAT32, qparams))]
    if encoding.qparams.scale.ndim:
        return None
    integers = values[call.input]
    if real := real_values(values, integers.node, encoding):
        return [Labeled(real, integers.axes)]
    return [values.by_definition(call.result).map(encoding.rounded)]


def real_values(values: Values, x: Node, encoding: Encoding) -> Node | None:
    """What some integers stand for, if they were quantized so and then only clipped or moved."""
    if x in values.quantized:
        own, real = values.quantized[x]
        return real if own.equals(encoding) else None
    if x.op not in _CHOOSING and (x.op != "PAD" or encoding.qparams.zero):
        return None
    inputs, chosen = list(x.inputs), _CHOOSING.get(x.op, slice(1))
    reals = [
        real_values(values, each, encoding) if each.array is None else encoding.real(each.array)
        for each in inputs[chosen]
    ]
    if None in reals:
        return None
    inputs[chosen] = filter(None, reals)
    moved = replace(x, inputs=tuple(inputs), dtype=FLOAT32)
    return arrays.each(lambda part: dequantized(quantized(part, encoding.format)), moved)


def integers_of(values: Values, x: Node, encoding: Encoding) -> Node:
    """The plain integers of a quantized tensor that arrives from outside."""
    shift = encoding.qparams.zero - Format.of(x).qparams.zero
    integers = apply("add", arrays.cast(x, INT32), int(shift))
    _record(values, integers, encoding, dequantized(quantized(x, encoding.format)))
    return integers


def as_quantized(values: Values, integers: Node, encoding: Encoding) -> Node:
    """The reverse of `integers_of`, in LiteRT's format for the encoding."""
    if integers.array is not None:
        return quantized(encoding.real(integers.array), encoding.format)
    if (real := real_values(values, integers, encoding)) is None:
        steps = arrays.cast(apply("sub", integers, int(encoding.qparams.zero)), FLOAT32)
        real = apply("mul", steps, float(encoding.qparams.scale))
    return quantized(real, encoding.format)


def can_cross(encoding: Encoding) -> bool:
    """Whether a graph's input or output can be a quantized tensor with this encoding."""
    qparams, dtype = encoding
    if qparams.scale.ndim:
        return False
    return dtype in (INT8, UINT8) or (dtype == INT16 and not qparams.zero)


def port_encoding(port: PortScale | None, tensor: Tensor) -> Encoding | None:
    if port is None or tensor.dtype not in (INT8, UINT8, INT16):
        return None
    shape = (
        ()
        if port.axis is None
        else np.where(np.arange(tensor.rank) == port.axis % tensor.rank, -1, 1)
    )
    return Encoding(qparams_of(*(part.reshape(shape) for part in port[:2])), tensor.dtype)


RULES: dict[str, Rule] = {"QuantizeLinear": _quantize, "DequantizeLinear": _dequantize}
