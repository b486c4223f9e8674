"""What a rewrite may rely on: the types, sizes and values that hold for every valid input.

The compiler stops at the first node that it cannot trace, and may guess a rank and check it when
the model runs. A rewritten file checks nothing, so here such a node only leaves its results unknown.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from onnxcc import limits
from onnxcc.dtypes import SUPPORTED, Array, DType
from onnxcc.errors import Error, ModelError, UnsupportedError
from onnxcc.graph import Prepared
from onnxcc.infer.tracer import Tracer, subgraphs
from onnxcc.loops import Scalar, Shape, Tensor, holds
from onnxcc.loops.scalar import as_dim, from_dim
from onnxcc.loops.scope import Check, Scope
from onnxcc.ops import Registry
from onnxcc.symbolic import Dim

# The two assumptions that are kept. Where one fails, the original gives nonsense as well.
_HARMLESS = ("a size in its shape is zero", "exact as a float")
_RANDOM = ("Random", "Bernoulli", "Multinomial")


def is_random(node: ir.Node) -> bool:
    """Whether two runs of a node on the same inputs may differ."""
    training = node.op_type == "Dropout" and len(node.inputs) > 2 and node.inputs[2] is not None
    inner = (each for graph in subgraphs(node) for each in graph)
    return training or node.op_type.startswith(_RANDOM) or any(map(is_random, inner))


class _Certain(Scope):
    """A scope that learns nothing from an assumption, and refuses those that decide a rank."""

    def check(self, check: Check) -> None:
        if check.choice is None:
            super().check(check)
        elif not any(phrase in check.message for phrase in _HARMLESS):
            raise UnsupportedError("has a rank that only a run can tell")


class Knowledge:
    """Facts by graph value. Each query gives None for what is not known."""

    def __init__(self, prepared: Prepared, registry: Registry) -> None:
        self.scope = _Certain()
        self._tracer = Tracer(registry, prepared.model.opset_imports)
        self._values = self._tracer.values
        with self.scope.active():
            for value in prepared.model.graph.inputs:
                self._declare(value, prepared)
            self._trace(prepared.model.graph, certain=True)

    def _declare(self, value: ir.Value, prepared: Prepared) -> None:
        if value.shape is None or value.dtype is None or value.dtype.numpy() not in SUPPORTED:
            return
        shape: list[Dim] = []
        for axis, dim in enumerate(value.shape):
            if isinstance(dim, int):
                shape.append(dim)
                continue
            low, high = prepared.bounds.get((str(value.name), axis), (0, None))
            name, limit = dim.value or f"{value.name}_{axis}", high or limits.MAX_SIZE
            size = self.scope.size(name, name, early=True, low=low, limit=limit, nominal=128)
            shape.append(size.expr)
        tensor = self._values[value] = Tensor(shape, value.dtype.numpy())
        tensor.is_input = True

    def _trace(self, graph: ir.Graph, certain: bool) -> None:
        """`certain` says that the graph always runs, so that a contradiction in it is a fault."""
        for node in graph:
            if all(v is None or v in self._values or v.is_initializer() for v in node.inputs):
                self._trace_node(node, certain)
            for inner in subgraphs(node):
                # What the definition left behind may be true of one trip of a loop alone.
                self._forget(inner)
                with self.scope.nested():
                    self._trace(inner, certain=False)

    def _trace_node(self, node: ir.Node, certain: bool) -> None:
        captured = (v for graph in subgraphs(node) for v in captures(graph))
        if not all(value in self._values or value.is_initializer() for value in captured):
            return
        try:
            self._tracer.trace(node)
        except Error as error:
            if certain and isinstance(error, ModelError):
                raise
            return
        if is_random(node):
            for value in node.outputs:
                if isinstance(tensor := self._values.get(value), Tensor):
                    self._values[value] = Tensor(tensor.shape, tensor.dtype)

    def _forget(self, graph: ir.Graph) -> None:
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            self._values.pop(value, None)

    @contextmanager
    def active(self) -> Iterator[None]:
        """The context in which to ask. What is required within it teaches nothing."""
        with self.scope.active(), self.scope.nested():
            yield

    def tensor(self, value: ir.Value | None) -> Tensor | None:
        """The lazy tensor that a value stands for."""
        if value is None or not (value in self._values or value.is_initializer()):
            return None
        try:
            found = self._tracer.value(value)
        except UnsupportedError:  # a constant of a type that the compiler lacks
            return None
        return found if isinstance(found, Tensor) else None

    def inherit(self, new: ir.Value, old: ir.Value) -> None:
        """Record that a value equals one that it replaces."""
        if old in self._values and not new.is_initializer():
            self._values.setdefault(new, self._values[old])

    def shape(self, value: ir.Value | None) -> Shape | None:
        tensor = self.tensor(value)
        return None if tensor is None else tensor.shape

    def dtype(self, value: ir.Value | None) -> DType | None:
        tensor = self.tensor(value)
        return None if tensor is None else tensor.dtype

    def stored(self, value: ir.Value | None) -> Array | None:
        """The contents of an initializer."""
        tensor = self.tensor(value) if value is not None and value.is_initializer() else None
        return None if tensor is None else tensor.numpy()

    def elements(self, value: ir.Value | None) -> tuple[Scalar, ...] | None:
        """The elements of a small tensor that follows from sizes alone."""
        tensor = self.tensor(value)
        if tensor is None or tensor.static_shape is None or tensor.nominal_size > 64:
            return None
        if not tensor.is_constant and (tensor.body is None or tensor.sources):
            return None
        return tuple(
            from_dim(self.scope.canonical(item.dims[0]), item.dtype) if item.op == "index" else item
            for item in tensor.items()
        )

    def sizes(self, value: ir.Value | None) -> list[Dim] | None:
        """The elements of a small integer tensor, as expressions."""
        elements = self.elements(value)
        dims = [dim for item in elements or () if (dim := as_dim(item)) is not None]
        return dims if elements is not None and len(dims) == len(elements) else None

    def integers(self, value: ir.Value | None) -> list[int] | None:
        """The elements of a small constant integer tensor."""
        sizes = self.sizes(value)
        numbers = [size for size in sizes or () if isinstance(size, int)]
        return numbers if sizes is not None and len(numbers) == len(sizes) else None

    def argument(self, node: ir.Node, name: str, position: int) -> list[int] | None:
        """Integers that are an attribute in early opsets and an input in later ones."""
        if name in node.attributes:
            return list(node.attributes[name].as_ints())
        return self.integers(node.inputs[position]) if position < len(node.inputs) else None

    def proves(self, condition: Dim) -> bool:
        return holds(condition)


def captures(graph: ir.Graph) -> Iterator[ir.Value]:
    """The values that a subgraph reads from the graphs around it."""
    inside = {graph, *graph.subgraphs()}
    for node in graph.all_nodes():
        yield from (v for v in node.inputs if v is not None and v.graph not in inside)
