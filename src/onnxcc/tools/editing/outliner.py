"""Function outlining: moves nodes into a local function, and leaves a call in their place."""

from collections.abc import Collection

import onnx_ir as ir

from onnxcc.base.errors import UsageError, quote
from onnxcc.frontend.graph.editor import Editor
from onnxcc.frontend.infer.tracer import origin_of, subgraphs
from onnxcc.frontend.simplify.builder import redirect, remove_if_dead

_FIRST_WITH_FUNCTIONS = 8  # the IR version


def group(editor: Editor, chosen: Collection[ir.Node], name: str, domain: str) -> ir.Node:
    """Outline the nodes and return the call. Groups of equal structure share one function."""
    model, members = editor.model, set(chosen)
    graph = next(iter(chosen)).graph
    if graph is None or any(node.graph is not graph for node in chosen):
        raise UsageError("the nodes of a group must all be in one graph. Ask for them again.")
    nodes = [node for node in graph if node in members]
    for node in nodes:
        if list(subgraphs(node)):
            raise UsageError(f"{origin_of(node)} holds a graph. Leave it out of the group.")
    read = (value for node in nodes for value in node.inputs if value)
    inputs = list(dict.fromkeys(value for value in read if value.producer() not in members))
    outputs = [
        value
        for node in nodes
        for value in node.outputs
        if value.is_graph_output() or not members.issuperset(value.consumers())
    ] or list(nodes[-1].outputs)
    op_type = _register(model, _body(model, nodes, inputs, outputs), name, domain)
    label = editor.names.fresh(op_type)
    results = [ir.Value(name=editor.names.fresh(label)) for _ in outputs]
    call = ir.Node(domain, op_type, inputs, outputs=results, name=label)
    graph.insert_after(nodes[-1], call)
    for old, new in zip(outputs, results):
        redirect(editor, old, new, fresh=True)
    for node in nodes:
        remove_if_dead(node)
    return call


def _body(
    model: ir.Model, nodes: list[ir.Node], inputs: list[ir.Value], outputs: list[ir.Value]
) -> ir.Graph:
    """Copy the nodes with canonical names, so that equal groups give equal functions."""
    copies: dict[ir.Value | None, ir.Value] = {
        value: ir.Value(name=f"input_{position}") for position, value in enumerate(inputs)
    }
    parts = []
    for node in nodes:
        for value in node.outputs:
            copies[value] = ir.Value(name=f"value_{len(copies)}" if value.name else "")
        operands, results = map(copies.get, node.inputs), [copies[v] for v in node.outputs]
        attributes = sorted(node.attributes.values(), key=lambda each: each.name)
        parts.append(ir.Node(node.domain, node.op_type, operands, attributes, outputs=results))
    opsets = {d: model.opset_imports.get(d, 1) for d in ("", *(node.domain for node in nodes))}
    ends = [copies[value] for value in inputs], [copies[value] for value in outputs]
    return ir.Graph(*ends, nodes=parts, opset_imports=opsets)


def _register(model: ir.Model, body: ir.Graph, name: str, domain: str) -> str:
    """The name of the function with this body: the given one, with a number if that is taken."""
    if not name.isidentifier() or domain in ("", "ai.onnx"):
        raise UsageError(
            f"a function cannot be {quote(name)} of the domain {quote(domain)}. "
            "Give a name of letters, digits and _, and a domain of your own."
        )
    model.opset_imports.setdefault(domain, 1)
    model.ir_version = max(model.ir_version, _FIRST_WITH_FUNCTIONS)
    function, number = ir.Function(domain, name, graph=body, attributes=()), 1
    while (other := model.functions.setdefault(function.identifier(), function)) is not function:
        if ir.serde.serialize_function(other) == ir.serde.serialize_function(function):
            break
        number += 1
        function.name = f"{name}_{number}"
    return function.name
