"""For each node of a model, the C functions that compute it, or why there are none."""

from typing import NamedTuple

import onnx_ir as ir

from onnxcc.compiler.codegen import Generated
from onnxcc.frontend.infer import Facts
from onnxcc.frontend.infer.tracer import live_nodes, origin_of, subgraphs
from onnxcc.loops.scope import Origin


class Row(NamedTuple):
    """If the node has no code of its own, `folded` says why, and `functions` are its readers'."""

    origin: Origin
    steps: list[int]
    functions: list[str]
    folded: str = ""


def node_table(graph: ir.Graph, facts: Facts, generated: Generated) -> list[Row]:
    """In the model's order, with the nodes of a branch or a loop after it."""
    steps: dict[Origin, list[int]] = {}
    for number, call in enumerate(generated.calls):
        for origin in dict.fromkeys((call.origin, *call.fused)):
            steps.setdefault(origin, []).append(number)
    nodes, live = list(graph.all_nodes()), _live(graph)
    constant: set[ir.Value | None] = {None}
    for node in nodes:
        given = all(value in constant or (value and value.const_value) for value in node.inputs)
        if given and origin_of(node) not in steps:
            constant.update(node.outputs)
        tensors = ((value, facts.tensors.get(value.name or "")) for value in node.outputs)
        constant.update(value for value, tensor in tensors if tensor and tensor.is_constant)

    def names(numbers: list[int]) -> list[str]:
        return list(dict.fromkeys(generated.function_names[generated.calls[k]] for k in numbers))

    rows: dict[ir.Node, Row] = {}
    driver = f"{generated.tables.name}_run"
    for node in reversed(nodes):
        origin, own = origin_of(node), steps.get(origin_of(node), [])
        if node not in live:
            rows[node] = Row(origin, [], [], "no output depends on it")
        elif not own and constant.issuperset(node.outputs):
            rows[node] = Row(origin, [], [], "constant")
        elif any(subgraphs(node)):
            rows[node] = Row(origin, own, [driver, *names(own)])
        elif own:
            rows[node] = Row(origin, own, names(own))
        else:
            readers = [rows[n] for value in node.outputs for n in value.consumers() if n in rows]
            theirs = sorted({number for row in readers for number in row.steps})
            functions = [name for row in readers for name in row.functions]
            if node.graph is not graph and any(value.is_graph_output() for value in node.outputs):
                functions.append(driver)  # it is handed on by a branch or a loop
            why = "into its readers" if functions else "needs no code"
            rows[node] = Row(origin, theirs, list(dict.fromkeys(functions)), why)
    return [rows[node] for node in nodes]


def _live(graph: ir.Graph) -> set[ir.Node]:
    nodes = live_nodes(graph)
    return set(nodes).union(*(_live(inner) for node in nodes for inner in subgraphs(node)))
