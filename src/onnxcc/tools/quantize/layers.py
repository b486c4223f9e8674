"""Finds the layers to quantize: Conv, Gemm and MatMul with constant weights, in one common form."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import FLOAT32, Array
from onnxcc.frontend.graph.editor import tensors_by_name
from onnxcc.frontend.infer.tracer import origin_of

LAYER_TYPES = ("Conv", "Gemm", "MatMul")


@dataclass(eq=False)
class LinearLayer:
    """Tensors are referred to by name, so that a layer is valid for copies of its graph."""

    node: ir.Node
    input: str
    product: str
    """The node's output."""
    output: str
    """The output after the bias: `product`, or that of a separate Add."""
    weights: Array
    """[group, output channel, input channel, tap], with the channels counted within the group."""
    bias: Array
    """[group, output channel]"""
    kernel: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return origin_of(self.node).name

    @property
    def axis(self) -> int:
        """The channel axis of the input and the output."""
        return 1 if self.kernel else -1

    def by_input(self, values: Array) -> Array:
        """Reshape one value for each input channel to broadcast with the weights."""
        return values.reshape(len(self.weights), 1, -1, 1)

    def stored(self, weights: Array) -> tuple[Array, int]:
        """The weights in the node's own layout, and their output channel axis."""
        rows = weights.reshape(self.bias.size, -1, *self.kernel)
        return (np.ascontiguousarray(rows.T), 1) if self.node.op_type == "MatMul" else (rows, 0)


def all_tensors(graph: ir.Graph) -> dict[str, ir.Value]:
    """The values of a graph and of its subgraphs. The simplifier has made their names unique."""
    graphs = (graph, *graph.subgraphs())
    return {name: value for each in graphs for name, value in tensors_by_name(each).items()}


def is_float(value: ir.Value) -> bool:
    """Whether a value is a float32 tensor, and not, say, a sequence of those."""
    return isinstance(value.type, ir.TensorType) and value.dtype == ir.DataType.FLOAT


def constant_array(value: ir.Value | None) -> Array | None:
    """The array of a float32 constant, if it has elements."""
    if value is None or not is_float(value):
        return None
    if (node := value.producer()) is not None and kind(node) == "Cast":  # stored as float16
        value = node.inputs[0] or value
    if value.const_value is None or not value.const_value.size:
        return None
    array: Array = value.const_value.numpy().astype(FLOAT32, copy=False)
    return array


def float_constant(value: ir.Value | None) -> Array | None:
    """The array of a float32 constant, if it has elements and all are finite."""
    array = constant_array(value)
    return array if array is not None and np.isfinite(array).all() else None


def only_reader(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The sole consumer of a value, if it is one of these operators."""
    readers = value.consumers()
    alone = len(readers) == 1 and kind(readers[0]) in op_types and not value.is_graph_output()
    return readers[0] if alone and readers[0].graph is value.graph else None


def kind(node: ir.Node | None) -> str:
    """The operator, if it is a standard one."""
    return node.op_type if node is not None and not node.domain else ""


def find_layers(graph: ir.Graph) -> list[LinearLayer]:
    """The layers of a graph and of its subgraphs, in order."""
    found = (_layer(node) for node in graph.all_nodes() if kind(node) in LAYER_TYPES)
    return [layer for layer in found if layer]


def _layer(node: ir.Node) -> LinearLayer | None:
    source, given, *rest = node.inputs
    weights, settings = float_constant(given), node.attributes
    if weights is None or source is None or source.is_initializer() or settings.get_int("transA"):
        return None
    if node.op_type == "Conv":
        kernel, groups = weights.shape[2:], settings.get_int("group", 1)
    elif weights.ndim == 2:
        kernel, groups = (), 1
        weights = weights if settings.get_int("transB") else weights.T
        weights = weights * FLOAT32.type(settings.get_float("alpha", 1.0))
    else:
        return None
    count, output = len(weights), node.outputs[0]
    bias: Array | None = np.zeros(count, FLOAT32)
    if rest and rest[0] is not None:
        bias = _vector(rest[0], count, 2)
    elif node.op_type == "MatMul" and (adder := only_reader(output, "Add")) is not None:
        other = adder.inputs[adder.inputs[0] is output]
        if (added := _vector(other, count, len(source.shape or [1]))) is not None:
            bias, output = added, adder.outputs[0]
    if bias is None:
        return None
    return LinearLayer(
        node,
        str(source.name),
        str(node.outputs[0].name),
        str(output.name),
        weights.reshape(groups, count // groups, weights.shape[1], math.prod(kernel)),
        bias.reshape(groups, -1) * FLOAT32.type(settings.get_float("beta", 1.0)),
        kernel,
        _pads(node, kernel),
    )


def _vector(value: ir.Value | None, count: int, most_axes: int) -> Array | None:
    """A constant that varies along the last axis alone."""
    array = float_constant(value)
    if array is None or array.ndim > most_axes or array.size not in (1, count):
        return None
    return np.resize(array, count) if math.prod(array.shape[:-1]) == 1 else None


def _pads(node: ir.Node, kernel: tuple[int, ...]) -> tuple[int, ...]:
    """The padding. For `auto_pad`, which depends on the input's size, its upper bound."""
    if not node.attributes.get_string("auto_pad", "").startswith("SAME"):
        return tuple(node.attributes.get_ints("pads") or [0] * 2 * len(kernel))
    dilations = node.attributes.get_ints("dilations") or [1] * len(kernel)
    totals = [(size - 1) * dilation for size, dilation in zip(kernel, dilations)]
    return (*(total // 2 for total in totals), *(total - total // 2 for total in totals))
