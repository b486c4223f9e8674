"""Readers of .npy, .npz and .pb files. Nothing is ever unpickled."""

import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from onnxcc.base.errors import InputError, printable, quote


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # zipfile, zlib, NumPy and protobuf each have their own types.
        cause = printable(str(error))
        if "allow_pickle" in cause:
            cause = "it holds pickled Python objects, which are never loaded"
        raise InputError(
            f"cannot read {quote(path)} as {path.suffix}: {cause}. "
            "Save plain numeric arrays to it again."
        ) from error


def read_npy(path: Path) -> np.ndarray:
    """The array in a .npy file."""
    with _reading(path), path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def npz_names(path: Path) -> list[str]:
    """The names of the arrays in a .npz file."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_npz(path: Path, names: Collection[str]) -> dict[str, np.ndarray]:
    """These arrays of a .npz file."""
    arrays = {}
    with _reading(path), zipfile.ZipFile(path) as archive:
        for name in names:
            with archive.open(f"{name}.npy") as file:
                arrays[name] = np.lib.format.read_array(file, allow_pickle=False)
    return arrays


def read_pb(path: Path) -> tuple[str, np.ndarray]:
    """The name and the array of a serialised TensorProto."""
    import onnx

    with _reading(path):
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        if not tensor.data_type or tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("it is not a TensorProto that holds its own data")
        return tensor.name, onnx.numpy_helper.to_array(tensor)
