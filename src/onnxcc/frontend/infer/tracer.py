"""Walks graphs, calling each node's definition on the lazy tensors of its inputs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from onnxcc.base import limits
from onnxcc.base.errors import Error, ModelError, UnsupportedError, quote
from onnxcc.frontend.infer import functions
from onnxcc.frontend.ops import Registry, strings
from onnxcc.frontend.ops.arguments import dtype_of
from onnxcc.loops import Tensor
from onnxcc.loops.scope import Origin, current_scope
from onnxcc.loops.sizes import shortened

# What a definition raises when it is handed something that its signature rules out.
_MISUSE = (TypeError, ValueError, AttributeError, LookupError, ArithmeticError)


class UnknownOperator(UnsupportedError):
    """No definition applies to a node."""


def origin_of(node: ir.Node) -> Origin:
    return Origin(node.op_type, node.name or next((v.name for v in node.outputs if v.name), ""))


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            yield attribute.as_graph()


def live_nodes(graph: ir.Graph | ir.Function) -> list[ir.Node]:
    """The nodes on which the outputs depend, in order. A subgraph's captures count as uses."""
    needed: set[ir.Value | None] = set(graph.outputs)
    live = []
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            live.append(node)
            needed.update(_uses(node))
    return live[::-1]


def _uses(node: ir.Node) -> Iterator[ir.Value | None]:
    yield from node.inputs
    for graph in subgraphs(node):
        yield from graph.outputs
        for inner in graph:
            yield from _uses(inner)


@dataclass
class Tracer:
    """Traces one graph or function body.

    `values` maps ONNX values to tensors. Inside a function, `arguments` holds the call's
    attributes.
    """

    registry: Registry
    opsets: Mapping[str, int]
    values: dict[ir.Value, Any] = field(default_factory=dict)
    arguments: Mapping[str, ir.Attr] | None = None

    def knows(self, node: ir.Node) -> bool:
        key = (node.domain, node.op_type, self.opsets.get(node.domain, 1))
        return bool(self.registry.find(*key, origin_of(node).name)) or functions.is_function(*key)

    def ready(self, node: ir.Node) -> bool:
        """Whether every value that the node reads from its own graph has been traced."""
        return all(
            value in self.values
            for value in _uses(node)
            if value is not None and (source := value.producer()) and source.graph is node.graph
        )

    def value(self, value: ir.Value | None) -> Any:
        if value is None:
            return None
        scope = current_scope()
        if value not in self.values:
            if value.const_value is None:
                raise ModelError(f"needs {quote(value.name)}, which nothing defines")
            with scope.nested(scope.root):
                self.values[value] = strings.constant(_array(value.const_value))
            if isinstance(self.values[value], Tensor):
                self.values[value].name = value.name
        found = self.values[value]
        if isinstance(found, Tensor):
            found.refresh(scope)
        return found

    def call(self, graph: ir.Graph | ir.Function, inputs: Sequence[Any]) -> list[Any]:
        self.values.update(zip(graph.inputs, [*inputs, *[None] * len(graph.inputs)]))
        for node in live_nodes(graph):
            self.trace(node)
        return [self.value(v) if v in self.values or v.const_value else None for v in graph.outputs]

    def trace(self, node: ir.Node) -> None:
        scope = current_scope()
        if scope.count("nodes") > 4 * limits.MAX_NODES:
            raise UnsupportedError(f"unrolls into more than {4 * limits.MAX_NODES:,} nodes")
        if self.arguments is not None:  # the parts of a function go under its caller's name
            self._bind(node, self._results(node))
            return
        outer, scope.origin = scope.origin, origin_of(node)
        try:
            self._bind(node, self._results(node))
        except Error as error:
            error.args = (f"{origin_of(node)} {error}",)
            raise
        except MemoryError:
            raise UnsupportedError(
                f"{origin_of(node)} runs out of memory while compiling"
            ) from None
        except _MISUSE as error:
            reason = f"has inputs or attributes that do not suit it ({quote(error)[1:-1]})"
            raise ModelError(f"{origin_of(node)} {reason}") from error
        finally:
            scope.origin = outer

    def _bind(self, node: ir.Node, results: Sequence[Any]) -> None:
        if any(value.name for value in node.outputs[len(results) :]):
            raise ModelError(f"has {len(node.outputs)} outputs and gives {len(results)}")
        for value, result in zip(node.outputs, map(_with_short_sizes, results)):
            self.values[value] = result
            if isinstance(result, Tensor) and not result.name and self.arguments is None:
                result.name = value.name or ""

    def _results(self, node: ir.Node) -> list[Any]:
        opset = self.opsets.get(node.domain, 1)
        inputs = [self.value(value) for value in node.inputs]
        attributes = dict(self._attributes(node.attributes.values()))
        if definition := self.registry.find(node.domain, node.op_type, opset, origin_of(node).name):
            plain = {name: self._plain(attribute) for name, attribute in attributes.items()}
            return strings.call(definition, inputs, plain, len(node.outputs))
        if not self.knows(node):
            raise UnknownOperator(f"needs the operator {quote(node.op_type)}, which onnxcc lacks")

        def expand(operands: Sequence[Any]) -> list[Any]:
            function, arguments = functions.expansion(node, attributes, operands, opset)
            opsets = {**self.opsets, **function.opset_imports}
            return Tracer(self.registry, opsets, {}, arguments).call(function, operands)

        return functions.in_float32(node, opset, inputs, expand)

    def _attributes(self, attributes: Iterable[ir.Attr]) -> Iterator[tuple[str, ir.Attr]]:
        for attribute in attributes:
            if attribute.ref_attr_name is None:
                yield attribute.name, attribute
            elif self.arguments and attribute.ref_attr_name in self.arguments:
                yield attribute.name, self.arguments[attribute.ref_attr_name]

    def _plain(self, attribute: ir.Attr) -> Any:
        if attribute.type == ir.AttributeType.GRAPH:
            return _Subgraph(self, attribute.as_graph())
        if attribute.type == ir.AttributeType.TENSOR:
            return _array(attribute.value)  # as_tensor checks a protocol, which is slow
        return attribute.value


def _with_short_sizes(value: Any) -> Any:
    """Replace long size formulas by symbols, or they would grow with every layer."""
    if (
        not isinstance(value, Tensor)
        or (shape := tuple(map(shortened, value.shape))) == value.shape
    ):
        return value
    return Tensor(shape, value.dtype, value.__getitem__)


def _array(tensor: ir.TensorProtocol) -> Any:
    if tensor.dtype == ir.DataType.STRING:
        return tensor.numpy().astype(object)
    return tensor.numpy().view(dtype_of(tensor.dtype))


class _Subgraph:
    def __init__(self, tracer: Tracer, graph: ir.Graph) -> None:
        self._tracer, self._graph = tracer, graph
        self.input_count = len(graph.inputs)

    def __call__(self, *inputs: Any) -> list[Any]:
        if len(inputs) != self.input_count:
            raise ModelError(f"gives {len(inputs)} values to a graph of {self.input_count} inputs")
        results = self._tracer.call(self._graph, inputs)
        if any(isinstance(result, strings.Strings | strings.Maps) for result in results):
            raise UnsupportedError(strings.REFUSAL)
        return results
