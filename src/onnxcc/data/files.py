"""The DATA arguments of the commands, and the file of their results."""

from __future__ import annotations

import functools
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from onnxcc.data import formats
from onnxcc.data.arrays import Port, coerce, kind_of
from onnxcc.errors import InputError, UsageError, nearest, quote
from onnxcc.files import atomic_write

Feed = dict[str, np.ndarray]

_IMAGES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
_SUFFIXES = {".npz", ".npy", ".pb", *_IMAGES}
_KINDS = ".npz, .npy, .pb or an image"


class Sample(Feed):
    """A feed that knows its files. `origin` names them as a message would."""

    origin = ""


def read_feeds(
    arguments: Sequence[str | Path],
    ports: Sequence[Port],
    note: Callable[[str], None],
    raw_pixels: bool = False,
    fit: Callable[[str, int, int], int] = lambda name, axis, size: size,
) -> Iterator[Sample]:
    """One feed for each sample, read only when it is asked for.

    `note` is told once of each thing that was done to the data. `raw_pixels` leaves images at
    0..255, for a model with its own mean or scale built in. `fit` gives the size that an image is
    to have on a free axis of an input, in place of its own.
    """
    reader = _Reader(functools.cache(note), raw_pixels, fit)
    named: dict[Port, list[Path]] = {}
    unnamed: list[Path] = []
    for argument in arguments:
        port, path = _split(argument, ports)
        (named.setdefault(port, []) if port else unnamed).extend(_expand(path))
    others = [port for port in ports if port not in named]
    samples = _group(unnamed, others)
    counts = {len(samples), *map(len, named.values())} - {0}
    if len(counts - {1}) > 1:
        raise InputError(
            f"the inputs have different numbers of files ({', '.join(map(str, sorted(counts)))}). "
            "Give each input one file, or one for each sample."
        )
    for index in range(max(counts, default=0)):
        files = list(samples[index % len(samples)]) if samples else []
        feed = reader.sample(files, others) if files else {}
        for port, paths in named.items():
            files.append(paths[index % len(paths)])
            feed |= reader.sample(files[-1:], [port])
        if missing := [quote(port.name) for port in ports if port.name not in feed]:
            raise InputError(f"no data was given for {', '.join(missing)}. Add NAME=FILE for each.")
        sample = Sample()
        sample.origin = ", ".join(map(quote, files))
        try:
            sample.update((port.name, coerce(port, feed[port.name])) for port in ports)
        except InputError as error:
            raise InputError(f"{sample.origin}: {error}") from error
        yield sample


def _split(argument: str | Path, ports: Sequence[Port]) -> tuple[Port | None, Path]:
    """Tell NAME=FILE from a path. Both a name and a path may hold "=" themselves."""
    text = str(argument)
    if isinstance(argument, str) and "=" in text and not os.path.exists(text):
        matches = [port for port in ports if text.startswith(f"{port.name}=")]
        if not matches:
            name, names = text.partition("=")[0], [port.name for port in ports]
            raise InputError(
                f"{quote(text)} is not a file, and the model has no input {quote(name)}."
                + (nearest(name, names) or f" Its inputs are {', '.join(map(quote, names))}.")
            )
        port = max(matches, key=lambda port: len(port.name))
        return port, Path(os.path.expanduser(text[len(port.name) + 1 :]))
    return None, Path(text)


def _listing(folder: Path) -> list[Path]:
    """A folder's visible entries, with 2 before 10."""
    try:
        paths = [path for path in folder.iterdir() if not path.name.startswith(".")]
    except OSError as error:
        raise InputError(
            f"cannot read {quote(folder)}: {error.strerror}. Check its permissions."
        ) from error
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda m: m[0].zfill(20), path.name))


def _test_inputs(folder: Path) -> list[Path]:
    return [path for path in _listing(folder) if re.fullmatch(r"input_\d+\.pb", path.name)]


def _expand(path: Path) -> list[Path]:
    """The data files, or ONNX test_data_set folders, that a path stands for."""
    if not os.path.exists(path):
        raise InputError(f"the data {quote(path)} does not exist. Check the path.")
    if not path.is_dir():
        if path.suffix.lower() not in _SUFFIXES:
            raise InputError(f"{quote(path)} is of no known kind. Data is {_KINDS}.")
        return [path]
    if _test_inputs(path):
        return [path]
    entries = _listing(path)
    found = [each for each in entries if each.name.startswith("test_data_set") and each.is_dir()]
    found = found or [e for e in entries if e.suffix.lower() in _SUFFIXES and not e.is_dir()]
    if not found:
        raise InputError(f"the folder {quote(path)} holds no data. Data is {_KINDS}.")
    return found


