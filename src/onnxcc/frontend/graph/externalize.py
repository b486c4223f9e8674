"""Moves large weights out of a model's bytes before parsing, to hold them in memory only once.

Protobuf would copy them as it parses, and again on each access. Here each is copied to an array,
and its tensor is rewritten as external data at a location that no file can have.
"""

import mmap

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from onnxcc.base import wire

_SMALLEST_BYTES = 2**14
_TENSOR = onnx.TensorProto
# For each kind of message, the fields that lead to tensors, and their kinds.
_FIELDS_TO_TENSORS: dict[type, dict[int, type]] = {
    onnx.ModelProto: {onnx.ModelProto.GRAPH_FIELD_NUMBER: onnx.GraphProto},
    onnx.GraphProto: {
        onnx.GraphProto.NODE_FIELD_NUMBER: onnx.NodeProto,
        onnx.GraphProto.INITIALIZER_FIELD_NUMBER: _TENSOR,
    },
    onnx.NodeProto: {onnx.NodeProto.ATTRIBUTE_FIELD_NUMBER: onnx.AttributeProto},
    onnx.AttributeProto: {
        onnx.AttributeProto.T_FIELD_NUMBER: _TENSOR,
        onnx.AttributeProto.G_FIELD_NUMBER: onnx.GraphProto,
    },
}


def detach_weights(data: wire.Encoded) -> tuple[bytes, dict[str, np.ndarray]]:
    """The model without its large weights, and their bytes by location."""
    arrays: dict[str, np.ndarray] = {}
    try:
        return _message(data, wire.whole(data), onnx.ModelProto, arrays), arrays
    except ValueError, DecodeError, RecursionError:  # The parser says what is wrong.
        return data[:], {}


def _message(
    data: wire.Encoded, message: wire.Field, kind: type, arrays: dict[str, np.ndarray]
) -> bytes:
    if kind is _TENSOR:
        return _tensor(data, message, arrays)
    parts, position = [], message.start
    for field in wire.fields(data, message):
        if field.end - field.start >= _SMALLEST_BYTES and field.number in _FIELDS_TO_TENSORS[kind]:
            content = _message(data, field, _FIELDS_TO_TENSORS[kind][field.number], arrays)
            parts += [data[position : field.tag], wire.encode(field.number, content)]
            position = field.end
    return b"".join([*parts, data[position : message.end]])


def _tensor(data: wire.Encoded, message: wire.Field, arrays: dict[str, np.ndarray]) -> bytes:
    values = max(wire.fields(data, message), key=lambda f: f.end - f.start, default=None)
    if values is None:
        return data[message.start : message.end]
    tensor = _TENSOR.FromString(data[message.start : values.tag] + data[values.end : message.end])
    # Packed floats are encoded just as raw ones are.
    floats = (values.number, tensor.data_type) == (_TENSOR.FLOAT_DATA_FIELD_NUMBER, _TENSOR.FLOAT)
    raw = values.number == _TENSOR.RAW_DATA_FIELD_NUMBER and tensor.data_type != _TENSOR.STRING
    if not (floats or raw) or tensor.data_location or tensor.float_data or tensor.raw_data:
        return data[message.start : message.end]

    location, length = f"\0{len(arrays)}", values.end - values.start
    arrays[location] = np.frombuffer(data, np.uint8, length, values.start).copy()  # now aligned
    arrays[location].flags.writeable = False
    if isinstance(data, mmap.mmap):  # Release the mapped pages from this process's memory.
        data.madvise(mmap.MADV_DONTNEED)
    tensor.data_location = _TENSOR.EXTERNAL
    del tensor.external_data[:]
    tensor.external_data.add(key="location", value=location)
    tensor.external_data.add(key="length", value=str(length))
    encoded: bytes = tensor.SerializeToString()
    return encoded
