"""Helpers for traversing and naming ONNX's protobuf messages."""

from collections.abc import Iterable, Iterator

import onnx

from onnxcc.base.errors import UnsupportedError, printable, quote
from onnxcc.base.limits import MAX_NESTING


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """The graphs in a node's attributes."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes and those of the graphs within them."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """A graph and the graphs within it."""
    yield graph
    for node in all_nodes(graph.node):
        yield from subgraphs(node)


def defined_names(graph: onnx.GraphProto) -> Iterator[str]:
    """The names of the values that a graph itself defines."""
    yield from (value.name for value in graph.input)
    yield from (tensor.name for tensor in graph.initializer)
    yield from (sparse.values.name for sparse in graph.sparse_initializer)
    yield from (name for node in graph.node for name in node.output if name)


def since_version(node: onnx.NodeProto, opset: int) -> int | None:
    """The version of a node's operator that is in force in an opset, if ONNX knows one."""
    try:
        return onnx.defs.get_schema(node.op_type, opset, node.domain).since_version
    except onnx.defs.SchemaError, TypeError:
        return None


def node_label(node: onnx.NodeProto) -> str:
    """How a message refers to a node."""
    if node.name or not node.output:
        return f"{printable(node.op_type)} {quote(node.name)}"
    return f"the {printable(node.op_type)} that makes {quote(node.output[0])}"


def too_deep() -> UnsupportedError:
    """The error for a model past the nesting limit."""
    return UnsupportedError(
        f"graphs or function calls are nested past the limit of {MAX_NESTING} levels. "
        "Export the model with flatter control flow."
    )


class Names:
    """Generates unique names that avoid those in use."""

    def __init__(self, used: Iterable[str]) -> None:
        self._counts = dict.fromkeys(used, 1)

    def fresh(self, stem: str) -> str:
        """The stem itself if it is free, and otherwise the stem with a number."""
        name = stem
        while name in self._counts:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._counts[name] = 1
        return name
