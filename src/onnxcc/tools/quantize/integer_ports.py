"""Gives a QDQ model integer inputs and outputs, by dropping the conversions at its borders."""

from collections.abc import Collection

import onnx_ir as ir

from onnxcc.frontend.graph.editor import Editor
from onnxcc.frontend.graph.port_scales import annotate
from onnxcc.frontend.simplify.driver import remove_unused
from onnxcc.tools.quantize.dataflow import activations


def data_ports(graph: ir.Graph) -> set[str]:
    """The inputs and outputs that can become integers. Settings, such as thresholds, cannot."""
    inputs, outputs = ({str(v.name) for v in side} for side in (graph.inputs, graph.outputs))
    return (inputs ^ outputs) & activations(graph)


def make_integer(model: ir.Model, names: Collection[str]) -> None:
    """Each such input must be read by one QuantizeLinear, and each output be dequantized."""
    graph, fresh = model.graph, Editor(model).names.fresh
    for real in [value for value in graph.inputs if value.name in names]:
        for quantizer in real.consumers():
            quantizer.outputs[0].replace_all_uses_with(real)
            _annotate(real, quantizer)
    for real in dict.fromkeys(value for value in graph.outputs if value.name in names):
        dequantizer = real.producer()
        assert dequantizer is not None and dequantizer.inputs[0] is not None
        integer, name = dequantizer.inputs[0], real.name
        real.name = fresh(f"{name}/real")
        integer.name, integer.shape, integer.doc_string = name, real.shape, real.doc_string
        _annotate(integer, dequantizer)
        for position in [k for k, value in enumerate(graph.outputs) if value is real]:
            graph.outputs[position] = integer
    remove_unused(model)


def _annotate(port: ir.Value, conversion: ir.Node) -> None:
    _, scale, zero = conversion.inputs
    assert scale is not None and zero is not None and zero.dtype is not None
    port.type = ir.TensorType(zero.dtype)
    annotate(port, scale, zero)
