"""Lets a model with quantized inputs take the data of the float model that it was made from."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxcc.base.arrays import Port, kind_of
from onnxcc.base.options import Options
from onnxcc.base.sources import Source

if TYPE_CHECKING:
    from onnxcc.frontend.graph.port_scales import PortScale

_TYPES = (np.int8, np.uint8, np.int16, np.uint16)
_RAW_PIXELS = 32  # An input that reaches this far is for pixels of 0..255, not of 0..1.


def input_scales(source: Source, options: Options, ports: Sequence[Port]) -> dict[str, PortScale]:
    """The inputs that have one scale. The model is loaded only if it can have any."""
    names = {port.name for port in ports if port.dtype in _TYPES}
    if not names or source.encoded().find(b"DequantizeLinear") < 0:
        return {}
    from onnxcc.compiler import pipeline
    from onnxcc.frontend.graph.port_scales import port_scales

    with pipeline.compiling(source):
        scales = port_scales(pipeline.prepare(source, options).model.graph)
    return {name: each for name, each in scales.items() if name in names and each.axis is None}


def takes_raw_pixels(port: Port, scale: PortScale) -> bool:
    return bool((np.iinfo(port.dtype).max - scale.zero_point) * scale.scale >= _RAW_PIXELS)


def quantized(port: Port, value: Any, scales: Mapping[str, PortScale]) -> Any:
    """An array of floats as the input's integers. Any other value stays as it is."""
    floats = isinstance(value, np.ndarray) and kind_of(value.dtype) == "float"
    if not floats or port.name not in scales or np.isnan(value).any():
        return value
    (scale, zero, _), limits = scales[port.name], np.iinfo(port.dtype)
    steps = np.rint(value.astype(np.float32) / scale) + zero
    return np.clip(steps, limits.min, limits.max).astype(port.dtype)
