"""Proves inequalities by eliminating one atom at a time, replacing it with a bound on it."""

import operator
from collections.abc import Callable, Iterator, Sequence

from onnxcc.symbolic.expr import Apply, Atom, Dim, Expr, Symbol, bounds, from_terms, nominal
from onnxcc.symbolic.memo import memoized

_STEPS = 48  # a proof is given up after this many replacements


def prove_not_negative(dim: Dim) -> bool:
    """True if `dim >= 0` always. False means only that this was not proved."""
    low, high = bounds(dim)
    if low >= 0:
        return True
    return high >= 0 and nominal(dim) >= 0 and _search(dim)


@memoized
def _search(dim: Dim) -> bool:
    # A search that fails takes all its steps, so look for a counterexample first.
    if _at_loop_ends(dim, {}) < 0:
        return False
    # Proving dim + 1 > 0 over the rationals lets fractions below one be rounded away.
    return _positive(dim + 1, iter(range(_STEPS)))


_ON_INTEGERS: dict[str, Callable[..., int]] = {
    "div": lambda a, b: a // max(b, 1),
    "mod": lambda a, b: a % max(b, 1),
    "min": min,
    "max": max,
    "broadcast": lambda *sizes: min((size for size in sizes if size != 1), default=1),
    "not_negative": lambda a: a >= 0,
    "zero": operator.not_,
    "select": lambda condition, a, b: a if condition else b,
}


def _at_loop_ends(dim: Dim, values: dict[Atom, int]) -> int:
    """The value for typical input sizes, with every loop on its last iteration.

    `nominal` gives the value on the first iteration. `values` caches the atoms evaluated so far.
    """
    if not isinstance(dim, Expr):
        return dim
    total = 0
    for monomial, factor in dim.terms.items():
        for atom in monomial:
            if atom not in values:
                value = atom.nominal
                if isinstance(atom, Apply):
                    value = _ON_INTEGERS[atom.op](*[_at_loop_ends(a, values) for a in atom.args])
                elif value == 0 and isinstance(atom, Symbol) and atom.limit is not None:
                    value = _at_loop_ends(atom.limit, values)
                values[atom] = int(min(max(value, atom.low), atom.high))
            factor *= values[atom]
        total += factor
    return total


def _positive(dim: Dim, steps: Iterator[int]) -> bool:
    """Try to prove `dim > 0`. Each elimination uses up one of `steps`."""
    low, high = bounds(dim)
    if low > 0:
        return True
    if high <= 0 or not isinstance(dim, Expr) or next(steps, None) is None:
        return False
    atom = dim.atoms()[-1]
    with_atom, without = {}, {}
    for monomial, coefficient in dim.terms.items():
        if atom not in monomial:
            without[monomial] = coefficient
        elif atom in monomial[:-1]:  # it is the youngest, and so comes last unless it is squared
            return False
        else:
            with_atom[monomial[:-1]] = coefficient
    factor, rest = from_terms(with_atom), from_terms(without)
    least, most = bounds(factor)
    if least < 0 < most:
        return False
    return any(
        all(_positive(rest * below + factor * above, steps) for above, below in cases)
        for cases in _replacements(atom, upper=least < 0)
    )


def _replacements(atom: Atom, upper: bool) -> Iterator[Sequence[tuple[Dim, Dim]]]:
    """Alternative upper or lower bounds on an atom.

    Each alternative is a list of (numerator, denominator) cases. At least one case is a true bound,
    so a proof must succeed for all of them.
    """
    if isinstance(atom, Apply):
        first, last = atom.args[0], atom.args[-1]
        if atom.op == "div":
            yield [(first if upper else first - last + 1, last)]
        elif atom.op == "mod" and upper:
            yield [(last - 1, 1)]
        elif atom.op == ("min" if upper else "max"):
            yield from ([(arg, 1)] for arg in atom.args)
        elif atom.op in ("min", "max", "broadcast"):
            yield [(arg, 1) for arg in atom.args]
    elif upper and isinstance(atom, Symbol) and isinstance(atom.limit, Expr):
        yield [(atom.limit, 1)]
    if isinstance(constant := atom.high if upper else atom.low, int):
        yield [(constant, 1)]
