"""Range estimation (min-max, percentile or MSE): from a tensor's values to scale and zero point."""

from dataclasses import dataclass

import numpy as np

from onnxcc.base.dtypes import Array
from onnxcc.tools.quantize.recipe import Recipe

STEPS = 255
_BINS = 4096
_SHRINKS = np.geomspace(1, 1 / 32, 48)
MIN_SCALE = 1e-18  # Times a weight's scale, it must still be a normal float32.


@dataclass(frozen=True)
class Grid:
    """A uint8 quantization grid: the values scale * (q - zero) for q from 0 to 255."""

    scale: float
    zero: int

    @classmethod
    def covering(cls, low: float, high: float) -> Grid:
        """The finest grid that reaches both ends. Zero is always on it, for padding."""
        low, high = min(low, 0.0), max(high, 0.0)
        if low == high:
            return cls(1.0, 0)
        zero = min(max(round(STEPS * low / (low - high)), low < 0), STEPS - (high > 0))
        scale = max(-low / max(zero, 1), high / max(STEPS - zero, 1), MIN_SCALE)
        return cls(float(np.float32(scale)), int(zero))

    @classmethod
    def for_constant(cls, values: Array) -> Grid:
        """An exact grid if the values are few steps apart, as anchors and strides are."""
        levels = np.union1d(values.astype(np.float64), [0.0])
        if 1 < len(levels) <= STEPS + 1 and (step := np.diff(levels).min()) >= MIN_SCALE:
            counts = (levels - levels[0]) / step
            if counts[-1] <= STEPS and (counts == np.rint(counts)).all():
                finer = STEPS // int(counts[-1])  # Integer kernels prefer the full range.
                return cls(float(np.float32(step / finer)), round(-levels[0] / step) * finer)
        return cls.covering(levels[0], levels[-1])

    @property
    def limits(self) -> tuple[float, float]:
        return -self.zero * self.scale, (STEPS - self.zero) * self.scale

    def codes(self, values: Array) -> Array:
        return np.asarray(np.clip(np.rint(values / self.scale) + self.zero, 0, STEPS))

    def rounded(self, values: Array) -> Array:
        return np.asarray((self.codes(values) - self.zero) * self.scale)


def choose_grid(values: Array, counts: Array, recipe: Recipe) -> Grid:
    """The grid for any `--ranges` but auto. `counts` has the frequency of each value."""
    low, high = values.min(initial=0), values.max(initial=0)
    if recipe.ranges == "minmax" or low == high:
        return Grid.covering(low, high)
    mass, edges = np.histogram(values, _BINS, (low, high), weights=counts)
    if recipe.ranges == "percentile":
        tail = 1 - recipe.percentile / 100
        first, last = (np.argmax(np.cumsum(m) > tail * mass.sum()) for m in (mass, mass[::-1]))
        return Grid.covering(edges[first], edges[-1 - last])
    centres = (edges[:-1] + edges[1:]) / 2

    def error(ends: tuple[float, float]) -> float:
        grid = Grid.covering(*ends)
        return float(mass @ (grid.rounded(centres) - centres) ** 2)

    ends = low, high
    for _ in range(2):
        ends = min(((ends[0], high * shrink) for shrink in _SHRINKS), key=error)
        ends = min(((low * shrink, ends[1]) for shrink in _SHRINKS), key=error)
    return Grid.covering(*ends)
