"""Reads the commands' DATA arguments into feeds, and writes results as .npz."""

import functools
import itertools
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from onnxcc.base.arrays import Port, coerce_value, kind_of
from onnxcc.base.dtypes import FLOAT32
from onnxcc.base.errors import InputError, UsageError, quote
from onnxcc.base.files import AnyPath, atomic_write
from onnxcc.base.labels import without_maps
from onnxcc.tools.data import discovery, formats, input_matching
from onnxcc.tools.data.discovery import Note
from onnxcc.tools.data.quantized_inputs import quantized, takes_raw_pixels

if TYPE_CHECKING:
    from onnxcc.frontend.graph.port_scales import PortScale

Feed = dict[str, np.ndarray]


class Sample(Feed):
    """A feed whose `origin` names its files, for messages."""

    origin = ""


def read_feeds(
    arguments: Sequence[AnyPath],
    ports: Sequence[Port],
    note: Note,
    raw_pixels: bool = False,
    fit: Callable[[str, int, int], int] = lambda name, axis, size: size,
    defaults: Mapping[str, Callable[[], np.ndarray]] = {},
    scales: Mapping[str, PortScale] = {},
) -> Iterator[Sample]:
    """One feed for each sample, read only when it is asked for.

    `note` is told once of each thing that was done to the data. `raw_pixels` leaves images at
    0..255, for a model with its own mean or scale built in. `fit` gives the size that an image is
    to have on a free axis of an input, in place of its own. `defaults` gives the values of the
    inputs that a sample may leave out. An input with one of the `scales` takes floats too.
    """
    note = functools.cache(note)
    reader = _Reader({port.name: port for port in ports}, defaults, note, raw_pixels, fit, scales)
    names = [port.name for port in ports]
    named: dict[str, list[Path]] = {}
    unnamed: list[Path] = []
    for argument in arguments:
        name, path = discovery.split(argument, names)
        if name is None:
            unnamed.append(path)
        else:
            named.setdefault(name, []).extend(discovery.expand(path, note))
    others = [name for name in names if name not in named]
    samples = list(_group(unnamed, others, defaults, note))
    counts = {len(samples), *map(len, named.values())} - {0}
    if len(counts - {1}) > 1:
        raise InputError(
            f"the inputs have different numbers of files ({', '.join(map(str, sorted(counts)))}). "
            "Give each input one file, or one for each sample."
        )
    for index in range(max(counts, default=0)):
        part = samples[index % len(samples)] if samples else {}
        files = {name: paths[index % len(paths)] for name, paths in named.items()}
        if isinstance(part, Path):
            feed, origins = reader.whole(part, others), [part, *files.values()]
        else:
            files = part | files
            feed, origins = {}, list(files.values())
        feed |= {name: reader.array(path, name) for name, path in files.items()}
        feed |= {name: defaults[name]() for name in names if name in defaults and name not in feed}
        if missing := [quote(name) for name in names if name not in feed]:
            raise InputError(f"no data was given for {', '.join(missing)}. Add NAME=FILE for each.")
        sample = Sample()
        sample.origin = ", ".join(map(quote, origins))
        try:
            for port in ports:
                sample[port.name] = coerce_value(port, quantized(port, feed[port.name], scales))
        except InputError as error:
            raise InputError(f"{sample.origin}: {error}") from error
        yield sample


def files_of(argument: AnyPath) -> Iterator[tuple[str | None, Path]]:
    """Every file that an argument may refer to, each with its NAME= prefix if it has one."""
    for name, path in discovery.readings(argument):
        with suppress(InputError):  # It is raised again when the samples are read.
            for each in discovery.expand(path, lambda _: None):
                inner = discovery.test_inputs(each) if each.is_dir() else [each]
                yield from ((name, file) for file in inner)


def inputs_named(argument: AnyPath, names: Collection[str]) -> Iterator[str]:
    """Those of `names` for which an argument has a value."""
    for name, path in files_of(argument):
        found = [name]
        if name is None and _is_npz(path):
            found = [*formats.npz_names(path)]
        elif name is None and path.suffix.lower() not in discovery.IMAGE_SUFFIXES:
            # Ignore a purely numeric name: it may be a sample's number as well as a weight's name.
            label = input_matching.label(path, names)
            found = [label.input] if label and not path.stem.isdecimal() else []
        yield from (each for each in found if each is not None and each in names)


