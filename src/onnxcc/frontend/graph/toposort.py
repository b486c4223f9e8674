"""Topological sort of every graph, with checks for cycles and undefined or duplicate names."""

from collections import ChainMap
from collections.abc import Sequence

import onnx

from onnxcc.base.errors import ModelError, nearest, quote
from onnxcc.base.limits import MAX_NESTING
from onnxcc.frontend.graph import protos

_Scope = ChainMap[str, int | None]
"""For each visible name, the position of the node that makes it, if one does."""


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Put producers before consumers in every graph. A sorted graph keeps its order."""
    names = protos.Names(n for each in protos.all_graphs(graph) for n in protos.defined_names(each))
    _sort(graph, ChainMap(), names)


def _sort(graph: onnx.GraphProto, outer: _Scope, names: protos.Names) -> dict[str, None]:
    """Sort a graph, and give the names that it captures from the graphs around it."""
    if len(outer.maps) > MAX_NESTING + 1:
        raise protos.too_deep()
    own = _definitions(graph)
    for output in graph.output:
        if output.name in own:
            continue
        if output.name not in outer:
            raise _undefined(f"graph {quote(graph.name)} outputs", output.name, list(own))
        # onnx_ir does not connect an output that is itself a captured value.
        copy = names.fresh(f"{output.name}/captured")
        own[copy] = len(graph.node)
        graph.node.append(onnx.helper.make_node("Identity", [output.name], [copy]))
        output.name = copy
    scope = outer.new_child(own)
    captures: dict[str, None] = {}
    nodes, producers = list(graph.node), []
    for node in nodes:
        needed = dict.fromkeys(filter(None, node.input))
        for inner in protos.subgraphs(node):
            needed |= _sort(inner, scope, names)
        for name in needed:
            if name not in own:
                if name not in outer:
                    raise _undefined(f"{protos.node_label(node)} needs", name, list(scope))
                captures[name] = None
        producers.append([position for name in needed if (position := own.get(name)) is not None])
    order = _order(nodes, producers)
    if order != sorted(order):
        del graph.node[:]
        graph.node.extend(nodes[position] for position in order)
    return captures


def _definitions(graph: onnx.GraphProto) -> dict[str, int | None]:
    own: dict[str, int | None] = {}
    for value in graph.input:
        if value.name in own:
            raise ModelError(f"input {quote(value.name)} is defined twice. Remove one of the two.")
        own[value.name] = None
    own.update(dict.fromkeys(tensor.name for tensor in graph.initializer))
    for position, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if name in own:
                first = own[name]
                other = "the graph" if first is None else protos.node_label(graph.node[first])
                raise ModelError(
                    f"{quote(name)} is defined twice, by {other} and by "
                    f"{protos.node_label(node)}. Rename one of the two."
                )
            own[name] = position
    own.pop("", None)
    return own


def _undefined(user: str, name: str, names: Sequence[str]) -> ModelError:
    remedy = nearest(name, names[:10_000]) or " Export the model again."
    return ModelError(f"{user} {quote(name)}, which no input, initializer or node defines.{remedy}")


def _order(nodes: Sequence[onnx.NodeProto], producers: Sequence[Sequence[int]]) -> list[int]:
    """A depth-first search on an explicit stack, which lists each node after its producers."""
    done: dict[int, None] = {}
    entered = set()
    for root in range(len(nodes)):
        stack = [] if root in done else [(root, iter(producers[root]))]
        entered.add(root)
        while stack:
            position = next((each for each in stack[-1][1] if each not in done), None)
            if position is None:
                done[stack.pop()[0]] = None
            elif position in entered:
                raise ModelError(
                    f"the graph has a cycle: {protos.node_label(nodes[position])} needs its own "
                    f"result, by way of {protos.node_label(nodes[stack[-1][0]])}. "
                    "Export feedback as a Loop, or as an input and an output."
                )
            else:
                entered.add(position)
                stack.append((position, iter(producers[position])))
    return list(done)
