"""Static analysis for rewrites: the types, sizes and values that hold for every valid input.

It uses the compiler's tracer. The compiler stops at a node that it cannot trace, and may guess a
rank and check the guess at run time. A rewritten file checks nothing, so in both cases this
analysis leaves the node's results unknown and goes on.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import onnx
import onnx_ir as ir

from onnxcc.base import limits
from onnxcc.base.dtypes import BOOL, INT32, INT64, SUPPORTED, Array, DType
from onnxcc.base.errors import Error, ModelError, UnsupportedError
from onnxcc.frontend.graph import Prepared
from onnxcc.frontend.infer.tracer import Tracer, subgraphs
from onnxcc.frontend.ops import Registry
from onnxcc.frontend.ops.containers import TensorSequence
from onnxcc.frontend.simplify.onnx_inference import standard_types
from onnxcc.loops import Scalar, Shape, Tensor, to_size
from onnxcc.loops.scalar import as_dim, from_dim
from onnxcc.loops.scope import Check, Scope
from onnxcc.symbolic import Dim

# Parts of the messages of the two run-time assumptions that are taken as true. Where one of them is
# false, the original model gives nonsense too.
SAFE_ASSUMPTIONS = ("a size in its shape is zero", "exact as a float")
MOST_UNROLLED = 64  # trips of a loop that makes a sequence
_RANDOM = ("Random", "Bernoulli", "Multinomial")


def may_drop(node: ir.Node) -> bool:
    """Whether a node is a Dropout that is told whether it is in training mode."""
    return node.op_type == "Dropout" and len(node.inputs) > 2 and node.inputs[2] is not None


def is_random(node: ir.Node) -> bool:
    """Whether two runs of a node on the same inputs may differ."""
    inner = (each for graph in subgraphs(node) for each in graph)
    return may_drop(node) or node.op_type.startswith(_RANDOM) or any(map(is_random, inner))


class UnknownRank(UnsupportedError):
    """The node compiles, but the rank of its results is known only at run time."""


class _ScopeWithoutGuesses(Scope):
    """A scope that ignores safe assumptions, and raises on those that decide a rank."""

    def check(self, check: Check) -> None:
        if check.choice is None:
            super().check(check)
        elif not any(phrase in check.message for phrase in SAFE_ASSUMPTIONS):
            raise UnknownRank("has a rank that only a run can tell")


class Analysis:
    """What is known about each value of a graph. A query returns None for "unknown"."""

    def __init__(self, prepared: Prepared, registry: Registry) -> None:
        self.scope = _ScopeWithoutGuesses(most_unrolled=MOST_UNROLLED)
        self._tracer = Tracer(registry, prepared.model.opset_imports)
        self._values, self._bounds = self._tracer.values, prepared.bounds
        for value in prepared.model.graph.inputs:
            self.declare(value)

    def declare(self, value: ir.Value, named: Mapping[str, Dim] | None = None) -> None:
        """Trust a value's `type` and `shape`. Each size gets a new symbol unless in `named`."""
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            return
        if (dtype := value.type.dtype.numpy()) not in SUPPORTED:
            return
        shape: list[Dim] = []
        for axis, dim in enumerate(value.shape):
            if isinstance(dim, int):
                shape.append(dim)
            elif named and dim.value and dim.value in named:
                shape.append(named[dim.value])
            else:
                low, high = self._bounds.get((str(value.name), axis), (0, None))
                name, limit = dim.value or f"{value.name}_{axis}", high or limits.MAX_SIZE
                size = self.scope.size(
                    name, name, plan_time=True, low=low, limit=limit, nominal=128
                )
                shape.append(size.expr)
        with self.scope.active():
            tensor = self._values[value] = Tensor(shape, dtype)
        tensor.is_input = True

    def trace(self, node: ir.Node) -> Error | None:
        """Infer a node's results if its inputs are known. Returns the error, if it fails."""
        if not all(value in self._values or value.is_initializer() for value in reads(node)):
            return None
        with self.scope.active():
            try:
                self._tracer.trace(node)
            except Error as error:
                return error
            for value in node.outputs if is_random(node) else ():
                if isinstance(tensor := self._values.get(value), Tensor):
                    self._values[value] = Tensor(tensor.shape, tensor.dtype)
        return None

    def trace_graph(self, graph: ir.Graph) -> None:
        """Trace a graph and its subgraphs. Only the main graph's `ModelError`s are raised."""
        for node in graph:
            error = self.trace(node)
            if isinstance(error, ModelError) and self.scope.block is self.scope.root:
                raise error
            if not all(value in self._values or value.type for value in node.outputs):
                self._infer_types(node)
            for inner in subgraphs(node):
                with self.scope.active(), self.scope.nested():
                    self._enter(node, inner)
                    self.trace_graph(inner)

    def _infer_types(self, node: ir.Node) -> None:
        """Fall back on ONNX's inference for element types, which most legalizations need."""
        types = {}
        for value in reads(node):
            if (dtype := self.dtype(value)) is None:
                return
            kind = onnx.helper.np_dtype_to_tensor_dtype(dtype)
            types[value] = onnx.helper.make_tensor_type_proto(kind, None)
        for value, found in standard_types(node, self._tracer.opsets, types).items():
            if found.tensor_type.elem_type:
                value.dtype = ir.DataType(found.tensor_type.elem_type)

    def _enter(self, node: ir.Node, body: ir.Graph) -> None:
        """Forget what tracing the node left in its subgraph, except every iteration's shapes."""
        inputs = {value: self._values.get(value) for value in body.inputs}
        for graph in (body, *body.subgraphs()):
            for value in (*graph.inputs, *(value for inner in graph for value in inner.outputs)):
                self._values.pop(value, None)
        # The shapes are not valid if the loop was unrolled (over sequences) or failed to trace.
        if all(self.tensor(value) for value in (*node.inputs, *node.outputs) if value):
            for value, tensor in inputs.items():
                if isinstance(tensor, Tensor):
                    self._values[value] = Tensor(tensor.shape, tensor.dtype)

    @contextmanager
    def active(self) -> Iterator[None]:
        """The context for queries. Requirements made within it do not become facts."""
        with self.scope.active(), self.scope.nested():
            yield

    def has(self, value: ir.Value) -> bool:
        """Whether a value has been traced, as a tensor or as a sequence."""
        return value in self._values or self.tensor(value) is not None

    def tensor(self, value: ir.Value | None) -> Tensor | None:
        """The lazy tensor that a value stands for."""
        if value is None or not (value in self._values or value.is_initializer()):
            return None
        try:
            with self.scope.active():
                found = self._tracer.value(value)
        except UnsupportedError:  # a constant of a type that the compiler lacks
            return None
        return found if isinstance(found, Tensor) else None

    def sequence(self, value: ir.Value) -> TensorSequence | None:
        found = self._values.get(value)
        return found if isinstance(found, TensorSequence) else None

    def inherit(self, new: ir.Value, old: ir.Value) -> None:
        """Record that a value equals one that it replaces."""
        if old in self._values and not new.is_initializer():
            self._values.setdefault(new, self._values[old])

    def shape(self, value: ir.Value | None) -> Shape | None:
        tensor = self.tensor(value)
        return None if tensor is None else tensor.shape

    def dtype(self, value: ir.Value | None) -> DType | None:
        if (tensor := self.tensor(value)) is not None:
            return tensor.dtype
        stated = value.type if value is not None else None
        return stated.dtype.numpy() if isinstance(stated, ir.TensorType) else None

    def stored(self, value: ir.Value | None) -> Array | None:
        """The contents of an initializer."""
        tensor = self.tensor(value) if value is not None and value.is_initializer() else None
        return None if tensor is None else tensor.numpy()

    def elements(self, value: ir.Value | None) -> tuple[Scalar, ...] | None:
        """The symbolic elements of a small tensor that depends only on shapes and constants."""
        tensor = self.tensor(value)
        if tensor is None or tensor.static_shape is None or tensor.nominal_size > 64:
            return None
        if not tensor.is_constant and (tensor.body is None or tensor.sources):
            return None
        return tuple(
            from_dim(to_size(item), item.dtype)
            if item.op != "const" and item.dtype in (BOOL, INT32, INT64)
            else item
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


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, and the outer values that its subgraphs capture."""
    yield from filter(None, node.inputs)
    for graph in subgraphs(node):
        yield from (value for inner in graph for value in reads(inner) if value.graph is not graph)
