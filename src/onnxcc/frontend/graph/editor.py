"""Helpers for editing an onnx_ir graph and looking up its values."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxcc.base.errors import UsageError, nearest, quote
from onnxcc.base.option_syntax import ChannelValues, LayoutSpec
from onnxcc.frontend.graph.protos import Names


class Editor:
    """Adds nodes and constants under names that no graph of the model uses."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.graph = model.graph
        tensors = [name for graph in model.graphs() for name in tensors_by_name(graph)]
        self.names = Names(
            [*tensors, *(node.name for node in model.graph.all_nodes() if node.name)]
        )

    def constant(self, stem: str, array: np.ndarray) -> ir.Value:
        """Add an initializer."""
        value = ir.Value(name=self.names.fresh(stem))
        store(self.graph, value, array)
        return value

    def node(
        self, op_type: str, inputs: Sequence[ir.Value], stem: str, **attributes: Any
    ) -> ir.Node:
        """Create a node with one output. The caller inserts it into a graph."""
        name = self.names.fresh(f"{stem}/{op_type}")
        attrs = ir.convenience.convert_attributes(attributes)
        return ir.Node("", op_type, inputs, attrs, outputs=[ir.Value(name=name)], name=name)


def store(graph: ir.Graph, value: ir.Value, array: np.ndarray) -> None:
    """Make a value an initializer that holds this array."""
    tensor = value.const_value = ir.Tensor(array, name=value.name)
    value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(array.shape)
    graph.register_initializer(value)


def prepend(graph: ir.Graph, nodes: Sequence[ir.Node]) -> None:
    """Put nodes before all others."""
    if len(graph):
        graph.insert_before(graph[0], nodes)
    else:
        graph.extend(nodes)


def copy_of_body(
    body: ir.Graph, arguments: Iterable[ir.Value]
) -> tuple[list[ir.Value], list[ir.Node], list[ir.Value]]:
    """The results, nodes and initializers of a subgraph's copy that reads these arguments.

    They belong to no graph, and keep their names.
    """
    copy = body.clone(allow_outer_scope_values=True)
    given = dict(zip(copy.inputs, arguments))
    results = [given.get(value, value) for value in copy.outputs]
    nodes, weights = list(copy), list(copy.initializers.values())
    copy.outputs.clear()
    copy.initializers.clear()
    for parameter, argument in given.items():
        parameter.replace_all_uses_with(argument)
    copy.remove(nodes)
    return results, nodes, weights


def tensors_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    """The values that a graph itself defines."""
    made = (value for node in graph for value in node.outputs)
    values = (*graph.inputs, *graph.initializers.values(), *made)
    return {value.name: value for value in values if value.name}


def pick(flag: str, name: str, values: Sequence[ir.Value], kind: str) -> ir.Value:
    """Look up a value by a name from an option, or raise an error that suggests others."""
    for value in values:
        if value.name == name:
            return value
    names = [str(value.name) for value in values]
    remedy = nearest(name, names) or f" It has {', '.join(map(quote, names[:8])) or 'none'}."
    raise UsageError(f"{flag}: the model has no {kind} {quote(name)}.{remedy}")


def by_position(flag: str, count: int, *choices: Sequence[ir.Value]) -> Sequence[ir.Value]:
    """Match an option's `count` unnamed entries to the first list of inputs of that length."""
    for inputs in choices:
        if len(inputs) == count:
            return inputs
    names = ", ".join(quote(value.name) for value in choices[0]) or "none"
    raise UsageError(
        f"{flag} has {count} without a name, for {len(choices[0])} inputs ({names}). "
        "Give one for each input, or name the inputs."
    )


def assign_entries[Entry: (ChannelValues, LayoutSpec)](
    flag: str,
    entries: Sequence[Entry],
    named: Sequence[ir.Value],
    kind: str,
    *unnamed: Sequence[ir.Value],
) -> dict[ir.Value, Entry]:
    """Match an option's entries to tensors: by name among `named`, or else `by_position`."""
    nameless = [entry for entry in entries if not entry.name]
    assigned = dict(zip(by_position(flag, len(nameless), *unnamed), nameless)) if nameless else {}
    for entry in (entry for entry in entries if entry.name):
        if assigned.setdefault(pick(flag, entry.name, named, kind), entry)[1:] != entry[1:]:
            raise UsageError(f"{flag} names {quote(entry.name)} twice. Give it one entry.")
    return assigned


def container_kind(value: ir.Value) -> tuple[bool, bool]:
    """Whether a value is declared as a sequence, and whether as optional."""
    optional = isinstance(value.type, ir.OptionalType)
    inner = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
    return isinstance(inner, ir.SequenceType), optional


def fixed_sizes(value: ir.Value) -> list[int | None]:
    """A value's sizes, with None for each unknown one."""
    return [size if isinstance(size, int) else None for size in value.shape or ()]
