"""Works out from an index expression which rows of a tensor one row of its reader needs."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from onnxcc import symbolic
from onnxcc.loops.evaluate import evaluate
from onnxcc.loops.rewrite import loads
from onnxcc.loops.scalar import Opaque, from_dim
from onnxcc.loops.scope import Size
from onnxcc.symbolic import Apply, Atom, Dim
from onnxcc.symbolic.expr import from_terms, terms_of

# The reductions that a load is inside, innermost first: each variable with its extent.
type Enclosing = tuple[tuple[Atom, Dim], ...]
# Straight lines that all lie on one side of an expression: the offset for each slope.
type _Lines = Mapping[Fraction, Fraction]

_FLAT = Fraction(0)
_MOST_ROWS = 1 << 14  # that are tried one by one


class Reach(NamedTuple):
    """Row `i` reads only rows from `slope * i + low` to `slope * i + high`."""

    slope: Fraction
    low: Fraction
    high: Fraction


def reach(position: Dim, row: Atom, around: Enclosing = ()) -> Reach | None:
    """None unless the position stays within a fixed distance of a line that rises with the row."""
    above, below = (_above(_greatest(sign * position, row, around), row) for sign in (1, -1))
    found = [Reach(s, -below[-s], high) for s, high in above.items() if s > 0 and -s in below]
    return min(found, key=_width, default=None)


def tabulated_reach(position: Dim, row: Atom, height: Dim, size: Dim) -> Reach | None:
    """The same by trying every row, for positions that are clamped, mirrored or looked up.

    The reader has `height` rows and the tensor has `size`.
    """
    value = from_dim(position)
    known = all(leaf is row or isinstance(leaf, Opaque) for leaf in value.leaves)
    if not (known and row in value.leaves and all(x.detail.is_constant for x in loads(value))):
        return None
    if not (isinstance(height, int) and isinstance(size, int) and size and height <= _MOST_ROWS):
        return None
    positions = evaluate(value, (row.expr,), (height,))

    def around(slope: Fraction) -> Reach:
        gaps = positions * slope.denominator - np.arange(height) * slope.numerator
        return Reach(slope, *(Fraction(int(n), slope.denominator) for n in (min(gaps), max(gaps))))

    # The denominator counts, because a band has to be a multiple of it.
    guesses = (around(Fraction(1)), around(Fraction(size, height)))
    best = min(guesses, key=lambda guess: _width(guess) + guess.slope.denominator)
    return best if 2 * _width(best) < size else None


def _width(found: Reach) -> Fraction:
    return found.high - found.low


def _greatest(dim: Dim, row: Atom, around: Enclosing) -> Dim:
    """An upper bound, in which each reduction's variable is at the end that gives the most.

    This must come before intervals are taken: a window that is cut short at the border has the
    same term in its start and, negated, in its extent.
    """
    for variable, extent in around:
        line = variable is not row and symbolic.split_linear(dim, variable)
        if line and isinstance(line[0], int):
            dim = line[1] + max(line[0], 0) * (extent - 1)
    return dim


def _above(dim: Dim, row: Atom) -> _Lines:
    moving = {m: c for m, c in terms_of(dim).items() if any(row in atom.leaves for atom in m)}
    total = _level(dim - from_terms(moving))
    for monomial, factor in moving.items():
        if len(monomial) == 1:
            lines = _scaled(_above_atom(monomial[0], 1 if factor > 0 else -1, row), abs(factor))
        else:
            lines = _flat(factor * symbolic.product(atom.expr for atom in monomial))
        total = _lowest(*({s + t: a + b for t, b in lines.items()} for s, a in total.items()))
    return total


def _above_atom(atom: Atom, sign: int, row: Atom) -> _Lines:
    """Lines above `sign * atom`."""
    if atom is row:
        return {Fraction(sign): _FLAT}
    flat = _flat(sign * atom.expr)
    if not isinstance(atom, Apply):
        return flat
    parts = [_above(sign * argument, row) for argument in atom.args]
    if atom.op == "div" and isinstance(divisor := atom.args[1], int):
        rounding = (divisor - 1) * (sign < 0)  # x - (d - 1) <= d * (x // d) <= x
        raised = {slope: offset + rounding for slope, offset in parts[0].items()}
        return _lowest(flat, _scaled(raised, Fraction(1, divisor)))
    if atom.op == ("min" if sign > 0 else "max"):
        return _lowest(flat, *parts)
    if atom.op in ("min", "max"):
        shared = [slope for slope in parts[0] if all(slope in part for part in parts)]
        return _lowest(flat, {slope: max(part[slope] for part in parts) for slope in shared})
    return flat


def _level(dim: Dim) -> _Lines:
    """A constant above an expression, even where only cancelling terms make it small.

    Padding such as `2 * ((height + 1) // 2) - height` is found to be flat along the height.
    """
    sizes = [leaf for leaf in symbolic.leaves(dim) if isinstance(leaf, Size)]
    along = _above(dim, sizes[0]) if len(sizes) == 1 else {}
    level = {slope: Fraction(math.floor(top)) for slope, top in along.items() if slope == 0}
    return _lowest(_flat(dim), level)


def _flat(dim: Dim) -> _Lines:
    high = symbolic.bounds(dim)[1]
    return {} if high == math.inf else {_FLAT: Fraction(high)}


def _scaled(lines: _Lines, factor: Fraction | int) -> _Lines:
    return {slope * factor: offset * factor for slope, offset in lines.items()}


def _lowest(*choices: _Lines) -> _Lines:
    best: dict[Fraction, Fraction] = {}
    for lines in choices:
        for slope, offset in lines.items():
            best[slope] = min(offset, best.get(slope, offset))
    return best
