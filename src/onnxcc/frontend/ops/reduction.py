"""Reductions along axes."""

from collections.abc import Callable, Sequence

from onnxcc.base.dtypes import FLOAT64, FLOATS, INT32, INT64, DType, computed_as
from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops.arguments import axis_set, one_of
from onnxcc.frontend.ops.arithmetic import power, to_compute_type
from onnxcc.frontend.ops.movement import reshape_to
from onnxcc.frontend.ops.registry import op
from onnxcc.loops import (
    Index,
    Scalar,
    Tensor,
    apply,
    cast,
    elementwise,
    fold,
    normalize_axis,
    replace,
    require,
    where,
)
from onnxcc.symbolic import product


def reduce_axes(
    x: Tensor, primitive: str, axes: Sequence[int], dtype: DType | None = None
) -> Tensor:
    """Reduce the given axes by add, mul, min or max, keeping them with size 1."""
    axes, dtype = sorted(axes), dtype or computed_as(x.dtype)

    def element(i: Index) -> Scalar:
        def term(k: Index) -> Scalar:
            return x[[k[axes.index(a)] if a in axes else j for a, j in enumerate(i)]].cast(dtype)

        return fold(primitive, [x.shape[axis] for axis in axes], term)

    return Tensor([1 if a in axes else size for a, size in enumerate(x.shape)], dtype, element)


def mean_over(x: Tensor, axes: Sequence[int]) -> Tensor:
    count = product(x.shape[axis] for axis in axes)
    if x.dtype in FLOATS or x.dtype.itemsize < 8:
        wide = computed_as(x.dtype) if x.dtype in FLOATS else INT64
        return reduce_axes(x, "add", axes, wide).map(lambda total: total / count)

    # No wider integer holds the sum, so quotients and remainders are summed apart.
    def rounded_towards_zero(quotients: Scalar, remainders: Scalar) -> Scalar:
        whole, rest = quotients + remainders / count, apply("fmod", remainders, count)
        above, below = (whole > 0) & (rest < 0), (whole < 0) & (rest > 0)
        return whole - above.cast(x.dtype) + below.cast(x.dtype)

    parts = x.map(lambda v: v / count), x.map(lambda v: apply("fmod", v, count))
    return elementwise(rounded_towards_zero, *(reduce_axes(part, "add", axes) for part in parts))


def _real(x: Tensor) -> Tensor:
    return x.cast(computed_as(x.dtype) if x.dtype in FLOATS else FLOAT64)


def log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    x = _real(x)
    peak = reduce_axes(x, "max", axes).map(lambda m: where(abs(m) < float("inf"), m, 0))
    total = reduce_axes(elementwise(lambda v, m: apply("exp", v - m), x, peak), "add", axes)
    return elementwise(lambda t, m: apply("log", t) + m, total, peak)


def lp_norm(x: Tensor, p: float, summed: Callable[[Tensor], Tensor]) -> Tensor:
    """`summed(|x| ** p) ** (1 / p)`, where `summed` adds over axes or over windows."""
    if p <= 0:
        raise ModelError(f"needs p above zero and has {p}")
    powers = _real(x).map(lambda v: power(abs(v), cast(p, v.dtype)))
    return summed(powers).map(lambda total: power(total, cast(1 / p, total.dtype)))


def _sum_square(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce_axes(to_compute_type(x).map(lambda v: v * v), "add", axes)


_REDUCTIONS: dict[str, Callable[[Tensor, Sequence[int]], Tensor]] = {
    "Sum": lambda x, axes: reduce_axes(x, "add", axes),
    "Prod": lambda x, axes: reduce_axes(x, "mul", axes),
    "Min": lambda x, axes: reduce_axes(x, "min", axes),
    "Max": lambda x, axes: reduce_axes(x, "max", axes),
    "Mean": mean_over,
    "L1": lambda x, axes: reduce_axes(x.map(abs), "add", axes),
    "L2": lambda x, axes: _sum_square(_real(x), axes).map(lambda v: apply("sqrt", v)),
    "SumSquare": _sum_square,
    "LogSum": lambda x, axes: reduce_axes(_real(x), "add", axes).map(lambda v: apply("log", v)),
    "LogSumExp": log_sum_exp,
}


def _apply_keepdims(x: Tensor, axes: Sequence[int], keepdims: int) -> Tensor:
    one_of("keepdims", keepdims, 0, 1)
    return reshape_to(
        x, [size for axis, size in enumerate(x.shape) if keepdims or axis not in axes]
    )


def _definition(function: Callable[[Tensor, Sequence[int]], Tensor]) -> Callable[..., Tensor]:
    def reduce(
        data: Tensor,
        axes: Tensor | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        along = axis_set(axes, data.rank) if axes else []
        if not along and not noop_with_empty_axes:
            along = list(range(data.rank))
        return _apply_keepdims(function(data, along).cast(data.dtype), along, keepdims)

    return reduce


for _name, _function in _REDUCTIONS.items():
    op(f"Reduce{_name}")(_definition(_function))


def arg_extreme(
    x: Tensor, primitive: str, axis: int, last: bool = False, may_be_empty: bool = False
) -> Tensor:
    """ArgMin or ArgMax. NaN counts as both the least and the greatest, as in NumPy.

    With `may_be_empty`, an empty axis gives a meaningless position instead of an error.
    """
    size = x.shape[axis]
    if not may_be_empty:
        require(size >= 1, f"needs at least one element on axis {axis}")
    best = reduce_axes(x.stored(), primitive, [axis])

    def element(i: Index) -> Scalar:
        def candidate(k: Index) -> Scalar:
            value = x[replace(i, axis, k[0])].cast(best.dtype)
            found = value.eq(best[i]) | ~value.eq(value)
            return where(found, cast(k[0], INT32), 0 if last else size - 1)

        return fold("max" if last else "min", [size], candidate)

    return Tensor(best.shape, INT64, element)


def _arg_definition(primitive: str) -> Callable[..., Tensor]:
    def arg(
        data: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        axis = normalize_axis(axis, data.rank)
        return _apply_keepdims(
            arg_extreme(data, primitive, axis, bool(select_last_index)), [axis], keepdims
        )

    return arg


op("ArgMax")(_arg_definition("max"))
op("ArgMin")(_arg_definition("min"))
