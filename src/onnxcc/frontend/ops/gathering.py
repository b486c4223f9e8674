"""Gather and the other operators that read at data-dependent indices, which are bounds-checked."""

from collections.abc import Callable

import numpy as np

from onnxcc.base.dtypes import BOOL, INT64
from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops.arguments import constant_size, distinct_axes, expect_rank, expect_shape
from onnxcc.frontend.ops.movement import index_axis, narrow, reshape_to
from onnxcc.frontend.ops.registry import op
from onnxcc.loops import (
    Index,
    Routine,
    Scalar,
    Shape,
    Tensor,
    checked_indices,
    fold,
    normalize_axis,
    replace,
    require,
    require_equal,
    to_size,
    unflatten_index,
    where,
)
from onnxcc.loops.scalar import cast, is_const
from onnxcc.symbolic import equal


@op("Gather")
def gather(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, data.rank)
    read, end = checked_indices(indices, data.shape[axis]), axis + indices.rank
    shape = replace(data.shape, axis, *indices.shape)
    return Tensor(shape, data.dtype, lambda i: data[(*i[:axis], read(i[axis:end]), *i[end:])])


@op("GatherElements")
def gather_elements(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, data.rank)
    read = checked_elements(data, indices, axis)
    return Tensor(indices.shape, data.dtype, lambda i: data[read(i)])


def checked_elements(data: Tensor, indices: Tensor, axis: int) -> Callable[[Index], Index]:
    """Bounds-check GatherElements-style indices. Returns a map from their index into `data`."""
    expect_rank(indices, "indices", data.rank)
    for a, (have, size) in enumerate(zip(indices.shape, data.shape)):
        if a != axis:
            require(
                have <= size, f"has {{}} indices on axis {a}, where its data has {{}}", have, size
            )
    read = checked_indices(indices, data.shape[axis])
    return lambda i: replace(i, axis, read(i))


def checked_tuples(indices: Tensor, shape: Shape) -> tuple[int, Callable[[Index], Index]]:
    """Bounds-check GatherND-style indices, whose last axis holds coordinates in `shape`.

    Returns the length of that axis, and a function that reads the coordinates at an index.
    """
    expect_rank(indices, "indices", 1, 99)
    depth = constant_size(indices.shape[-1])
    if depth > len(shape):
        raise ModelError(f"has indices for {depth} axes, and its data has {len(shape)}")
    indices.stored()
    readers = [
        checked_indices(narrow(indices, indices.rank - 1, k, 1), shape[k]) for k in range(depth)
    ]
    return depth, lambda i: tuple(read((*i, 0)) for read in readers)


@op("GatherND")
def gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch = normalize_axis(batch_dims, min(data.rank, indices.rank))
    for ours, theirs in zip(data.shape[:batch], indices.shape):
        require_equal(ours, theirs, "needs equal batch sizes and would get {} and {}")
    depth, read = checked_tuples(indices, data.shape[batch:])
    end = indices.rank - 1
    shape = (*indices.shape[:end], *data.shape[batch + depth :])
    return Tensor(shape, data.dtype, lambda i: data[(*i[:batch], *read(i[:end]), *i[end:])])


def _coordinate(i: Index, shape: Shape) -> Scalar:
    coordinates = enumerate(unflatten_index(i[1], shape))
    return cast(sum(equal(i[0], axis) * place for axis, place in coordinates), INT64)


@op("NonZero")
def non_zero(x: Tensor) -> Tensor:
    rank, mask = x.rank, reshape_to(x.cast(BOOL), x.shape or [1])
    if mask.foldable:
        return Tensor.constant(np.argwhere(mask.numpy()).T[:rank], INT64)
    if mask.body is not None and is_const(mask.body, True):
        # Older exporters write a range in this way.
        return Tensor((rank, x.size), INT64, lambda i: _coordinate(i, x.shape))
    mask.stored()
    total = Tensor((), INT64, lambda _: fold("add", mask.shape, lambda k: mask[k].cast(INT64)))
    count = to_size(total.item(), "count", mask.size)
    with Routine() as routine:
        result, found = routine.tensor((rank, count), INT64), routine.local(0)
        with routine.loops(mask.shape) as index, routine.when(mask[index]):
            for axis in range(rank):
                routine.store(result, (axis, found.index), index[axis])
            found.set(found.value + 1)
    return result


@op("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    expect_rank(condition, "a condition", 1)
    data = reshape_to(x, [x.size]) if axis is None else x
    return gather(data, index_axis(non_zero(condition), 0, 0), axis=axis or 0)


@op("ReverseSequence")
def reverse_sequence(
    x: Tensor, sequence_lens: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    batch, time = distinct_axes([batch_axis, time_axis], x.rank)
    expect_shape(sequence_lens, "sequence lengths", [x.shape[batch]])
    read = checked_indices(sequence_lens, x.shape[time] + 1, negative=False)

    def element(i: Index) -> Scalar:
        mirrored = cast(read((i[batch],)) - 1 - i[time], INT64)
        return x[replace(i, time, where(mirrored >= 0, mirrored, i[time]).index(0))]

    return Tensor(x.shape, x.dtype, element)
