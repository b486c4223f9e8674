"""Fuses biases, scales and activations into the layers before them."""

from collections import Counter
from dataclasses import replace

import numpy as np

from onnxcc.base.dtypes import FLOAT32, INT32
from onnxcc.tools.convert.litert import arrays
from onnxcc.tools.convert.litert.arithmetic import apply, erf
from onnxcc.tools.convert.litert.network import Node, QParams, constant

LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D", "TRANSPOSE_CONV", "FULLY_CONNECTED")
_ACTIVATED = ("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D", "FULLY_CONNECTED", "ADD", "MUL")
_ACTIVATION = "fusedActivationFunction"


def fuse(node: Node, uses: Counter[Node]) -> Node:
    if node.op == "ERF":
        return erf(node.inputs[0])
    if node.op not in ("ADD", "MUL", "DIV", "RELU", "RELU6"):
        return node
    layer = node.inputs[0]
    while layer.op == "RESHAPE" and uses[layer] <= 1:
        layer = layer.inputs[0]
    if uses[layer] > 1 or _ACTIVATION in layer.options:
        return node
    if node.op in ("MUL", "DIV"):
        if not (scaled := _scaled(layer, node)):
            return node
        fused = scaled
    elif node.op != "ADD" and layer.op in _ACTIVATED:
        fused = replace(layer, options={**layer.options, _ACTIVATION: node.op})
    elif node.op == "ADD" and layer.op in LAYERS and _by_channel(node, layer):
        bias = apply("add", layer.inputs[-1], arrays.reshape(node.inputs[1], [node.inputs[1].size]))
        fused = replace(layer, inputs=(*layer.inputs[:-1], bias))
    else:
        return node
    fused.name = node.name or fused.name
    return arrays.reshape(fused, node.shape)


def join_reshapes(node: Node, _: Counter[Node]) -> Node:
    return arrays.reshape(node.inputs[0], node.shape) if node.op == "RESHAPE" else node


def _by_channel(operation: Node, layer: Node) -> bool:
    """Whether the second operand is a constant for each of a layer's channels."""
    term, channels = operation.inputs[1], layer.shape[-1]
    per_channel = term.size == 1 or term.size == term.shape[-1] == channels
    return term.array is not None and per_channel and operation.size == layer.size


def _scaled(layer: Node, operation: Node) -> Node | None:
    """A quantized layer with a factor in its scales, as from a BatchNormalization after it."""
    if layer.op not in LAYERS or layer.op == "CONV_3D" or not _by_channel(operation, layer):
        return None
    weights, bias, given = layer.inputs[1], layer.inputs[-1], operation.inputs[1].array
    if not weights.qparams or weights.array is None or given is None or not given.all():
        return None
    factors = given.ravel() if operation.op == "MUL" else 1 / given.ravel()
    depthwise = layer.op == "DEPTHWISE_CONV_2D"
    each = factors if depthwise else factors.reshape(-1, *[1] * (weights.rank - 1))
    array, scale = weights.array * each, weights.qparams.scale * np.abs(each)
    if weights.qparams.zero.any() or not np.max(array / scale) < 127.5:  # -128 has no negative.
        return None
    inputs = list(layer.inputs)
    inputs[1] = constant(array, FLOAT32, QParams(scale, np.zeros(scale.shape, INT32)))
    inputs[-1] = apply("mul", bias, constant(factors, FLOAT32))
    return replace(layer, inputs=tuple(inputs))
