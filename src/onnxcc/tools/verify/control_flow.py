"""Inlines an If, or unrolls a Loop or Scan, so that the tensors inside it can be compared."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxcc.frontend.graph.editor import Editor, copy_of_body, tensors_by_name
from onnxcc.frontend.infer.tracer import subgraphs

_AXES_AS_INPUT = 13  # the opset from which Unsqueeze takes its axes as an input


class Unroller:
    """Makes one edit to `node`, in a copy of the model that it keeps as `model`."""

    def __init__(self, model: ir.Model, node: ir.Node) -> None:
        self.model = model.clone()
        self._node = dict(zip(model.graph, self.model.graph))[node]
        self._editor = Editor(self.model)
        # A name in the main graph must not appear in another node's subgraph either.
        own = set(subgraphs(self._node))
        others = (graph for graph in self.model.graphs() if graph not in own)
        self._taken = {each.name for each in self.model.graph}
        self._taken.update(name for graph in others for name in tensors_by_name(graph))

    def inline_branch(self, condition: bool) -> None:
        """Replace an If by one of its branches."""
        self._replace(self._inline("then_branch" if condition else "else_branch", []))

    def count_iterations(self) -> str:
        """Give a Loop one more output, with a row for each iteration, and return its name."""
        body = self._node.attributes["body"].as_graph()
        body.append(row := self._editor.node("Identity", [body.inputs[0]], "iteration"))
        body.outputs.append(row.outputs[0])
        self._node.resize_outputs(len(body.outputs) - 1)
        name = self._node.outputs[-1].name = self._editor.names.fresh("iterations")
        return name

    def unroll_loop(self, count: int) -> list[str]:
        """Replace a Loop. Returns the name of its condition at the start and after each pass."""
        _, condition, *state = self._node.inputs
        conditions, rows = [condition or self._constant(True)], []
        counter_shape = [1] * len(self._node.attributes["body"].as_graph().inputs[0].shape or ())
        for iteration in range(count):
            counter = self._constant(np.full(counter_shape, iteration))
            condition, *results = self._inline("body", [counter, conditions[-1], *state])
            conditions.append(condition)
            rows.append(results[len(state) :])
            state = [*results[: len(state)]]
        names = [str(self._add("Reshape", c, self._constant([1])).name) for c in conditions]
        self._replace([*state, *(self._stack(column, 0) for column in zip(*rows))])
        return names

    def unroll_scan(self, count: int) -> None:
        first = first_scan_input(self._node)
        state, sequences, rows = self._node.inputs[:first], self._node.inputs[first:], []
        for iteration in range(count):
            slices = []
            for k, sequence in enumerate(sequences):
                backwards = scan_setting(self._node, "input_directions", k)
                index = self._constant(count - 1 - iteration if backwards else iteration)
                axis = scan_setting(self._node, "input_axes", k)
                slices.append(self._add("Gather", sequence, index, axis=axis))
            results = self._inline("body", [*state, *slices])
            state = results[:first]
            rows.append(results[first:])
        stacked = [
            self._stack(
                column[::-1] if scan_setting(self._node, "output_directions", k) else column,
                scan_setting(self._node, "output_axes", k),
            )
            for k, column in enumerate(zip(*rows))
        ]
        self._replace([*state, *stacked])

    def _inline(self, attribute: str, arguments: Sequence[ir.Value | None]) -> list[ir.Value]:
        """Copy a subgraph's nodes to before the node, and return its results for the arguments."""
        copies = [self._add("Identity", argument) for argument in arguments]
        results, nodes, weights = copy_of_body(self._node.attributes[attribute].as_graph(), copies)
        named: list[ir.Node | ir.Value] = [*weights, *nodes, *(v for n in nodes for v in n.outputs)]
        for each in named:
            if each.name and each.name in self._taken:
                each.name = self._editor.names.fresh(each.name)
        self._taken.update(each.name for each in named)
        for value in weights:
            self.model.graph.register_initializer(value)
        self.model.graph.insert_before(self._node, nodes)
        return results

    def _replace(self, results: Sequence[ir.Value | None]) -> None:
        for old, result in zip(self._node.outputs, results):
            if old.name:
                new = self._add("Identity", result)
                new.name = old.name
                old.replace_all_uses_with(new, replace_graph_outputs=True)
        self.model.graph.remove(self._node, safe=True)

    def _stack(self, values: Sequence[ir.Value], axis: int) -> ir.Value:
        if self.model.opset_imports[""] < _AXES_AS_INPUT:
            rows = [self._add("Unsqueeze", value, axes=[axis]) for value in values]
        else:
            rows = [self._add("Unsqueeze", value, self._constant([axis])) for value in values]
        return self._add("Concat", *rows, axis=axis)

    def _constant(self, value: object) -> ir.Value:
        return self._editor.constant("unrolled", np.array(value))

    def _add(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        node = self._editor.node(op_type, inputs, self._node.name or "unrolled", **attributes)
        self.model.graph.insert_before(self._node, node)
        return node.outputs[0]


def first_scan_input(scan: ir.Node) -> int:
    """The index of a Scan's first scanned input, which is also its number of states."""
    return len(scan.inputs) - scan.attributes.get_int("num_scan_inputs", 1)


def scan_setting(scan: ir.Node, name: str, position: int) -> int:
    """An entry of an attribute such as `scan_input_axes`, all of which default to zeros."""
    values = scan.attributes.get_ints(f"scan_{name}")
    return values[position] if values else 0
