"""Puts a plan into a copy of the float model.

An 8-bit twin is built beside each tensor that the plan codes, the chosen readers are turned to the
twins, and what is then unused is dropped.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import FLOAT32, INT8, UINT8, Array
from onnxcc.frontend.graph.editor import Editor, prepend, tensors_by_name
from onnxcc.frontend.graph.extraction import prune
from onnxcc.tools.quantize.dataflow import data_inputs
from onnxcc.tools.quantize.gptq import Rounded, round_layer
from onnxcc.tools.quantize.layers import LAYER_TYPES, Layer, float_constant, kind
from onnxcc.tools.quantize.plan import Plan
from onnxcc.tools.quantize.ranges import Grid
from onnxcc.tools.quantize.scale_groups import moved_inputs

Unit: TypeAlias = Layer | str
"""What can be int8 or not: a layer, or a tensor as all but layers and moves read it."""

_TAKES_CODED_CONSTANTS = {
    "Add", "Sub", "Mul", "Div", "Min", "Max", "Sum", "PRelu", "Where", "Concat", "Gather", "MatMul",
    "Gemm",
}  # fmt: skip


class Writer:
    """Use it once, for one of `chosen`, `all_integer` and `switched`."""

    def __init__(self, model: ir.Model, plan: Plan) -> None:
        self.on_codes: set[str] = set()
        """The results of the products that end up with both factors in 8 bits."""
        self._model, self._plan = model.clone(), plan
        self._graph, self._editor = self._model.graph, Editor(self._model)
        self._values = tensors_by_name(self._graph)
        self._added: list[ir.Node] = []
        self._twins: dict[str, ir.Value] = {}
        self._restored: dict[str, ir.Value] = {}
        self._grids: dict[Grid, list[ir.Value]] = {}
        self._switches: dict[Unit, ir.Value] = {}

    def chosen(self, units: Collection[Unit]) -> ir.Model:
        """With these in int8."""
        self._convert(units)
        return self._finished()

    def switched(self, units: Sequence[Unit]) -> ir.Model:
        """With one more input, the last, which says for each unit whether it is int8."""
        name = self._editor.names.fresh("int8")
        switches = ir.val(name, ir.DataType.BOOL, [len(units)])
        self._graph.inputs.append(switches)
        for number, unit in enumerate(units):
            position = self._editor.constant(f"{name}/position", np.array(number, np.int64))
            self._switches[unit] = self._add("Gather", [switches, position], name)
        return self.chosen(units)

    def all_integer(self) -> ir.Model:
        """With every operator between DequantizeLinear and QuantizeLinear."""
        self._convert({*self._plan.rounded, *self._plan.codings})
        for node in self._graph:
            if kind(node) == "ConvTranspose":
                self._round_transposed(node)
            elif kind(node) in _TAKES_CODED_CONSTANTS:
                self._round_constants(node)
        for position, value in enumerate(self._graph.outputs):
            if value.name in self._plan.codings and not value.is_graph_input():
                self._graph.outputs[position] = self._restore(value.name)
        return self._finished()

    def _finished(self) -> ir.Model:
        for node in (node for node in self._graph if kind(node) in (*LAYER_TYPES, "ConvTranspose")):
            if all(
                value and kind(value.producer()) == "DequantizeLinear" for value in node.inputs[:2]
            ):
                self.on_codes.add(str(node.outputs[0].name))
        for name, restored in self._restored.items():  # A name goes with what its readers get.
            if not ((old := self._values[name]).is_graph_output() or old.is_graph_input()):
                self._rename(restored, old)
        prepend(self._graph, self._added)
        self._graph.sort()
        prune(self._graph, self._graph.inputs, ())
        return self._model

    def _add(
        self, op_type: str, inputs: Sequence[ir.Value], stem: str, **attributes: object
    ) -> ir.Value:
        self._added.append(self._editor.node(op_type, inputs, stem, **attributes))
        return self._added[-1].outputs[0]

    def _copy(
        self, node: ir.Node, inputs: Sequence[ir.Value | None], **changed: float
    ) -> Sequence[ir.Value]:
        """The same operator on other inputs. The copy takes the name, as the original may go."""
        fresh = self._editor.names.fresh
        outputs = [ir.Value(name=fresh(f"{value.name}/int8")) for value in node.outputs]
        copy = ir.node(node.op_type, inputs, {**node.attributes, **changed}, outputs=outputs)
        copy.name, node.name = node.name, fresh(f"{node.name or node.op_type}/float")
        self._added.append(copy)
        return outputs

    def _rename(self, new: ir.Value, old: ir.Value) -> None:
        name, old.name = old.name, self._editor.names.fresh(f"{old.name}/float")
        new.name, new.type, new.shape, new.doc_string = name, old.type, old.shape, old.doc_string

    def _convert(self, units: Collection[Unit]) -> None:
        plan = self._plan
        layers = {layer.product: layer for layer in plan.layers}
        moves = {n.outputs[0].name for coding in plan.codings.values() for n in coding.group.moves}
        for node, name in [(node, node.outputs[0].name) for node in self._graph]:
            if name in layers:
                self._convert_layer(layers[name], node, layers[name] in units)
            elif name not in moves:
                for position, value in list(data_inputs(node)):
                    if value.name in plan.codings and value.name in units:
                        node.replace_input_with(position, self._restore(value.name))
        for name, twin in self._twins.items():
            for node in self._values[name].consumers():
                if kind(node) == "Shape":
                    node.replace_input_with(0, twin)

    def _convert_layer(self, layer: Layer, node: ir.Node, int8: bool) -> None:
        plan, results = self._plan, []
        coding = plan.codings.get(layer.input)
        equalized = bool(coding and coding.group.makers and not coding.equalizer.is_neutral)
        if int8:
            weights, axis = layer.stored(plan.rounded[layer].weights)
            rounded = dataclasses.replace(plan.rounded[layer], weights=weights)
            parameters = self._parameters(layer.name, rounded, axis, plan.codings[layer.input].grid)
            results.append(self._layer(layer, node, self._twin(layer.input), *parameters))
        if layer in self._switches or (not int8 and (equalized or layer in plan.scaled)):
            weights, bias = plan.parameters(layer, equalized)
            parameters = [
                self._editor.constant(f"{layer.name}/{role}", array.astype(FLOAT32))
                for role, array in (("weights", layer.stored(weights)[0]), ("bias", bias.ravel()))
            ]
            results.append(self._layer(layer, node, self._values[layer.input], *parameters))
        if results:
            old, new = self._values[layer.output], self._either(layer, *results)
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            self._rename(new, old)
            self._values[layer.output] = new

    def _either(self, unit: Unit, *variants: ir.Value) -> ir.Value:
        """The int8 variant comes first. There is a second if the unit has a switch."""
        if unit not in self._switches:
            return variants[0]
        return self._add("Where", [self._switches[unit], *variants], "either")

    def _layer(
        self, layer: Layer, node: ir.Node, x: ir.Value, weights: ir.Value, bias: ir.Value
    ) -> ir.Value:
        if node.op_type == "MatMul":
            return self._add("Add", [self._copy(node, [x, weights])[0], bias], layer.name)
        plain = {"alpha": 1.0, "beta": 1.0, "transB": 1} if node.op_type == "Gemm" else {}
        return self._copy(node, [x, weights, bias], **plain)[0]

    def _parameters(self, stem: str, rounded: Rounded, axis: int, grid: Grid) -> list[ir.Value]:
        bias_scales = np.resize(rounded.scales, len(rounded.bias)) * FLOAT32.type(grid.scale)
        results = []
        for name, codes, scales, along in (
            (f"{stem}/weights", rounded.weights, rounded.scales, axis),
            (f"{stem}/bias", rounded.bias, bias_scales, 0),
        ):
            arrays = {"": codes, "/scale": scales, "/zero": np.zeros(len(scales), codes.dtype)}
            inputs = [self._editor.constant(name + part, array) for part, array in arrays.items()]
            results.append(self._add("DequantizeLinear", inputs, name, axis=along))
        return results

    def _grid(self, grid: Grid, stem: str) -> list[ir.Value]:
        if grid not in self._grids:
            self._grids[grid] = [
                self._editor.constant(f"{stem}/scale", np.array(grid.scale, FLOAT32)),
                self._editor.constant(f"{stem}/zero", np.array(grid.zero, UINT8)),
            ]
        return self._grids[grid]

    def _twin(self, name: str) -> ir.Value:
        """A tensor equalized, quantized and dequantized."""
        if name not in self._twins:
            group, value = self._plan.codings[name].group, self._values[name]
            if name in group.sources:
                self._pair(name, self._equalized(name, value))
            else:
                node = value.producer()
                assert node is not None
                moved = [self._twin(each) for each in moved_inputs(node)]
                copies = self._copy(node, [*moved, *node.inputs[len(moved) :]])
                for old, new in zip(node.outputs, copies):
                    if old.name in self._plan.codings:
                        self._pair(old.name, new)
        return self._twins[name]

    def _pair(self, name: str, value: ir.Value) -> None:
        grid = self._grid(self._plan.codings[name].grid, name)
        codes = self._add("QuantizeLinear", [value, *grid], name)
        self._twins[name] = self._add("DequantizeLinear", [codes, *grid], name)

    def _equalized(self, name: str, value: ir.Value) -> ir.Value:
        coding = self._plan.codings[name]
        if coding.group.makers:
            return value
        factors, shifts = coding.equalizer.factors, coding.equalizer.shifts
        return self._affine(name, value, 1 / factors, -shifts / factors)

    def _restore(self, name: str) -> ir.Value:
        """A tensor as its 8 bits give it back."""
        if name not in self._restored:
            equalizer = self._plan.codings[name].equalizer
            value = self._affine(name, self._twin(name), equalizer.factors, equalizer.shifts)
            self._restored[name] = self._either(name, value, self._values[name])
        return self._restored[name]

    def _affine(self, name: str, value: ir.Value, factors: Array, terms: Array) -> ir.Value:
        for op_type, numbers, neutral in (("Mul", factors, 1), ("Add", terms, 0)):
            if (numbers != neutral).any():
                axes = len(self._plan.codings[name].group.readers[0].kernel)
                array = numbers.astype(FLOAT32).reshape(-1, *[1] * axes)
                value = self._add(
                    op_type, [value, self._editor.constant(f"{name}/by", array)], name
                )
        return value

    def _round_constants(self, node: ir.Node) -> None:
        if node.outputs[0].name not in self._plan.activations:
            return
        for position, value in list(data_inputs(node)):
            if (array := float_constant(value)) is not None:
                grid, name = Grid.covering(array.min(), array.max()), str(value.name)
                codes = self._editor.constant(f"{name}/int8", grid.codes(array).astype(UINT8))
                restored = self._add("DequantizeLinear", [codes, *self._grid(grid, name)], name)
                node.replace_input_with(position, restored)

    def _round_transposed(self, node: ir.Node) -> None:
        """Its weights are [input, output in the group, ...], so groups share their scales."""
        source, given, bias = (*node.inputs, None)[:3]
        name = next((name for name, twin in self._twins.items() if twin is source), None)
        weights, added = float_constant(given), float_constant(bias)
        if name is None or weights is None:
            return
        grid, rows = self._plan.codings[name].grid, weights.swapaxes(0, 1)
        added = np.zeros(len(rows)) if added is None else added
        largest = np.abs(added).reshape(-1, len(rows)).max(0)
        rounded = round_layer(rows.reshape(1, len(rows), -1), largest[None], grid.scale)
        codes = np.ascontiguousarray(rounded.weights.reshape(rows.shape).swapaxes(0, 1), INT8)
        sums = np.rint(added / np.resize(rounded.scales, len(added)) / grid.scale).astype(np.int32)
        parameters = self._parameters(name, Rounded(codes, rounded.scales, sums), 1, grid)
        for position, value in enumerate(parameters[: 1 + (float_constant(bias) is not None)], 1):
            node.replace_input_with(position, value)
