"""Cross-layer equalization: scales and shifts a group's channels to fill one 8-bit range.

Three errors are traded off. A channel with a narrow range is rounded coarsely. One that is
stretched to fill the range is clipped when new data exceeds the calibration data. And the layers
that read the group absorb the inverse factors, which makes their weights round worse. Candidates
are compared by the total noise at those layers' outputs.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxcc.base.dtypes import Array
from onnxcc.tools.quantize.gptq import WEIGHT_STEPS
from onnxcc.tools.quantize.layers import LinearLayer
from onnxcc.tools.quantize.ranges import STEPS, Grid
from onnxcc.tools.quantize.scale_groups import ScaleGroup
from onnxcc.tools.quantize.statistics import ChannelStats

_HEADROOMS = (1.15, 1.5, 2.0, 3.0)
_POOLINGS = (0.02, 0.1, 0.3)
_STRENGTHS = (0.5, 0.75, 1.0)
_WEIGHT_NOISE = 0.25  # the share of the weights' rounding noise that GPTQ leaves
_FAINT = 0.1  # An output channel counts as at least this share of the layer's mean variance.
_WORTHWHILE = 0.8  # Equalize only if the noise falls to this share, as it may cost a Mul.
_ROWS = 64  # how many rows of a layer's weights are sampled to estimate their noise
_PIXELS = 512  # how many pixels are sampled to find flat areas
_NEAR = 0.25  # in quantization steps: how close to the median a flat area's values lie
_FLAT = 0.3  # the least share of a channel's pixels that makes a flat area
_UPWARD = 0.1  # in steps: the most that a value is moved up, since that risks clipping


@dataclass(frozen=True)
class Equalizer:
    """Per-channel factors and shifts. The quantized value is (x - shifts) / factors."""

    factors: Array
    shifts: Array

    @property
    def is_neutral(self) -> bool:
        return not (self.shifts.any() or (self.factors != 1).any())

    def __getitem__(self, channels: Array) -> Equalizer:
        return Equalizer(self.factors[channels], self.shifts[channels])

    def __call__(self, values: Array) -> Array:
        """The channels are on the last axis."""
        return np.asarray((values - self.shifts) / self.factors)


class _Candidate(NamedTuple):
    headroom: float
    """The factor by which each channel's observed range is widened about its mean."""
    shifted: bool = False
    pooling: float = 0
    """The share of the widest channel's range that every channel gets on top of its own."""
    strength: float | None = None
    """As SmoothQuant's alpha: 0 evens out the weights, 1 the activations, None neither."""


def _shares(signal: Array) -> Array:
    """The weight of unit noise on each channel, given the channels' signal variances."""
    return np.asarray(1 / (signal + (_FAINT * signal.mean() or 1.0)) / signal.size)


