"""Index arithmetic that operators share: broadcasting, flattening, axes and checked indices."""

import itertools
from collections.abc import Callable, Sequence

from onnxcc import symbolic
from onnxcc.base.dtypes import INT64, INTEGERS, DType
from onnxcc.base.errors import ModelError
from onnxcc.loops.scalar import Scalar, fold, where
from onnxcc.loops.scope import current_scope, holds, once, require, require_equal
from onnxcc.loops.sizes import to_size
from onnxcc.loops.tensor import Index, Shape, Tensor
from onnxcc.symbolic import Dim, equal
from onnxcc.symbolic.proof import prove_not_negative

_CANNOT_BROADCAST = "cannot broadcast a size of {} against {}"


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"names axis {axis} of a tensor that has {rank} axes")
    return axis % rank


def replace(index: Sequence[Dim], axis: int, *values: Dim) -> Index:
    """An index or shape with one entry replaced by any number of others."""
    return (*index[:axis], *values, *index[axis + 1 :])


def flatten_index(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    """The row-major position of an index."""
    position: Dim = 0
    for i, size in zip(index, shape):
        position = position * size + i
    return position


def unflatten_index(position: Dim, shape: Sequence[Dim]) -> Index:
    """The index at a row-major position, which must be in range."""
    if shape and shape[0] == 1:  # so that the next axis needs no remainder
        return (0, *unflatten_index(position, shape[1:]))
    index: list[Dim] = []
    for size in reversed(shape[1:]):
        index.append(position % size if size != 0 else 0)
        position = position // size if size != 0 else 0
    return (position, *reversed(index)) if shape else ()


def _broadcast_sizes(left: Dim, right: Dim) -> Dim:
    left, right = map(current_scope().canonical, (left, right))
    if left in (1, right):
        return right
    joined = symbolic.broadcast(left, right)
    # Bounds alone may give a number, as they give 3 for 2 and 3, and that proves nothing.
    if joined in (left, right) and (not isinstance(joined, int) or {left, right} <= {1, joined}):
        return joined
    may_be_one = [not holds(1 - equal(size, 1)) for size in (left, right)]
    if not any(may_be_one):
        return require_equal(left, right, _CANNOT_BROADCAST)
    fits = symbolic.any_of(equal(left, right), equal(left, 1), equal(right, 1))
    require(fits, _CANNOT_BROADCAST, left, right)
    return joined if all(may_be_one) else right if may_be_one[0] else left


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        size: Dim = 1
        for other in sizes:
            size = _broadcast_sizes(size, other)
        result.append(size)
    return tuple(reversed(result))


def require_broadcastable(shape: Sequence[Dim], target: Sequence[Dim]) -> None:
    """Require that a shape broadcasts to a target without changing it."""
    if len(shape) > len(target):
        raise ModelError(f"cannot broadcast {len(shape)} axes to {len(target)}")
    for size, wanted in zip(reversed(shape), reversed(target)):
        fits = symbolic.any_of(equal(size, wanted), equal(size, 1))
        require(fits, _CANNOT_BROADCAST, size, wanted)


def broadcast_index(index: Sequence[Dim], shape: Sequence[Dim]) -> Index:
    """The index into an operand of `shape` for an index into the broadcast result."""
    sizes = map(current_scope().canonical, shape)
    return tuple(
        i if size != 1 and prove_not_negative(size - 1 - i) else i * (1 - equal(size, 1))
        for i, size in zip(index[len(index) - len(shape) :], sizes)
    )


def elementwise(
    function: Callable[..., Scalar], *inputs: Tensor, dtype: DType | None = None
) -> Tensor:
    """Apply a function to broadcast inputs. The type is the first input's unless it is given."""
    shape = broadcast_shapes(*(x.shape for x in inputs))
    return Tensor(
        shape,
        dtype or inputs[0].dtype,
        lambda i: function(*(x[broadcast_index(i, x.shape)] for x in inputs)),
    )


def _extreme(indices: Tensor, op: str) -> Dim:
    if indices.size == 1:
        return to_size(indices.item(), "index")
    reduced = Tensor((), INT64, lambda _: fold(op, indices.shape, lambda k: indices[k].cast(INT64)))
    return to_size(reduced.item(), "index")


def checked_indices(indices: Tensor, size: Dim, negative: bool = True) -> Callable[[Index], Dim]:
    """Require all indices to address an axis of `size`, and return a function that reads one.

    With `negative`, indices below zero count from the end.
    """
    if indices.dtype not in INTEGERS:
        raise ModelError(f"needs integer indices and gets {indices.dtype}")
    indices.stored()  # the values that are used must be the very ones that were checked

    least, most = (once(_extreme, indices, op) for op in ("min", "max"))
    message = "gets the index {} for an axis of size {}"
    require(least >= (-size if negative else 0), message, least, size)
    require(most < size, message, most, size)

    def read(index: Index) -> Dim:
        value = indices[index].cast(INT64)
        if negative and not symbolic.proved(least >= 0):
            value = where(value < 0, value + size, value)
        return value.index(0, symbolic.bounds(size)[1])

    return read
