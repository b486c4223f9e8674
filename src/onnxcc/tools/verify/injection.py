"""Builds a reference model into which the tested engine's intermediate tensors are injected."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxcc.base.arrays import Port
from onnxcc.frontend.graph.editor import Editor, tensors_by_name
from onnxcc.tools.verify.compare import tolerance_for
from onnxcc.tools.verify.discontinuities import OUTPUT_SCALES, Discontinuity, Kind
from onnxcc.tools.verify.ties import VALIDATORS


class InjectedModel:
    """A copy that still computes each `given` tensor, but whose consumers read a new input.

    Attributes:
        inputs: For each given tensor, the name of the input that takes its value.
        evidence: For each discontinuity, the added outputs that it is checked against. For TopK and
            NonMaxSuppression these are its inputs (None if omitted); for a step, its result on the
            reference's own operands; for a quantizer, its results perturbed down and up.
    """

    def __init__(
        self,
        model: ir.Model,
        outputs: Sequence[str],
        discontinuities: Sequence[Discontinuity],
        given: Sequence[Port],
        dtypes: Mapping[str, np.dtype],
        tolerance: float,
    ) -> None:
        self.model = model.clone()
        self.inputs: dict[str, str] = {}
        self.evidence: dict[ir.Node, list[str | None]] = {}
        self._editor, self._dtypes, self._tolerance = Editor(self.model), dtypes, tolerance
        graph = self.model.graph
        values, twins = tensors_by_name(graph), dict(zip(model.graph, graph))
        own_inputs = {node: list(node.inputs) for node in graph}
        graph.outputs[:] = [values[name] for name in outputs]
        for port in given:
            self._replace(values[port.name], port)
        for discontinuity in discontinuities:
            node = twins[discontinuity.node]
            found: Sequence[ir.Value | None] = []
            if discontinuity.kind is Kind.QUANTIZER:
                found = [self._perturbed(node, sign) for sign in (-1, 1)]
            elif discontinuity.kind is Kind.STEP:
                found = [self._duplicate(node, own_inputs[node])]
            elif node.op_type in VALIDATORS:
                found = [value and self._add("Identity", value) for value in node.inputs]
            graph.outputs.extend(filter(None, found))
            self.evidence[discontinuity.node] = [value.name if value else None for value in found]

    def _replace(self, value: ir.Value, port: Port) -> None:
        name = self._editor.names.fresh(f"{value.name}/given")
        dtype = ir.TensorType(ir.DataType.from_numpy(port.dtype))
        stand_in = ir.Value(name=name, type=dtype, shape=ir.Shape(port.shape or ()))
        for node, position in list(value.uses()):
            node.replace_input_with(position, stand_in)
        self.model.graph.inputs.append(stand_in)
        self.inputs[port.name] = name

    def _perturbed(self, node: ir.Node, sign: int) -> ir.Value:
        """A quantizer's result with its input moved up or down by the tolerance."""
        inputs, position = list(node.inputs), OUTPUT_SCALES[node.op_type]
        first, scale = inputs[0], inputs[position]
        assert first is not None and scale is not None
        dtype = self._dtypes.get(str(scale.name), np.dtype(np.float32))
        error = sign * tolerance_for(dtype, self._tolerance)
        if node.op_type == "QuantizeLinear":
            levels = 256 ** self._dtypes[str(node.outputs[0].name)].itemsize
            steps = self._editor.constant("steps", np.array(error * levels, dtype))
            shift = self._add("Mul", self._add("ReduceMin", scale, keepdims=0), steps)
            inputs[0] = self._add("Add", first, shift)
        else:  # The float that it rounds is internal, so move it through the output scale.
            factor = self._editor.constant("factor", np.array(1 - error, dtype))
            inputs[position] = self._add("Mul", scale, factor)
        return self._duplicate(node, inputs)

    def _duplicate(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> ir.Value:
        result = ir.Value(name=self._editor.names.fresh(f"{node.outputs[0].name}/again"))
        attributes = list(node.attributes.values())
        copy = ir.Node(node.domain, node.op_type, inputs, attributes, outputs=[result])
        copy.name = result.name
        self.model.graph.append(copy)
        return result

    def _add(self, op_type: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
        node = self._editor.node(op_type, inputs, "evidence", **attributes)
        self.model.graph.append(node)
        return node.outputs[0]
