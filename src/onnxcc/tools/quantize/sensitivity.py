"""Sensitivity analysis: measures each layer's effect on the outputs, and picks the float ones.

One compiled model holds every layer in both precisions, behind switches, so a trial needs no
compile.
"""

import bisect
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from onnxcc.base.dtypes import Array
from onnxcc.runtime.model import Model
from onnxcc.tools.data.files import Feed, Sample
from onnxcc.tools.quantize.accuracy import OutputPart, decibels, noise_ratios
from onnxcc.tools.quantize.qdq import Unit
from onnxcc.tools.quantize.samples import progress, run

_GOOD = 10 ** (-35 / 10)  # noise to signal: below this, no layer is kept in float by default
_FAIR = 10 ** (-29 / 10)
_RUINOUS = 10 ** (-20 / 10)
_SPARE_COST = 0.15  # the share of int8's speed-up that may be given up by default
_STRICT_RATIO, _LOOSE_RATIO = 10, 7  # a unit's share of the noise over its share of the speed-up
_MIN_SHARE, _DOMINANT_SHARE = 0.03, 0.3  # shares of the noise: negligible, and dominant
_MIN_GAIN = 2  # dB that the strict choice must gain, or half of that if it reaches _FAIR
_ATTENUATION = 0.013
_MIN_SIGNAL_SIZE = 256  # elements: a smaller input may be a size or a setting


class Trials:
    """Runs a model from `QdqWriter.switched` with chosen units in int8."""

    def __init__(
        self,
        model: Model,
        units: Sequence[Unit],
        parts: Sequence[OutputPart],
        samples: Sequence[Sample],
    ) -> None:
        self._model, self._units, self._parts, self._samples = model, units, parts, samples
        self._exact = [self._run(sample, ()) for sample in samples]

    def _run(self, sample: Sample, int8: Collection[Unit]) -> Feed:
        switches = np.array([unit in int8 for unit in self._units])
        return run(self._model, sample, {self._model.inputs[-1].name: switches})

    def noise(self, int8: Collection[Unit]) -> Array:
        """As from `noise_ratios`, with these units in int8."""
        noisy = (self._run(sample, int8) for sample in self._samples)
        return noise_ratios(self._parts, zip(noisy, self._exact))

    def each_alone(self) -> dict[Unit, Array]:
        units = progress(self._units, "Measuring each layer's sensitivity", len(self._units))
        return {unit: self.noise({unit}) for unit in units}


def attenuated(sample: Sample, number: int) -> Sample:
    """A copy of a sample scaled down slightly, by an amount that depends on `number`.

    Grids and biases are fitted to the flat areas of the calibration samples, so those very samples
    would hide the rounding error on a slightly different background.
    """
    result = Sample(sample)
    result.origin = sample.origin
    for name, array in sample.items():
        if array.dtype.kind == "f" and array.size >= _MIN_SIGNAL_SIZE:
            result[name] = array * (1 - _ATTENUATION * (3 + number))
    return result


def ranked(noises: Mapping[Unit, Array], costs: Mapping[Unit, float]) -> list[Unit]:
    """The order in which to move units to float: by noise at the worst output, over cost."""
    left, order = dict(noises), []
    while left:
        worst = np.sum(list(left.values()), axis=0).argmax()
        order.append(max(left, key=lambda unit: left[unit][worst] / costs[unit]))
        del left[order[-1]]
    return order


def worth_keeping(noises: Mapping[Unit, Array], costs: Mapping[Unit, float]) -> set[Unit]:
    """The units that ruin an output alone, and those that add much noise for little speed."""
    kept = {unit for unit, noise in noises.items() if noise.max() > _RUINOUS}
    if sum(costs[unit] for unit in kept) > sum(costs.values()) / 2:
        kept = set()  # The model magnifies any noise at all, so no layer is to blame.
    left = {unit: noise for unit, noise in noises.items() if unit not in kept}
    prices = {unit: costs[unit] / sum(costs.values()) for unit in left}
    # If noise comes evenly from all layers, float gains too little. Some must stand out.
    clear = _cheap_noise_sources(left, prices, _STRICT_RATIO)
    before, after = (_total(left, without).max() for without in (set(), clear))
    worthwhile = decibels(after) - decibels(before) >= _MIN_GAIN / (1 + (after <= _FAIR))
    return kept | _cheap_noise_sources(left, prices, _LOOSE_RATIO) if worthwhile else kept


def _total(noises: Mapping[Unit, Array], without: Collection[Unit]) -> Array:
    return np.asarray(np.sum([x * (unit not in without) for unit, x in noises.items()], axis=0))


def _cheap_noise_sources(
    noises: Mapping[Unit, Array], prices: Mapping[Unit, float], ratio: float
) -> set[Unit]:
    """Greedily pick units whose share of the remaining noise is `ratio` times their price."""
    kept: set[Unit] = set()
    while (total := _total(noises, kept)).max() > _GOOD:
        spare = _SPARE_COST - sum(prices[unit] for unit in kept)
        shares = {unit: noise[total.argmax()] / total.max() for unit, noise in noises.items()}
        worthy = {
            unit: share / prices[unit]
            for unit, share in shares.items()
            if unit not in kept and prices[unit] <= spare
            if share >= min(max(ratio * prices[unit], _MIN_SHARE), _DOMINANT_SHARE)
        }
        if not worthy:
            break
        kept.add(max(worthy, key=worthy.__getitem__))
    return kept


def fewest_to_keep(trials: Trials, order: Sequence[Unit], most_noise: float) -> int:
    """How many of the first units must be float, for the rest to stay within this noise."""

    def enough(count: int) -> bool:
        return bool(trials.noise(set(order[count:])).max() <= most_noise)

    return 0 if enough(0) else bisect.bisect_left(range(len(order)), True, 1, key=enough)
