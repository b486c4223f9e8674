"""Expands a DATA argument, which is a file, a folder or NAME=FILE, into its files."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from onnxcc.base.errors import InputError, nearest, quote
from onnxcc.base.files import AnyPath

IMAGE_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".bmp", ".dib", ".gif", ".tif",
    ".tiff", ".webp", ".avif", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm", ".pfm",
}  # fmt: skip
_SUFFIXES = {".npz", ".npy", ".pb", *IMAGE_SUFFIXES}
_KINDS = ".npz, .npy, .pb or an image"

Note = Callable[[str], None]


def readings(argument: AnyPath) -> list[tuple[str | None, Path]]:
    """Every possible parse of an argument as (NAME, FILE), since both may contain "=" too."""
    text = os.fspath(argument)
    if not isinstance(argument, str) or "=" not in text or os.path.exists(text):
        return [(None, Path(text))]
    signs = [match.start() for match in re.finditer("=", text)]
    return [(text[:sign], Path(os.path.expanduser(text[sign + 1 :]))) for sign in signs]


def split(argument: AnyPath, names: Sequence[str]) -> tuple[str | None, Path]:
    """The input that an argument names, if any, and its path."""
    ways = readings(argument)
    for name, path in reversed(ways):
        if name is None or name in names:
            return name, path
    name = str(ways[0][0])
    raise InputError(
        f"{quote(argument)} is not a file, and the model has no input {quote(name)}."
        + (nearest(name, names) or f" Its inputs are {', '.join(map(quote, names))}.")
    )


def natural_order(text: str) -> str:
    """A sorting key that puts 2 before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), text)


def _entries(folder: Path) -> list[Path]:
    try:
        paths = [path for path in folder.iterdir() if not path.name.startswith(".")]
    except OSError as error:
        raise InputError(
            f"cannot read {quote(folder)}: {error.strerror}. Check its permissions."
        ) from error
    return sorted(paths, key=lambda path: (natural_order(path.name), path.name))


def test_inputs(folder: Path) -> list[Path]:
    """The inputs in a folder of ONNX test data."""
    return [path for path in _entries(folder) if re.fullmatch(r"input_\d+\.pb", path.name)]


def expand(path: Path, note: Note) -> list[Path]:
    """The data files, or folders of ONNX test data, that a path stands for."""
    if not os.path.exists(path):
        raise InputError(f"the data {quote(path)} does not exist. Check the path.")
    if not path.is_dir():
        if path.suffix.lower() not in _SUFFIXES:
            raise InputError(f"{quote(path)} is of no known kind. Data is {_KINDS}.")
        return [path]
    skipped: list[Path] = []
    if not (found := list(_walk(path, skipped, set()))):
        raise InputError(f"the folder {quote(path)} holds no data. Data is {_KINDS}.")
    if folders := [each for each in skipped if each.is_dir()]:
        note(f"folders beside data files are not read; name them too if needed: {some(folders)}")
    if files := [each for each in skipped if not each.is_dir()]:
        note(f"files that are not {_KINDS} of a known kind are not read: {some(files)}")
    return found


def _walk(folder: Path, skipped: list[Path], visited: set[Path]) -> Iterator[Path]:
    """A folder's data files or, if it has none, those of the folders in it."""
    if folder.resolve() in visited:
        return
    visited.add(folder.resolve())
    if test_inputs(folder):
        yield folder
        return
    entries = _entries(folder)
    if sets := [e for e in entries if e.name.startswith("test_data_set") and e.is_dir()]:
        yield from sets
        return
    files = {e for e in entries if e.suffix.lower() in _SUFFIXES and not e.is_dir()}
    for entry in entries:
        if entry in files:
            yield entry
        elif entry.is_dir() and not files:
            yield from _walk(entry, skipped, visited)
        else:
            skipped.append(entry)


def some(paths: Sequence[Path]) -> str:
    """The first few paths, for a message."""
    first = ", ".join(map(quote, paths[:4]))
    return f"{first} and {len(paths) - 4:,} more" if len(paths) > 4 else first
