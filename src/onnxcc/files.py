"""Files that are written whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from onnxcc.errors import UsageError, quote


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only if the block ends without an error."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".onnxcc-{os.urandom(8).hex()}.part"
    try:
        if target.exists() and not target.is_file():
            raise UsageError(
                f"cannot write {quote(path)}: it is a folder or a device. Name a file."
            )
        with draft.open("xb") as file:
            yield file
        with suppress(FileNotFoundError):
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        raise UsageError(
            f"cannot write {quote(path)}: {error.strerror or error}. "
            "Choose a folder that exists, is writable and has room."
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()
