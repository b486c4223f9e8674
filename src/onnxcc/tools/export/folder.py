"""Writes an export's folder atomically, overwriting only the files of an earlier export."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from onnxcc.base.errors import UsageError, quote
from onnxcc.base.files import refuse_input

_RECORD = ".onnxcc-files"  # what was written, with a hash of each file


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _untouched(folder: Path) -> set[str]:
    """The files that an export wrote here and that nobody has changed since."""
    try:
        record = dict(json.loads((folder / _RECORD).read_bytes()))
    except FileNotFoundError, ValueError, TypeError:
        return set()
    plain = (path for path in folder.iterdir() if path.is_file() and not path.is_symlink())
    return {_RECORD} | {
        p.name for p in plain if p.name in record and record[p.name] == file_digest(p)
    }


def _merge(draft: Path, folder: Path, aside: Path) -> None:
    new, old = sorted(path.name for path in draft.iterdir()), _untouched(folder)
    if others := [name for name in new if name not in old and os.path.lexists(folder / name)]:
        raise UsageError(
            f"{quote(folder)} has files that an export did not write, or that were changed since: "
            f"{', '.join(map(quote, others))}. Move them away, or choose another folder."
        )
    for name in old:
        refuse_input(folder / name)
    moves = [(folder / name, aside / name) for name in old]
    moves += [(draft / name, folder / name) for name in new]
    with ExitStack() as undo:
        for source, destination in moves:
            source.rename(destination)
            undo.callback(destination.rename, source)
        undo.pop_all()


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """An empty folder, whose files move to `folder` only if the block ends without an error."""
    try:
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"{quote(folder)} is a file, and a C project is a folder. Name one.")
        home = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        with tempfile.TemporaryDirectory(prefix=".onnxcc-", dir=home) as scratch:
            draft = Path(scratch, "draft")
            draft.mkdir()
            yield draft
            record = {path.name: file_digest(path) for path in sorted(draft.iterdir())}
            (draft / _RECORD).write_text(json.dumps(record, indent=0) + "\n")
            if folder.exists():
                _merge(draft, folder, Path(scratch))
            else:
                folder.parent.mkdir(parents=True, exist_ok=True)
                draft.rename(folder)
    except OSError as error:
        raise UsageError(
            f"cannot write {quote(folder)}: {error.strerror or error}. "
            "Choose a folder that is writable and has room."
        ) from error
