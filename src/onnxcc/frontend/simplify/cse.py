"""Computes each value once: equal constants, equal sizes however derived, and equal nodes."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable

import onnx_ir as ir

from onnxcc.frontend.infer.tracer import subgraphs
from onnxcc.frontend.simplify.analysis import Knowledge, is_random
from onnxcc.frontend.simplify.builder import Workspace, discard

_LARGEST_COMPARED = 4096  # bytes of a constant; weights stay apart, so that each can be rewritten


def merge_equals(
    workspace: Workspace, graph: ir.Graph, outer: ChainMap[Hashable, ir.Value] | None = None
) -> bool:
    """Merge within a graph and its subgraphs, which also see what precedes them."""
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
            changed |= merge_equals(workspace, inner, seen)
        signature = _signature(node)
        for position, value in enumerate(node.outputs):
            keys = (_contents(value, workspace.known), signature and (signature, position))
            for key in filter(None, keys if value.name else ()):
                first = seen.setdefault(key, value)
                producer = first.producer()
                if producer is None or producer.graph is None:  # it has since been discarded
                    seen[key] = value
                elif first is not value and not value.is_graph_output():
                    changed |= workspace.replace(value, first)
                    break
        discard(node)
    return changed


def _contents(value: ir.Value, known: Knowledge) -> Hashable:
    elements = known.elements(value)
    return elements and (elements, known.shape(value))


def _signature(node: ir.Node) -> Hashable:
    """What makes two nodes compute the same. Another domain's operator may have effects."""
    if node.domain or node.op_type == "Constant" or is_random(node) or list(subgraphs(node)):
        return None
    attributes = (ir.serde.serialize_attribute(each) for each in node.attributes.values())
    texts = frozenset(each.SerializeToString() for each in attributes)
    return node.op_type, tuple(node.inputs), texts, len(node.outputs)
