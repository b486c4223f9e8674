"""Winograd's minimal filtering along one axis: its matrices, and straight-line C for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from onnxcc.dtypes import FLOAT32, Array
from onnxcc.emit.ctext import literal

# Interpolation points, besides infinity, by the number of products. Pairs of opposite sign halve the
# work of the transforms, and reciprocal pairs keep the rounding error low.
_POINTS: dict[int, tuple[float, ...]] = {
    3: (1, -1),
    4: (1, -1, 0),
    5: (1, -1, 0.5, -0.5),
    6: (2 / 3, -2 / 3, 1.5, -1.5, 0),
    7: (1, -1, 2, -2, 0.5, -0.5),
    8: (1, -1, 2, -2, 0.5, -0.5, 0),
}
MOST_PRODUCTS = max(_POINTS)


@dataclass(frozen=True, eq=False)
class Algorithm:
    """`outputs = back @ ((filter @ weights) * (forth @ inputs))`."""

    name: str
    forth: Array
    filter: Array
    back: Array

    @property
    def products(self) -> int:
        return len(self.forth)

    @property
    def inputs(self) -> int:
        return int(self.forth.shape[1])

    @property
    def outputs(self) -> int:
        return len(self.back)

    @cached_property
    def operations(self) -> tuple[int, int]:
        """The arithmetic in the input transform and in the output transform."""
        forth, back = (
            "".join(linear_map(m, [f"x{k}" for k in range(m.shape[1])], "y"))
            for m in (self.forth, self.back)
        )
        return forth.count(" + ") + forth.count(" - "), back.count(" + ") + back.count(" - ")


def _toom_cook(outputs: int, taps: int) -> tuple[Array, Array, Array]:
    if taps == 1:
        return np.eye(outputs), np.ones((outputs, 1)), np.eye(outputs)
    points = _POINTS[outputs + taps - 1]
    forth, weights = [], []
    for point in points:
        others = [other for other in points if other != point]
        forth.append([*np.poly(others)[::-1], 0])
        weights.append(
            [point**k / math.prod(point - other for other in others) for k in range(taps)]
        )
    back = [[*(point**k for point in points), k == outputs - 1] for k in range(outputs)]
    return (
        np.array([*forth, np.poly(points)[::-1]]).round(12),
        np.array([*weights, np.eye(taps)[-1]]),
        np.array(back, float),
    )


@cache
def algorithm(outputs: int, taps: int, stride: int) -> Algorithm | None:
    """With a stride, each phase of the filter meets its own phase of the input, and they add up."""
    phases = [len(range(phase, taps, stride)) for phase in range(min(stride, taps))]
    if phases[0] > 1 and (outputs < 2 or outputs + phases[0] - 1 > MOST_PRODUCTS):
        return None
    forths, filters, backs = [], [], []
    for phase, count in enumerate(phases):
        forth, weights, back = _toom_cook(outputs, count)
        forths.append(
            forth @ np.eye((outputs - 1) * stride + taps)[phase::stride][: forth.shape[1]]
        )
        filters.append(weights @ np.eye(taps)[phase::stride])
        backs.append(back)
    name = f"{outputs}k{taps}" + f"s{stride}" * (stride > 1)
    return Algorithm(name, np.vstack(forths), np.vstack(filters), np.hstack(backs))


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
    for j in range(len(names) - 1):  # a*x + a*y and b*x - b*y need x + y and x - y once
        left, right = matrix[:, j].copy(), matrix[:, j + 1].copy()
        if len(matrix) < len(names) and np.count_nonzero(left) > 2 and _mirrors(left, right):
            lines.append(
                f"const vf {prefix}s{j} = {names[j]} + {names[j + 1]}, {prefix}d{j} = {names[j]} - {names[j + 1]};"
            )
            names[j : j + 2] = f"{prefix}s{j}", f"{prefix}d{j}"
            matrix[:, j], matrix[:, j + 1] = left * (left * right > 0), left * (left * right < 0)
    row = 0
    while row < len(matrix):
        line = matrix[row]
        if row + 1 < len(matrix) and np.count_nonzero(line) > 2 and _mirrors(line, matrix[row + 1]):
            same = line * matrix[row + 1] > 0  # two rows are e + o and e - o
            parts = []
            for kind, part in (("e", line * same), ("o", line * ~same)):
                scale = 1 if (abs(part) == 1).any() else part[np.flatnonzero(part)[-1]]
                lines.append(
                    f"const vf {prefix}{kind}{row} = {_sum(list(zip(part / scale, names)))};"
                )
                parts.append((scale, f"{prefix}{kind}{row}"))
            (even, odd) = parts
            lines.append(
                f"const vf {prefix}{row} = {_sum(parts)}, {prefix}{row + 1} = {_sum([even, (-odd[0], odd[1])])};"
            )
            row += 2
        else:
            lines.append(f"const vf {prefix}{row} = {_sum(list(zip(line, names)))};")
            row += 1
    return lines
