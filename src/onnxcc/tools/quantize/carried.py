"""The values that cross the border of an If, a Loop or a Scan as its inputs and outputs."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnxcc.frontend.infer.tracer import subgraphs
from onnxcc.tools.quantize.layers import kind


class Slot(NamedTuple):
    """A place that holds a value: an input of a node, or an output of a subgraph."""

    owner: ir.Node | ir.Graph
    position: int

    @property
    def value(self) -> ir.Value | None:
        values = self.owner.inputs if isinstance(self.owner, ir.Node) else self.owner.outputs
        return values[self.position]


class Carried(NamedTuple):
    """The values in `slots` cross a border, and reappear as `results`. All have one type."""

    slots: list[Slot]
    results: list[ir.Value]

    @property
    def sources(self) -> list[ir.Value]:
        return [value for slot in self.slots if (value := slot.value)]

    @property
    def names(self) -> list[str]:
        return [value.name for value in (*self.sources, *self.results) if value.name]


def carried_values(graph: ir.Graph) -> list[Carried]:
    """All that cross a border in a graph or its subgraphs, outermost first."""
    return [each for node in graph.all_nodes() for each in _carried_by(node)]


def _carried_by(node: ir.Node) -> Iterator[Carried]:
    bodies = list(subgraphs(node))
    if kind(node) == "If":
        for k, result in enumerate(node.outputs):
            yield Carried([Slot(body, k) for body in bodies], [result])
    if kind(node) not in ("Loop", "Scan"):
        return
    # A Loop's inputs start with a count and a condition, and its body's outputs with a condition.
    (body,), (inputs, outputs) = bodies, (2, 1) if kind(node) == "Loop" else (0, 0)
    states = len(node.inputs) - inputs - node.attributes.get_int("num_scan_inputs", 0)
    for k in range(states):
        slots = [Slot(node, inputs + k), Slot(body, outputs + k)]
        yield Carried(slots, [body.inputs[inputs + k], *node.outputs[k : k + 1]])
    for k in range(inputs + states, len(node.inputs)):
        yield Carried([Slot(node, k)], [body.inputs[k]])
    for k in range(states, len(body.outputs) - outputs):
        yield Carried([Slot(body, outputs + k)], [*node.outputs[k : k + 1]])
