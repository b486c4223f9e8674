"""Softmax and the normalisations."""

from collections.abc import Callable, Sequence

from onnxcc.base.dtypes import computed_as
from onnxcc.frontend.ops.arguments import dtype_of, expect_rank, expect_shape, one_of
from onnxcc.frontend.ops.arithmetic import to_compute_type
from onnxcc.frontend.ops.movement import reshape_to
from onnxcc.frontend.ops.reduction import arg_extreme, lp_norm, mean_over, reduce_axes
from onnxcc.frontend.ops.registry import op
from onnxcc.frontend.ops.windows import windows
from onnxcc.loops import (
    Index,
    Scalar,
    Tensor,
    apply,
    elementwise,
    fold,
    normalize_axis,
    replace,
    require,
    require_broadcastable,
    where,
)
from onnxcc.symbolic import equal, product


def _subtract_max(x: Tensor, axis: int) -> Tensor:
    x = to_compute_type(x)
    return elementwise(lambda v, peak: v - peak, x, reduce_axes(x, "max", [axis]))


def softmax(x: Tensor, axis: int) -> Tensor:
    powers = _subtract_max(x, axis).map(lambda v: apply("decay", v))
    scale = reduce_axes(powers, "add", [axis]).map(lambda total: 1 / total)
    return elementwise(lambda v, s: v * s, powers, scale, dtype=x.dtype)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = _subtract_max(x, axis)
    # The peak's own term is 1. Leaving it out of the sum keeps results near zero accurate.
    peaks = reduce_axes(shifted.map(lambda v: v.eq(0)), "add", [axis])
    rest = reduce_axes(shifted.map(lambda v: where(v.eq(0), 0, apply("decay", v))), "add", [axis])
    offset = elementwise(lambda r, count: apply("log1p", r + (count - 1)), rest, peaks)
    return elementwise(lambda v, o: v - o, shifted, offset, dtype=x.dtype)


def hardmax(x: Tensor, axis: int) -> Tensor:
    winner = arg_extreme(x, "max", axis, may_be_empty=True)
    return Tensor(x.shape, x.dtype, lambda i: winner[i].eq(i[axis]))


