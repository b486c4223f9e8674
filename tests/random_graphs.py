"""Grows random graphs one node at a time, with onnxruntime as the judge of what is valid.

Every value carries the arrays that onnxruntime gave for it in each of a few runs at different
sizes. A node that onnxruntime rejects in any run is dropped, so the rules that propose nodes need
know little about shapes.
"""

import random
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper
from text_models import session

RUNS = 3
_SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 33)
_MOST_ELEMENTS = 40_000
_TYPES = ("float32",) * 14 + ("int64", "int64", "int32", "float64", "uint8", "int8", "bool")


class Rejected(Exception):
    """The proposed node is invalid in some run, or its result would not make a fair test."""


@dataclass(eq=False)
class Value:
    """An `exact` value involves no rounding, so that steps and ties must fall alike everywhere."""

    name: str
    arrays: list
    exact: bool = True

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def sizes(self):
        """For each axis, its size in each run."""
        return list(zip(*(array.shape for array in self.arrays)))

    def fixed(self, axis):
        """The size of an axis that is the same in every run."""
        if not -self.rank <= axis < self.rank or len(set(self.sizes[axis])) > 1:
            raise Rejected
        return self.sizes[axis][0]

    def declared(self, shape=None):
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        return helper.make_tensor_value_info(self.name, kind, shape)


