"""Winograd's minimal filtering along one axis: its matrices, and straight-line C for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from onnxcc.base.dtypes import FLOAT32, Array
from onnxcc.emit.ctext import literal

# Interpolation points, by their number. Pairs of opposite sign halve the work of the transforms,
# and these give nearly the least `noise`. Without the last, the others still pair up.
_POINTS: dict[int, tuple[float, ...]] = {
    1: (0,),
    3: (1, -1, math.inf),
    4: (1, -1, math.inf, 0),
    5: (0.5, -0.5, 1.25, -1.25, math.inf),
    6: (2 / 3, -2 / 3, 1.5, -1.5, math.inf, 0),
    7: (0.875, -0.875, 1.625, -1.625, 0.375, -0.375, math.inf),
    8: (1, -1, 2, -2, 0.5, -0.5, math.inf, 0),
}
MOST_POINTS = max(_POINTS)


@dataclass(frozen=True, eq=False)
class Algorithm:
    """The products are `(filter @ weights) * (forth @ inputs)`, and `outputs = back @ sums`.

    There is a sum for each point. Without a stride, the sums are the products. With one, the even
    and the odd phase each have products, listed in that order, and those at one point add up.
    """

    taps: int
    stride: int
    forth: Array
    filter: Array
    back: Array

    @property
    def name(self) -> str:
        return f"{self.outputs}k{self.taps}" + f"s{self.stride}" * (self.stride > 1)

    @property
    def products(self) -> int:
        return len(self.forth)

    @property
    def points(self) -> int:
        return int(self.back.shape[1])

    @property
    def doubled(self) -> int:
        """So many of the first points have two products."""
        return self.products - self.points

    @property
    def by_point(self) -> list[int]:
        """The products in the order of their points."""
        return sorted(range(self.products), key=lambda product: product % self.points)

    @property
    def inputs(self) -> int:
        return int(self.forth.shape[1])

    @property
    def outputs(self) -> int:
        return len(self.back)

    @cached_property
    def noise(self) -> float:
        """The variance of the worst output's rounding error, over that of a plain sum."""
        powers = np.square(self.forth).sum(1) * np.square(self.filter).sum(1)
        sums = np.bincount(np.arange(self.products) % self.points, powers)
        return float((np.square(self.back) @ sums).max() / self.taps)

    @cached_property
    def operations(self) -> tuple[int, int]:
        """The arithmetic in the input transform and in the output transform."""
        forth, back = (
            "".join(linear_map(m, [f"x{k}" for k in range(m.shape[1])], "y"))
            for m in (self.forth, self.back)
        )
        return forth.count(" + ") + forth.count(" - "), back.count(" + ") + back.count(" - ")


def _powers(point: float, count: int) -> list[float]:
    return [float(k == count - 1) if math.isinf(point) else point**k for k in range(count)]


def _toom_cook(points: Sequence[float], taps: int) -> tuple[Array, Array]:
    """The transforms of the inputs and of the weights."""
    forth, weights = np.zeros((len(points), len(points))), []
    for row, point in zip(forth, points):
        others = [other for other in points if other != point and math.isfinite(other)]
        row[: len(others) + 1] = np.atleast_1d(np.poly(others))[::-1].round(12)
        divisor = 1 if math.isinf(point) else math.prod(point - other for other in others)
        weights.append(np.divide(_powers(point, taps), divisor))
    return forth, np.array(weights)


@cache
def algorithm(outputs: int, taps: int, stride: int) -> Algorithm | None:
    """With a stride of two, each phase of the filter meets its own phase of the input."""
    phases = [len(range(phase, taps, stride)) for phase in range(min(stride, taps))]
    points = _POINTS.get(outputs + phases[0] - 1)
    if points is None or (outputs > 1) != (phases[0] > 1):
        return None
    forths, filters = [], []
    for phase, count in enumerate(phases):
        forth, weights = _toom_cook(points[: outputs + count - 1], count)
        forths.append(forth @ np.eye((outputs - 1) * stride + taps)[phase::stride])
        filters.append(weights @ np.eye(taps)[phase::stride])
    back = np.transpose([_powers(point, outputs) for point in points])
    return Algorithm(taps, stride, np.vstack(forths), np.vstack(filters), back)


def _sum(terms: Sequence[tuple[float, str]]) -> str:
    text = ""
    for factor, name in sorted((t for t in terms if t[0]), key=lambda t: (t[0] != 1, t[0] != -1)):
        term = name if abs(factor) == 1 else f"{name} * {literal(abs(factor), FLOAT32)}"
        text += f" {'-' if factor < 0 else '+'} {term}" if text else "-" * bool(factor < 0) + term
    return text


def _mirrors(a: Array, b: Array) -> bool:
    """Whether two lines of a matrix differ only in signs, and have enough entries to share work."""
    return bool(np.allclose(abs(a), abs(b)) and (a * b > 0).any() and (a * b < 0).any())


def linear_map(matrix: Array, inputs: Sequence[str], prefix: str) -> list[str]:
    """Declarations of `prefix0`, `prefix1`, ... as the matrix times the inputs."""
    matrix, names, lines = matrix.copy(), list(inputs), []

    def declare(suffix: object, value: str) -> str:
        lines.append(f"const vf {prefix}{suffix} = {value};")
        return f"{prefix}{suffix}"

    for j in range(len(names) - 1):  # a*x + a*y and b*x - b*y need x + y and x - y once
        left, right, (x, y) = matrix[:, j].copy(), matrix[:, j + 1].copy(), names[j : j + 2]
        if len(matrix) < len(names) and np.count_nonzero(left) > 2 and _mirrors(left, right):
            names[j : j + 2] = declare(f"s{j}", f"{x} + {y}"), declare(f"d{j}", f"{x} - {y}")
            matrix[:, j], matrix[:, j + 1] = left * (left * right > 0), left * (left * right < 0)
    row = 0
    while row < len(matrix):
        line = matrix[row]
        if row + 1 < len(matrix) and np.count_nonzero(line) > 2 and _mirrors(line, matrix[row + 1]):
            same = line * matrix[row + 1] > 0  # two rows are e + o and e - o
            parts = []
            for kind, part in (("e", line * same), ("o", line * ~same)):
                scale = 1 if (abs(part) == 1).any() else part[np.flatnonzero(part)[-1]]
                parts.append((scale, declare(f"{kind}{row}", _sum(list(zip(part / scale, names))))))
            (even, odd) = parts
            declare(row, _sum(parts))
            declare(row + 1, _sum([even, (-odd[0], odd[1])]))
            row += 2
        else:
            declare(row, _sum(list(zip(line, names))))
            row += 1
    return lines
