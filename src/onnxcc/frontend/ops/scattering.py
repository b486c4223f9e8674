"""Scatter and other operators that write at data-dependent indices, which are bounds-checked."""

from collections.abc import Callable

import numpy as np

from onnxcc import symbolic
from onnxcc.base.dtypes import BOOL, FLOAT64, FLOATS, INT64, UINT64, computed_as
from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops.arguments import expect_length, expect_rank, expect_shape, one_of
from onnxcc.frontend.ops.gathering import checked_elements, checked_tuples
from onnxcc.frontend.ops.movement import in_bounds, reshape_to
from onnxcc.frontend.ops.registry import op
from onnxcc.frontend.ops.windows import Ints, per_axis
from onnxcc.loops import (
    Index,
    Routine,
    Scalar,
    Tensor,
    apply,
    cast,
    checked_indices,
    elementwise,
    flatten_index,
    normalize_axis,
    replace,
    require,
    to_size,
    unflatten_index,
    where,
)
from onnxcc.loops.structures import Appended
from onnxcc.loops.tensor import SMALL
from onnxcc.symbolic import Dim

Target = Callable[[Index], Index]
_ON_BOOL = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def scatter(data: Tensor, updates: Tensor, target: Target, reduction: str = "none") -> Tensor:
    """A copy of `data` with `updates[i]` written at `target(i)`, in row-major order."""
    one_of("reduction", reduction, "none", "add", "mul", "max", "min", "mean")
    if data.dtype != updates.dtype:
        raise ModelError(f"has data of {data.dtype} and updates of {updates.dtype}")
    if updates.size == 0:
        return data
    if reduction == "mean":
        return _scatter_mean(data, updates, target)
    if reduction == "none" and (gathered := _as_gather(data, updates, target)):
        return gathered
    primitive = _ON_BOOL.get(reduction, reduction) if data.dtype == BOOL else reduction
    working = data.dtype if reduction == "none" else computed_as(data.dtype)
    with Routine() as routine:
        result = routine.tensor(data.shape, working)
        with routine.loops(data.shape) as i:
            routine.store(result, i, data[i])
        with routine.loops(updates.shape) as i:
            value = updates[i].cast(working)
            if reduction != "none":
                value = apply(primitive, result[target(i)], value)
            routine.store(result, target(i), value)
    return result.cast(data.dtype)


def _as_gather(data: Tensor, updates: Tensor, target: Target) -> Tensor | None:
    """Invert constant scatter indices into a gather, so that shapes and constants still fold."""
    size, constant = data.size, data.foldable and updates.foldable
    if not isinstance(size, int) or size == 0 or not (size <= SMALL or constant):
        return None
    places = Tensor(updates.shape, INT64, lambda i: flatten_index(target(i), data.shape))
    if not places.foldable:
        return None
    table = np.full(size, -1)
    table[places.numpy().ravel()] = np.arange(places.nominal_size)
    sources = reshape_to(Tensor.constant(table), data.shape)

    def element(i: Index) -> Scalar:
        source = apply("max", sources[i], 0).index(0, places.nominal_size - 1)
        return where(sources[i] >= 0, updates[unflatten_index(source, updates.shape)], data[i])

    return Tensor(data.shape, data.dtype, element)


def _scatter_mean(data: Tensor, updates: Tensor, target: Target) -> Tensor:
    wide = FLOAT64 if data.dtype in FLOATS else UINT64 if data.dtype == UINT64 else INT64
    ones = (Tensor(x.shape, wide, lambda _: 1) for x in (data, updates))
    counts = scatter(next(ones), next(ones), target, "add")

    def total(part: Callable[[Scalar, Scalar], Scalar]) -> Tensor:
        first = Tensor(data.shape, wide, lambda i: part(data[i].cast(wide), counts[i]))
        rest = Tensor(updates.shape, wide, lambda i: part(updates[i].cast(wide), counts[target(i)]))
        return scatter(first, rest, target, "add")

    if wide == FLOAT64:
        return elementwise(Scalar.__truediv__, total(lambda v, _: v), counts, dtype=data.dtype)
    # Quotients and remainders are summed apart, so that no sum overflows. The mean rounds down.
    return elementwise(
        lambda whole, rest, n: whole + rest / n - (apply("fmod", rest, n) < 0).cast(wide),
        total(Scalar.__truediv__),
        total(lambda v, n: apply("fmod", v, n)),
        counts,
        dtype=data.dtype,
    )


@op("Scatter", "ScatterElements")
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    expect_shape(updates, "updates", indices.shape)
    target = checked_elements(data, indices, normalize_axis(axis, data.rank))
    return scatter(data, updates, target, reduction)


@op("ScatterND")
def scatter_nd(
    data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    (depth, read), end = checked_tuples(indices, data.shape), indices.rank - 1
    expect_shape(updates, "updates", (*indices.shape[:end], *data.shape[depth:]))
    return scatter(data, updates, lambda i: (*read(i[:end]), *i[end:]), reduction)


@op("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    one_of("mode", mode, "linear", "circular")
    if (axis := normalize_axis(axis, cache.rank)) == 0:
        raise ModelError("cannot write along the batch axis")
    expect_rank(update, "an update", cache.rank)
    room, length = cache.shape[axis], update.shape[axis]
    expect_shape(update, "an update", replace(cache.shape, axis, length))
    require(length <= room, "writes {} positions into a cache of {}", length, room)
    starts = write_indices or Tensor(cache.shape[:1], INT64, lambda _: 0)
    expect_shape(starts, "write indices", cache.shape[:1])
    period = symbolic.maximum(room, 1)
    read = checked_indices(starts, room - length + 1, negative=False) if mode == "linear" else None

    def first(i: Index) -> Dim:
        return read(i[:1]) if read else apply("fmod", starts[i[0]].cast(INT64), period).index()

    def wrapped(position: Dim) -> Dim:
        return position if read else position % period

    def element(i: Index) -> Scalar:
        step = wrapped(i[axis] - first(i))
        return where(in_bounds([step], [length]), update[replace(i, axis, step)], cache[i])

    def row(i: Index) -> Scalar:
        return cast(wrapped(first(i) + i[axis]), INT64)

    return Tensor(cache.shape, cache.dtype, element, Appended(cache, axis, length, row)).stored()


@op("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    expect_rank(x, "an input", 3, 99)
    expect_shape(indices, "indices", x.shape)
    rank = x.rank - 2
    kernel, steps = per_axis(kernel_shape, "sizes", rank, 1), per_axis(strides, "strides", rank, 1)
    padding = per_axis(pads, "pads", 2 * rank, 0)
    sizes = [
        (size - 1) * steps[a] + kernel[a] - padding[a] - padding[rank + a]
        for a, size in enumerate(x.shape[2:])
    ]
    shape = output_shape.ints() if output_shape else [*x.shape[:2], *sizes]
    expect_length(shape, "output sizes", x.rank)
    zeros = Tensor(shape, x.dtype, lambda _: 0)
    read = checked_indices(indices, zeros.size, negative=False)
    return scatter(zeros, x, lambda i: unflatten_index(read(i), shape))


@op("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    axis, classes = normalize_axis(axis, indices.rank + 1), to_size(depth.item(), "depth")
    expect_shape(values, "values", [2])

    def element(i: Index) -> Scalar:
        index = indices[replace(i, axis)].cast(INT64)
        return where(index.eq(i[axis]) | index.eq(i[axis] - classes), values[1], values[0])

    shape = (*indices.shape[:axis], classes, *indices.shape[axis:])
    return Tensor(shape, values.dtype, element)
