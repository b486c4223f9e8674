"""Reads a few facts straight from a model's protobuf encoding, without importing onnx."""

import mmap
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

type Encoded = bytes | mmap.mmap

# Field numbers in onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_INITIALIZER, _GRAPH_INPUT, _GRAPH_SPARSE_INITIALIZER = 5, 11, 15
_VALUE_NAME, _TENSOR_NAME, _SPARSE_VALUES = 1, 8, 1

_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
# An external_data entry: the key "location", then the value's tag and its length.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x00-\x7f])")


class Field(NamedTuple):
    """A string, bytes or message. Its tag is at `tag`, and its content from `start` to `end`."""

    number: int
    tag: int
    start: int
    end: int


def mapped(path: Path) -> Encoded:
    """A file's bytes as a read-only memory map."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.peek(1) else b""


def _varint(data: Encoded, position: int, end: int) -> tuple[int, int]:
    """Decode the varint at a position. Returns its value and the position after it."""
    value = 0
    for place in range(min(10, end - position)):
        byte = data[position + place]
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, position + place + 1
    raise ValueError("a number does not end")


def encode(number: int, content: bytes) -> bytes:
    """Encode a length-delimited field."""
    header = bytearray()
    for value in (number << 3 | _DELIMITED, len(content)):
        while value >= 0x80:
            header.append(value & 0x7F | 0x80)
            value >>= 7
        header.append(value)
    return bytes(header) + content


def whole(data: Encoded) -> Field:
    """The outermost message."""
    return Field(0, 0, 0, len(data))


def fields(data: Encoded, message: Field) -> Iterator[Field]:
    """The length-delimited fields of a message. Raises ValueError if it is malformed."""
    position, end = message.start, message.end
    while position < end:
        tag = position
        key, position = _varint(data, position, end)
        if key & 7 == _VARINT:
            position = _varint(data, position, end)[1]
        elif key & 7 == _DELIMITED:
            length, start = _varint(data, position, end)
            if (position := start + length) <= end:
                yield Field(key >> 3, tag, start, position)
        elif key & 7 in _FIXED_BYTES:
            position += _FIXED_BYTES[key & 7]
        else:
            raise ValueError("a field is of no known type")
    if position > end:
        raise ValueError("a field does not end")


def _texts(data: Encoded, message: Field, *numbers: int) -> Iterator[str]:
    """The strings at the end of a path of field numbers."""
    if not numbers:
        yield data[message.start : message.end].decode(errors="replace")
        return
    for field in fields(data, message):
        if field.number == numbers[0]:
            yield from _texts(data, field, *numbers[1:])


def inputs_with_defaults(data: Encoded) -> list[str]:
    """The graph's inputs that are also initializers. Empty for a malformed file."""
    model = whole(data)
    with suppress(ValueError):
        stored = {
            *_texts(data, model, _MODEL_GRAPH, _GRAPH_INITIALIZER, _TENSOR_NAME),
            *_texts(
                data, model, _MODEL_GRAPH, _GRAPH_SPARSE_INITIALIZER, _SPARSE_VALUES, _TENSOR_NAME
            ),
        }
        inputs = _texts(data, model, _MODEL_GRAPH, _GRAPH_INPUT, _VALUE_NAME)
        return [name for name in inputs if name in stored]
    return []


def external_locations(data: Encoded) -> list[str]:
    """The weights files that a model's tensors name."""
    locations = set()
    for match in _LOCATION.finditer(data):
        length = _varint(data, match.start(1), match.end())[0]
        entry_bytes = len(match[0]) + length
        # TensorProto's field 13 (tag 0x6A) tells it from metadata that has the same key.
        tag = match.start() - (2 if entry_bytes < 0x80 else 3)
        if data[tag : tag + 1] == b"\x6a":
            locations.add(data[match.end() : match.end() + length].decode(errors="replace"))
    return sorted(locations)
