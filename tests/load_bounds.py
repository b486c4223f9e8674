"""Follows a traced model with NumPy, and finds each load or store whose index is out of range.

The generated C checks no index: it relies on the requirements that the definitions state. So for
any inputs, either a requirement fails or every access is in range.
"""

import numpy as np

from onnxcc import symbolic
from onnxcc.loops import Routine, Tensor
from onnxcc.loops.control import Assign, Branch, Repeat
from onnxcc.loops.evaluate import _Evaluator, _grid
from onnxcc.loops.rewrite import nodes
from onnxcc.loops.routine import For, Store, When
from onnxcc.loops.scalar import from_dim
from onnxcc.loops.scope import Check, Define

_TRIPS = 3  # of a Loop or a Scan that are followed
_MOST_ELEMENTS = 200_000


class NotRun(Exception):
    """A requirement refuses the inputs, or they would take too long to follow."""


def faults(facts, feed):
    """A description of each access that is out of range for these inputs."""
    run = _Run({size: feed[name].shape[axis] for size, (name, axis) in facts.sizes.items()})
    for name, tensor in facts.inputs.items():
        tensor._array = feed[name]
    try:
        with np.errstate(all="ignore"):
            run.follow([*facts.scope.plan, *facts.scope.root.items])
    except NotRun:
        if not run.found:
            raise
    return run.found


class _Place:
    """The iterations of a nest of loops, as grids, of which those in `active` take place."""

    def __init__(self, grids, rank=0, active=True):
        self.grids, self.rank, self.active = grids, rank, active
        self.evaluator, self.seen = _Evaluator(grids, rank), set()

    def dim(self, dim):
        return np.asarray(self.evaluator._dim(dim))

    def where(self, condition):
        return _Place(self.grids, self.rank, self.active & (condition != 0))

    def looping(self, counter, extent):
        if np.size(self.active) * np.max(extent) > 10 * _MOST_ELEMENTS:
            raise NotRun
        grid = _grid(max(int(np.max(extent)), 1), self.rank)
        return _Place({**self.grids, counter: grid}, self.rank + 1, self.active & (grid < extent))

    def knows(self, *values):
        """Whether these are free of a routine's variables and of loops that those control."""
        return not any(
            node.op == "local" or any(_is_unbound(leaf, self.grids) for leaf in value.leaves)
            for value in values
            for node in nodes(value)
        )


def _is_unbound(leaf, grids):
    return isinstance(leaf, symbolic.Symbol) and leaf not in grids


class _Run:
    """What a routine stores is not worked out, and counts as zeros."""

    def __init__(self, sizes):
        self.sizes, self.found = {size: np.array(n) for size, n in sizes.items()}, []

    def number(self, dim):
        return int(_Place(self.sizes).dim(dim))

    def shape(self, tensor):
        shape = tuple(map(self.number, tensor.shape))
        if np.prod(np.maximum(shape, 1), dtype=float) > _MOST_ELEMENTS:
            raise NotRun
        return shape

    def follow(self, items):
        for item in items:
            match item:
                case Tensor(body=body) if body is not None:
                    self.compute(item)
                case Tensor(is_input=False, is_constant=False, static_shape=tuple(shape)):
                    item._array = np.zeros(shape, item.dtype)  # such as a random generator's state
                case Define(size, value):
                    self.sizes[size] = _Place(self.sizes).evaluator.value(value)
                case Check(condition) if not self.number(condition):
                    raise NotRun
                case Routine():
                    for tensor in item.tensors:
                        tensor._array = np.zeros(self.shape(tensor), tensor.dtype)
                    self.statements(item.body, _Place(self.sizes), item.origin)
                case Assign(target, source, row):
                    target._array = np.resize(source.numpy(), self.shape(target))
                    if not self.fits(source.numpy().shape, target._array.shape, row):
                        self.found.append(f"{target.origin} copies {source} into {target}")
                case Branch(condition, arms):
                    self.follow(arms[0 if self.number(condition) else 1].items)
                case Repeat(counter, trips, condition, body, kept):
                    if not (count := _TRIPS if trips is None else self.number(trips)):
                        raise NotRun  # nothing gives the stacks a value
                    for trip in range(min(count, _TRIPS)):
                        self.sizes[counter] = np.array(trip)
                        self.follow(body.items)
                    if kept and count > _TRIPS:
                        raise NotRun  # what the loop grows would be too short for its readers

    def fits(self, source, target, row):
        if row is None:
            return source == target
        count, *rest = source if len(source) == len(target) else (1, *source)
        return tuple(rest) == target[1:] and 0 <= self.number(row) <= target[0] - count

    def compute(self, tensor):
        shape, place = self.shape(tensor), _Place(self.sizes)
        if min(shape, default=0) < 0:
            self.found.append(f"{tensor.origin} gives the shape {shape}")
            raise NotRun
        for counter, size in reversed([*zip(tensor.index, shape)]):
            place = place.looping(getattr(counter, "atom", None), size)
        self.visit(tensor.body, place, tensor.origin)
        values = place.evaluator.value(tensor.body) if all(shape) else 0
        tensor._array = np.broadcast_to(values, shape).astype(tensor.dtype)

    def statements(self, body, place, origin):
        for statement in body:
            self.visit(statement.value, place, origin)
            known = place.knows(statement.value)
            match statement:
                case Store(tensor, index):
                    self.access(tensor, index, place, origin)
                case For(counter, value, inner) if known:
                    extent = place.evaluator.value(value)
                    self.statements(inner, place.looping(counter, extent), origin)
                case When(value, _, inner) if known:
                    self.statements(inner, place.where(place.evaluator.value(value)), origin)

    def visit(self, node, place, origin):
        if node in place.seen or not np.any(place.active):
            return
        place.seen.add(node)
        if node.op in ("guard", "reduce") and not place.knows(node):
            return
        if node.op == "guard":
            taken = place.dim(node.dims[0])
            self.visit(node.args[0], place.where(taken), origin)
            self.visit(node.args[1], place.where(taken == 0), origin)
        elif node.op == "reduce":
            inner = place
            for counter, extent in zip(node.detail.variables, node.dims):
                inner = inner.looping(counter, place.dim(extent))
            self.visit(node.args[0], inner, origin)
        elif node.op == "load":
            self.access(node.detail, node.dims, place, origin)
        for child in node.children[len(node.args) if node.op in ("guard", "reduce") else 0 :]:
            self.visit(child, place, origin)

    def access(self, tensor, index, place, origin):
        for axis, (i, size) in enumerate(zip(index, tensor.numpy().shape)):
            if place.knows(from_dim(i)):
                at = place.dim(i)
                if np.any(place.active & ((at < 0) | (at >= size))):
                    self.found.append(f"{origin} goes outside axis {axis} of {tensor}")