def _is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def _group(paths: Sequence[Path], ports: Sequence[Port]) -> list[list[Path]]:
    """Divide files into samples: an archive or a folder is one, and others fill inputs in turn."""
    if paths and not ports:
        raise InputError(f"no input is left for {quote(paths[0])}. Leave it out.")
    samples: list[list[Path]] = []
    room = 0
    for path in paths:
        if not room or path.is_dir() or _is_npz(path):
            samples.append([])
            room = 1 if path.is_dir() or _is_npz(path) else len(ports)
        samples[-1].append(path)
        room -= 1
    return samples


class _Reader:
    def __init__(
        self, note: Callable[[str], None], raw_pixels: bool, fit: Callable[[str, int, int], int]
    ) -> None:
        self._note, self._raw_pixels, self._fit = note, raw_pixels, fit

    def sample(self, paths: Sequence[Path], ports: Sequence[Port]) -> Feed:
        """Read one sample. A file goes to the input that it names, or else to the next one."""
        if paths[0].is_dir():
            paths = _test_inputs(paths[0])
        elif _is_npz(paths[0]):
            return self._archive(paths[0], ports)
        tensors = {path: formats.read_pb(path) for path in paths if path.suffix.lower() == ".pb"}
        left = {port.name: port for port in ports}
        assigned, nameless = [], []
        for path in paths:
            name = tensors[path][0] if path in tensors and tensors[path][0] else path.stem
            if name in left:
                assigned.append((path, left.pop(name)))
            else:
                nameless.append(path)
        assigned += zip(nameless, left.values())
        for path in nameless[len(left) :]:
            self._note(f"{quote(path.name)} is not used: no input is left for it")
        return {
            port.name: tensors[path][1] if path in tensors else self._array(path, port)
            for path, port in assigned
        }

    def _array(self, path: Path, port: Port) -> np.ndarray:
        if path.suffix.lower() not in _IMAGES:
            return formats.read_npy(path)
        from onnxcc.data.images import read_image

        pixels, treatment = read_image(path, port, self._raw_pixels, self._fit)
        self._note(treatment)
        return pixels

    def _archive(self, path: Path, ports: Sequence[Port]) -> Feed:
        stored, names = formats.npz_names(path), [port.name for port in ports]
        keys = dict(zip(names, names))
        by_position = stored == [f"arr_{position}" for position in range(len(names))]
        if set(stored) != set(names) and (by_position or len(stored) == len(names) == 1):
            keys = dict(zip(names, stored))
        for key in keys.values():
            if key not in stored:
                raise InputError(
                    f"{quote(path)} has no array for input {quote(key)}; it holds "
                    f"{', '.join(map(quote, stored[:8])) or 'none'}. "
                    "Save each array under its input's name."
                )
        if unused := [quote(key) for key in stored if key not in keys.values()]:
            self._note(f"arrays that are not used: {', '.join(unused)}")
        arrays = formats.read_npz(path, keys.values())
        return {name: arrays[key] for name, key in keys.items()}


@contextmanager
def results_file(path: str | os.PathLike[str]) -> Iterator[Callable[[str, np.ndarray], None]]:
    """Gives a function that adds an array to a .npz file, widening the types that it lacks."""
    if Path(path).suffix.lower() != ".npz":
        raise UsageError(f"results are written as .npz, and {quote(path)} is not. Change its name.")

    def add(name: str, array: np.ndarray) -> None:
        if not isinstance(array, np.ndarray):
            raise UsageError(f"output {quote(name)} is no tensor. Leave it out with --output.")
        if array.dtype.type.__module__ == "ml_dtypes":
            array = array.astype(np.float32 if kind_of(array.dtype) == "float" else np.int8)
        if array.dtype.kind == "O":  # strings, from another backend
            array = array.astype(str)
        member = name.replace("\0", r"\x00")  # A NUL ends a name in a zip archive.
        with archive.open(f"{member}.npy", "w", force_zip64=True) as stream:
            np.lib.format.write_array(stream, array, allow_pickle=False)

    # np.savez takes names as keywords, and so cannot store "file" or "allow_pickle".
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        yield add
