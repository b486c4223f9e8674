"""Proves inequalities by replacing atoms, outermost first, with bounds on them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxcc.symbolic.expr import Apply, Atom, Dim, Expr, Symbol, bounds, from_terms, nominal

_STEPS = 48  # a proof is given up after this many replacements


def prove_not_negative(dim: Dim) -> bool:
    """True if `dim >= 0` always. False means only that this was not proved."""
    low, high = bounds(dim)
    if low >= 0:
        return True
    if high < 0 or nominal(dim) < 0:
        return False
    # Proving dim + 1 > 0 over the rationals lets fractions below one be rounded away.
    return _positive(dim + 1, iter(range(_STEPS)))


def _positive(dim: Dim, steps: Iterator[int]) -> bool:
    low, high = bounds(dim)
    if low > 0:
        return True
    if high <= 0 or not isinstance(dim, Expr) or next(steps, None) is None:
        return False
    atom = dim.atoms()[-1]
    if any(monomial.count(atom) > 1 for monomial in dim.terms):
        return False
    factor = from_terms(
        {tuple(a for a in m if a is not atom): c for m, c in dim.terms.items() if atom in m}
    )
    rest = from_terms({m: c for m, c in dim.terms.items() if atom not in m})
    least, most = bounds(factor)
    if least < 0 < most:
        return False
    return any(
        all(_positive(rest * below + factor * above, steps) for above, below in cases)
        for cases in _replacements(atom, upper=least < 0)
    )


def _replacements(atom: Atom, upper: bool) -> Iterator[Sequence[tuple[Dim, Dim]]]:
    """Ways to bound an atom. Each is a list of fractions, of which one is a true bound."""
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
