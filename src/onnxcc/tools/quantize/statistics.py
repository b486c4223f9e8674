"""The observers that collect calibration statistics, in memory independent of the sample count."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxcc.base.dtypes import Array
from onnxcc.tools.quantize.layers import LinearLayer

_KEPT_VALUES = 1 << 18  # how many values of each tensor are sampled
_KEPT_PIXELS = 256  # the fewest pixels to sample, however many channels there are
_FOLDS = 6  # of the samples, for cross-validation
_SINGLE_SAMPLE_MARGIN = 0.25  # the share by which a single sample's inner range is narrowed
_PATCHES = 4096
_PATCHES_PER_COLUMN = 3
_MAX_COLUMNS = 3072  # The covariance takes their square in memory and their cube in time.


def _quota(total: int, samples: int, number: int) -> int:
    """One sample's share of a total, such that the shares add up."""
    return total * (number + 1) // samples - total * number // samples


def _batched(tensors: Sequence[Array]) -> list[Array]:
    """The tensors that have elements, with those of one shape joined along the batch axis."""
    by_shape: dict[tuple[int, ...], list[Array]] = {}
    for tensor in (tensor for tensor in tensors if tensor.size):
        by_shape.setdefault(tensor.shape, []).append(np.atleast_2d(tensor))
    return [np.concatenate(same) if same[1:] else same[0] for same in by_shape.values()]


