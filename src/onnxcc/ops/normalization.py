"""Softmax and the normalisations."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxcc.dtypes import computed_as
from onnxcc.errors import UnsupportedError
from onnxcc.loops import Tensor, apply, elementwise, normalize_axis, require_broadcastable
from onnxcc.ops.arguments import dtype_of, expect_rank
from onnxcc.ops.movement import reshaped
from onnxcc.ops.reduction import arg_extreme, averaged, reduced
from onnxcc.ops.registry import op
from onnxcc.symbolic import product


def _shifted(x: Tensor, axis: int) -> Tensor:
    x = x.cast(computed_as(x.dtype))
    return elementwise(lambda v, peak: v - peak, x, reduced(x, "max", [axis]))


def softmax(x: Tensor, axis: int) -> Tensor:
    powers = _shifted(x, axis).map(lambda v: apply("decay", v))
    scale = reduced(powers, "add", [axis]).map(lambda total: 1 / total)
    return elementwise(lambda v, s: v * s, powers, scale, dtype=x.dtype)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = _shifted(x, axis)
    total = reduced(shifted.map(lambda v: apply("decay", v)), "add", [axis])
    offset = total.map(lambda t: apply("log", t))
    return elementwise(lambda v, o: v - o, shifted, offset, dtype=x.dtype)


def hardmax(x: Tensor, axis: int) -> Tensor:
    winner = arg_extreme(x, "max", axis)
    return Tensor(x.shape, x.dtype, lambda i: winner[i].eq(i[axis]))


def _register(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @op(name)
    def over_trailing_axes(x: Tensor, *, axis: int = 1) -> Tensor:
        axis = normalize_axis(axis, x.rank)
        rows = reshaped(x, (*x.shape[:axis], product(x.shape[axis:])))
        return reshaped(function(rows, axis), x.shape)

    @op(name, since=13)
    def over_one_axis(x: Tensor, *, axis: int = -1) -> Tensor:
        return function(x, normalize_axis(axis, x.rank))


_register("Softmax", softmax)
_register("LogSoftmax", log_softmax)
_register("Hardmax", hardmax)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Parameters for the axes of `x` from the second on, shaped and typed to combine with it."""
    shape = (*values.shape, *[1] * (x.rank - 1 - values.rank))
    require_broadcastable(shape, x.shape[1:] or [1])
    return reshaped(values, shape).cast(computed_as(x.dtype))


def scaled(x: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    x = elementwise(lambda v, s: v.cast(scale.dtype) * s, x, scale, dtype=scale.dtype)
    return x if shift is None else elementwise(lambda v, b: v + b.cast(v.dtype), x, shift)


@op("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int = 1,
) -> Tensor:
    if training_mode or outputs > 1:
        raise UnsupportedError("is in training mode; export the model for inference")
    scale, bias, mean, variance = (per_channel(p, x) for p in (scale, bias, mean, variance))
    factor = elementwise(lambda s, v: s / apply("sqrt", v + epsilon), scale, variance)
    centred = elementwise(lambda v, m: v.cast(m.dtype) - m, x, mean, dtype=mean.dtype)
    return scaled(centred, factor, bias).cast(x.dtype)


def standardized(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with zero mean and unit variance over the axes, the mean, and the factor applied."""
    x = x.cast(computed_as(x.dtype))
    mean = averaged(x, axes)
    centred = elementwise(lambda v, m: v - m, x, mean)
    variance = averaged(centred.map(lambda v: v * v), axes)
    factor = variance.map(lambda v: 1 / apply("sqrt", v + epsilon))
    return scaled(centred, factor, None), mean, factor


@op("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    for parameter in filter(None, (scale, bias)):
        require_broadcastable(parameter.shape, x.shape)
    normal, mean, factor = standardized(x, range(normalize_axis(axis, x.rank), x.rank), epsilon)
    result, stash = scaled(normal, scale.cast(normal.dtype), bias), dtype_of(stash_type)
    return result.cast(x.dtype), mean.cast(stash), factor.cast(stash)


@op("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    expect_rank(x, "an input", 2, 99)
    normal = standardized(x, range(2, x.rank), epsilon)[0]
    return scaled(normal, per_channel(scale, x), per_channel(bias, x)).cast(x.dtype)
