"""Common subexpression elimination (CSE), of nodes, small constants and provably equal sizes."""

from collections import ChainMap
from collections.abc import Hashable

import onnx_ir as ir

from onnxcc.frontend.infer.tracer import subgraphs
from onnxcc.frontend.simplify.analysis import Analysis, is_random
from onnxcc.frontend.simplify.builder import RewriteContext, remove_if_dead

_LARGEST_COMPARED = 4096  # bytes; larger constants stay unshared, so that rules can edit them


def eliminate_common_subexpressions(
    context: RewriteContext, graph: ir.Graph, outer: ChainMap[Hashable, ir.Value] | None = None
) -> bool:
    """Run on a graph and its subgraphs. `outer` holds the enclosing graphs' values."""
    seen = ChainMap[Hashable, ir.Value]() if outer is None else outer.new_child()
    changed = False
    for value in graph.initializers.values():
        tensor = value.const_value
        if tensor and tensor.dtype != ir.DataType.STRING and tensor.nbytes <= _LARGEST_COMPARED:
            first = seen.setdefault((tensor.dtype, tensor.shape.dims, tensor.tobytes()), value)
            if first is not value and not value.is_graph_output():
                value.replace_all_uses_with(first)
    for node in graph:
        for inner in subgraphs(node):
            changed |= eliminate_common_subexpressions(context, inner, seen)
        signature = _signature(node)
        for position, value in enumerate(node.outputs):
            keys = (_contents(value, context.known), signature and (signature, position))
            for key in filter(None, keys if value.name else ()):
                first = seen.setdefault(key, value)
                producer = first.producer()
                if producer is None or producer.graph is None:  # It has been removed since.
                    seen[key] = value
                elif first is not value and not value.is_graph_output():
                    changed |= context.replace(value, first)
                    break
        remove_if_dead(node)
    return changed


def _contents(value: ir.Value, known: Analysis) -> Hashable:
    elements = known.elements(value)
    return elements and (elements, known.shape(value))


def _signature(node: ir.Node) -> Hashable:
    """A key that is equal for equivalent nodes, or None for a node that must not be merged."""
    if node.domain or node.op_type == "Constant" or is_random(node) or list(subgraphs(node)):
        return None
    attributes = (ir.serde.serialize_attribute(each) for each in node.attributes.values())
    texts = frozenset(each.SerializeToString() for each in attributes)
    return node.op_type, tuple(node.inputs), texts, len(node.outputs)