def _is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def _group(
    paths: Sequence[Path], names: Sequence[str], optional: Collection[str], note: Note
) -> Iterator[Path | input_matching.Files]:
    """Divide files into samples. An archive or a folder of test data is one by itself."""
    if paths and not names:
        raise InputError(f"no input is left for {quote(paths[0])}. Leave it out.")
    files, listed = [each for path in paths for each in discovery.expand(path, note)], set(paths)
    for whole, group in itertools.groupby(files, lambda path: path.is_dir() or _is_npz(path)):
        run = list(group)
        yield from (
            run if whole else input_matching.match(run, names, optional, listed >= {*run}, note)
        )


@dataclass
class _Reader:
    ports: Mapping[str, Port]
    optional: Collection[str]
    note: Note
    raw_pixels: bool
    fit: Callable[[str, int, int], int]
    scales: Mapping[str, PortScale]

    def whole(self, path: Path, names: Sequence[str]) -> Feed:
        """The arrays of an archive or of a folder of test data."""
        return self._test_set(path, names) if path.is_dir() else self._archive(path, names)

    def array(self, path: Path, name: str) -> np.ndarray:
        """One input's value."""
        if path.is_dir() or _is_npz(path):
            if name not in (feed := self.whole(path, [name])):
                raise InputError(f"{quote(path)} has no array for input {quote(name)}. Add one.")
            return feed[name]
        if path.suffix.lower() == ".pb":
            return formats.read_pb(path)[1]
        if path.suffix.lower() == ".npy":
            return formats.read_npy(path)
        from onnxcc.tools.data.images import read_image

        port, raw = self.ports[name], self.raw_pixels
        if name in self.scales:
            port, raw = port._replace(dtype=FLOAT32), takes_raw_pixels(port, self.scales[name])
        pixels, treatment = read_image(path, port, raw, self.fit)
        self.note(treatment)
        return pixels

    def _test_set(self, folder: Path, names: Sequence[str]) -> Feed:
        """A tensor goes to the input that it names, or else to the next one."""
        feed, nameless = {}, []
        for path in discovery.test_inputs(folder):
            name, array = formats.read_pb(path)
            if name in names and name not in feed:
                feed[name] = array
            elif name in names or name not in self.ports:  # Otherwise NAME=FILE replaces it.
                nameless.append((path, array))
        left = [name for name in names if name not in feed]
        for path, _ in nameless[len(left) :]:
            self.note(f"{quote(path.name)} is not used: no input is left for it")
        return feed | {name: array for name, (_, array) in zip(left, nameless)}

    def _archive(self, path: Path, names: Sequence[str]) -> Feed:
        stored = formats.npz_names(path)
        names = [name for name in names if name in stored or name not in self.optional] or names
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
            self.note(f"arrays that are not used: {', '.join(unused)}")
        arrays = formats.read_npz(path, keys.values())
        return {name: arrays[key] for name, key in keys.items()}


@contextmanager
def results_file(path: AnyPath) -> Iterator[Callable[[str, np.ndarray], None]]:
    """Gives a function that adds an array to a .npz file, widening the types that it lacks."""
    if Path(path).suffix.lower() != ".npz":
        raise UsageError(f"results are written as .npz, and {quote(path)} is not. Change its name.")

    def add(name: str, array: np.ndarray) -> None:
        if not isinstance(array := without_maps(array), np.ndarray):  # a sequence, or None
            for position, item in enumerate(array or ()):
                add(f"{name}.{position}", item)
            return
        if array.dtype.type.__module__ == "ml_dtypes":
            array = array.astype(np.float32 if kind_of(array.dtype) == "float" else np.int8)
        if array.dtype.kind == "O":  # strings
            array = array.astype(str)
        member = name.replace("\0", r"\x00")  # A NUL ends a name in a zip archive.
        with archive.open(f"{member}.npy", "w", force_zip64=True) as stream:
            np.lib.format.write_array(stream, array, allow_pickle=False)

    # np.savez takes names as keywords, and so cannot store "file" or "allow_pickle".
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        yield add
