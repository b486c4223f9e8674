"""A gather at constant positions as slices and concatenations, for a runtime without gathers.

Positions that come from a resize or a window repeat a pattern. Each place in the pattern is one
strided slice, and those slices are interleaved, so their number does not grow with the image.
"""

import math

import numpy as np

from onnxcc.base.dtypes import Array
from onnxcc.tools.convert.litert import arrays
from onnxcc.tools.convert.litert.network import Node

_LONGEST_PERIOD = 64


def in_three_axes(x: Node, axis: int) -> Node:
    """With the axes before one merged, and those after it."""
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    return arrays.reshape(x, (before, x.shape[axis], after))


def taken(x: Node, axis: int, positions: Array) -> Node:
    """What `numpy.take` gives for a vector of positions."""
    shape = (*x.shape[:axis], positions.size, *x.shape[axis + 1 :])
    x, parts = in_three_axes(x, axis), []
    while positions.size:
        period, repeats = _pattern(positions)
        step = int(positions[period] - positions[0]) if repeats > 1 else 1
        runs = (range(first, first + step * repeats, step) for first in positions[:period].tolist())
        woven = arrays.concatenate([arrays.sliced(x, {1: run}) for run in runs], 2)
        parts.append(arrays.reshape(woven, (x.shape[0], period * repeats, x.shape[2])))
        positions = positions[period * repeats :]
    return arrays.reshape(arrays.concatenate(parts, 1), shape)


def _pattern(positions: Array) -> tuple[int, int]:
    """The period and count of the longest strided pattern that the positions start with."""
    best = 1, 1
    for period in range(1, min(_LONGEST_PERIOD, positions.size // 2) + 1):
        steps = positions[period:] - positions[:-period]
        even = np.append(steps == steps[0], False).argmin()
        if steps[0] and (repeats := 1 + int(even) // period) > best[1]:
            best = period, repeats
    return best