class _LayerNoise:
    """Estimates the noise at one layer's output, as a share of its signal."""

    def __init__(self, layer: LinearLayer, channels: Array, variances: Array) -> None:
        self._grid = layer.by_input(channels)[..., 0]
        self._variances = variances[self._grid] * layer.weights.shape[3]
        energies = np.einsum("goct,goct->goc", layer.weights, layer.weights)
        shares = _shares((energies @ variances[self._grid].transpose(0, 2, 1))[..., 0])
        gains = (shares[:, None] @ energies).ravel()
        self.gains = np.bincount(channels, gains, len(variances))
        """By how much noise on each channel of the group reaches the output."""
        every = -(-shares.shape[1] // _ROWS)
        self._shares = shares[:, ::every] * every
        self._peaks = np.abs(layer.weights[:, ::every]).max(3)

    def weight_noise(self, factors: Array) -> float:
        steps = (self._peaks * factors[self._grid]).max(2) / WEIGHT_STEPS
        inputs = (self._variances / factors[self._grid] ** 2).sum(2)
        return float((self._shares * steps**2 * inputs).sum() / 12)


class _Search:
    def __init__(self, group: ScaleGroup, seen: ChannelStats) -> None:
        self._seen, variances = seen, seen.variances
        layers = group.readers if group.axis is not None else []
        self._readers = [_LayerNoise(x, group.channels[x.input], variances) for x in layers]
        gains = np.zeros(len(variances)) + sum(reader.gains for reader in self._readers)
        for channels in (group.channels[name] for name in group.side_outputs):
            gains += np.bincount(channels, _shares(variances[channels]), len(gains))
        self._gains = np.maximum(gains, gains.max() * 1e-8 or 1.0)

    def fit(self, candidate: _Candidate, ends: Array) -> tuple[Equalizer, float, float]:
        """The equalizer for these channel ranges, and the tensor's range after it."""
        means = self._seen.means
        low, high = means + candidate.headroom * (ends - means)
        low = np.maximum(low, 0) if ends.min() >= 0 else low  # as after Relu
        shifts, factors = means * candidate.shifted, np.ones(len(means))
        if candidate.strength is not None:
            needs = _needs(low - shifts, high - shifts, self._gains)
            needs = needs + candidate.pooling * needs.max()
            factors = needs**candidate.strength / self._gains ** ((1 - candidate.strength) / 2)
            factors = factors / np.median(factors) if needs.any() else np.ones(len(means))
        equalizer = Equalizer(factors, shifts)
        return equalizer, equalizer(low).min(initial=0), equalizer(high).max(initial=0)

    def noise(self, candidate: _Candidate) -> float:
        """Cross-validate: fit without the fold that has each extreme, and count its clipping."""
        equalizer, low, high = self.fit(candidate, self._seen.inner_ranges)
        gains = self._gains * equalizer.factors**2
        channels, values, frequencies = self._seen.outliers
        values = equalizer[channels](values)
        clipping = (gains[channels] * frequencies) @ (values - values.clip(low, high)) ** 2
        rounding = gains.sum() * ((high - low) / STEPS) ** 2 / 12
        weights = sum(reader.weight_noise(equalizer.factors) for reader in self._readers)
        return float(clipping + rounding + _WEIGHT_NOISE * weights)

    def best(self, settings: Sequence[_Candidate]) -> tuple[float, _Candidate]:
        return min(((self.noise(each), each) for each in settings), key=lambda pair: pair[0])


def equalize(
    group: ScaleGroup, seen: ChannelStats, allowed: bool
) -> tuple[Equalizer, float, float]:
    """The best equalizer, and the range to quantize after it."""
    search = _Search(group, seen)
    noise, candidate = search.best([_Candidate(headroom) for headroom in (1.0, *_HEADROOMS)])
    if allowed and group.axis is not None:
        choices = (_HEADROOMS, sorted({False, group.shiftable}), _POOLINGS, _STRENGTHS)
        less, other = search.best([_Candidate(*each) for each in itertools.product(*choices)])
        candidate = other if less < _WORTHWHILE * noise else candidate
    return search.fit(candidate, seen.ranges)


def _needs(low: Array, high: Array, gains: Array) -> Array:
    """The scale that each channel needs, with the shared zero point that suits them best."""
    zeros = np.clip([0, 2, 4, 8, *range(16, STEPS, 16), STEPS], 1e-3, STEPS - 1e-3)[:, None]
    needs = np.maximum(np.maximum(high, 0) / (STEPS - zeros), -np.minimum(low, 0) / zeros)
    return np.asarray(needs[(needs**2 @ gains).argmin()])


def aligned(equalizer: Equalizer, grid: Grid, pixels: Sequence[Array]) -> Equalizer:
    """Adjust the factors so that a value which fills much of a channel is exactly on the grid.

    A page's background or a photo's border would otherwise have the same rounding error in every
    pixel. Later layers add such an error up, whereas they average out a random one.
    """
    factors, start = equalizer.factors.copy(), 0
    for each in pixels:
        channels = np.arange(start, start := start + each.shape[1])
        steps = equalizer[channels](each[:: -(-len(each) // _PIXELS)]) / grid.scale
        usual = np.median(steps, axis=0)
        flat = (np.abs(steps - usual) < _NEAR).mean(0) > _FLAT
        whole = np.floor(np.abs(usual) + _UPWARD)
        nudges = np.abs(usual) / np.maximum(whole, 1)
        factors[channels] *= np.where(flat & (whole > 0), nudges, 1)
    return Equalizer(factors, equalizer.shifts)
