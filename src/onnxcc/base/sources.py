"""Where a model comes from. Nothing here imports onnx, so that a cached model starts quickly."""

import dataclasses
import hashlib
import os
from pathlib import Path

from onnxcc.base import hub, wire
from onnxcc.base.errors import ModelError, UsageError, nearest, quote
from onnxcc.base.limits import MAX_FILE_BYTES, MAX_NESTING


@dataclasses.dataclass(frozen=True)
class Source:
    """A model in a file (`path`) or in memory (`data`). `label` names it in messages.

    With both, `data` is the model, and `path` only says beside what its external data lies.
    """

    label: str
    path: Path | None = None
    data: bytes | None = dataclasses.field(default=None, repr=False)

    def digest(self) -> str:
        """A hash of the model's bytes. External data is not part of it."""
        if self.path is None or self.data is not None:
            return hashlib.sha256(self.encoded()).hexdigest()
        try:
            with self.path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise _unreadable(self.label, error) from error

    def confirm(self) -> None:
        """Called after reading. A subclass checks here that the file has not changed."""

    def encoded(self) -> wire.Encoded:
        """The model's bytes. A file is memory-mapped, so copy what must survive a change to it."""
        try:
            return wire.mapped(self.path) if self.path and self.data is None else self.data or b""
        except OSError as error:
            raise _unreadable(self.label, error) from error

    def files(self) -> list[Path]:
        """The model's file and its weights files."""
        if self.path is None:
            return []
        locations = wire.external_locations(self.encoded())
        return [self.path, *(self.path.parent / location for location in locations)]


def resolve(source: object) -> Source:
    """Find the model that a path, bytes, a ModelProto or hf://OWNER/REPO/FILE stands for."""
    if isinstance(source, Source):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return Source("<bytes>", data=bytes(source))
    if isinstance(source, str) and source.startswith(hub.SCHEME):
        return _from_file(source, hub.fetch(source))
    if isinstance(source, str | os.PathLike):
        label = os.fsdecode(source)
        return _from_file(label, Path(os.path.expanduser(label)).absolute())
    if hasattr(source, "to_proto"):  # what `onnxcc.load` gives
        source = source.to_proto()
    if hasattr(source, "SerializeToString") and hasattr(source, "opset_import"):
        from google.protobuf.message import EncodeError  # type: ignore[import-untyped]

        try:
            return Source("<ModelProto>", data=source.SerializeToString())
        except (EncodeError, ValueError) as error:
            raise ModelError(
                f"the ModelProto is over 2 GB, or past the nesting limit of {MAX_NESTING} graphs. "
                "Save a large model with external data and pass its path."
            ) from error
    raise UsageError(
        f"a model cannot be read from a value of type {type(source).__name__}. "
        "Pass a path, bytes, a ModelProto or hf://OWNER/REPO/FILE."
    )


def _from_file(label: str, path: Path) -> Source:
    try:
        if path.is_dir():
            models = sorted(str(Path(label, file.name)) for file in path.glob("*.onnx"))
            remedy = f"Did you mean {quote(models[0])}?" if models else "Name an .onnx file."
            raise ModelError(f"{quote(label)} is a folder, not a model. {remedy}")
        if not path.exists():
            siblings = (file.name for file in path.parent.glob("*.onnx"))
            remedy = nearest(path.name, siblings) or " Check the path."
            if "://" in label:
                remedy = " Download it first, or write hf://OWNER/REPO/FILE for the hub."
            raise ModelError(f"{quote(label)} does not exist.{remedy}")
        if not path.is_file():
            raise ModelError(f"{quote(label)} is a pipe or a device. Save the model to a file.")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ModelError(
                f"{quote(label)} is over the 2 GB limit of an ONNX file. If it holds a model's "
                "weights, name the .onnx file beside it; otherwise export with external data."
            )
    except OSError as error:
        raise _unreadable(label, error) from error
    return Source(label, path)


def _unreadable(label: str, error: OSError) -> ModelError:
    return ModelError(
        f"cannot read {quote(label)}: {error.strerror}. Check the path and its permissions."
    )