class Graph:
    """Names start with `g` and the seed, so that graphs can share one model."""

    def __init__(self, seed, opset):
        self.seed, self.opset = seed, opset
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.constants, self.inputs, self.pool, self.outputs = [], [], {}, [], []
        self.values = {}
        self._empty = self.chance(0.3)

    def chance(self, share):
        return self.random.random() < share

    def pick(self, *choices):
        return self.random.choice(choices)

    def between(self, low, high):
        return self.random.randint(low, high)

    def several(self, count, low, high):
        return [self.between(low, high) for _ in range(count)]

    def axis(self, rank):
        if not rank:
            raise Rejected
        return self.between(-rank if self.opset >= 11 else 0, rank - 1)

    def axes(self, rank):
        if not rank:
            raise Rejected
        chosen = self.random.sample(range(rank), self.between(1, rank))
        return [axis - rank * (self.opset >= 11 and self.chance(0.3)) for axis in chosen]

    def size(self):
        """A size for each run: all the same, or at random, with the last perhaps empty."""
        if self.chance(0.45):
            return (self.pick(*_SIZES),) * RUNS
        sizes = [self.pick(*_SIZES) for _ in range(RUNS)]
        return (*sizes[:-1], 0) if self._empty and self.chance(0.4) else tuple(sizes)

    def data(self, shape, dtype, low=-8, high=8):
        """Quarters or small integers, which add and multiply exactly."""
        if np.prod(shape) > _MOST_ELEMENTS:
            raise Rejected
        kind = np.dtype(dtype).kind
        whole = self.numbers.integers(0 if kind in "ub" else low, np.add(high, 1), shape)
        return np.asarray(whole / 4 if kind == "f" else whole % 2 if kind == "b" else whole, dtype)

    def value(self, arrays, exact=True):
        value = Value(f"g{self.seed}_{len(self.values)}", arrays, exact)
        self.values[value.name] = value
        return value

    def given(self, arrays):
        """An input. Sizes that vary are symbols, and so are a few that do not."""
        value = self.value(arrays)
        shape = [
            sizes[0] if len(set(sizes)) == 1 and sizes[0] and self.chance(0.9) else f"n{axis}"
            for axis, sizes in enumerate(value.sizes)
        ]
        self.inputs[value] = value.declared(shape)
        return value

    def input(self, sizes, dtype, **limits):
        shapes = [[size[run] for size in sizes] for run in range(RUNS)]
        return self.given([self.data(shape, dtype, **limits) for shape in shapes])

    def constant(self, array):
        value = self.value([np.asarray(array)] * RUNS)
        self.constants.append(numpy_helper.from_array(value.arrays[0], value.name))
        return value

    def weights(self, shape, dtype, **limits):
        return self.constant(self.data(shape, dtype, **limits))

    def partner(self, x, dtype=None, **limits):
        """Something that broadcasts with a value: an earlier one, a constant or a new input."""
        dtype = dtype or x.dtype
        if not limits and self.chance(0.4):
            return self.pick(*[v for v in self.pool if v.dtype == dtype] or [x])
        sizes = x.sizes[self.pick(0, self.between(0, x.rank)) :]
        if self.chance(0.5):
            shape = [size[0] if len(set(size)) == 1 else 1 for size in sizes]
            return self.weights(shape, dtype, **limits)

        def varied(size):
            other = self.size() if set(size) == {1} else size
            return self.pick(other, other, (1,) * RUNS, tuple(self.pick(n, 1) for n in size))

        return self.input([varied(size) for size in sizes], dtype, **limits)

    def add(self, op, *inputs, outputs=1, rounds=False, **arguments):
        """Each keyword becomes an attribute or an input, whichever this opset has."""
        try:
            schema = onnx.defs.get_schema(op, self.opset)
        except onnx.defs.SchemaError:
            raise Rejected from None
        inputs, slots = list(inputs), [slot.name for slot in schema.inputs]
        arguments = {name: value for name, value in arguments.items() if value is not None}
        for name in [name for name in arguments if name not in schema.attributes]:
            if name not in slots:
                raise Rejected
            inputs += [None] * (slots.index(name) + 1 - len(inputs))
            inputs[slots.index(name)] = arguments.pop(name)
        if any(isinstance(value, Value | list) and _unfit(value) for value in arguments.values()):
            raise Rejected
        inputs = [x if x is None or isinstance(x, Value) else self.constant(x) for x in inputs]
        results = [self.value([]) for _ in range(outputs)]
        names = [x.name if x else "" for x in inputs]
        node = helper.make_node(op, names, [y.name for y in results], results[0].name, **arguments)
        self._evaluate(node, results, rounds)
        self.nodes.append(node)
        return results if outputs > 1 else results[0]

    def _evaluate(self, node, results, rounds):
        used = [self.values[name] for name in dict.fromkeys(needs([node]))]
        untyped = [onnx.ValueInfoProto(name=y.name) for y in results]
        body = helper.make_graph([node], "node", [x.declared() for x in used], untyped)
        try:
            engine = session(model_of(body, self.opset))
            runs = [engine.run(None, {x.name: x.arrays[k] for x in used}) for k in range(RUNS)]
        except Exception as error:
            if type(error).__module__.startswith("onnxruntime"):
                raise Rejected from None
            raise
        for y, arrays in zip(results, zip(*runs)):
            y.arrays = list(arrays)
            numbers = np.concatenate([array.ravel() for array in arrays]).astype(np.float64)
            sane = numbers.size < 3 * _MOST_ELEMENTS and (np.abs(numbers) < 2**14).all()
            if not sane or len({array.ndim for array in arrays}) > 1 or y.rank > 6:
                raise Rejected
            y.exact = not rounds and all(x.exact for x in used) and not (numbers * 256 % 1).any()

    def grow(self, rules, x, steps):
        """Apply rules, mostly each to the result of the last. Gives the last result."""
        for _ in range(8 * steps):
            source = x if self.chance(0.8) else self.pick(*self.pool)
            try:
                result = self.pick(*rules)(self, source)
            except Rejected:
                continue
            self.pool += result if isinstance(result, list) else [result]
            x = self.pick(*result) if isinstance(result, list) else result
            if not (steps := steps - 1):
                break
        return x

    def start(self):
        rank = self.pick(1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5)
        while not self.pool:
            sizes = [self.size() for _ in range(rank)]
            if rank > 2 and self.chance(0.7):  # a small batch and fixed channels, as networks have
                sizes[:2] = [tuple(min(n, 2) for n in sizes[0]), (self.pick(*_SIZES),) * RUNS]
            if np.prod(sizes, axis=0).max() < _MOST_ELEMENTS / 8:
                self.pool.append(self.input(sizes, self.pick(*_TYPES)))
        return self.pool[0]

    def finish(self):
        """Make outputs of what nothing reads and of a few others, and drop what is dead."""
        read = set(needs(self.nodes, internal=True))
        self.outputs = [v for v in self.pool if v.name not in read or self.chance(0.1)]
        self.outputs = self.outputs or self.pool[-1:]
        live, nodes = {value.name for value in self.outputs}, []
        for node in reversed(self.nodes):
            if live.intersection(node.output):
                live.update(needs([node]))
                nodes.insert(0, node)
        self.nodes = nodes
        self.constants = [tensor for tensor in self.constants if tensor.name in live]
        self.inputs = {value: info for value, info in self.inputs.items() if value.name in live}


def _unfit(attribute):
    return isinstance(attribute, Value) or not attribute


def needs(nodes, internal=False):
    """The names that nodes and their subgraphs read, from elsewhere unless `internal`."""
    made = {""} if internal else {"", *(name for node in nodes for name in node.output)}
    for node in nodes:
        yield from (name for name in node.input if name not in made)
        for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            own = made | {value.name for value in graph.input}
            yield from (name for name in needs(graph.node) if name not in own)


def model_of(graph, opset):
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def packed(graphs):
    """One model that holds several independent graphs, which saves most of the cost of a build."""
    body = helper.make_graph(
        [node for graph in graphs for node in graph.nodes],
        "random",
        [info for graph in graphs for info in graph.inputs.values()],
        [value.declared() for graph in graphs for value in graph.outputs],
        [tensor for graph in graphs for tensor in graph.constants],
    )
    return model_of(body, graphs[0].opset)
