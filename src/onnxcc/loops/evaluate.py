"""Constant folding: evaluates a scalar expression for every index at once, with NumPy."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxcc import symbolic
from onnxcc.base.dtypes import Array, computed_as
from onnxcc.loops.primitives import PRIMITIVES
from onnxcc.loops.scalar import Opaque, Scalar, convert, identity_of
from onnxcc.symbolic import Atom, Dim, Expr


def evaluate(body: Scalar, index: Sequence[Dim], shape: Sequence[int]) -> Array:
    """The array whose element at `index`, a tuple of loop variables, is `body`."""
    if 0 in shape:
        return np.zeros(shape, body.dtype)
    grids = {
        counter.atom: _grid(size, len(shape) - 1 - axis)
        for axis, (counter, size) in enumerate(zip(index, shape))
        if isinstance(counter, Expr) and counter.atom
    }
    with np.errstate(all="ignore"):
        values = _Evaluator(grids, len(shape)).value(body)
        return np.broadcast_to(np.asarray(values).astype(body.dtype, copy=False), shape)


def _grid(size: int, trailing: int) -> Array:
    return np.arange(size).reshape(size, *[1] * trailing)


def _gather(array: Array, grids: list[Array]) -> Any:
    """`array[grids]`, avoiding NumPy's slow advanced indexing where possible.

    That is where each index depends on at most one loop variable, which its grid's rank identifies.
    """
    shape = np.broadcast_shapes(*(grid.shape for grid in grids))
    moving = [grid for grid in grids if grid.size > 1]
    if not moving or any(grid.size != len(grid) for grid in moving):
        return array[tuple(grids)]
    counters = [counter for counter, _ in itertools.groupby(grid.ndim for grid in moving)]
    if len(set(counters)) < len(counters):
        return array[tuple(grids)]
    view = array[tuple(slice(None) if grid.size > 1 else int(grid.flat[0]) for grid in grids)]
    if len(counters) < len(moving) and not view.flags.c_contiguous:
        return array[tuple(grids)]
    positions = []
    for axis, counter in enumerate(counters):
        # Adjacent axes that follow one counter, as after a Reshape, are merged.
        indices = [grid.ravel() for grid in moving if grid.ndim == counter]
        end = axis + len(indices)
        positions.append(np.ravel_multi_index(indices, view.shape[axis:end]))
        view = view.reshape(*view.shape[:axis], -1, *view.shape[end:])
    # The axes that shrink come first, so that no intermediate array is larger than need be.
    for axis in np.argsort([len(taken) / size for taken, size in zip(positions, view.shape)]):
        if not np.array_equal(positions[axis], np.arange(view.shape[axis])):
            view = view.take(positions[axis], axis)
    return view.transpose(np.argsort(counters)[::-1].tolist()).reshape(shape)


class _Evaluator:
    def __init__(self, grids: Mapping[Atom, Array], rank: int) -> None:
        self._grids, self._rank = grids, rank
        self._done: dict[Scalar, Any] = {}

    def value(self, node: Scalar) -> Any:
        if node not in self._done:
            self._done[node] = np.asarray(self._compute(node), computed_as(node.dtype))
        return self._done[node]

    def _dim(self, dim: Dim) -> Any:
        return symbolic.evaluate(dim, self._leaf)

    def _leaf(self, atom: Atom) -> Any:
        if isinstance(atom, Opaque):
            return self.value(atom.value).astype(np.int64)
        return self._grids[atom]

    def _compute(self, node: Scalar) -> Any:
        match node.op:
            case "const":
                return node.detail
            case "index":
                return np.asarray(self._dim(node.dims[0])).astype(node.dtype)
            case "load":
                return self._load(node.detail.numpy(), node.dims)
            case "reduce":
                return self._reduce(node)
        args = [self.value(arg) for arg in node.args]
        match node.op:
            case "cast":
                return convert(args[0], node.dtype)
            case "bitcast":
                return args[0].astype(node.args[0].dtype).view(node.dtype)
            case "select":
                return np.where(*args)
            case "guard":
                return np.where(self._dim(node.dims[0]), *args)
        return PRIMITIVES[node.op].numpy(*args)

    def _load(self, array: Array, index: tuple[Dim, ...]) -> Any:
        if array.size == 0:
            return 0
        # An index that is out of range belongs to the arm of a guard that is not taken.
        return _gather(array, [np.clip(self._dim(i), 0, n - 1) for i, n in zip(index, array.shape)])

    def _reduce(self, node: Scalar) -> Any:
        op, variables = node.detail
        extents = [self._dim(extent) for extent in node.dims]
        grids = {
            variable: _grid(max(int(np.max(extent)), 1), self._rank + depth)
            for depth, (variable, extent) in enumerate(zip(variables, extents))
        }
        values = _Evaluator({**self._grids, **grids}, self._rank + len(grids)).value(node.args[0])
        identity = self.value(identity_of(op, node.dtype))
        for grid, extent in zip(grids.values(), extents):
            values = np.where(grid < extent, values, identity)
        ufunc: Any = PRIMITIVES[op].numpy
        first = values.ndim - self._rank - len(grids)
        axes = tuple(range(first, first + len(grids)))
        return ufunc.reduce(values, axes, dtype=values.dtype)
