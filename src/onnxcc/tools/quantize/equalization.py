"""A factor and a shift for each channel of a group, so that all make good use of one 8-bit range.

There are three evils to balance. A channel that is left narrow is rounded coarsely. One that is
stretched to fill the range is clipped when new data passes what calibration saw. And the layers
that read the group take the inverse factors into their weights, whose own rounding then grows.
Candidates are compared by the noise that all three would put on those layers.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxcc.base.dtypes import Array
from onnxcc.tools.quantize.gptq import WEIGHT_STEPS
from onnxcc.tools.quantize.layers import Layer
from onnxcc.tools.quantize.ranges import STEPS, Grid
from onnxcc.tools.quantize.scale_groups import Group
from onnxcc.tools.quantize.statistics import Summary

_HEADROOMS = (1.15, 1.5, 2.0, 3.0)
_POOLINGS = (0.02, 0.1, 0.3)
_STRENGTHS = (0.5, 0.75, 1.0)
_WEIGHT_NOISE = 0.25  # what is left of it once the other weights have made up for it
_FAINT = 0.1  # An output channel counts as at least this share of the layer's mean variance.
_WORTHWHILE = 0.8  # the share of the noise that may be left, for an extra multiplication to pay
_ROWS = 64  # of a layer's weights, from which their noise is estimated
_PIXELS = 512  # from which flat areas are found
_NEAR = 0.25  # in steps: how close to the median a flat area's values lie
_FLAT = 0.3  # the least share of a channel that it fills
_UPWARD = 0.1  # in steps: the most that a value is moved up, since that risks clipping


@dataclass(frozen=True)
class Equalizer:
    """What is quantized is (x - shifts) / factors."""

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


class _Setting(NamedTuple):
    headroom: float
    """How many times as far from its mean as was seen a channel may go."""
    shifted: bool = False
    pooling: float = 0
    """The share of the widest channel's range that every channel gets on top of its own."""
    strength: float | None = None
    """0 evens out the weights, 1 the activations, and None leaves both alone."""


def _shares(signal: Array) -> Array:
    """What a unit of noise on each channel counts for, given their variances."""
    return np.asarray(1 / (signal + (_FAINT * signal.mean() or 1.0)) / signal.size)


class _Reader:
    """One layer's noise, as a share of its signal."""

    def __init__(self, layer: Layer, channels: Array, variances: Array) -> None:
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
    def __init__(self, group: Group, seen: Summary) -> None:
        self._seen, variances = seen, seen.variances
        layers = group.readers if group.axis is not None else []
        self._readers = [_Reader(x, group.channels[x.input], variances) for x in layers]
        gains = np.zeros(len(variances)) + sum(reader.gains for reader in self._readers)
        for channels in (group.channels[name] for name in group.tapped):
            gains += np.bincount(channels, _shares(variances[channels]), len(gains))
        self._gains = np.maximum(gains, gains.max() * 1e-8 or 1.0)

    def fit(self, setting: _Setting, ends: Array) -> tuple[Equalizer, float, float]:
        """From each channel's least and most, with the range of the equalized tensor."""
        means = self._seen.means
        low, high = means + setting.headroom * (ends - means)
        low = np.maximum(low, 0) if ends.min() >= 0 else low  # as after Relu
        shifts, factors = means * setting.shifted, np.ones(len(means))
        if setting.strength is not None:
            needs = _needs(low - shifts, high - shifts, self._gains)
            needs = needs + setting.pooling * needs.max()
            factors = needs**setting.strength / self._gains ** ((1 - setting.strength) / 2)
            factors = factors / np.median(factors) if needs.any() else np.ones(len(means))
        equalizer = Equalizer(factors, shifts)
        return equalizer, equalizer(low).min(initial=0), equalizer(high).max(initial=0)

    def noise(self, setting: _Setting) -> float:
        """By cross-validation: fit as if each channel's record were unseen, then let it come."""
        equalizer, low, high = self.fit(setting, self._seen.runners_up)
        gains = self._gains * equalizer.factors**2
        channels, values, frequencies = self._seen.outliers
        values = equalizer[channels](values)
        clipping = (gains[channels] * frequencies) @ (values - values.clip(low, high)) ** 2
        rounding = gains.sum() * ((high - low) / STEPS) ** 2 / 12
        weights = sum(reader.weight_noise(equalizer.factors) for reader in self._readers)
        return float(clipping + rounding + _WEIGHT_NOISE * weights)

    def best(self, settings: Sequence[_Setting]) -> tuple[float, _Setting]:
        return min(((self.noise(each), each) for each in settings), key=lambda pair: pair[0])


def equalize(group: Group, seen: Summary, allowed: bool) -> tuple[Equalizer, float, float]:
    """The best equalizer, and the range to leave room for after it."""
    search = _Search(group, seen)
    noise, setting = search.best([_Setting(headroom) for headroom in (1.0, *_HEADROOMS)])
    if allowed and group.axis is not None:
        choices = (_HEADROOMS, sorted({False, group.shiftable}), _POOLINGS, _STRENGTHS)
        less, other = search.best([_Setting(*each) for each in itertools.product(*choices)])
        setting = other if less < _WORTHWHILE * noise else setting
    return search.fit(setting, seen.records)


def _needs(low: Array, high: Array, gains: Array) -> Array:
    """The step that each channel needs, about the common zero point that suits them best."""
    zeros = np.clip([0, 2, 4, 8, *range(16, STEPS, 16), STEPS], 1e-3, STEPS - 1e-3)[:, None]
    needs = np.maximum(np.maximum(high, 0) / (STEPS - zeros), -np.minimum(low, 0) / zeros)
    return np.asarray(needs[(needs**2 @ gains).argmin()])


def aligned(equalizer: Equalizer, grid: Grid, pixels: Sequence[Array]) -> Equalizer:
    """With factors nudged so that a value which fills much of a channel lies exactly on the grid.

    A page's background or a photo's border would otherwise have the same rounding error in every
    pixel. Later layers add such an error up, where they would average out a random one.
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
