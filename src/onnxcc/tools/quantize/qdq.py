"""Applies a plan to a copy of the float model, in QDQ form.

A fake-quantized version (QuantizeLinear, then DequantizeLinear) is built beside each encoded
tensor. The chosen consumers are switched to it, and dead nodes are then removed.
"""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import FLOAT32, INT8, UINT8, Array
from onnxcc.frontend.graph.editor import Editor
from onnxcc.frontend.simplify.driver import remove_unused
from onnxcc.tools.quantize.carried import Carried, Slot, carried_values
from onnxcc.tools.quantize.dataflow import data_inputs
from onnxcc.tools.quantize.gptq import Int8Weights, round_layer
from onnxcc.tools.quantize.layers import (
    LAYER_TYPES,
    LinearLayer,
    all_tensors,
    constant_array,
    float_constant,
    kind,
)
from onnxcc.tools.quantize.masks import LEAST_FILL
from onnxcc.tools.quantize.plan import Plan
from onnxcc.tools.quantize.ranges import Grid
from onnxcc.tools.quantize.scale_groups import moved_inputs

type Unit = LinearLayer | str
"""The unit of mixed precision: a layer, or a tensor as its other consumers read it."""

_TAKES_QUANTIZED_CONSTANTS = {
    "Add", "Sub", "Mul", "Div", "Min", "Max", "Sum", "PRelu", "Where", "Concat", "Gather", "MatMul",
    "Gemm",
}  # fmt: skip


