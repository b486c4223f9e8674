"""Writes a model to a file atomically, with external data if it is too large."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir
from google.protobuf.message import EncodeError  # type: ignore[import-untyped]

from onnxcc.base.errors import UnsupportedError, UsageError, quote
from onnxcc.base.files import atomic_write
from onnxcc.base.limits import MAX_FILE_BYTES

# Leaves room for the nodes under protobuf's limit.
_MOST_INLINE_BYTES = MAX_FILE_BYTES - 2**27
# Other tools' shape inference reads small constants, and only from the model itself.
_SMALLEST_EXTERNAL_BYTES = 1024
_ALIGNMENT = 4096


def save(
    model: ir.Model, path: str | os.PathLike[str], inline_bytes: int = _MOST_INLINE_BYTES
) -> None:
    """Write a model. Weights of more than `inline_bytes` in all go to PATH.data beside it."""
    path = Path(path)
    weights = {
        value: tensor
        for graph in model.graphs()
        for value in graph.initializers.values()
        if (tensor := value.const_value) is not None
        and tensor.dtype != ir.DataType.STRING
        and tensor.nbytes >= _SMALLEST_EXTERNAL_BYTES
    }
    with atomic_write(path) as file:
        if sum(tensor.nbytes for tensor in weights.values()) <= inline_bytes:
            file.write(_serialize(model, path))
            return
        data_path = path.with_name(f"{path.name}.data")
        if data_path.exists() and not path.exists():
            raise UsageError(
                f"the weights would replace {quote(data_path)}, which belongs to no model. "
                "Remove it, or choose another name."
            )
        try:
            with atomic_write(data_path) as data_file:
                _move_out(list(weights), data_file, data_path.name)
                file.write(_serialize(model, path))
                file.flush()
        finally:
            for value, tensor in weights.items():
                value.const_value = tensor


def _move_out(values: Sequence[ir.Value], file: BinaryIO, location: str) -> None:
    for value in values:
        tensor = value.const_value
        assert tensor is not None
        file.write(bytes(-file.tell() % _ALIGNMENT))
        value.const_value = ir.ExternalTensor(
            location,
            file.tell(),
            tensor.nbytes,
            tensor.dtype,
            shape=ir.Shape(tensor.shape.numpy()),
            name=str(value.name),
        )
        file.write(tensor.tobytes())


def _serialize(model: ir.Model, path: Path) -> bytes:
    try:
        data: bytes = ir.serde.serialize_model(model).SerializeToString()
    except (EncodeError, ValueError) as error:
        raise UnsupportedError(
            f"cannot write {quote(path)}: the model is over 2 GB without its initializers. "
            "Turn its large Constant nodes into initializers."
        ) from error
    return data
