"""Operators that only rearrange elements. Each is a map from output index to input index."""

import itertools
from collections.abc import Sequence

from onnxcc import symbolic
from onnxcc.base import limits
from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops.arguments import axis_set, distinct_axes, expect_length, one_of
from onnxcc.frontend.ops.registry import op
from onnxcc.loops import (
    Concatenation,
    Index,
    Scalar,
    Tensor,
    broadcast_index,
    broadcast_shapes,
    cast,
    choose,
    flatten_index,
    holds,
    normalize_axis,
    replace,
    require,
    require_equal,
    unflatten_index,
    where,
)
from onnxcc.loops.scalar import switch
from onnxcc.loops.scope import current_scope, is_plan_time
from onnxcc.symbolic import Dim, ceil_div, equal, maximum, minimum, product, select


@op("Identity")
def identity(x: Tensor) -> Tensor:
    return x


def reshape_to(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """Reshape without checks: the new shape must have the same number of elements."""
    if tuple(shape) == x.shape:
        return x
    if x.is_constant and all(isinstance(size, int) for size in shape):
        return Tensor.constant(x.numpy().reshape([symbolic.nominal(size) for size in shape]))
    # Split both shapes into groups of axes with equal sizes, and reshape each group by itself.
    old = {product(x.shape[:axis]): axis for axis in range(x.rank + 1)}
    new = {product(shape[:axis]): axis for axis in range(len(shape) + 1)}
    cuts = [(0, 0), *((old[p], new[p]) for p in old if p in new), (x.rank, len(shape))]

    def element(i: Index) -> Scalar:
        index: list[Dim] = []
        for (a, b), (c, d) in itertools.pairwise(cuts):
            index += unflatten_index(flatten_index(i[b:d], shape[b:d]), x.shape[a:c])
        return x[index]

    return Tensor(shape, x.dtype, element)


def scalar(x: Tensor) -> Tensor:
    """Reshape a tensor of one element to rank 0."""
    require(equal(x.size, 1), "needs a single value and gets {}", x.size)
    return Tensor((), x.dtype, lambda _: x[(0,) * x.rank]) if x.rank else x


def _cancel(left: Sequence[Dim], right: Sequence[Dim]) -> tuple[Dim, Dim]:
    """The element counts of two shapes, after cancelling the sizes that they share."""
    mine, others = [], list(right)
    for size in left:
        if size in others and size != 0:
            others.remove(size)
        else:
            mine.append(size)
    return product(mine), product(others)


def _copy_zero(size: Dim, original: Dim) -> Dim:
    """Apply Reshape's rule that a size of zero means the input's size."""
    zero = equal(size, 0)
    if size == original or holds(1 - zero):
        return size
    if is_plan_time(size) and holds(size >= 0):
        return original if choose(zero, "a size in its shape is zero", False) else size
    return select(zero, original, size)


@op("Reshape")
def reshape(data: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sizes = shape.ints()
    if not allowzero:
        sizes[: data.rank] = map(_copy_zero, sizes, data.shape)
    solved = [equal(size, -1) for size in sizes]
    require(sum(solved) <= 1, "has -1 more than once in its shape")
    for size in sizes:
        require(size >= -1, "cannot give a negative size, and has {} in its shape", size)
    known = [maximum(size, -size) for size in sizes]
    have, want = _cancel(data.shape, known)
    wrong = "cannot arrange {} elements as " + f"[{', '.join(['{}'] * len(sizes))}]"
    rest = have // want if want != 0 else 0
    fits = select(sum(solved), equal(have % want, 0) if want != 0 else 0, equal(have, want))
    require(fits, wrong, data.size, *sizes)
    require(symbolic.any_of(1 - sum(solved), want >= 1), wrong, data.size, *sizes)
    return reshape_to(data, [select(this, rest, size) for this, size in zip(solved, known)])


@op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.rank else normalize_axis(axis, x.rank)
    return reshape_to(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@op("Squeeze")
def squeeze(data: Tensor, axes: Tensor | None = None) -> Tensor:
    if axes is None or axes.size == 0:
        dropped = [
            a for a, size in enumerate(data.shape) if choose(equal(size, 1), f"axis {a} is 1")
        ]
    else:
        dropped = axis_set(axes, data.rank)
    for axis in dropped:
        size = data.shape[axis]
        require(equal(size, 1), f"needs axis {axis} to have size 1 and would get {{}}", size)
    kept = [axis for axis in range(data.rank) if axis not in dropped]
    return Tensor(
        [data.shape[axis] for axis in kept],
        data.dtype,
        lambda i: data[[i[kept.index(a)] if a in kept else 0 for a in range(data.rank)]],
    )


@op("Unsqueeze")
def unsqueeze(data: Tensor, axes: Tensor) -> Tensor:
    listed = axes.constant_ints()
    shape = list(data.shape)
    for axis in sorted(distinct_axes(listed, data.rank + len(listed))):
        shape.insert(axis, 1)
    return reshape_to(data, shape)


@op("Transpose")
def transpose(data: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    order = distinct_axes(range(data.rank)[::-1] if perm is None else perm, data.rank)
    expect_length(order, "axes in its permutation", data.rank)
    shape = [data.shape[axis] for axis in order]
    return Tensor(shape, data.dtype, lambda i: data[[i[order.index(a)] for a in range(data.rank)]])


def move_axis(x: Tensor, source: int, target: int) -> Tensor:
    order = [axis for axis in range(x.rank) if axis != normalize_axis(source, x.rank)]
    order.insert(normalize_axis(target, x.rank), source)
    return x if source == target else transpose(x, perm=order)


def broadcast_to(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """Broadcast to a shape without checks."""
    if tuple(shape) == x.shape:
        return x
    return Tensor(shape, x.dtype, lambda i: x[broadcast_index(i, x.shape)])


@op("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    sizes = shape.ints()
    for size in sizes:
        require(size >= 0, "cannot give a negative size, and has {} in its shape", size)
    return broadcast_to(x, broadcast_shapes(x.shape, sizes))


@op("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = repeats.ints()
    expect_length(counts, "repeats", x.rank)
    shape = [size * count for size, count in zip(x.shape, counts)]
    return Tensor(shape, x.dtype, lambda i: x[[j % n if n != 0 else 0 for j, n in zip(i, x.shape)]])


def narrow(x: Tensor, axis: int, start: Dim, length: Dim, step: int = 1) -> Tensor:
    """Slice `length` elements along one axis. The slice must be in range."""
    if (start, length, step) == (0, x.shape[axis], 1):
        return x
    shape = replace(x.shape, axis, length)
    return Tensor(shape, x.dtype, lambda i: x[replace(i, axis, start + i[axis] * step)])


def with_size(x: Tensor, axis: int, size: Dim) -> Tensor:
    """Rewrite one size of the shape to a value that a check has shown it to equal.

    Kernel selection reads shapes, and only top-level plan-time checks simplify them automatically.
    """
    x.refresh(current_scope())
    return narrow(x, axis, 0, size)


def index_axis(x: Tensor, axis: int, position: Dim) -> Tensor:
    """Index one axis at a position, which must be in range, and drop that axis."""
    return Tensor(replace(x.shape, axis), x.dtype, lambda i: x[(*i[:axis], position, *i[axis:])])


def flip(x: Tensor, axis: int) -> Tensor:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def _from_front(position: Dim, size: Dim) -> Dim:
    if isinstance(position, int) and abs(position) >= limits.MAX_SIZE:  # "to the end", any size
        return size if position > 0 else -1
    return select(position < 0, position + size, position)


@op("Slice")
def slice_(
    data: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts, lasts = starts.ints(), ends.ints()
    along = distinct_axes(axes or range(len(firsts)), data.rank)
    strides = steps.constant_ints() if steps else [1] * len(firsts)
    for values, name in ((lasts, "ends"), (along, "axes"), (strides, "steps")):
        expect_length(values, name, len(firsts))
    for axis, first, last, step in zip(along, firsts, lasts, strides):
        if step == 0:
            raise ModelError("needs a step other than zero")
        size = data.shape[axis]
        first, last = maximum(_from_front(first, size), 0), _from_front(last, size)
        if step > 0:
            span = minimum(last, size) - first
        else:
            first = minimum(first, size - 1)
            span = first - maximum(last, -1)
        step = max(-limits.MAX_SIZE, min(step, limits.MAX_SIZE))
        data = narrow(data, axis, first, maximum(ceil_div(span, abs(step)), 0), step)
    return data


@op("Split")
def split(
    x: Tensor,
    split: Tensor | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    outputs: int,
) -> list[Tensor]:
    axis = normalize_axis(axis, x.rank)
    total = x.shape[axis]
    if split is not None and split.size != 0:
        sizes = split.ints()
        require_equal(sum(sizes), total, "has parts that add up to {} on an axis of size {}")
    elif num_outputs is None:
        require(equal(total % outputs, 0), f"cannot cut {{}} into {outputs} equal parts", total)
        sizes = [total // outputs] * outputs
    else:
        chunk = ceil_div(total, outputs)
        sizes = [*[chunk] * (outputs - 1), total - chunk * (outputs - 1)]
    expect_length(sizes, "parts", num_outputs or outputs)
    starts = itertools.accumulate(sizes, initial=0)
    return [narrow(x, axis, start, size) for start, size in zip(starts, sizes)]


def _axis_name(axis: int, rank: int) -> str:
    return {2: "heights", 3: "widths"}.get(axis if rank == 4 else -1, f"sizes on axis {axis}")


@op("Concat")
def concat(first: Tensor, *others: Tensor, axis: int) -> Tensor:
    axis, shape = normalize_axis(axis, first.rank), list(first.shape)
    for other in others:
        if (other.rank, other.dtype) != (first.rank, first.dtype):
            kinds = [f"{x.dtype} of rank {x.rank}" for x in (first, other)]
            raise ModelError(f"cannot join {kinds[0]} and {kinds[1]}")
        for a, size in enumerate(other.shape):
            message = f"needs equal {_axis_name(a, first.rank)} and would get {{}} and {{}}"
            shape[a] = shape[a] + size if a == axis else require_equal(shape[a], size, message)
    parts = tuple(part for part in (first, *others) if part.shape[axis] != 0) or (first,)
    if len(parts) == 1:
        return parts[0]
    starts = list(itertools.accumulate((part.shape[axis] for part in parts[:-1]), initial=0))

    def element(i: Index) -> Scalar:
        return switch(i[axis], starts, lambda k: parts[k][replace(i, axis, i[axis] - starts[k])])

    return Tensor(shape, first.dtype, element, Concatenation(parts, axis))


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Tensors of one shape, joined along a new axis."""
    return concat(*(unsqueeze(part, Tensor.constant([axis])) for part in parts), axis=axis)


def in_bounds(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    """The condition that an index is in range."""
    return symbolic.all_of(*(c for i, n in zip(index, shape) for c in (i >= 0, i < n)))


def _reflect(i: Dim, size: Dim) -> Dim:
    if holds(symbolic.all_of(i > -size, i < 2 * size - 1)):
        return minimum(maximum(i, -i), 2 * size - 2 - i)
    period = maximum(2 * size - 2, 1)
    return minimum(i % period, period - i % period)


def pad_with(
    x: Tensor, before: Sequence[Dim], after: Sequence[Dim], mode: str, filler: Scalar | float = 0
) -> Tensor:
    shape = [a + size + b for a, size, b in zip(before, x.shape, after)]
    if not any(pad != 0 for pad in (*before, *after)):
        return x
    if mode == "constant":

        def element(i: Index) -> Scalar:
            index = [j - pad for j, pad in zip(i, before)]
            return where(in_bounds(index, x.shape), x[index], cast(filler, x.dtype))

        return Tensor(shape, x.dtype, element)
    for axis, (a, b) in enumerate(zip(before, after)):  # negative pads crop first
        cut = maximum(-a, 0)
        x = narrow(x, axis, cut, x.shape[axis] - cut - maximum(-b, 0))
        possible = symbolic.any_of(x.shape[axis] >= 1, equal(shape[axis], 0))
        require(possible, f"cannot pad the empty axis {axis} in mode {mode}")

    def source(i: Dim, size: Dim) -> Dim:
        if holds(in_bounds([i], [size])) or size == 0:
            return i
        if mode == "reflect":
            return _reflect(i, size)
        return i % size if mode == "wrap" else symbolic.clamp(i, 0, size - 1)

    return Tensor(
        shape,
        x.dtype,
        lambda i: x[[source(j - maximum(a, 0), n) for j, a, n in zip(i, before, x.shape)]],
    )


@op("Pad")
def pad(
    data: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    one_of("mode", mode, "constant", "reflect", "edge", "wrap")
    along, amounts = distinct_axes(axes or range(data.rank), data.rank), pads.ints()
    expect_length(amounts, "pads", 2 * len(along))
    before, after = (
        [side[along.index(axis)] if axis in along else 0 for axis in range(data.rank)]
        for side in (amounts[: len(along)], amounts[len(along) :])
    )
    return pad_with(data, before, after, mode, value.item() if value and value.size != 0 else 0)
