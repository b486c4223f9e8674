"""Linear quantization, and products of quantized tensors."""

import dataclasses
from typing import Any

from onnxcc.base.dtypes import (
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    INTEGERS,
    MINIFLOATS,
    UINT8,
    DType,
    computed_as,
    integer_range,
)
from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops.activations import clamp
from onnxcc.frontend.ops.arguments import dtype_of, expect_rank
from onnxcc.frontend.ops.arithmetic import narrowed
from onnxcc.frontend.ops.convolution import add_bias, conv
from onnxcc.frontend.ops.linear import matrix_product
from onnxcc.frontend.ops.movement import reshape_to, scalar
from onnxcc.frontend.ops.reduction import reduce_axes
from onnxcc.frontend.ops.registry import op
from onnxcc.loops import (
    Scalar,
    Tensor,
    apply,
    elementwise,
    normalize_axis,
    replace,
    require_broadcastable,
    require_equal,
    where,
)
from onnxcc.loops.structures import Dequantized, Quantized
from onnxcc.symbolic import ceil_div


def broadcast_parameter(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Reshape a per-tensor, per-axis or per-block scale or zero point to broadcast against `x`."""
    if parameter.size == 1:
        return reshape_to(parameter, ())
    if block_size > 0:
        axis = normalize_axis(axis, x.rank)
        expect_rank(parameter, "a scale for blocks", x.rank)
        blocks = replace(x.shape, axis, ceil_div(x.shape[axis], block_size))
        for have, want in zip(parameter.shape, blocks):
            require_equal(have, want, "has {} scales or zero points for {} blocks")
        return Tensor(
            x.shape, parameter.dtype, lambda i: parameter[replace(i, axis, i[axis] // block_size)]
        )
    if parameter.rank == 1:
        trailing = x.rank - 1 - normalize_axis(axis, x.rank)
        parameter = reshape_to(parameter, (*parameter.shape, *[1] * trailing))
    require_broadcastable(parameter.shape, x.shape)
    return parameter


def round_and_saturate(steps: Tensor, zero_point: Tensor) -> Tensor:
    """Round `x / scale`, add the zero point, and saturate to the zero point's type."""
    dtype = zero_point.dtype
    if dtype not in INTEGERS:
        raise ModelError(f"needs a zero point of an integer type and gets {dtype}")
    working = computed_as(steps.dtype) if dtype.itemsize < 4 else FLOAT64

    def nearest(value: Scalar, zero: Scalar) -> Scalar:
        moved = apply("round", value.cast(working)) + zero.cast(working)
        return clamp(moved, *integer_range(dtype))

    return elementwise(nearest, steps, zero_point, dtype=dtype)


def subtract_zero_point(
    x: Tensor, zero_point: Tensor | None, axis: int = 1, block_size: int = 0
) -> Tensor:
    """`x - zero_point`, in an integer type wide enough for the difference."""
    if x.dtype not in INTEGERS:
        raise ModelError(f"needs quantized integers and gets {x.dtype}")
    wide = INT32 if x.dtype.itemsize < 4 or x.dtype == INT32 else INT64
    if zero_point is None:
        return Tensor(x.shape, wide, x.__getitem__, Dequantized(x, None))
    if zero_point.dtype != x.dtype:
        raise ModelError(f"has values of {x.dtype} and a zero point of {zero_point.dtype}")
    zero = broadcast_parameter(zero_point, x, axis, block_size)
    steps = elementwise(lambda v, z: v.cast(wide) - z.cast(wide), x, zero, dtype=wide)
    steps.structure = Dequantized(x, zero)
    return steps


@op("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else (zero_point.dtype if zero_point else UINT8)
    zero = zero_point or Tensor.constant(0, dtype)
    if zero.dtype != dtype:
        raise ModelError(f"has output_dtype {dtype} and a zero point of {zero.dtype}")
    exact = dtype_of(precision) if precision else scale.dtype
    exact = FLOAT64 if exact in INTEGERS else exact
    working = computed_as(exact)
    steps = elementwise(
        lambda v, s: v.cast(exact).cast(working) / s.cast(exact).cast(working),
        x,
        broadcast_parameter(scale, x, axis, block_size),
        dtype=exact,
    )
    zeros = broadcast_parameter(zero, x, axis, block_size)
    if dtype in MINIFLOATS:
        moved = elementwise(
            lambda v, z: v.cast(working) + z.cast(working), steps, zeros, dtype=working
        )
        return narrowed(moved, dtype, saturate)
    result = round_and_saturate(steps, zeros)
    if scale.size == 1 == zero.size and x.dtype == exact == FLOAT32:
        result.structure = Quantized(x, zero, scale)
    elif x.dtype == exact == FLOAT32 and not block_size:
        result.structure = Quantized(x, zeros, broadcast_parameter(scale, x, axis))
    return result


@op("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    scale = broadcast_parameter(scale, x, axis, block_size)
    if x.dtype in MINIFLOATS:
        zeros = broadcast_parameter(zero_point or Tensor.constant(0, x.dtype), x, axis, block_size)
        steps = elementwise(lambda v, z: v.cast(FLOAT32) - z.cast(FLOAT32), x, zeros, dtype=FLOAT32)
    else:
        steps = subtract_zero_point(x, zero_point, axis, block_size)
    result = rescale(steps, scale, dtype)
    if isinstance(steps.structure, Dequantized) and dtype == FLOAT32:
        result.structure = dataclasses.replace(steps.structure, scale=scale)
    return result


def rescale(steps: Tensor, scale: Tensor, dtype: DType = FLOAT32) -> Tensor:
    working = computed_as(dtype)
    return elementwise(lambda v, s: v.cast(working) * s.cast(working), steps, scale, dtype=dtype)


@op("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    def extreme(primitive: str) -> Tensor:
        found = reshape_to(reduce_axes(x, primitive, range(x.rank)), ())
        return found.map(lambda v: apply(primitive, v, 0))

    low, high = extreme("min"), extreme("max")
    scale = elementwise(lambda a, b: where(a.eq(b), 1, (b - a) / 255), low, high)
    zero_point = quantize(low.map(Scalar.__neg__), scale)
    return quantize(x, scale, zero_point), scale, zero_point


@op("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    return matrix_product(
        subtract_zero_point(a, a_zero_point, -2), subtract_zero_point(b, b_zero_point, -1)
    )


def requantize(
    sums: Tensor, left_scale: Tensor, right_scale: Tensor, scale: Tensor, zero_point: Tensor
) -> Tensor:
    """Requantize int32 accumulators to the output's scale with one multiplier, as runtimes do."""
    factor = elementwise(
        lambda a, b, y: a.cast(FLOAT32) * b.cast(FLOAT32) / y.cast(FLOAT32),
        left_scale,
        right_scale,
        broadcast_parameter(scale, sums, -1),
        dtype=FLOAT32,
    )
    require_broadcastable(factor.shape, sums.shape)
    return round_and_saturate(rescale(sums, factor), broadcast_parameter(zero_point, sums, -1))


@op("QLinearMatMul")
def quantized_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
) -> Tensor:
    sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    return requantize(
        sums,
        broadcast_parameter(a_scale, a, -2),
        broadcast_parameter(b_scale, b, -1),
        y_scale,
        y_zero_point,
    )


@op("ConvInteger")
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    return conv(
        subtract_zero_point(x, x_zero_point), subtract_zero_point(w, w_zero_point, 0), **geometry
    )


@op("QLinearConv")
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    bias: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    sums = add_bias(conv_integer(x, w, x_zero_point, w_zero_point, **geometry), bias)
    scales = scalar(x_scale), broadcast_parameter(w_scale, sums, 1)
    return requantize(sums, *scales, y_scale, y_zero_point)
