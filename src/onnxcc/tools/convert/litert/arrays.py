"""NumPy-style reshaping, slicing and reducing, as LiteRT operators.

Delegates take tensors of at most four axes. Above that, adjacent axes that an operator treats alike
are merged, and the reshapes that this adds cancel against those of neighbouring operators.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from onnxcc.base.dtypes import BOOL, FLOAT32, INT8, INT32, UINT8, Array, DType
from onnxcc.loops.primitives import PRIMITIVES
from onnxcc.tools.convert.litert.network import Node, QParams, Shape, check_size, constant, operator

MAX_RANK = 4
_LARGE_TABLE = 4096
_REDUCERS = {"add": "SUM", "mul": "REDUCE_PROD", "min": "REDUCE_MIN", "max": "REDUCE_MAX"}


def _moved(x: Node, move: Callable[[Array], Array]) -> Node:
    assert x.array is not None
    qparams = x.qparams
    if qparams and (qparams.scale.ndim or qparams.zero.ndim):
        qparams = QParams(*(move(np.broadcast_to(part, x.shape)) for part in qparams))
    return constant(move(x.array), x.dtype, qparams)


def _runs(shape: Shape, kinds: Sequence[Hashable]) -> list[list[int]]:
    """Group the axes to merge: adjacent ones of the same kind, leaving out those of size 1."""
    if len(shape) <= MAX_RANK:
        return [[axis] for axis in range(len(shape))]
    runs: list[list[int]] = []
    for axis in (axis for axis, size in enumerate(shape) if size != 1):
        if runs and kinds[runs[-1][-1]] == kinds[axis]:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs or [[0]]


def _merged(shape: Sequence[int], runs: Sequence[Sequence[int]]) -> list[int]:
    return [math.prod(shape[axis] for axis in run) for run in runs]


def _on_axes(
    x: Node, shape: Sequence[int], touched: Sequence[int], make: Callable[..., Node]
) -> Node:
    """Call `make(x, shape, axes)` with untouched axes merged. `axes` has their old numbers."""
    extent = tuple(2 if axis in touched else size for axis, size in enumerate(x.shape))
    runs = _runs(extent, [axis if axis in touched else None for axis in range(x.rank)])
    small = make(reshape(x, _merged(x.shape, runs)), _merged(shape, runs), [r[0] for r in runs])
    return reshape(small, shape)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    if x.array is not None:
        return _moved(x, lambda array: array.reshape(shape))
    if x.op == "RESHAPE":
        return reshape(x.inputs[0], shape)
    options = {"newShape": shape}
    return Node("RESHAPE", (x, constant(shape)), shape, x.dtype, options, qparams=x.qparams)


def with_rank(x: Node, rank: int) -> Node:
    """Prepend axes of size 1."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def transpose(x: Node, order: Sequence[int]) -> Node:
    if x.array is not None:
        return _moved(x, lambda array: array.transpose(order))
    shape = [x.shape[axis] for axis in order]
    moving = [axis for axis in order if x.shape[axis] != 1]
    if moving == sorted(moving):
        return reshape(x, shape)
    # Axes that stay adjacent move by the same distance, and can be merged.
    distances = {axis: moving.index(axis) - place for place, axis in enumerate(sorted(moving))}
    runs = _runs(x.shape, [distances.get(axis) for axis in range(x.rank)])
    x = reshape(x, _merged(x.shape, runs))
    short = sorted(range(len(runs)), key=lambda run: order.index(runs[run][0]))
    moved = operator("TRANSPOSE", x, constant(short), shape=[x.shape[run] for run in short])
    return reshape(moved, shape)


def sliced(x: Node, ranges: dict[int, range]) -> Node:
    """Slice a range from each of some axes."""
    ranges = {axis: taken for axis, taken in ranges.items() if taken != range(x.shape[axis])}
    if not ranges:
        return x
    shape = [len(ranges.get(axis, range(size))) for axis, size in enumerate(x.shape)]
    if x.array is not None:
        grid = np.ix_(*(ranges.get(axis, range(size)) for axis, size in enumerate(x.shape)))
        return _moved(x, lambda array: array[grid])

    def make(x: Node, shape: list[int], axes: list[int]) -> Node:
        taken = [ranges.get(axis, range(size)) for axis, size in zip(axes, x.shape)]
        ends = [each[-1] + (1 if each.step > 0 else -1) for each in taken]
        bounds = [each.start for each in taken], ends, [each.step for each in taken]
        to_front = sum(1 << axis for axis, end in enumerate(ends) if end < 0)
        return operator("STRIDED_SLICE", x, *map(constant, bounds), shape=shape, endMask=to_front)

    return _on_axes(x, shape, list(ranges), make)


def pad(x: Node, amounts: dict[int, tuple[int, int]], filler: float | None = 0) -> Node:
    """Add elements before and after some axes. A `filler` of None reflects the tensor."""
    amounts = {axis: pair for axis, pair in amounts.items() if any(pair)}
    if not amounts:
        return x
    if x.dtype == BOOL:
        return cast(pad(cast(x, INT32), amounts, filler), BOOL)
    shape = [size + sum(amounts.get(axis, ())) for axis, size in enumerate(x.shape)]

    def make(x: Node, shape: list[int], axes: list[int]) -> Node:
        pairs = constant([amounts.get(axis, (0, 0)) for axis in axes])
        if not filler:
            return operator("MIRROR_PAD" if filler is None else "PAD", x, pairs, shape=shape)
        return operator("PADV2", x, pairs, constant([filler], x.dtype), shape=shape)

    return _on_axes(x, shape, list(amounts), make)


