"""Finds what the integers of a model's inputs and outputs stand for."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import FLOAT32, INT32, Array


class PortScale(NamedTuple):
    """real = scale * (integer - zero_point). Both are scalars, or vectors along `axis`."""

    scale: Array
    zero_point: Array
    axis: int | None = None


def port_scales(graph: ir.Graph) -> dict[str, PortScale]:
    """The scale of each input that is only dequantized, and of each output that is quantized."""
    found = {value.name: quantizer_of(value) for value in (*graph.inputs, *graph.outputs)}
    scales = {name: node and _parameters(node) for name, node in found.items()}
    return {name: scale for name, scale in scales.items() if name and scale}


def quantizer_of(port: ir.Value) -> ir.Node | None:
    """The QuantizeLinear that makes an output, or the DequantizeLinear that reads an input."""
    if (maker := port.producer()) is not None:
        return maker if (maker.domain, maker.op_type) == ("", "QuantizeLinear") else None
    readers = [node for node in port.consumers() if node.op_type not in ("Shape", "Size")]
    alike = all(
        (node.domain, node.op_type) == ("", "DequantizeLinear")
        and node.inputs == (port, *readers[0].inputs[1:])
        for node in readers
    )
    return readers[0] if readers and alike else None


def _parameters(node: ir.Node) -> PortScale | None:
    given = [ir.convenience.get_const_tensor(value) for value in node.inputs[1:] if value]
    arrays = [tensor.numpy() for tensor in given if tensor is not None]
    if len(arrays) < len(given) or node.attributes.get_int("block_size"):
        return None
    scale = arrays[0].astype(FLOAT32)
    zero = (arrays[1] if arrays[1:] else np.zeros(scale.shape)).astype(INT32)
    if zero.size != scale.size or not (np.isfinite(scale) & (scale > 0)).all():
        return None
    if scale.size == 1:
        return PortScale(scale.reshape(()), zero.reshape(()))
    return PortScale(scale, zero, node.attributes.get_int("axis", 1))
