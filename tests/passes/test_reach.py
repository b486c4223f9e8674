"""The rows that an index expression reaches, against trying every value."""

import itertools
from fractions import Fraction

import pytest

from onnxcc import symbolic
from onnxcc.compiler.passes.streaming.reach import Reach, reach
from onnxcc.frontend.ops.windows import Window
from onnxcc.loops.scalar import Counter

ROW = Counter(40)
i = ROW.expr


@pytest.mark.parametrize(
    ("position", "slope"),
    [
        (i, 1),
        (3 * i - 2, 3),
        (i // 2, Fraction(1, 2)),
        ((2 * i + 5) // 3, Fraction(2, 3)),
        (i // 4 * 4 + 1, 1),
        (2 * i - i // 2, Fraction(3, 2)),
        (i + i % 3, 1),
        (symbolic.maximum(i - 1, i // 2 * 2), 1),
    ],
)
def test_bounds_hold_and_are_close(position, slope):
    found = reach(position, ROW)
    offsets = [int(symbolic.evaluate(position, lambda _, n=n: n)) - slope * n for n in range(40)]
    assert found.slope == slope
    assert min(offsets) - 1 <= found.low <= min(offsets)
    assert max(offsets) <= found.high <= max(offsets) + 1


@pytest.mark.parametrize("position", [7, 39 - i, i % 8, i * i, symbolic.maximum(i, 39 - i)])
def test_what_does_not_keep_pace_has_no_reach(position):
    assert reach(position, ROW) is None


def test_a_window_that_is_cut_at_the_borders():
    height = symbolic.Symbol("height", 1, None, 100).expr
    for kernel, stride, pad in itertools.product((2, 5), (1, 3), (0, 1)):
        row, window = Counter(height), Window(height, kernel, stride, 1, pad, pad, height)
        first, count = window.taps(row.expr)
        tap = Counter(count)
        found = reach(window.source(row.expr, first + tap.expr), row, ((tap, count),))
        assert found == Reach(stride, -pad, kernel - 1 - pad)
