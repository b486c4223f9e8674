"""Traversals of expressions: substitution, evaluation, and finding strides."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np

from onnxcc.symbolic.expr import (
    Apply,
    Atom,
    Dim,
    Expr,
    Monomial,
    from_terms,
    leaves,
    terms_of,
    weight,
)
from onnxcc.symbolic.memo import memoized
from onnxcc.symbolic.rules import build, floor_div, product


def _map_atoms(dim: Dim, change: Callable[[Atom], Dim]) -> Dim:
    if not isinstance(dim, Expr):
        return dim
    if atom := dim.atom:
        return change(atom)
    changed = {atom: change(atom) for atom in dim.atoms()}
    total: dict[Monomial, int] = {}
    for monomial, factor in dim.terms.items():
        linear = len(monomial) == 1
        term = changed[monomial[0]] if linear else product(changed[atom] for atom in monomial)
        for part, scale in terms_of(term).items():
            total[part] = total.get(part, 0) + factor * scale
    return dim if total == dim.terms else from_terms(total)


def substitute(
    dim: Dim, values: Mapping[Atom, Dim], foreign: Callable[[Atom], Dim] | None = None
) -> Dim:
    """Replace atoms by `values`, and simplify.

    `foreign` is called on every other atom that is not an `Apply`, such as an index read from data.
    """

    # A closure that named itself would be a cycle, and stay in memory for the whole compile.
    def change(atom: Atom) -> Dim:
        if atom in values:
            return values[atom]
        if not isinstance(atom, Apply):
            return foreign(atom) if foreign else atom.expr
        args = tuple([substitute(arg, values, foreign) for arg in atom.args])
        return atom.expr if args == atom.args else build(atom.op, args)

    return _map_atoms(dim, change)


@memoized
def recombine(dim: Dim) -> Dim:
    """Simplify `x // d * d + x % d` to `x`. Flattening an index leaves such terms behind."""

    def expand(atom: Atom) -> Dim:
        if not isinstance(atom, Apply) or atom.op not in ("div", "mod"):
            return atom.expr
        value, divisor = _map_atoms(atom.args[0], expand), atom.args[1]
        quotient = floor_div(value, divisor)
        return quotient if atom.op == "div" else value - divisor * quotient

    def divisions(candidate: Dim) -> tuple[int, int]:
        atoms = candidate.atoms() if isinstance(candidate, Expr) else []
        return sum(isinstance(atom, Apply) for atom in atoms), weight(candidate)

    return min(dim, _map_atoms(dim, expand), key=divisions) if divisions(dim)[0] > 1 else dim


def split_linear(dim: Dim, variable: Atom) -> tuple[Dim, Dim] | None:
    """Write `dim` as `stride * variable + rest`, where neither depends on the variable."""
    if variable not in leaves(dim):
        return 0, dim
    stride: dict[Monomial, int] = {}
    rest: dict[Monomial, int] = {}
    for monomial, factor in terms_of(dim).items():
        dependent = [atom for atom in monomial if variable in atom.leaves]
        if not dependent:
            rest[monomial] = factor
        elif dependent == [variable]:
            stride[tuple(atom for atom in monomial if atom is not variable)] = factor
        else:
            return None
    return from_terms(stride), from_terms(rest)


_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    "div": lambda a, b: a // np.maximum(b, 1),
    "mod": lambda a, b: a % np.maximum(b, 1),
    "min": lambda *args: reduce(np.minimum, args),
    "max": lambda *args: reduce(np.maximum, args),
    "broadcast": lambda *args: reduce(lambda a, b: np.where(a == 1, b, a), args),
    "not_negative": lambda a: (a >= 0) * 1,
    "zero": lambda a: (a == 0) * 1,
    "select": np.where,
}


def evaluate(dim: Dim, leaf: Callable[[Atom], Any]) -> Any:
    """The numeric value. `leaf` gives that of each free variable, as an int or a NumPy array."""

    def value(atom: Atom) -> Any:
        if isinstance(atom, Apply):
            return _ON_ARRAYS[atom.op](*(evaluate(arg, leaf) for arg in atom.args))
        return leaf(atom)

    return sum(
        reduce(lambda total, atom: total * value(atom), monomial, factor)
        for monomial, factor in terms_of(dim).items()
    )
