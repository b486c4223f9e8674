"""Finds what the integers of a model's inputs and outputs stand for."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import FLOAT32, INT32, Array

# Where onnx_ir keeps a value's entry in the annotation, and ONNX's keys in it.
_ANNOTATION, _KEYS = "quant_parameter_tensor_names", ("SCALE_TENSOR", "ZERO_POINT_TENSOR")


class PortScale(NamedTuple):
    """real = scale * (integer - zero_point). Both are scalars, or vectors along `axis`."""

    scale: Array
    zero_point: Array
    axis: int | None = None


def annotate(port: ir.Value, scale: ir.Value, zero_point: ir.Value) -> None:
    """Name a port's parameters in the graph's `quantization_annotation`."""
    port.meta[_ANNOTATION] = dict(zip(_KEYS, (scale.name, zero_point.name)))


def port_scales(graph: ir.Graph) -> dict[str, PortScale]:
    """The scale of each input that is dequantized, and of each output that is quantized.

    For one that only an If or a Loop touches, it comes from the graph's annotation.
    """
    found = {}
    for port in (*graph.inputs, *graph.outputs):
        if node := _quantizer_of(port):
            scale = _parameters(node.inputs[1:], node.attributes.get_int("axis", 1))
        else:
            names = port.meta.get(_ANNOTATION, {})
            scale = _parameters([graph.initializers.get(names.get(key)) for key in _KEYS], None)
        if scale and port.name:
            found[port.name] = scale
    return found


def _quantizer_of(port: ir.Value) -> ir.Node | None:
    """The QuantizeLinear that makes an output, or the DequantizeLinear that reads an input."""
    if maker := port.producer():
        nodes = [maker] * (maker.op_type == "QuantizeLinear")
    else:
        nodes = [
            node
            for node, position in port.uses()
            if (node.op_type, position) == ("DequantizeLinear", 0)
        ]
    plain = all(
        node.domain in ("", "com.microsoft")
        and node.inputs[1:] == nodes[0].inputs[1:]
        and not node.attributes.get_int("block_size")
        for node in nodes
    )
    return nodes[0] if nodes and plain else None


def _parameters(values: Sequence[ir.Value | None], axis: int | None) -> PortScale | None:
    """From a scale and any zero point, if they are constant."""
    given = [ir.convenience.get_const_tensor(value) for value in values if value]
    arrays = [tensor.numpy() for tensor in given if tensor is not None]
    if not values[0] or len(arrays) < len(given):
        return None
    scale = arrays[0].astype(FLOAT32)
    zero = (arrays[1] if arrays[1:] else np.zeros(scale.shape)).astype(INT32)
    if zero.size != scale.size or not (np.isfinite(scale) & (scale > 0)).all():
        return None
    if scale.size == 1:
        return PortScale(scale.reshape(()), zero.reshape(()))
    return None if axis is None else PortScale(scale, zero, axis)
