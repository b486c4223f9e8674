"""Content hashes of model files, for cache keys and for noticing that a file has changed."""

import errno
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from onnxcc.base.errors import ModelError, UsageError, quote
from onnxcc.base.sources import Source
from onnxcc.runtime import cache

_LARGE = 1 << 20  # bytes; hashing a smaller file is as quick as looking its hash up
_SETTLED = 3 * 10**9  # nanoseconds; more than the coarsest tick of a file system's clock


@dataclass(frozen=True)
class HashedSource(Source):
    """A source with a known hash, which raises an error if the file no longer matches it."""

    sha256: str = ""

    def digest(self) -> str:
        return self.sha256

    def confirm(self) -> None:
        if (
            self.path
            and self.data is None
            and _digest(Source(self.label, self.path)) != self.sha256
        ):
            raise changed(self.label)


def changed(label: str) -> UsageError:
    return UsageError(
        f"{quote(label)} has changed since the model was loaded, and is needed for another build. "
        "Compile the model again."
    )


def with_hash(source: Source) -> HashedSource:
    if isinstance(source, HashedSource):
        return source
    return HashedSource(source.label, source.path, source.data, _digest(source))


def file_version(path: Path) -> str:
    """Text that changes whenever a weights file does, or goes missing."""
    try:
        return f"{cache.stamp(path)} {_digest(Source(str(path), path))}"
    except ModelError:
        return ""


def _digest(source: Source) -> str:
    """A file's hash. For a large file it is cached, keyed by the file's `stat` stamp.

    A write updates a file's ctime, which no program can set back. A file that has only just been
    written is always hashed, since a second write in the same clock tick would leave the same
    stamp.
    """
    path = source.path if source.data is None else None
    stamp = path and cache.stamp(path)
    if not path or not stamp or stamp.size < _LARGE or time.time_ns() - stamp.changed < _SETTLED:
        return source.digest()

    def write(folder: Path) -> None:
        (folder / "digest").write_text(source.digest() if _watch_mapped_writes(path) else "")

    with cache.entry(f"sha256 {path} {stamp}", write) as folder:
        return (folder / "digest").read_text() or source.digest()


def _watch_mapped_writes(path: Path) -> bool:
    """Ensure that the next write through a memory map updates the stamp. False if it cannot.

    The kernel notices such a write only on a clean page, so the pages are flushed. In-memory file
    systems never clean them.
    """
    try:
        with path.open("rb") as file:
            device = os.fstat(file.fileno()).st_dev
            os.fdatasync(file.fileno())
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace")
    except OSError as error:
        return error.errno in (errno.EROFS, errno.EINVAL)  # a read-only file system has no flush
    return not re.search(rf" {os.major(device)}:{os.minor(device)} .* - (tmp|ram)fs ", mounts)
