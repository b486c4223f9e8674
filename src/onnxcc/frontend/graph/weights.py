"""Validates stored tensors, converts sparse ones to dense, and reads external data."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxcc.base.errors import ModelError, UnsupportedError, quote
from onnxcc.base.limits import MAX_FILE_BYTES, MAX_RANK, MAX_TENSOR_BYTES
from onnxcc.frontend.graph.parser import LFS_POINTER

# A mapping holds a file descriptor, and some exporters write a file for each tensor.
_SMALLEST_MAPPED_FILE = 2**24
_DATA_FIELDS = {"data_location"} | {
    f"{kind}_data" for kind in ("raw", "int32", "int64", "uint64", "float", "double")
}


def element_type(number: int, owner: str) -> ir.DataType:
    """The type with this number in the file."""
    if not number or number not in ir.DataType.__members__.values():
        raise ModelError(f"{owner} has no known element type ({number}). Export the model again.")
    return ir.DataType(number)


def check_rank(rank: int, owner: str) -> None:
    """Refuse more axes than the limit."""
    if rank > MAX_RANK:
        raise UnsupportedError(
            f"{owner} has rank {rank}, past the limit of {MAX_RANK}. Merge some of its axes."
        )


def _stored_bytes(dims: Sequence[int], dtype: ir.DataType, owner: str) -> int:
    check_rank(len(dims), owner)
    if any(size < 0 for size in dims):
        raise ModelError(f"{owner} has negative dims {list(dims)}. Export the model again.")
    bits = 8 if dtype == ir.DataType.STRING else dtype.bitwidth
    if math.prod(filter(None, dims)) * bits > 8 * MAX_TENSOR_BYTES:
        raise UnsupportedError(
            f"{owner} has dims {list(dims)}, past the limit of {MAX_TENSOR_BYTES >> 30} GiB for "
            "one tensor. Split it, or export the model again if the file is damaged."
        )
    return -(-math.prod(dims) * bits // 8)


def check_tensor(tensor: onnx.TensorProto, owner: str) -> None:
    """Refuse a tensor whose data is not what its type and dims call for."""
    dtype = element_type(tensor.data_type, owner)
    needed, unit = _stored_bytes(tensor.dims, dtype, owner), "bytes"
    if tensor.data_location == onnx.TensorProto.EXTERNAL and dtype != ir.DataType.STRING:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        numbers = {key: entries[key] for key in ("offset", "length") if key in entries}
        if not entries.get("location") or not all(
            text.isdecimal() and len(text) < 20 for text in numbers.values()
        ):
            raise ModelError(f"{owner} has a damaged external_data entry. Export the model again.")
        held = int(numbers.get("length", 0)) or needed
        del tensor.external_data[:]  # onnx warns of the keys that it does not know.
        for key, value in {"location": entries["location"], **numbers}.items():
            tensor.external_data.add(key=key, value=value)
    elif not (held := len(tensor.raw_data)) or dtype == ir.DataType.STRING:
        field = onnx.helper.tensor_dtype_to_field(tensor.data_type)
        held, unit = len(getattr(tensor, field)), "values"
        if dtype == ir.DataType.STRING or dtype.bitwidth not in (2, 4):  # Those two are packed.
            needed = math.prod(tensor.dims) * (2 if "COMPLEX" in dtype.name else 1)
        for name in _DATA_FIELDS - {field}:  # onnx_ir reads the first that it finds set.
            tensor.ClearField(name)
    if held != needed:
        raise ModelError(
            f"{owner} holds {held:,} {unit} where its dims {list(tensor.dims)} need {needed:,}, "
            "so the file is damaged. Download or export it again."
        )


class ExternalData:
    """The weights files beside one model. Large ones are memory-mapped.

    `detached` maps the locations that `externalize.py` made up to their in-memory data.
    """

    def __init__(self, model_path: Path | None, detached: Mapping[str, np.ndarray]) -> None:
        self._model_path, self._detached = model_path, detached
        self._contents: dict[Path, np.ndarray] = {}

    @property
    def files(self) -> tuple[Path, ...]:
        """The files opened so far."""
        return tuple(self._contents)

    def load(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """The tensor with its data loaded. One that is not external is returned as it is."""
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        content = self._open(str(tensor.location))
        start = tensor.offset or 0
        end = start + tensor.nbytes
        if end > len(content):
            pointer = content[: len(LFS_POINTER)].tobytes() == LFS_POINTER
            raise ModelError(
                f"the weights file {quote(tensor.location)} is "
                + (
                    'a Git LFS pointer. Run "git lfs pull" to fetch the real file.'
                    if pointer
                    else f"truncated: it has {len(content):,} bytes, and tensor "
                    f"{quote(tensor.name)} ends at {end:,}. Download or copy it again."
                )
            )
        data, dims, dtype = content[start:end], tensor.shape.numpy(), tensor.dtype
        labels: dict[str, Any] = {
            key: getattr(tensor, key) for key in ("name", "doc_string", "metadata_props")
        }
        if dtype.bitwidth < 8:
            return ir.PackedTensor(data, dtype, shape=ir.Shape(dims), **labels)
        return ir.Tensor(data.view(dtype.numpy()).reshape(dims), dtype, **labels)

    def equal(self, first: onnx.TensorProto, second: onnx.TensorProto) -> bool:
        """Whether two tensors are the same, wherever their data is."""
        if not (first.data_location and second.data_location):
            return bool(first == second)
        one, other = (self.load(ir.serde.deserialize_tensor(each)) for each in (first, second))
        return (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())

    def _open(self, location: str) -> np.ndarray:
        if location in self._detached:
            return self._detached[location]
        if self._model_path is None:
            raise ModelError(
                f"its weights are in the external file {quote(location)}, and a model in memory "
                "has no folder to look in. Pass the model's path."
            )
        path = self._model_path.parent / location
        if path in self._contents:
            return self._contents[path]
        if "\0" in location or not _is_beside(path, self._model_path):
            raise ModelError(
                f"the weights file {quote(location)} is outside the model's folder, where "
                "external data is never read. Keep it beside the model, under a relative name."
            )
        try:
            if not path.is_file():
                raise ModelError(
                    f"the weights file {quote(location)} is missing. "
                    f"Put it in {quote(path.parent)}."
                )
            if path.stat().st_size < _SMALLEST_MAPPED_FILE:
                self._contents[path] = np.frombuffer(path.read_bytes(), np.uint8)
            else:
                self._contents[path] = np.asarray(np.memmap(path, np.uint8, "r"))
        except OSError as error:
            raise ModelError(
                f"cannot read the weights file {quote(location)}: {error.strerror}. "
                "Check its permissions."
            ) from error
        return self._contents[path]


def _is_beside(path: Path, model_path: Path) -> bool:
    """Whether a file, with links followed, is in the model's folder or its hub cache's blobs."""
    folder = Path(os.path.realpath(model_path.parent))
    roots = [folder]
    if model_path.is_symlink():
        for snapshots in folder.parents:
            if snapshots.name == "snapshots":
                roots += [snapshots.parent / "blobs", snapshots.parent.parent / "blobs"]
    named = Path(os.path.normpath(path))
    real = Path(os.path.realpath(path))
    return named.is_relative_to(os.path.normpath(model_path.parent)) and any(
        real.is_relative_to(root) for root in roots
    )


def densify(sparse: onnx.SparseTensorProto, external: ExternalData, owner: str) -> onnx.TensorProto:
    """The dense form of a sparse tensor."""
    for part in (sparse.values, sparse.indices):
        check_tensor(part, owner)
    dtype, dims = ir.DataType(sparse.values.data_type), tuple(sparse.dims)
    if dtype == ir.DataType.STRING or _stored_bytes(dims, dtype, owner) > MAX_FILE_BYTES:
        raise UnsupportedError(
            f"{owner} is sparse, and holds strings or is past the limit of 2 GB when dense. "
            "Store it dense, as external data."
        )
    try:
        values, indices = (
            external.load(ir.serde.deserialize_tensor(part)).numpy()
            for part in (sparse.values, sparse.indices)
        )
        dense = np.zeros(math.prod(dims), dtype.numpy())
        coordinates, sizes = (indices.T, dims) if indices.ndim == 2 else ([indices], dense.shape)
        if values.size or indices.size:
            positions = np.ravel_multi_index(tuple(coordinates), sizes)
            dense[positions] = values.reshape(positions.shape)
    except (ValueError, TypeError) as error:
        raise ModelError(
            f"{owner} has sparse indices that do not fit its values and dims. "
            "Export the model again."
        ) from error
    return onnx.numpy_helper.from_array(dense.reshape(dims), sparse.values.name)
