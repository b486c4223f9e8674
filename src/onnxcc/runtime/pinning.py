"""Ties a model to the bytes that its file held when it was compiled."""

from __future__ import annotations

import hashlib
import time
from dataclasses import dataclass
from pathlib import Path

from onnxcc.errors import UsageError, quote
from onnxcc.runtime import cache
from onnxcc.sources import Source

_LARGE = 1 << 20  # bytes; a smaller file is hashed in the time that looking its hash up would take
_SETTLED = 3 * 10**9  # nanoseconds; more than the coarsest tick of a file system's clock


@dataclass(frozen=True)
class Pinned(Source):
    """A source that gives the bytes with a certain hash, or none."""

    sha256: str = ""

    def digest(self) -> str:
        return self.sha256

    def read(self) -> bytes:
        data = super().read()
        if self.path and hashlib.sha256(data).hexdigest() != self.sha256:
            raise changed(self.label)
        return data


def changed(label: str) -> UsageError:
    return UsageError(
        f"{quote(label)} has changed since the model was loaded, and is needed for another build. "
        "Compile the model again."
    )


def pin(source: Source) -> Pinned:
    if isinstance(source, Pinned):
        return source
    return Pinned(source.label, source.path, source.data, _digest(source))


def _digest(source: Source) -> str:
    """A large file's hash is kept in the cache, under the file's stamp.

    Any write moves a file's change time, which no program can set back. A file that has only just
    been written is always hashed, since a second write in the same tick would leave the same stamp.
    """
    path = source.path
    stamp = path and cache.stamp(path)
    if not stamp or stamp.size < _LARGE or time.time_ns() - stamp.changed < _SETTLED:
        return source.digest()

    def write(folder: Path) -> None:
        (folder / "digest").write_text(source.digest())

    with cache.entry(f"digest {path} {stamp}", write) as folder:
        return (folder / "digest").read_text()