class QdqWriter:
    """An instance writes one model, by `chosen`, `all_integer` or `switched`."""

    def __init__(self, model: ir.Model, plan: Plan) -> None:
        self.int8_outputs: set[str] = set()
        """The outputs of the products that end up with both operands in 8 bits."""
        self._model, self._plan = model.clone(), plan
        self._graph, self._editor = self._model.graph, Editor(self._model)
        self._values = all_tensors(self._graph)
        self._originals = dict.fromkeys(self._graph.all_nodes())
        # Each graph comes after those that it is nested in.
        self._order = {graph: k for k, graph in enumerate((self._graph, *self._graph.subgraphs()))}
        self._crossing: set[str] = set()  # the results of control flow that arrive as integers
        self._codes: dict[str, ir.Value] = {}
        self._qdq: dict[str, ir.Value] = {}
        self._restored: dict[str, ir.Value] = {}
        self._grids: dict[Grid, list[ir.Value]] = {}
        self._switches: dict[Unit, ir.Value] = {}

    def chosen(self, units: Collection[Unit], ports: Collection[str] = ()) -> ir.Model:
        """The model with these units in int8, and these inputs and outputs rounded to 8 bits."""
        self._convert(units)
        self._round_ports(ports)
        return self._finished()

    def switched(self, units: Sequence[Unit]) -> ir.Model:
        """The model with an extra last input, which says for each unit whether it is int8."""
        name = self._editor.names.fresh("int8")
        switches = ir.val(name, ir.DataType.BOOL, [len(units)])
        self._graph.inputs.append(switches)
        for number, unit in enumerate(units):
            position = self._editor.constant(f"{name}/position", np.array(number, np.int64))
            self._switches[unit] = self._add("Gather", [switches, position], name)
        return self.chosen(units)

    def all_integer(self, ports: Collection[str]) -> ir.Model:
        """The model with every operator between DequantizeLinear and QuantizeLinear."""
        plan = self._plan
        crossing = [
            (each, grid)
            for each in carried_values(self._graph)
            if (grid := self._shared_grid(each))
        ]
        self._crossing = {str(value.name) for each, _ in crossing for value in each.results}
        for each, grid in crossing:
            for slot in each.slots:
                self._fill(slot, grid)
        self._dequantize_results()
        self._convert({*plan.rounded, *plan.encodings})
        for node in self._originals:
            if kind(node) == "ConvTranspose":
                self._round_transposed(node)
            elif kind(node) in _TAKES_QUANTIZED_CONSTANTS:
                self._round_constants(node)
        outputs = (value for value in self._graph.outputs if not value.is_graph_input())
        self._round_ports({*ports, *(str(x.name) for x in outputs if x.name in plan.encodings)})
        return self._finished()

    def _shared_grid(self, carried: Carried) -> Grid | None:
        """The grid on which a value can cross the border of an If, a Loop or a Scan."""
        encodings = self._plan.encodings
        used = [value for value in carried.results if value.uses() or value.is_graph_output()]
        if not used or any(value.name not in encodings for value in used):
            return None
        return encodings[str(used[0].name)].grid

    def _dequantize_results(self) -> None:
        """Give floats to what reads a result of control flow, and is not switched otherwise."""
        for name in sorted(self._crossing & self._plan.encodings.keys()):
            value = self._values[name]
            for node, position in list(value.uses()):
                if node in self._originals and position not in dict(data_inputs(node)):
                    node.replace_input_with(position, self._restore(name))
            if isinstance(graph := value.graph, ir.Graph) and graph is not self._graph:
                for position in [k for k, output in enumerate(graph.outputs) if output is value]:
                    graph.outputs[position] = self._restore(name)

    def _fill(self, slot: Slot, grid: Grid) -> None:
        """Replace a slot's value by its integers on a grid."""
        value, (owner, position) = slot.value, slot
        assert value is not None
        name = str(value.name)
        if (array := constant_array(value)) is not None:
            codes = self._editor.constant(f"{name}/int8", self._stored(grid.codes(array)))
        elif name in self._plan.encodings and self._plan.encodings[name].grid == grid:
            self._fake_quantized(name)
            codes = self._codes[name]
        else:
            codes = self._add("QuantizeLinear", [value, *self._grid(grid, name)], name)
        if isinstance(owner, ir.Node):
            owner.replace_input_with(position, codes)
            return
        if codes.graph is not owner or codes.is_graph_output() or not codes.producer():
            owner.append(copy := self._editor.node("Identity", [codes], name))
            codes = copy.outputs[0]
        codes.type, owner.outputs[position] = self._integer_type, codes

    @property
    def _integer_type(self) -> ir.TensorType:
        return ir.TensorType(ir.DataType.INT8 if self._plan.signed else ir.DataType.UINT8)

    def _round_ports(self, names: Collection[str]) -> None:
        for value in (value for value in self._graph.inputs if value.name in names):
            rounded = self._fake_quantized(str(value.name))
            for node, position in list(value.uses()):
                if kind(node) != "QuantizeLinear":
                    node.replace_input_with(position, rounded)
        for position, value in enumerate(self._graph.outputs):
            if (name := str(value.name)) in names:
                if name in self._plan.by_position and name not in self._restored:
                    self._round_by_position(name, *self._plan.by_position[name])
                self._graph.outputs[position] = self._restore(name)

    def _round_by_position(self, name: str, axis: int, grids: Sequence[Grid]) -> None:
        scales = np.array([grid.scale for grid in grids], FLOAT32)
        zeros = self._stored(np.array([grid.zero for grid in grids]))
        given = [
            self._editor.constant(f"{name}/{k}", x) for k, x in (("scale", scales), ("zero", zeros))
        ]
        codes = self._add("QuantizeLinear", [self._values[name], *given], name, axis=axis)
        self._restored[name] = self._add("DequantizeLinear", [codes, *given], name, axis=axis)

    def _finished(self) -> ir.Model:
        for node in (x for x in self._originals if kind(x) in (*LAYER_TYPES, "ConvTranspose")):
            if all(x and kind(x.producer()) == "DequantizeLinear" for x in node.inputs[:2]):
                self.int8_outputs.add(str(node.outputs[0].name))
        for name, restored in self._restored.items():  # The value that is read keeps the name.
            if not ((old := self._values[name]).is_graph_output() or old.is_graph_input()):
                self._rename(restored, old)
        for name in self._crossing & self._values.keys():
            self._values[name].type = self._integer_type
        self._graph.sort()
        remove_unused(self._model)
        self._sink_dequantizers()
        return self._model

    def _sink_dequantizers(self) -> None:
        """Give each subgraph its own DequantizeLinear, which runtimes fuse only within a graph."""
        for graph in list(self._graph.subgraphs()):
            copies: dict[ir.Value, ir.Value] = {}
            for node in list(graph):
                for position, value in enumerate(node.inputs):
                    maker = value.producer() if value else None
                    if value and maker and kind(maker) == "DequantizeLinear":
                        if maker.graph is not graph and value not in copies:
                            inputs, stem = [x for x in maker.inputs if x], str(value.name)
                            copy = self._editor.node(
                                maker.op_type, inputs, stem, **maker.attributes
                            )
                            graph.insert_before(node, copy)
                            copies[value] = copy.outputs[0]
                        node.replace_input_with(position, copies.get(value, value))
        remove_unused(self._model)

    def _add(
        self, op_type: str, inputs: Sequence[ir.Value], stem: str, **attributes: object
    ) -> ir.Value:
        """Add a node to the innermost of its inputs' graphs."""
        graphs = (value.graph for value in inputs if isinstance(value.graph, ir.Graph))
        node = self._editor.node(op_type, inputs, stem, **attributes)
        max(graphs, key=self._order.__getitem__).append(node)
        return node.outputs[0]

    def _copy(
        self, node: ir.Node, inputs: Sequence[ir.Value | None], **changed: float
    ) -> Sequence[ir.Value]:
        """Copy a node with other inputs. The copy takes its name, as the original may die."""
        fresh = self._editor.names.fresh
        outputs = [ir.Value(name=fresh(f"{value.name}/int8")) for value in node.outputs]
        copy = ir.node(node.op_type, inputs, {**node.attributes, **changed}, outputs=outputs)
        copy.name, node.name = node.name, fresh(f"{node.name or node.op_type}/float")
        assert node.graph is not None
        node.graph.insert_after(node, copy)
        return outputs

    def _rename(self, new: ir.Value, old: ir.Value) -> None:
        name, old.name = old.name, self._editor.names.fresh(f"{old.name}/float")
        new.name, new.type, new.shape, new.doc_string = name, old.type, old.shape, old.doc_string

    def _convert(self, units: Collection[Unit]) -> None:
        plan = self._plan
        layers = {layer.product: layer for layer in plan.layers}
        moves = {n.outputs[0].name for each in plan.encodings.values() for n in each.group.moves}
        for node, name in [(node, node.outputs[0].name) for node in self._originals]:
            if name in layers:
                self._convert_layer(layers[name], node, layers[name] in units)
            elif name not in moves:
                for position, value in list(data_inputs(node)):
                    if value.name in plan.encodings and value.name in units:
                        node.replace_input_with(position, self._restore(value.name))
        for name, qdq in self._qdq.items():
            for node in self._values[name].consumers():
                if kind(node) == "Shape" and name not in self._crossing:
                    node.replace_input_with(0, qdq)

    def _convert_layer(self, layer: LinearLayer, node: ir.Node, int8: bool) -> None:
        plan, results = self._plan, []
        source = plan.encodings.get(layer.input)
        equalized = bool(source and source.group.producers and not source.equalizer.is_neutral)
        if int8:
            weights, axis = layer.stored(plan.rounded[layer].weights)
            rounded = dataclasses.replace(plan.rounded[layer], weights=weights)
            grid = plan.encodings[layer.input].grid
            parameters = self._parameters(layer.name, rounded, axis, grid)
            results.append(self._layer(layer, node, self._fake_quantized(layer.input), *parameters))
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
        """The first (int8) variant, or a Where between both if the unit has a switch."""
        if unit not in self._switches:
            return variants[0]
        return self._add("Where", [self._switches[unit], *variants], "either")

    def _layer(
        self, layer: LinearLayer, node: ir.Node, x: ir.Value, weights: ir.Value, bias: ir.Value
    ) -> ir.Value:
        if node.op_type == "MatMul":
            return self._add("Add", [self._copy(node, [x, weights])[0], bias], layer.name)
        plain = {"alpha": 1.0, "beta": 1.0, "transB": 1} if node.op_type == "Gemm" else {}
        return self._copy(node, [x, weights, bias], **plain)[0]

    def _parameters(self, stem: str, rounded: Int8Weights, axis: int, grid: Grid) -> list[ir.Value]:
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
                self._editor.constant(f"{stem}/zero", self._stored(np.array(grid.zero))),
            ]
        return self._grids[grid]

    def _stored(self, codes: Array) -> Array:
        return np.asarray(codes - 128, INT8) if self._plan.signed else codes.astype(UINT8)

    def _fake_quantized(self, name: str) -> ir.Value:
        """A tensor equalized, quantized and dequantized."""
        if name not in self._qdq:
            group, value = self._plan.encodings[name].group, self._values[name]
            if name in group.sources:
                self._pair(name, self._equalized(name, value))
            else:
                node = value.producer()
                assert node is not None
                moved = [self._fake_quantized(each) for each in moved_inputs(node)]
                copies = self._copy(node, [*moved, *node.inputs[len(moved) :]])
                for old, new in zip(node.outputs, copies):
                    if old.name in self._plan.encodings:
                        self._pair(old.name, new)
        return self._qdq[name]

    def _pair(self, name: str, value: ir.Value) -> None:
        grid = self._grid(self._plan.encodings[name].grid, name)
        if name not in self._crossing:
            value = self._add("QuantizeLinear", [value, *grid], name)
        self._codes[name] = value
        self._qdq[name] = self._add("DequantizeLinear", [value, *grid], name)

    def _equalized(self, name: str, value: ir.Value) -> ir.Value:
        encoding = self._plan.encodings[name]
        if encoding.group.producers:
            return value
        factors, shifts = encoding.equalizer.factors, encoding.equalizer.shifts
        return self._affine(name, value, 1 / factors, -shifts / factors)

    def _restore(self, name: str) -> ir.Value:
        """A tensor after fake quantization, with its equalization undone."""
        if name not in self._restored:
            equalizer, qdq = self._plan.encodings[name].equalizer, self._fake_quantized(name)
            value = self._affine(name, qdq, equalizer.factors, equalizer.shifts)
            self._restored[name] = self._either(name, value, self._values[name])
        return self._restored[name]

    def _affine(self, name: str, value: ir.Value, factors: Array, terms: Array) -> ir.Value:
        for op_type, numbers, neutral in (("Mul", factors, 1), ("Add", terms, 0)):
            if (numbers != neutral).any():
                axes = len(self._plan.encodings[name].group.readers[0].kernel)
                array = numbers.astype(FLOAT32).reshape(-1, *[1] * axes)
                operand = self._editor.constant(f"{name}/by", array)
                value = self._add(op_type, [value, operand], name)
        return value

    def _round_constants(self, node: ir.Node) -> None:
        name, plan = node.outputs[0].name, self._plan
        if name not in plan.activations or any(layer.product == name for layer in plan.layers):
            return
        for position, value in list(data_inputs(node)):
            array, name = constant_array(value), str(value.name)
            if array is not None and (fill := self._plan.fills.get(name)):
                array = np.where(array * np.sign(fill) >= LEAST_FILL, fill, array)
            if array is not None and np.isfinite(array).all():
                grid = Grid.for_constant(array)
                codes = self._editor.constant(f"{name}/int8", self._stored(grid.codes(array)))
                restored = self._add("DequantizeLinear", [codes, *self._grid(grid, name)], name)
                node.replace_input_with(position, restored)

    def _round_transposed(self, node: ir.Node) -> None:
        """Quantize a ConvTranspose. Its weights are [in, out, ...], so groups share scales."""
        source, given, bias = (*node.inputs, None)[:3]
        name = next((name for name, qdq in self._qdq.items() if qdq is source), None)
        weights, added = float_constant(given), float_constant(bias)
        if name is None or weights is None:
            return
        grid, rows = self._plan.encodings[name].grid, weights.swapaxes(0, 1)
        added = np.zeros(len(rows)) if added is None else added
        largest = np.abs(added).reshape(-1, len(rows)).max(0)
        rounded = round_layer(rows.reshape(1, len(rows), -1), largest[None], grid.scale)
        codes = np.ascontiguousarray(rounded.weights.reshape(rows.shape).swapaxes(0, 1), INT8)
        sums = np.rint(added / np.resize(rounded.scales, len(added)) / grid.scale).astype(np.int32)
        parameters = self._parameters(name, Int8Weights(codes, rounded.scales, sums), 1, grid)
        for position, value in enumerate(parameters[: 1 + (float_constant(bias) is not None)], 1):
            node.replace_input_with(position, value)
