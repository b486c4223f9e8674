"""QONNX's quantizers, which Brevitas and QKeras export. They take floats and give floats."""

import math
from collections.abc import Callable

from onnxcc.frontend.ops.activations import clamp
from onnxcc.frontend.ops.arguments import one_of
from onnxcc.frontend.ops.registry import op
from onnxcc.loops import Scalar, Tensor, apply, elementwise, where

type Rounding = Callable[[Scalar], Scalar]


def _symmetric(primitive: str, shift: float = 0) -> Rounding:
    """A rounding of the magnitude, which keeps the sign."""

    def rounding(x: Scalar) -> Scalar:
        size = apply(primitive, abs(x) + shift)
        return where(x < 0, -size, size)

    return rounding


_ROUNDINGS: dict[str, Rounding] = {
    **dict.fromkeys(("ROUND", "HALF_EVEN"), lambda x: apply("round", x)),
    "CEIL": lambda x: apply("ceil", x),
    "FLOOR": lambda x: apply("floor", x),
    "UP": _symmetric("ceil"),
    **dict.fromkeys(("DOWN", "ROUND_TO_ZERO"), _symmetric("floor")),
    "HALF_UP": _symmetric("floor", 0.5),
    "HALF_DOWN": _symmetric("ceil", -0.5),
}


def _rounding(mode: str) -> Rounding:
    one_of("rounding_mode", mode.upper(), *_ROUNDINGS)
    return _ROUNDINGS[mode.upper()]


def _in_type_of(x: Tensor, function: Callable[..., Scalar], *parameters: Tensor) -> Tensor:
    """Apply a function to `x` and to parameters, which files also store as integers."""
    return elementwise(function, x, *(each.cast(x.dtype) for each in parameters))


def _saturated(steps: Scalar, bits: Scalar, signed: int, narrow: int) -> Scalar:
    """Clip to the integers of a width. A narrow range gives up the one furthest from zero."""
    count = apply("pow", 2, bits - signed)
    if signed:
        return clamp(steps, narrow - count, count - 1)
    return clamp(steps, 0, count - 1 - narrow)


def _sign(x: Scalar) -> Scalar:
    return where(x >= 0, 1.0, -1.0).cast(x.dtype)


def quant(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    bit_width: Tensor,
    *,
    signed: int = 1,
    narrow: int = 0,
    rounding_mode: str = "ROUND",
) -> Tensor:
    rounded = _rounding(rounding_mode)

    def element(value: Scalar, step: Scalar, zero: Scalar, bits: Scalar) -> Scalar:
        steps = value / step + zero
        level = rounded(_saturated(steps, bits, signed, narrow))
        if signed:  # one signed bit stands for -1 or 1
            level = where(bits.eq(1), _sign(steps), level)
        return (level - zero) * step

    return _in_type_of(x, element, scale, zero_point, bit_width)


def bipolar_quant(x: Tensor, scale: Tensor) -> Tensor:
    return _in_type_of(x, lambda value, step: _sign(value) * step, scale)


def trunc(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    in_bit_width: Tensor,
    fifth: Tensor,
    out_bit_width: Tensor | None = None,
    *,
    signed: int = 1,
    narrow: int = 0,
    rounding_mode: str = "FLOOR",
) -> Tensor:
    """Drop low bits. The `fifth` input is the output's scale, or in version 1 its width."""
    rounded = _rounding(rounding_mode)

    def by_width(value: Scalar, step: Scalar, zero: Scalar, dropped: Scalar) -> Scalar:
        steps = apply("round", value / step + zero) / apply("pow", 2, dropped)
        return (rounded(steps) - zero) * step

    def by_scale(value: Scalar, step: Scalar, zero: Scalar, new: Scalar, bits: Scalar) -> Scalar:
        ratio = apply("pow", 2, apply("round", apply("log", new / step) / math.log(2)))
        steps = apply("round", value / step + zero) / ratio
        return (rounded(_saturated(steps, bits, signed, narrow)) - zero / ratio) * new

    if out_bit_width is not None:
        return _in_type_of(x, by_scale, scale, zero_point, fifth, out_bit_width)
    dropped = _in_type_of(in_bit_width, Scalar.__sub__, fifth)
    return _in_type_of(x, by_width, scale, zero_point, dropped)


for _domain in ("qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas"):
    op("Quant", "IntQuant", domain=_domain)(quant)
    op("BipolarQuant", domain=_domain)(bipolar_quant)
    op("Trunc", domain=_domain)(trunc)
