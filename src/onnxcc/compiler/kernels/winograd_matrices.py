"""Winograd's minimal filtering along one axis: its matrices, and short programs for them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from onnxcc.base.dtypes import Array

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

Terms = list[tuple[float, int]]  # each a factor and the number of a value


class Program(NamedTuple):
    """A matrix times a vector as straight-line code. Each line is a sum, and defines a new value.

    The inputs are the first values, and `results` are the numbers of the outputs.
    """

    lines: list[Terms]
    results: list[int]

    @property
    def additions(self) -> int:
        return sum(len(terms) - 1 for terms in self.lines)


@dataclass(frozen=True, eq=False)
class Algorithm:
    """F(outputs, taps), with the three matrices that the literature calls B^T, G and A^T.

    The products are `(filter_transform @ weights) * (input_transform @ inputs)`, and the outputs
    are `output_transform @ sums`.

    There is a sum for each point. Without a stride, the sums are the products. With one, the even
    and the odd phase each have products, listed in that order, and those at one point add up.
    """

    taps: int
    stride: int
    input_transform: Array
    filter_transform: Array
    output_transform: Array

    @property
    def name(self) -> str:
        return f"f{self.outputs}k{self.taps}s{self.stride}"

    @property
    def products(self) -> int:
        return len(self.input_transform)

    @property
    def points(self) -> int:
        return int(self.output_transform.shape[1])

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
        return int(self.input_transform.shape[1])

    @property
    def outputs(self) -> int:
        return len(self.output_transform)

    @cached_property
    def noise(self) -> float:
        """The variance of the worst output's rounding error, over that of a plain sum."""
        powers = np.square(self.input_transform).sum(1) * np.square(self.filter_transform).sum(1)
        sums = np.bincount(np.arange(self.products) % self.points, powers)
        return float((np.square(self.output_transform) @ sums).max() / self.taps)

    @property
    def gain(self) -> float:
        """The most by which the input transform can enlarge its inputs."""
        return float(abs(self.input_transform).sum(1).max())

    @cached_property
    def input_program(self) -> Program:
        return _program(self.input_transform)

    @cached_property
    def output_program(self) -> Program:
        return _program(self.output_transform)


def _powers(point: float, count: int) -> list[float]:
    return [float(k == count - 1) if math.isinf(point) else point**k for k in range(count)]


def _toom_cook(points: Sequence[float], taps: int) -> tuple[Array, Array]:
    """The transforms of the inputs and of the weights."""
    rows, weights = np.zeros((len(points), len(points))), []
    for row, point in zip(rows, points):
        others = [other for other in points if other != point and math.isfinite(other)]
        row[: len(others) + 1] = np.atleast_1d(np.poly(others))[::-1].round(12)
        divisor = 1 if math.isinf(point) else math.prod(point - other for other in others)
        weights.append(np.divide(_powers(point, taps), divisor))
    return rows, np.array(weights)


@cache
def algorithm(outputs: int, taps: int, stride: int) -> Algorithm | None:
    """With a stride of two, each phase of the filter meets its own phase of the input."""
    phases = [len(range(phase, taps, stride)) for phase in range(min(stride, taps))]
    points = _POINTS.get(outputs + phases[0] - 1)
    if points is None or (outputs > 1) != (phases[0] > 1):
        return None
    inputs, filters = [], []
    for phase, count in enumerate(phases):
        rows, weights = _toom_cook(points[: outputs + count - 1], count)
        inputs.append(rows @ np.eye((outputs - 1) * stride + taps)[phase::stride])
        filters.append(weights @ np.eye(taps)[phase::stride])
    results = np.transpose([_powers(point, outputs) for point in points])
    return Algorithm(taps, stride, np.vstack(inputs), np.vstack(filters), results)


def _mirrors(a: Array, b: Array) -> bool:
    """Whether two lines of a matrix differ only in signs, and have enough entries to share work."""
    alike = np.count_nonzero(a) > 2 and np.allclose(abs(a), abs(b))
    return bool(alike and (a * b > 0).any() and (a * b < 0).any())


def _program(matrix: Array) -> Program:
    matrix, values, program = matrix.copy(), list(range(matrix.shape[1])), Program([], [])

    def define(*terms: tuple[float, int]) -> int:
        plain_first = sorted((t for t in terms if t[0]), key=lambda t: (t[0] != 1, t[0] != -1))
        program.lines.append(plain_first)
        return len(values) + len(program.lines) - 1

    for j in range(len(values) - 1):  # a*x + a*y and b*x - b*y need x + y and x - y once
        left, right, (x, y) = matrix[:, j].copy(), matrix[:, j + 1].copy(), values[j : j + 2]
        if len(matrix) < len(values) and _mirrors(left, right):
            values[j : j + 2] = define((1, x), (1, y)), define((1, x), (-1, y))
            matrix[:, j], matrix[:, j + 1] = left * (left * right > 0), left * (left * right < 0)
    while (row := len(program.results)) < len(matrix):
        line = matrix[row]
        if row + 1 < len(matrix) and _mirrors(line, matrix[row + 1]):
            same, parts = line * matrix[row + 1] > 0, []  # two rows are even + odd and even - odd
            for part in (line * same, line * ~same):
                scale = 1 if (abs(part) == 1).any() else part[np.flatnonzero(part)[-1]]
                parts.append((scale, define(*zip(part / scale, values))))
            even, odd = parts
            program.results.extend([define(even, odd), define(even, (-odd[0], odd[1]))])
        else:
            program.results.append(define(*zip(line, values)))
    return program
