"""Calibration and validation data. It is read again for each use, one sample at a time."""

import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from rich.console import Console
from rich.progress import track

from onnxcc.base.arrays import Port, kind_of
from onnxcc.base.errors import InputError, UsageError, quote
from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.runtime.diagnostics import check_declared
from onnxcc.runtime.model import Model
from onnxcc.tools.data.files import Feed, Sample
from onnxcc.tools.data.samples import Data, samples
from onnxcc.tools.quantize.masks import Masks

_HOLD_OUT_EVERY = 5
_MAX_HELD_OUT = 100
_log = logging.getLogger(__name__)


def progress[Item](items: Iterable[Item], doing: str, total: int) -> Iterable[Item]:
    """Show a progress bar on a terminal, and log one line elsewhere."""
    console = Console(stderr=True)
    if not console.is_terminal:
        _log.info("%s", doing)
        return items
    return track(items, doing, total, console=console, transient=True)


def run(model: Model, sample: Sample, extra: Feed | None = None) -> Feed:
    """Run the model on a sample. An `InputError` gets the sample's file name."""
    model.reseed(0)  # Random operators must repeat, or they would count as quantization noise.
    try:
        return model.run(sample | (extra or {}))
    except InputError as error:
        raise InputError(f"{sample.origin}: {error}") from error


class Samples:
    """A data set. It is read once on construction, to find bad data before any slow work."""

    def __init__(
        self,
        source: Source,
        options: Options,
        data: Sequence[Data],
        ports: Sequence[Port],
        masks: Masks,
    ) -> None:
        self._masks = masks
        self._arguments, self._ports = (source, options, data, ports), ports
        self._note = functools.cache(_log.info)  # once, however often the files are read
        self._split_batches = False
        self.count = sum(1 for _ in self._checked()) if data else 0
        if self.count == 1:  # A lone batch is how a whole data set is usually saved.
            self._split_batches = True
            self.count = sum(1 for _ in self._checked())

    def at(self, numbers: Sequence[int]) -> Iterator[Sample]:
        wanted = set(numbers)
        read = itertools.islice(self._read(), max(wanted, default=-1) + 1)
        return (sample for number, sample in enumerate(read) if number in wanted)

    def spread(self, numbers: Sequence[int], most: int) -> Iterator[Sample]:
        """At most `most` of these samples, evenly spaced."""
        return self.at(numbers[:: -(-len(numbers) // most)])

    def _checked(self) -> Iterator[Sample]:
        for sample in self._read():
            try:
                _check(sample, self._ports, self._masks)
            except InputError as error:
                raise InputError(f"{sample.origin}: {error}") from error
            yield sample

    def _read(self) -> Iterator[Sample]:
        for number, feed in enumerate(samples(*self._arguments, self._note), 1):
            origin = feed.origin if isinstance(feed, Sample) else f"sample {number}"
            pieces = list(self._unstacked(feed))
            for row, piece in enumerate(pieces):
                sample = Sample(piece)
                sample.origin = origin + f", row {row}" * (len(pieces) > 1)
                yield sample

    def _unstacked(self, feed: Feed) -> Iterator[Feed]:
        """Split arrays that hold several samples, on the batch axis or an extra first axis."""
        counts = set()
        for port in self._ports:
            array, shape = feed[port.name], port.shape or ()
            batch = len(shape) > 1 and array.ndim == len(shape)
            free = batch and self._split_batches and isinstance(shape[0], str)
            extra_axis = port.shape is not None and array.ndim == len(shape) + 1
            counts.add(len(array) if extra_axis or free or (batch and shape[0] == 1) else 0)
        if len(counts) > 1 or max(counts, default=0) < 2:
            yield feed
            return
        ranks = {port.name: len(port.shape or ()) for port in self._ports}
        for row in range(counts.pop()):
            yield {
                n: x[row, ...] if x.ndim > ranks[n] else x[row : row + 1] for n, x in feed.items()
            }


def _check(sample: Feed, ports: Sequence[Port], masks: Masks) -> None:
    arrays = [sample[port.name] for port in ports]
    if ports and not any(array.size for array in arrays):  # A single one may be, such as a cache.
        raise InputError(
            f"input {quote(ports[0].name)} is empty, with the shape {list(arrays[0].shape)}. "
            "Calibration needs real values: leave the sample out."
        )
    check_declared(ports, arrays)
    for name, given in sample.items():
        array = masks.without_fill(name, given)
        if kind_of(array.dtype) == "float" and not (finite := np.isfinite(array)).all():
            place = np.unravel_index(finite.argmin(), array.shape)
            raise InputError(
                f"input {quote(name)} holds {array[place]} at {list(map(int, place))}, from which "
                "no range can be taken. Mend the sample, or leave it out."
            )


def split_samples(count: int, validation: int) -> tuple[list[int], list[int]]:
    """The indices of the calibration samples, and of evenly spread held-out ones."""
    if not count:
        raise UsageError(
            "quantize needs data to calibrate on, as real as you have: random values would give "
            "wrong ranges. Name some files or a folder after the model."
        )
    spare = 0 if validation or count == 1 else min(max(count // _HOLD_OUT_EVERY, 1), _MAX_HELD_OUT)
    held = [count * (number + 1) // spare - 1 for number in range(spare)]
    return sorted(set(range(count)) - set(held)), held
