"""Layered (Sugiyama-style) layout of a directed acyclic graph.

A box goes one row below its lowest source. Its outgoing edges share a narrow vertical lane down to
its last consumer, so no edge crosses a box. In each row, boxes and lanes are sorted by the position
of their sources, and then moved apart as little as possible.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

_LANE = 0.07  # a lane's width, where a box with its margin is 1


class Position(NamedTuple):
    """A box's position. `lane` is the x of its outgoing edges in each following row."""

    row: int
    x: float
    lane: list[float]


def arrange(sources: Sequence[Sequence[int]]) -> list[Position]:
    """Lay out boxes in topological order, given the indices of each one's sources."""
    rows = _rows(sources)
    last_read = list(rows)
    by_row: list[list[int]] = [[] for _ in range(max(rows, default=-1) + 1)]
    for box, row in enumerate(rows):
        by_row[row].append(box)
        for source in sources[box]:
            last_read[source] = max(last_read[source], row)
    tracks: list[list[float]] = [[] for _ in sources]
    above: list[int] = []
    for row, fresh in enumerate(by_row):
        wanted = {box: tracks[box][-1] for box in above if last_read[box] > row}
        edge = max((tracks[box][-1] for box in above), default=0.0)
        for box in fresh:
            direct = [tracks[source][0] for source in sources[box] if rows[source] == row - 1]
            wanted[box] = fmean(direct) if direct else edge + 1
        above = sorted(wanted, key=wanted.__getitem__)
        widths = [1 if rows[box] == row else _LANE for box in above]
        for box, x in zip(above, _spread([wanted[box] for box in above], widths)):
            tracks[box].append(x)
    return [Position(row, track[0], track[1:]) for row, track in zip(rows, tracks)]


def _rows(sources: Sequence[Sequence[int]]) -> list[int]:
    rows: list[int] = []
    first_read: dict[int, int] = {}
    for earlier in sources:
        rows.append(row := max((rows[source] + 1 for source in earlier), default=0))
        first_read |= {source: min(first_read.get(source, row), row) for source in earlier}
    # An input that is first used far down, such as recurrent state, goes just above its consumer.
    return [row if sources[box] else first_read.get(box, 1) - 1 for box, row in enumerate(rows)]


def _spread(wanted: Sequence[float], widths: Sequence[float]) -> list[float]:
    """The nearest centres to `wanted` without overlap, by pool-adjacent-violators.

    Narrow lanes have little weight, so they move first and a chain of boxes stays straight.
    """
    packed, total = [], 0.0
    pools: list[tuple[float, float, int]] = []  # shift from the packed position, weight, members
    for x, width in zip(wanted, widths):
        packed.append(total + width / 2)
        total += width
        shift, weight, count = x - packed[-1], width**2, 1
        while pools and pools[-1][0] > shift:
            other, heavy, members = pools.pop()
            shift = (shift * weight + other * heavy) / (weight + heavy)
            weight, count = weight + heavy, count + members
        pools.append((shift, weight, count))
    shifts = (shift for shift, _, count in pools for _ in range(count))
    return [x + shift for x, shift in zip(packed, shifts)]