def _register(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @op(name)
    def over_trailing_axes(x: Tensor, *, axis: int = 1) -> Tensor:
        axis = normalize_axis(axis, x.rank)
        rows = reshape_to(x, (*x.shape[:axis], product(x.shape[axis:])))
        return reshape_to(function(rows, axis), x.shape)

    @op(name, since=13)
    def over_one_axis(x: Tensor, *, axis: int = -1) -> Tensor:
        return function(x, normalize_axis(axis, x.rank))


_register("Softmax", softmax)
_register("LogSoftmax", log_softmax)
_register("Hardmax", hardmax)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Reshape and cast per-channel parameters so that they broadcast against `x`, [N, C, ...]."""
    shape = (*values.shape, *[1] * (x.rank - 1 - values.rank))
    require_broadcastable(shape, x.shape[1:] or [1])
    return reshape_to(values, shape).cast(computed_as(x.dtype))


def scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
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
) -> tuple[Tensor, ...]:
    """In training mode it uses the batch's own statistics, and also gives the updated ones."""
    wide, updated = to_compute_type(x), list[Tensor]()
    centre, spread = per_channel(mean, x), per_channel(variance, x)
    if training_mode or outputs > 1:  # before opset 14, asking for the statistics is the only sign
        axes = [0, *range(2, x.rank)] if spatial else [0]
        centre = mean_over(wide, axes)
        spread = mean_over(elementwise(lambda v, m: (v - m) * (v - m), wide, centre), axes)

        def running(old: Tensor, new: Tensor) -> Tensor:
            expect_shape(old, "statistics", new.shape[1 : 2 if spatial else None] or [1])
            pair = old.cast(new.dtype), reshape_to(new, old.shape)
            return elementwise(
                lambda a, b: a * momentum + b * (1 - momentum), *pair, dtype=old.dtype
            )

        inverse = spread.map(lambda v: 1 / apply("sqrt", v + epsilon))
        updated = [running(mean, centre), running(variance, spread)]
        updated += [reshape_to(each, mean.shape).cast(mean.dtype) for each in (centre, inverse)]
    factor = elementwise(lambda s, v: s / apply("sqrt", v + epsilon), per_channel(scale, x), spread)
    centred = elementwise(lambda v, m: v - m, wide, centre)
    return scale_and_shift(centred, factor, per_channel(bias, x)).cast(x.dtype), *updated


def standardize(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise to zero mean and unit variance. Also returns the mean and 1 / sqrt(variance)."""
    x = to_compute_type(x)
    mean = mean_over(x, axes)
    centred = elementwise(lambda v, m: v - m, x, mean)
    variance = mean_over(centred.map(lambda v: v * v), axes)
    factor = variance.map(lambda v: 1 / apply("sqrt", v + epsilon))
    return scale_and_shift(centred, factor, None), mean, factor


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
    normal, mean, factor = standardize(x, range(normalize_axis(axis, x.rank), x.rank), epsilon)
    result, stash = scale_and_shift(normal, scale.cast(normal.dtype), bias), dtype_of(stash_type)
    return result.cast(x.dtype), mean.cast(stash), factor.cast(stash)


@op("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    expect_rank(x, "an input", 2, 99)
    normal = standardize(x, range(2, x.rank), epsilon)[0]
    return scale_and_shift(normal, per_channel(scale, x), per_channel(bias, x)).cast(x.dtype)


@op("GroupNormalization")
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    expect_rank(x, "an input", 2, 99)
    channels = x.shape[1]
    divides = equal(channels % num_groups, 0) if num_groups > 0 else 0
    require(divides, f"cannot divide {{}} channels into {num_groups} groups", channels)
    width = channels // num_groups
    grouped = reshape_to(x, replace(x.shape, 1, num_groups, width))
    normal = reshape_to(standardize(grouped, range(2, grouped.rank), epsilon)[0], x.shape)

    def parameter(values: Tensor) -> Tensor:
        if values.shape == (num_groups,):  # as before opset 21
            return per_channel(Tensor([channels], values.dtype, lambda i: values[i[0] // width]), x)
        return per_channel(values, x)

    return scale_and_shift(normal, parameter(scale), parameter(bias)).cast(x.dtype)


def root_mean_square(x: Tensor, scale: Tensor, axis: int, epsilon: float) -> tuple[Tensor, Tensor]:
    """RMSNorm over the axes from `axis` on. Returns the result and 1 / RMS."""
    require_broadcastable(scale.shape, x.shape)
    x = to_compute_type(x)
    squares = mean_over(x.map(lambda v: v * v), range(normalize_axis(axis, x.rank), x.rank))
    factor = squares.map(lambda v: 1 / apply("sqrt", v + epsilon))
    return scale_and_shift(scale_and_shift(x, factor, None), scale.cast(x.dtype), None).cast(
        scale.dtype
    ), factor


@op("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return root_mean_square(x, scale, axis, epsilon)[0]


@op("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    one_of("p", p, 1, 2)
    norm = lp_norm(x, p, lambda powers: reduce_axes(powers, "add", [normalize_axis(axis, x.rank)]))
    return elementwise(lambda v, n: where(n.eq(0), 0, v.cast(n.dtype) / n), x, norm)


@op("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    expect_rank(x, "an input", 2, 99)
    (window,) = windows(x.shape[1:2], [size], pads=[(size - 1) // 2, size // 2])
    wide = to_compute_type(x)

    def element(i: Index) -> Scalar:
        first, count = window.taps(i[1])

        def square(k: Index) -> Scalar:
            value = wide[replace(i, 1, window.source(i[1], first + k[0]))]
            return value * value

        base = fold("add", [count], square) * (alpha / size) + bias
        if beta == 0.75:  # the usual value, for which two square roots are cheaper than a power
            return wide[i] / apply("sqrt", base * apply("sqrt", base))
        return wide[i] / apply("pow", base, beta)

    return Tensor(x.shape, x.dtype, element)