def gather(x: Node, axis: int, positions: Node) -> Node:
    """The slices at a vector of positions, which must be in range."""
    if x.array is not None and (taken := positions.array) is not None:
        return _moved(x, lambda array: array.take(taken, axis))
    if x.array is not None and x.dtype == INT32 and x.size > _LARGE_TABLE:
        for narrow in (INT8, UINT8):  # Keep a quantized embedding table in 8 bits.
            if np.array_equal(x.array.astype(narrow), x.array):
                return cast(gather(cast(x, narrow), axis, positions), INT32)

    def make(x: Node, shape: list[int], axes: list[int]) -> Node:
        return operator("GATHER", x, positions, shape=shape, axis=axes.index(axis))

    return _on_axes(x, (*x.shape[:axis], positions.size, *x.shape[axis + 1 :]), [axis], make)


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    first = parts[0]
    if len(parts) == 1:
        return first
    arrays = [part.array for part in parts if part.array is not None]
    if len(arrays) == len(parts):
        return constant(np.concatenate(arrays, axis), first.dtype)

    def make(_: Node, shape: list[int], axes: list[int]) -> Node:
        at = axes.index(axis)
        pieces = (reshape(p, (*shape[:at], p.shape[axis], *shape[at + 1 :])) for p in parts)
        return operator("CONCATENATION", *pieces, shape=shape, axis=at)

    total = sum(part.shape[axis] for part in parts)
    return _on_axes(first, (*first.shape[:axis], total, *first.shape[axis + 1 :]), [axis], make)


def reduce(primitive: str, x: Node, axes: Sequence[int]) -> Node:
    """Reduce some axes with add, mul, min or max, keeping them with size 1."""
    if not (axes := [axis for axis in axes if x.shape[axis] != 1]):
        return x
    if x.array is not None:
        function: Any = PRIMITIVES[primitive].numpy
        return constant(function.reduce(x.array, tuple(axes), keepdims=True), x.dtype)
    if x.dtype == BOOL:
        return cast(reduce(primitive, cast(x, INT32), axes), BOOL)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    runs = _runs(x.shape, [axis in axes for axis in range(x.rank)])
    x = reshape(x, _merged(x.shape, runs))
    listed = constant([place for place, run in enumerate(runs) if run[0] in axes])
    small = operator(_REDUCERS[primitive], x, listed, shape=_merged(shape, runs), keepDims=True)
    return reshape(small, shape)


def elementwise(op: str, *inputs: Node, dtype: DType | None = None, **options: Any) -> Node:
    """An operator that broadcasts its inputs."""
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    full = [(1,) * (len(shape) - x.rank) + x.shape for x in inputs]
    runs = _runs(shape, [tuple(size == 1 for size in sizes) for sizes in zip(*full)])
    small = (reshape(x, _merged(sizes, runs)) for x, sizes in zip(inputs, full))
    return reshape(operator(op, *small, shape=_merged(shape, runs), dtype=dtype, **options), shape)


def cast(x: Node, dtype: DType) -> Node:
    if x.dtype == dtype:
        return x
    if x.array is not None:
        with np.errstate(all="ignore"):
            return constant(x.array, dtype)
    if x.op == "CAST" and np.can_cast(x.inputs[0].dtype, x.dtype):  # That cast was lossless.
        return cast(x.inputs[0], dtype)
    return elementwise("CAST", x, dtype=dtype)


def broadcast_to(x: Node, shape: Sequence[int]) -> Node:
    """Repeat axes of size 1."""
    shape = tuple(shape)
    if x.shape == shape:
        return x
    check_size(shape)
    if x.array is not None:
        return _moved(x, lambda array: np.broadcast_to(array, shape))
    for axis in (axis for axis in range(x.rank) if x.shape[axis] != shape[axis]):
        if x.dtype == FLOAT32:  # Every delegate has MUL, and few have TILE.
            ones = np.ones([size if a == axis else 1 for a, size in enumerate(shape)])
            x = elementwise("MUL", x, constant(ones, FLOAT32))
        else:
            x = gather(x, axis, constant(np.zeros(shape[axis])))
    return x


def filled(shape: Shape, value: Node) -> Node:
    """Copies of a scalar, made at run time to keep the file small."""
    return Node("FILL", (constant(shape), value), shape, value.dtype, qparams=value.qparams)


def each(function: Callable[[Node], Node], x: Node) -> Node:
    """Apply an elementwise function, with axes merged as needed."""
    return _on_axes(x, x.shape, [], lambda small, *_: function(small))


def rowwise(op: str, x: Node, **options: Any) -> Node:
    """An operator that works along the last axis and keeps the shape."""
    return _on_axes(x, x.shape, [x.rank - 1], lambda x, s, _: operator(op, x, shape=s, **options))
