"""Rules that fold constant scales, shifts and padding into convolutions and matrix products."""

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import FLOAT32, FLOAT64, Array
from onnxcc.frontend.simplify.builder import GraphBuilder
from onnxcc.frontend.simplify.exactness import must_be_exact
from onnxcc.frontend.simplify.matching import (
    attribute,
    has_one_use,
    need,
    only_if,
    operand,
    producer_of,
)

_LAYERS = ("Conv", "ConvTranspose", "Gemm")


def batch_norm(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Fold BatchNormalization into the layer before it."""
    scale, shift = batch_norm_terms(node, build)
    return _rescaled(need(node.inputs[0]), scale, shift, build)


def batch_norm_terms(node: ir.Node, build: GraphBuilder) -> tuple[Array, Array]:
    """A BatchNormalization's scale and shift for each channel."""
    training = attribute(node, "training_mode") or any(value.name for value in node.outputs[1:])
    only_if(not training, "it is in training mode")
    gain, bias, mean, variance = (
        need(build.known.stored(value), "its statistics are not constant").astype(FLOAT64)
        for value in node.inputs[1:]
    )
    only_if(gain.ndim == 1, "its statistics are not by channel")
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return scale, bias - mean * scale


def channel_arithmetic(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Fold an Add, Sub, Mul or Div by a per-channel constant into the layer before it."""
    only_if(build.opset >= 7)
    data, constant = node.inputs
    if node.op_type in ("Add", "Mul") and need(data).is_initializer():
        data, constant = constant, data
    array, shape = need(build.known.stored(constant)), need(build.known.shape(data))
    only_if(array.ndim <= len(shape) > 1 and build.known.shape(node.outputs[0]) == shape)
    only_if(_by_channel(array, len(shape)))
    terms = array.astype(FLOAT64).reshape(-1)
    if node.op_type == "Div" and (np.abs(np.frexp(terms)[0]) != 0.5).any():  # no power of two
        only_if(not must_be_exact(node, build.context.editor.graph))
    one, zero = np.ones(1), np.zeros(1)
    with np.errstate(all="ignore"):
        forms = {"Add": (one, terms), "Sub": (one, -terms), "Mul": (terms, zero)}
        scale, shift = forms.get(node.op_type, (1 / terms, zero))
        return _rescaled(need(data), scale, shift, build)


def _by_channel(array: Array, rank: int) -> bool:
    return bool(array.size == ((1,) * (rank - array.ndim) + array.shape)[1])


def _rescaled(value: ir.Value, scale: Array, shift: Array, build: GraphBuilder) -> ir.Value:
    """A copy of the layer that produces `value`, which gives `value * scale + shift`."""
    layer, known = producer_of(value, *_LAYERS), build.known
    weights, given = need(known.stored(layer.inputs[1])), operand(layer, 2)
    scaled = bool((scale != 1).any())
    only_if(has_one_use(value) and weights.dtype in (FLOAT32, FLOAT64))
    only_if(not scaled or has_one_use(layer.inputs[1]) or weights.size <= 1024)  # no second copy
    channels = need(known.shape(value))[1]
    assert isinstance(channels, int)
    scale = np.broadcast_to(scale, channels)
    bias = np.zeros(1) if given is None else need(known.stored(given))
    bias = bias * attribute(layer, "beta", 1.0) * scale + shift
    kernel = need(layer.inputs[1])
    with np.errstate(all="ignore"):
        if scaled:
            weights = (weights * _factors(layer, weights, scale)).astype(weights.dtype)
            kernel = build.constant(weights)
        bias = bias.astype(weights.dtype)
    only_if(np.isfinite(weights).all() and np.isfinite(bias).all())
    changed = {"beta": 1.0} if layer.op_type == "Gemm" else {}
    return build.clone(layer, layer.inputs[0], kernel, build.constant(bias), **changed)


def _factors(layer: ir.Node, weights: Array, scale: Array) -> Array:
    """The scale of each output channel, shaped to broadcast with the layer's weights."""
    spatial = (1,) * (weights.ndim - 2)
    if layer.op_type == "ConvTranspose":
        groups = attribute(layer, "group", 1)
        by_input = np.repeat(scale.reshape(groups, -1), len(weights) // groups, axis=0)
        return by_input.reshape(*by_input.shape, *spatial)
    if layer.op_type == "Gemm" and not attribute(layer, "transB"):
        return scale
    return scale.reshape(-1, 1, *spatial)


def matmul_add(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Fuse a MatMul of two matrices and the Add of a constant row into a Gemm."""
    known, (product, bias) = build.known, node.inputs
    if need(product).is_initializer():
        product, bias = bias, product
    matmul, row = producer_of(product, "MatMul"), need(known.stored(bias))
    only_if(build.opset >= 7 and has_one_use(product) and row.dtype == FLOAT32)
    only_if(all(len(need(known.shape(value))) == 2 for value in matmul.inputs))
    only_if(row.shape == need(known.shape(product))[1:])
    return build("Gemm", *matmul.inputs, bias)


def pad_into_conv(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Fold a Pad with zeros into the padding of the Conv after it."""
    known, pad = build.known, producer_of(node.inputs[0], "Pad")
    pads = need(known.argument(pad, "pads", 1))
    filler = operand(pad, 2)
    only_if(attribute(pad, "mode", "constant") == "constant" and not operand(pad, 3))
    only_if(not attribute(pad, "value") and not (filler and need(known.stored(filler)).any()))
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    only_if(min(pads) >= 0 and not any(before[:2] + after[:2]))
    only_if(attribute(node, "auto_pad", "NOTSET") in ("NOTSET", "VALID"))
    total = np.add(before[2:] + after[2:], attribute(node, "pads", 0)).tolist()
    return build.clone(node, pad.inputs[0], *node.inputs[1:], pads=total, auto_pad="NOTSET")
