"""Leaves the batch free, although a network is translated with fixed shapes.

The model is translated for three batch sizes. If the three networks have the same operators, then
what differs between them is a function of the batch: a shape gets -1 in the file, and a constant is
computed from the input's shape. Two sizes give that function, and the third confirms it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from onnxcc import symbolic
from onnxcc.base.dtypes import FLOAT32, INT32, INT64, Array
from onnxcc.base.errors import UnsupportedError, quote
from onnxcc.base.limits import MAX_SIZE
from onnxcc.frontend.graph import Prepared
from onnxcc.frontend.infer import Facts, solving
from onnxcc.loops import Tensor
from onnxcc.loops.control import Branch, Repeat, items_of
from onnxcc.loops.rewrite import nodes
from onnxcc.loops.scope import Define, Size
from onnxcc.symbolic import Apply, Atom, Dim, Expr, Symbol
from onnxcc.tools.convert.litert import arrays, subgraphs
from onnxcc.tools.convert.litert.arithmetic import apply
from onnxcc.tools.convert.litert.network import Network, Node, constant, operator

_PRIMES = (3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47)
_PROBES = (*range(1, 9), 97, 1000, 4099)  # batch sizes at which the model's own sizes are tried

type Twins = tuple[Node, ...]
"""The same node in each of the networks."""


class NotFree(UnsupportedError):
    """The free sizes cannot stay free. The text says why."""


def batch_sizes(facts: Facts, prepared: Prepared, capacities: Mapping[Size, int]) -> list[int]:
    """The least size, and three to translate for. The model must treat all sizes alike."""
    free = {
        size: at for size, at in facts.sizes.items() if facts.inputs[at[0]].static_shape is None
    }
    ranges = [prepared.bounds.get(at, (0, None)) for at in free.values()]
    low, high = max(1, *(low for low, _ in ranges)), min(high or np.inf for _, high in ranges)
    tensors = [
        x for x in (*facts.inputs.values(), *items_of(facts.scope.root)) if isinstance(x, Tensor)
    ]
    fixed = {dim for tensor in tensors for dim in tensor.shape if isinstance(dim, int) and dim}
    candidates = [n for n in (*_PRIMES, *range(max(low, 2), low + 4)) if low <= n <= high]
    # A size that occurs in the model could be mistaken for the batch.
    chosen = sorted(dict.fromkeys(candidates), key=lambda n: (n not in _PRIMES, n in fixed))[:3]
    _require_one_size(facts, prepared, list(free.values()))
    if len(chosen) < 3:
        raise NotFree("its range is too short")
    probes = sorted({n for n in (*_PROBES, *chosen, low) if low <= n <= high})
    solved = [solving.exactly(facts, dict.fromkeys(free.values(), n)) for n in probes]
    for n, sizes in zip(probes, solved):
        if sizes.failed:
            raise NotFree(f"{sizes.failed.origin} does not take a size of {n}")
    for dim, origin in {dim: origin for origin, dim in _size_formulas(facts)}.items():
        values = [sizes.known(dim) for sizes in solved]
        if None not in values and _polynomial(np.array(values), probes) is None:
            raise NotFree(f"{origin} does not treat every size alike")
    for dim, origin in {dim: x.origin for x in tensors for dim in x.shape}.items():
        padded = [_padded_size(dim, sizes, capacities) for sizes in solved]
        if min(padded) == 0 < max(padded):  # LiteRT mishandles empty tensors.
            raise NotFree(f"{origin} gives an empty tensor at a size of {probes[padded.index(0)]}")
        if max(padded) < MAX_SIZE and _polynomial(np.array(padded), probes) is None:
            raise NotFree(f"{origin} does not treat every size alike")
    return [low, *chosen]


def _padded_size(dim: Dim, sizes: solving.Sizes, capacities: Mapping[Size, int]) -> float:
    """A size, or its bound if it depends on data."""

    def bounded(leaf: Atom) -> Dim:
        if not isinstance(leaf, Size) or leaf.limit is None:
            return leaf.expr
        limit = _padded_size(leaf.limit, sizes, capacities)
        high = int(min(leaf.high, limit, capacities.get(leaf, MAX_SIZE)))
        return Symbol(leaf.name, min(leaf.low, high), high).expr

    return symbolic.bounds(symbolic.substitute(dim, sizes.values, bounded))[1]


def _require_one_size(facts: Facts, prepared: Prepared, axes: Sequence[tuple[str, int]]) -> None:
    """The free axes must be of one size, by their names or by what the model requires."""
    shapes = {value.name: value.shape for value in prepared.model.graph.inputs}
    names = [getattr((shapes[name] or ())[axis], "value", None) for name, axis in axes]
    for axis, name in zip(axes[1:], names[1:]):
        alike = [at for at, other in zip(axes, names) if at == axis or (name and other == name)]
        if axes[0] not in alike:
            apart = solving.exactly(facts, dict.fromkeys(axes, 5) | dict.fromkeys(alike, 7))
            if not apart.failed:
                raise NotFree("they are independent")


def _size_formulas(facts: Facts) -> Iterator[tuple[object, Dim]]:
    """The parts of the model's sizes and indices that might not be polynomials."""
    for item in (*facts.scope.plan, *items_of(facts.scope.root)):
        if isinstance(item, Define):
            yield f"size {quote(item.size.name)}", item.size.expr
        elif isinstance(item, Branch | Repeat):
            dim = item.condition if isinstance(item, Branch) else item.trips
            yield from (("a branch or a loop", atom.expr) for atom in _operations(dim))
        elif isinstance(item, Tensor):
            atoms = [atom for dim in item.shape for atom in _operations(dim)]
            for node in nodes(item.body) if item.body is not None else ():
                found = (atom for dim in node.dims for atom in _operations(dim))
                # A broadcast tests for a size of 1, at which its index is 0 in any case.
                atoms += (atom for atom in found if (node.op, atom.op) != ("load", "zero"))
            yield from ((item.origin, atom.expr) for atom in atoms)


