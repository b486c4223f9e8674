"""A model that computes in float16 or bfloat16 is quantized as its float32 equivalent."""

from collections.abc import Mapping

import onnx_ir as ir

from onnxcc.base.dtypes import FLOAT32
from onnxcc.frontend.graph.compression import compress_weights
from onnxcc.frontend.graph.editor import Editor, prepend, tensors_by_name

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype")


def computes_in_half(graph: ir.Graph) -> bool:
    """False if it only stores weights so."""
    made = (value for node in graph.all_nodes() for value in node.outputs)
    return any(value.dtype in _HALVES for value in (*graph.inputs, *made))


def widen(model: ir.Model) -> None:
    """Make every 16-bit float a float32, in the inputs and outputs too."""
    for value in (value for graph in model.graphs() for value in tensors_by_name(graph).values()):
        if value.dtype in _HALVES:
            value.dtype = ir.DataType.FLOAT
            if value.const_value is not None:
                value.const_value = _widened(value.const_value)
    for node in model.graph.all_nodes():
        for name, given in list(node.attributes.items()):
            if given.type == ir.AttributeType.TENSOR and given.value.dtype in _HALVES:
                node.attributes[name] = ir.AttrTensor(name, _widened(given.value))
            elif name in _TYPE_ATTRIBUTES and given.value in _HALVES:
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT.value)


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.Tensor(tensor.numpy().astype(FLOAT32), name=tensor.name)


def port_types(graph: ir.Graph) -> dict[str, ir.DataType]:
    """The inputs and outputs that are 16-bit floats."""
    ports = (*graph.inputs, *graph.outputs)
    return {str(port.name): port.dtype for port in ports if port.dtype and port.dtype in _HALVES}


def restore(model: ir.Model, types: Mapping[str, ir.DataType]) -> None:
    """Give the float ports their types back, and the weights that are left their size."""
    graph, editor = model.graph, Editor(model)
    for port in dict.fromkeys((*graph.inputs, *graph.outputs)):
        if (name := str(port.name)) not in types or port.dtype != ir.DataType.FLOAT:
            continue
        if port.is_graph_input():
            readers = list(port.uses())
            cast = editor.node("Cast", [port], name, to=ir.DataType.FLOAT.value)
            for node, position in readers:
                node.replace_input_with(position, cast.outputs[0])
            prepend(graph, [cast])
            port.type = ir.TensorType(types[name])
            continue
        graph.append(cast := editor.node("Cast", [port], name, to=types[name].value))
        port.name, half = editor.names.fresh(f"{name}/float32"), cast.outputs[0]
        half.name, half.type, half.shape = name, ir.TensorType(types[name]), port.shape
        for position in [k for k, value in enumerate(graph.outputs) if value is port]:
            graph.outputs[position] = half
    compress_weights(editor, most_error=0)
