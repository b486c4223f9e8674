"""Subgraph extraction: cuts a graph at intermediate tensors, for --input and --output."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxcc.base.errors import Error, UsageError, quote
from onnxcc.frontend.graph.editor import Editor, pick, tensors_by_name

Describe = Callable[[ir.Model, str], tuple[np.dtype[Any], list[int | None]]]
"""Infers the type and the sizes of the tensor with a name."""


def find_tensor(graph: ir.Graph, flag: str, name: str) -> ir.Value:
    """Look up a tensor by its name, or as NODE, NODE:OUTPUT_INDEX or INPUT_INDEX:NODE."""
    tensors = tensors_by_name(graph)
    if name in tensors:
        return tensors[name]
    for node in graph:
        if not node.name or node.name not in name:
            continue
        ports = {f"{node.name}:{port}": value for port, value in enumerate(node.outputs)}
        ports |= {f"{port}:{node.name}": value for port, value in enumerate(node.inputs) if value}
        value = ports.get(name)
        if name == node.name:
            value = ports.get(f"{name}:0" if flag == "--output" else f"0:{name}")
        if value and value.name:
            return value
    return pick(flag, name, list(tensors.values()), "tensor")


def annotate(model: ir.Model, value: ir.Value, describe: Describe | None) -> None:
    """Set an intermediate tensor's type and shape by inference.

    What the file stores may be stale, so it is kept only where inference fails, as it does after an
    unknown operator that the user is cutting away.
    """
    if describe and value.producer():
        with suppress(Error):
            dtype, sizes = describe(model, str(value.name))
            value.type, value.shape = ir.TensorType(ir.DataType.from_numpy(dtype)), ir.Shape(sizes)


def cut_before(editor: Editor, value: ir.Value) -> ir.Value:
    """Make a tensor an input, under the same name."""
    name = str(value.name)
    if value.is_initializer():
        del editor.graph.initializers[name]
        value.const_value = None
    elif value.producer():
        made, value = value, ir.Value(name=name, type=value.type, shape=value.shape)
        made.name = editor.names.fresh(f"{name}/cut")
        made.replace_all_uses_with(value, replace_graph_outputs=True)
    if not value.is_graph_input():
        editor.graph.inputs.append(value)
    return value


def cut_after(model: ir.Model, names: Sequence[str], describe: Describe | None) -> None:
    """Make these tensors the outputs."""
    outputs = [find_tensor(model.graph, "--output", name) for name in names]
    for value in outputs:
        if not value.is_graph_output():
            annotate(model, value, describe)
    model.graph.outputs.clear()
    model.graph.outputs.extend(outputs)


def prune(graph: ir.Graph, listed: Collection[ir.Value], cuts: Collection[ir.Value]) -> None:
    """Dead code elimination, which keeps the inputs that the user listed."""
    for node in reversed(graph):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            bodies = [a.value for a in node.attributes.values() if isinstance(a.value, ir.Graph)]
            for inner in (node, *(each for body in bodies for each in body.all_nodes())):
                for position in range(len(inner.inputs)):
                    inner.replace_input_with(position, None)
            graph.remove(node)
    for value in (*graph.inputs, *graph.initializers.values()):
        if value.uses() or value.is_graph_output():
            continue
        if value in cuts:
            raise UsageError(
                f"--input: no output depends on {quote(value.name)} once the graph is cut. "
                "Leave it out, or cut elsewhere."
            )
        if value.is_initializer():
            del graph.initializers[str(value.name)]
        elif value not in listed:
            graph.inputs.remove(value)