class TensorStatistics:
    """Each channel's min and max by fold, and a random sample of pixels."""

    def __init__(self, axis: int | None, samples: int) -> None:
        self._axis, self._samples, self._seen = axis, samples, 0
        self._random = np.random.default_rng(0)
        self._pixels: list[Array] = []
        self._peaks: dict[int, Array] = {}
        self.elements = 0

    def add(self, *tensors: Array) -> None:
        """Take in one sample's values. Inside If or Loop there may be none, or many."""
        self._seen += 1
        for tensor in (batches := _batched(tensors)):
            self._add(tensor, len(batches))

    def _add(self, tensor: Array, shares: int) -> None:
        axis = 0 if self._axis is None else self._axis % tensor.ndim
        count = 1 if self._axis is None else tensor.shape[axis]
        cube = tensor.reshape(math.prod(tensor.shape[:axis]), count, -1)
        peaks = np.stack([-cube.min((0, 2)), cube.max((0, 2))])
        # Adjacent samples share a fold, since frames or crops of one scene are not independent.
        fold = (self._seen - 1) * _FOLDS // self._samples
        self._peaks[fold] = np.maximum(peaks, self._peaks.get(fold, peaks))
        self.elements += tensor.size
        pixels = tensor.size // count
        wanted = _quota(max(_KEPT_VALUES // count, _KEPT_PIXELS), self._samples, self._seen - 1)
        wanted = -(-wanted // shares)
        chosen = np.arange(pixels) if pixels <= wanted else self._random.integers(0, pixels, wanted)
        self._pixels.append(cube[chosen // cube.shape[2], :, chosen % cube.shape[2]])

    @property
    def finite(self) -> bool:
        return all(np.isfinite(each).all() for each in self._peaks.values())

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value, or 0 if that is further out."""
        below, above = np.max([[0, 0], *(each.max(1) for each in self._peaks.values())], 0)
        return -float(below), float(above)

    @property
    def folds(self) -> int:
        return len(self._peaks)

    @property
    def pixels(self) -> Array:
        """[pixel, channel]"""
        return np.concatenate(self._pixels)

    def extremes(self) -> tuple[Array, Array]:
        """Each channel's range, and its inner range: without the fold that set each extreme."""
        *others, first = np.sort(list(self._peaks.values()), axis=0) * [[-1.0], [1.0]]
        if others:
            return first, others[-1]
        return first, first - (first - self.pixels.mean(0)) * _SINGLE_SAMPLE_MARGIN


@dataclass(frozen=True)
class ChannelStats:
    """Per-channel statistics of the sources of one scale group."""

    means: Array
    variances: Array
    ranges: Array
    """[min or max, channel]"""
    inner_ranges: Array
    outliers: tuple[Array, Array, Array]
    """The values outside `inner_ranges`: their channels, values and frequencies."""

    @classmethod
    def of(cls, tensors: Sequence[TensorStatistics], as_one: bool) -> ChannelStats:
        """Concatenate the tensors' channels, or with `as_one` pool them into one."""
        parts, start = [], 0
        for tensor in tensors:
            pixels, (ranges, inner_ranges) = tensor.pixels, tensor.extremes()
            count = pixels.shape[1]
            rows, channels = np.nonzero((pixels < inner_ranges[0]) | (pixels > inner_ranges[1]))
            # The sampled pixels may miss the extremes, so each of those is added once.
            rare = np.full(
                2 * count, count / tensor.elements * (len(pixels) * count < tensor.elements)
            )
            outliers = (
                np.concatenate([channels, np.arange(2 * count) % count]) + start,
                np.concatenate([pixels[rows, channels], ranges.ravel()]),
                np.concatenate([np.full(len(rows), 1 / len(pixels)), rare]),
            )
            moments = pixels.mean(0, np.float64), pixels.var(0, np.float64)
            parts.append((*moments, ranges, inner_ranges, *outliers))
            start += 0 if as_one else count
        means, variances, ranges, inner, *joined = (np.concatenate(x, -1) for x in zip(*parts))
        if as_one:
            means, variances = means.mean(keepdims=True), variances.mean(keepdims=True)
            ranges, inner = (np.array([[x[0].min()], [x[1].max()]]) for x in (ranges, inner))
        return cls(means, variances, ranges, inner, (joined[0], joined[1], joined[2]))


class PatchStatistics:
    """The mean and covariance of a layer's input patches (im2col rows), for GPTQ."""

    def __init__(self, layer: LinearLayer, samples: int) -> None:
        groups, _, channels, taps = layer.weights.shape
        self._layer, self._samples, self._seen = layer, samples, 0
        self._random = np.random.default_rng(0)
        self._columns = columns = channels * taps
        self._origin = np.zeros((groups, 1, columns), np.float32)
        self._sums = np.zeros((groups, columns))
        self._products = (
            np.zeros((groups, columns, columns), np.float32) if columns <= _MAX_COLUMNS else None
        )
        self.count = 0
        self.positions = 0
        """The count of output positions, over all samples."""

    def add(self, *tensors: Array) -> None:
        """As for `TensorStatistics`."""
        self._seen += 1
        for tensor in (batches := _batched(tensors)):
            self._add(tensor, len(batches))

    def _add(self, tensor: Array, shares: int) -> None:
        total = max(_PATCHES, _PATCHES_PER_COLUMN * self._columns * (self._products is not None))
        total = total // 4 if len(self._sums) > self._columns else total
        rows = self._patches(tensor, -(-_quota(total, self._samples, self._seen - 1) // shares))
        if not len(rows):
            return
        patches = rows.reshape(len(rows), len(self._sums), -1).transpose(1, 0, 2)
        if not self.count:  # Centre the sums near the mean, to avoid cancellation.
            self._origin = patches.mean(1, keepdims=True)
        patches = np.subtract(patches, self._origin, order="C")
        self.count += len(rows)
        self._sums += patches.sum(1)
        if self._products is not None:
            self._products += patches.transpose(0, 2, 1) @ patches

    def _positions(self, grid: tuple[int, ...], wanted: int) -> tuple[Array, ...]:
        count = math.prod(grid)
        self.positions += count
        chosen = np.arange(count) if count <= wanted else self._random.integers(0, count, wanted)
        return np.unravel_index(np.sort(chosen), grid)

    def _patches(self, tensor: Array, wanted: int) -> Array:
        """[position, channel, tap]"""
        layer, rank = self._layer, len(self._layer.kernel)
        if not rank:
            rows = tensor.reshape(-1, tensor.shape[-1])
            return np.asarray(rows[self._positions(rows.shape[:1], wanted)])
        sizes, settings = np.array(tensor.shape[2:]), layer.node.attributes
        strides = np.array(settings.get_ints("strides") or [1] * rank)
        dilations = np.array(settings.get_ints("dilations") or [1] * rank)
        before, after = np.reshape(layer.pads, (2, rank))
        taps = np.indices(layer.kernel).reshape(rank, -1) * dilations[:, None]
        grid = (sizes + before + after - taps[:, -1] - 1) // strides + 1
        batch, *outputs = self._positions((len(tensor), *map(int, grid)), wanted)
        starts = np.array(outputs) * strides[:, None] - before[:, None]
        places = starts[:, :, None] + taps[:, None]
        inside = ((places >= 0) & (places < sizes[:, None, None])).all(0)
        flat = np.ravel_multi_index(tuple(places), tensor.shape[2:], mode="clip")
        values = tensor.reshape(*tensor.shape[:2], -1)[batch[:, None], :, flat]
        return np.asarray(values * inside[..., None]).transpose(0, 2, 1)

    @property
    def mean(self) -> Array:
        """[group, column]"""
        return np.asarray(self._origin[:, 0] + self._sums / max(self.count, 1))

    def covariance(self) -> Array | None:
        """[group, column, column], unless that would be too large."""
        if self._products is None or not self.count:
            return None
        offset = self._sums / self.count
        return np.asarray(self._products / self.count - offset[:, :, None] * offset[:, None])