def _operations(dim: Dim | None) -> Iterator[Apply]:
    for atom in dim.atoms() if isinstance(dim, Expr) else ():
        if isinstance(atom, Apply):
            yield atom
            yield from (inner for arg in atom.args for inner in _operations(arg))


def _polynomial(values: Array, sizes: Sequence[float]) -> tuple[Array, Array, int] | None:
    """(a, b, k) such that `values[i]` is `a + b * sizes[i] ** k`, with whole a and b."""
    if not np.isfinite(values).all() or (values != np.rint(values)).any():
        return None
    whole = values.astype(INT64)
    for power in (1, 2):
        x = np.array(sizes, INT64).reshape(-1, *[1] * (values.ndim - 1)) ** power
        slope = (whole[1] - whole[0]) // (x[1] - x[0])
        start = whole[0] - slope * x[0]
        if (start + slope * x == whole).all():
            return np.asarray(start), np.asarray(slope), power
    return None


def generalized(networks: Sequence[Network], sizes: Sequence[int], least: int) -> Network:
    """The network for any batch, from those for some `sizes`. Its shapes are those at `least`."""
    return _Merger(networks, sizes, least, None).network()


class _Merger:
    """Merges one graph. A subgraph gets the batch size as a last input, `given`."""

    def __init__(
        self, networks: Sequence[Network], sizes: Sequence[int], least: int, given: Node | None
    ) -> None:
        self._networks, self._sizes, self._least, self._given = networks, sizes, least, given
        self._done: dict[Twins, Node] = {}

    def network(self) -> Network:
        first = self._networks[0]
        _require(len({(len(x.inputs), len(x.ends)) for x in self._networks}) == 1, first.ends[0])
        inputs = map(self._merged, zip(*(x.inputs.values() for x in self._networks)))
        self._inputs = dict(zip(first.inputs, inputs))
        ends = [self._merged(twins) for twins in zip(*(x.ends for x in self._networks))]
        count = len(first.assertions)
        return Network(self._inputs, dict(zip(first.outputs, ends[count:])), ends[:count])

    @cached_property
    def _batch(self) -> Node:
        if self._given:
            return self._given
        x = next(node for node in self._inputs.values() if node.varying)
        shape = operator("SHAPE", x, shape=[x.rank], dtype=INT32, outType="INT32")
        return arrays.reshape(arrays.sliced(shape, {0: range(x.varying[0], x.varying[0] + 1)}), ())

    def _merged(self, root: Twins) -> Node:
        pending = [root]
        while pending:
            twins = pending[-1]
            _require(len({(x.op, x.dtype, x.rank, len(x.inputs)) for x in twins}) == 1, twins[0])
            sources = list(zip(*(x.inputs for x in twins)))
            if missing := [x for x in sources if x not in self._done and x[0].array is None]:
                pending += missing
            elif pending.pop() not in self._done:
                self._done[twins] = self._operator(twins, sources)
        return self._done[root]

    def _shaped(self, twins: Twins) -> Node:
        """The first twin, with the axes marked on which they differ."""
        first, sizes = twins[0], np.array([x.shape for x in twins]).reshape(len(twins), -1)
        if not (varying := np.flatnonzero((sizes != sizes[0]).any(0)).tolist()):
            return first
        formula = _polynomial(sizes, self._sizes)
        _require(formula is not None, first)
        assert formula
        shape = np.maximum(formula[0] + formula[1] * self._least ** formula[2], 1)
        return replace(
            first, shape=tuple(shape.tolist()), varying=tuple(sorted({*varying, *first.varying}))
        )

    def _operator(self, twins: Twins, sources: Sequence[Twins]) -> Node:
        first = self._shaped(twins)
        if first.array is not None:
            return self._constant(twins)
        if first.op == "INPUT":
            return first
        options = [{k: v for k, v in x.options.items() if k != "newShape"} for x in twins]
        _require(all(each == options[0] for each in options), first)
        fixed, changed = self._fixed_operands(twins, sources)
        inputs = [fixed.get(k) or self._merged(source) for k, source in enumerate(sources)]
        others = tuple(map(self._shaped, zip(*(x.others for x in twins))))
        merged = replace(
            first, inputs=tuple(inputs), options=first.options | changed, others=others
        )
        return self._with_subgraphs(merged, twins) if first.graphs else merged

    def _fixed_operands(
        self, twins: Twins, sources: Sequence[Twins]
    ) -> tuple[dict[int, Node], dict[str, object]]:
        """Constants and options that stand for "all of the batch", which delegates prefer."""
        first, shapes = twins[0], np.array([x.shape for x in twins]).reshape(len(twins), -1)
        differs = (shapes != shapes[0]).any(0)
        if first.op == "RESHAPE" and differs.sum() == 1:
            shape = np.where(differs, -1, shapes[0])
            return {1: constant(shape)}, {"newShape": tuple(shape.tolist())}
        if first.op == "STRIDED_SLICE":
            ends, sizes = ([x.array for x in sources[2]], [x.shape for x in sources[0]])
            to_end = (np.array(ends) == sizes).all(0) & (np.array(ends) != ends[0]).any(0)
            mask = first.options["endMask"] | sum(1 << int(a) for a in np.flatnonzero(to_end))
            cleared = tuple(constant(np.where(to_end, 0, np.asarray(each))) for each in ends)
            return {2: self._constant(cleared)}, {"endMask": mask}
        return {}, {}

    def _with_subgraphs(self, node: Node, twins: Twins) -> Node:
        """An IF or a WHILE, which also passes the batch size to its subgraphs."""
        graphs = []
        for number, networks in enumerate(zip(*(x.graphs for x in twins))):
            batch = subgraphs.parameter(self._batch)
            graph = _Merger(networks, self._sizes, self._least, batch).network()
            graph.inputs["batch"] = batch
            if node.op == "WHILE" and number == 1:  # The body gives all of the state.
                graph.outputs["batch"] = batch
            graphs.append(graph)
        others = (*node.others, *[subgraphs.parameter(self._batch)] * (node.op == "WHILE"))
        return replace(
            node, inputs=(*node.inputs, self._batch), graphs=tuple(graphs), others=others
        )

    def _constant(self, twins: Twins) -> Node:
        first, values = twins[0], [np.asarray(x.array) for x in twins]
        if any(x.shape != first.shape for x in twins):
            return self._repeated(twins, values)
        if all(x is values[0] or np.array_equal(x, values[0], equal_nan=True) for x in values):
            return first
        _require(not first.qparams, first)
        stacked = np.array(values)
        if formula := _polynomial(stacked, self._sizes):
            start, slope, power = formula
            size = arrays.cast(self._batch, INT64 if first.dtype == INT64 else INT32)
            size = size if power == 1 else apply("mul", size, size)
            terms = apply("mul", arrays.with_rank(size, first.rank), constant(slope, size.dtype))
            return arrays.cast(apply("add", terms, constant(start, size.dtype)), first.dtype)
        products = np.array([x * n for x, n in zip(values, self._sizes)])  # as for a mean
        _require(first.dtype == FLOAT32 and np.allclose(products, products[0], 1e-6, 0), first)
        return arrays.elementwise(
            "DIV", constant(products[0], FLOAT32), arrays.cast(self._batch, FLOAT32)
        )

    def _repeated(self, twins: Twins, values: Sequence[Array]) -> Node:
        """A constant that grows with the batch: a pattern that is repeated, or is counted up."""
        like = self._shaped(twins)
        _require(len(like.varying) == 1, like)
        (axis,) = like.varying
        before = int(np.prod(like.shape[:axis]))
        lengths = [x.shape[axis] for x in twins]
        each = lengths[0] // self._sizes[0]
        views = [(before, lengths), (before, self._sizes), (before * each, self._sizes)]
        for outer, counts in views:
            if not outer or any(x.size % (outer * n) or n < 2 for x, n in zip(values, counts)):
                continue
            cubes = [x.reshape(outer, n, -1) for x, n in zip(values, counts)]
            if len({x.shape[2] for x in cubes}) == 1 and (cube := self._counted(twins, cubes)):
                shape = [-1 if a == axis else n for a, n in enumerate(like.shape)]
                inputs = cube, constant(shape)
                return replace(
                    like, op="RESHAPE", inputs=inputs, array=None, options={"newShape": shape}
                )
        raise _differs(like)

    def _counted(self, twins: Twins, cubes: Sequence[Array]) -> Node | None:
        """Arrays of three axes, if they change by even steps along the middle one."""
        first, starts = twins[0], [x[:, :1] for x in cubes]
        count = self._constant(tuple(constant(x.shape[1]) for x in cubes))
        positions = operator("RANGE", constant(0), count, constant(1), shape=[1])
        start = self._constant(tuple(constant(x, first.dtype, first.qparams) for x in starts))
        if all((x == x[:, :1]).all() for x in cubes):
            zeros = arrays.elementwise("MUL", positions, constant(0))
            copies = operator("GATHER", start, zeros, shape=start.shape, axis=1)
            return replace(copies, qparams=first.qparams)
        steps = [x[:, 1:2] - x[:, :1] for x in cubes] if first.dtype.kind != "b" else []
        if (
            first.qparams
            or not steps
            or any((np.diff(x, axis=1) != d).any() for x, d in zip(cubes, steps))
        ):
            return None
        step = self._constant(tuple(constant(x, first.dtype) for x in steps))
        column = operator(
            "RESHAPE", positions, constant([1, -1, 1]), shape=(1, 1, 1), newShape=(1, -1, 1)
        )
        return arrays.elementwise(
            "ADD", arrays.elementwise("MUL", arrays.cast(column, first.dtype), step), start
        )


def _differs(node: Node) -> NotFree:
    return NotFree(
        f"{quote(node.name) if node.name else 'the model'} needs other operators for each size"
    )


def _require(condition: bool, node: Node) -> None:
    if not condition:
        raise _differs(node)
