"""Fuses biases and activations into the layers before them."""

from collections import Counter
from dataclasses import replace

from onnxcc.tools.convert.litert import arrays
from onnxcc.tools.convert.litert.arithmetic import apply, erf
from onnxcc.tools.convert.litert.network import Node

LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D", "TRANSPOSE_CONV", "FULLY_CONNECTED")
_ACTIVATED = ("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D", "FULLY_CONNECTED", "ADD", "MUL")
_ACTIVATION = "fusedActivationFunction"


def fuse(node: Node, uses: Counter[Node]) -> Node:
    if node.op == "ERF":
        return erf(node.inputs[0])
    if node.op not in ("ADD", "RELU", "RELU6"):
        return node
    layer = node.inputs[0]
    while layer.op == "RESHAPE" and uses[layer] <= 1:
        layer = layer.inputs[0]
    if uses[layer] > 1 or _ACTIVATION in layer.options:
        return node
    if node.op != "ADD" and layer.op in _ACTIVATED:
        fused = replace(layer, options={**layer.options, _ACTIVATION: node.op})
    elif node.op == "ADD" and layer.op in LAYERS and _is_bias(node, layer):
        bias = apply("add", layer.inputs[-1], arrays.reshape(node.inputs[1], [node.inputs[1].size]))
        fused = replace(layer, inputs=(*layer.inputs[:-1], bias))
    else:
        return node
    fused.name = node.name or fused.name
    return arrays.reshape(fused, node.shape)


def join_reshapes(node: Node, _: Counter[Node]) -> Node:
    return arrays.reshape(node.inputs[0], node.shape) if node.op == "RESHAPE" else node


def _is_bias(addition: Node, layer: Node) -> bool:
    term, channels = addition.inputs[1], layer.shape[-1]
    per_channel = term.size == 1 or term.size == term.shape[-1] == channels
    return term.array is not None and per_channel and addition.size == layer.size
