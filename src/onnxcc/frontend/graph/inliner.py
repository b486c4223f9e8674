"""Inlining of a model's local functions.

onnx_ir's inliner takes quadratic time over repeated calls, and refuses functions with another
opset or a graph attribute, so this works on the protobuf messages.
"""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping

import onnx

from onnxcc.base.errors import ModelError, UnsupportedError, quote
from onnxcc.base.limits import MAX_FILE_BYTES, MAX_NESTING, MAX_NODES
from onnxcc.frontend.graph import protos

_Key = tuple[str, str, str]


def inline_functions(model: onnx.ModelProto, opsets: dict[str, int]) -> None:
    """Replace each call by the function's body, and add the domains that it uses to `opsets`."""
    inliner = _Inliner(model, opsets)
    inliner.measure(model.graph.node, ())
    if model.functions:
        inliner.expand_graph(model.graph, 0)
        del model.functions[:]


def _callee(node: onnx.NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload


def _check_size(nodes: int, size: int) -> None:
    if nodes > MAX_NODES or size > MAX_FILE_BYTES:
        raise UnsupportedError(
            f"with its functions inlined, the model is past the limit of {MAX_NODES:,} nodes or "
            "2 GB. Export it with loops in place of repeated layers."
        )


class _Inliner:
    def __init__(self, model: onnx.ModelProto, opsets: dict[str, int]) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._opsets = opsets
        self._sizes: dict[_Key, tuple[int, int]] = {}
        self._nodes_made = self._bytes_made = 0
        self._node_names = protos.Names(node.name for node in protos.all_nodes(model.graph.node))
        self._names = protos.Names(
            name
            for graph in protos.all_graphs(model.graph)
            for name in protos.defined_names(graph)
            if model.functions
        )

    def measure(self, nodes: Iterable[onnx.NodeProto], stack: tuple[_Key, ...]) -> tuple[int, int]:
        """Count the nodes and bytes that inlining would give, before any is made."""
        count = size = 0
        for node in protos.all_nodes(nodes):
            key = _callee(node)
            if key in stack:
                raise ModelError(
                    f"function {quote(node.op_type)} is recursive, which ONNX does not allow. "
                    "Export the recursion as a Loop."
                )
            if key in self._functions and key not in self._sizes:
                if len(stack) >= MAX_NESTING:
                    raise protos.too_deep()
                function = self._functions[key]
                self._adopt_opsets(function)
                inner_count, inner_size = self.measure(function.node, (*stack, key))
                self._sizes[key] = inner_count, inner_size + function.ByteSize()
            inner_count, inner_size = self._sizes.get(key, (0, 0))
            count, size = count + 1 + inner_count, size + inner_size
            _check_size(count, size)
        return count, size

    def _adopt_opsets(self, function: onnx.FunctionProto) -> None:
        own = {opset.domain: opset.version for opset in function.opset_import}
        for domain, version in own.items():
            self._opsets.setdefault(domain, version)
        for node in protos.all_nodes(function.node):
            if node.domain not in own:
                continue
            versions = own[node.domain], self._opsets[node.domain]
            if len({protos.since_version(node, version) for version in versions}) > 1:
                raise ModelError(
                    f"function {quote(function.name)} is of opset {versions[0]} and the model of "
                    f"opset {versions[1]}, between which {quote(node.op_type)} changed. "
                    "Export both with one opset."
                )

    def expand_graph(self, graph: onnx.GraphProto, depth: int) -> None:
        """Inline the calls in a graph and the graphs within it."""
        nodes = list(self._expand(graph.node, depth))
        del graph.node[:]
        graph.node.extend(nodes)

    def _expand(self, nodes: Iterable[onnx.NodeProto], depth: int) -> Iterator[onnx.NodeProto]:
        if depth > MAX_NESTING:
            raise protos.too_deep()
        for node in nodes:
            if _callee(node) in self._functions:
                yield from self._expand(self._instantiate(node), depth + 1)
                continue
            for graph in protos.subgraphs(node):
                self.expand_graph(graph, depth + 1)
            yield node

    def _instantiate(self, call: onnx.NodeProto) -> list[onnx.NodeProto]:
        function = self._functions[_callee(call)]
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise ModelError(
                f"{protos.node_label(call)} has more inputs or outputs than its function. "
                "Export the model again."
            )
        prefix = call.name or self._names.fresh(function.name)
        renames = dict.fromkeys(function.input, "") | dict(zip(function.input, call.input))
        copies = []
        for inner, outer in zip(function.output, call.output):
            if outer and renames.setdefault(inner, outer) != outer:
                copies.append(onnx.helper.make_node("Identity", [renames[inner]], [outer]))
        body = onnx.GraphProto(node=function.node)
        attributes = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
        for name in protos.defined_names(body):
            if name not in renames:
                renames[name] = self._names.fresh(f"{prefix}/{name}")
        self._bind(body, prefix, renames, attributes)
        return [*body.node, *copies]

    def _bind(
        self,
        graph: onnx.GraphProto,
        prefix: str,
        renames: MutableMapping[str, str],
        attributes: Mapping[str, onnx.AttributeProto],
    ) -> None:
        """Give a copy of a function's body the names and attributes of one call."""

        def rename(name: str) -> str:
            if name and name not in renames:
                raise ModelError(
                    f"the function of {quote(prefix)} needs {quote(name)}, which it does not "
                    "define. Export the model again."
                )
            return name and renames[name]

        del graph.value_info[:]
        for value in (*graph.input, *graph.output):
            value.name = rename(value.name)
        for tensor in (*graph.initializer, *(each.values for each in graph.sparse_initializer)):
            tensor.name = rename(tensor.name)
        for node in graph.node:
            node.name = self._node_names.fresh(f"{prefix}/{node.name or node.op_type}")
            node.input[:] = [rename(name) for name in node.input]
            node.output[:] = [rename(name) for name in node.output]
            for inner in protos.subgraphs(node):
                own = {n: self._names.fresh(f"{prefix}/{n}") for n in protos.defined_names(inner)}
                self._bind(inner, prefix, ChainMap(own, renames), attributes)
            for position, attribute in reversed(list(enumerate(node.attribute))):
                if attribute.ref_attr_name in attributes:
                    name = attribute.name
                    attribute.CopyFrom(attributes[attribute.ref_attr_name])
                    attribute.name = name
                elif attribute.ref_attr_name:
                    del node.attribute[position]
            # `measure` cannot see graphs and tensors that are passed as attributes, so count again.
            self._nodes_made += sum(1 for _ in protos.all_nodes([node]))
            self._bytes_made += node.ByteSize()
            _check_size(self._nodes_made, self._bytes_made)
