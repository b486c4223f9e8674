"""Canonical integer polynomials over atoms, with interval bounds."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Mapping
from operator import attrgetter
from typing import ClassVar, Generic, TypeAlias, TypeVar

Bound: TypeAlias = int | float  # a float only for the two infinities


Made = TypeVar("Made")


class Interned(Generic[Made]):
    """Objects by their parts, for as long as they are in use.

    A table that held the parts would keep for ever any object that its own parts refer back to.
    So each object holds its own key, which is a frozenset since a tuple has no weak reference.
    """

    def __init__(self) -> None:
        self._table: weakref.WeakValueDictionary[object, Made] = weakref.WeakValueDictionary()

    def find(self, parts: Hashable) -> Made | None:
        key = frozenset((parts,))
        return self._table.get(weakref.ref(key))

    def add(self, parts: Hashable, made: Made) -> Made:
        """Gives an equal object instead, if another thread was first. It needs a slot `_key`."""
        key = frozenset((parts,))
        object.__setattr__(made, "_key", key)
        return self._table.setdefault(weakref.ref(key), made)


class Atom:
    """A factor that polynomial arithmetic cannot look into. Atoms compare by identity.

    An atom is younger than those it is built from, so `serial` orders them inside out. `nominal` is
    its value at the reference size, which cost models use.
    """

    __slots__ = ("__weakref__", "high", "leaves", "low", "nominal", "serial", "weight")
    _serials: ClassVar = itertools.count()

    def __init__(self, low: Bound, high: Bound, nominal: int) -> None:
        self.low, self.high = low, high
        self.nominal = int(min(max(nominal, low), high))
        self.serial: int = next(self._serials)
        self.leaves: frozenset[Atom] = frozenset((self,))
        self.weight = 1

    @property
    def expr(self) -> Expr:
        return Expr({(self,): 1})


class Symbol(Atom):
    """A named unknown: a size, or a loop variable. It is never greater than `limit`."""

    __slots__ = ("limit", "name")

    def __init__(
        self, name: str, low: Bound = 0, limit: Dim | None = None, nominal: int = 0
    ) -> None:
        high = math.inf if limit is None else max(low, bounds(limit)[1])
        super().__init__(low, high, nominal)
        self.name, self.limit = name, limit


class Apply(Atom):
    """An operation that is no polynomial, such as floor division. Build one through `rules`."""

    __slots__ = ("_key", "args", "op")
    op: str
    args: tuple[Dim, ...]
    _interned: ClassVar[Interned[Apply]] = Interned()

    @classmethod
    def of(cls, op: str, args: tuple[Dim, ...], low: Bound, high: Bound, nominal: int) -> Dim:
        if low == high:
            return int(low)
        if (atom := cls._interned.find((op, args))) is None:
            atom = cls(low, high, nominal)
            atom.op, atom.args = op, args
            atom.leaves = frozenset().union(*map(leaves, args))
            atom.weight = 1 + sum(map(weight, args))
            atom = cls._interned.add((op, args), atom)
        return atom.expr


Monomial: TypeAlias = tuple[Atom, ...]
_serial = attrgetter("serial")


class Expr:
    """A sum of integer multiples of products of atoms, with at least one atom in it.

    `==` compares structure. The ordering operators build conditions.
    """

    __slots__ = ("_bounds", "_hash", "_leaves", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash: int | None = None
        self._bounds: tuple[Bound, Bound] | None = None
        self._leaves: frozenset[Atom] | None = None

    @property
    def atom(self) -> Atom | None:
        """The atom, if the expression is one atom and no more."""
        if len(self.terms) == 1:
            ((monomial, factor),) = self.terms.items()
            if factor == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    def atoms(self) -> list[Atom]:
        """The outermost atoms, oldest first."""
        return sorted({atom for monomial in self.terms for atom in monomial}, key=_serial)

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no truth value while compiling; use proved() or require()")

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, Dim):
            return NotImplemented
        if other == 0:
            return self
        total = dict(self.terms)
        for monomial, factor in terms_of(other).items():
            total[monomial] = total.get(monomial, 0) + factor
        return from_terms(total)

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            if other == 1:
                return self
            return Expr({m: factor * other for m, factor in self.terms.items()}) if other else 0
        if not isinstance(other, Expr):
            return NotImplemented
        total: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                monomial = _multiply(left, right)
                total[monomial] = total.get(monomial, 0) + a * b
        return from_terms(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if isinstance(other, Dim) else NotImplemented

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    # These simplify as they build, so they are defined in `operators`, on top of the rules.
    __floordiv__: ClassVar[Callable[[Expr, Dim], Dim]]
    __rfloordiv__: ClassVar[Callable[[Expr, Dim], Dim]]
    __mod__: ClassVar[Callable[[Expr, Dim], Dim]]
    __rmod__: ClassVar[Callable[[Expr, Dim], Dim]]
    __ge__: ClassVar[Callable[[Expr, Dim], Dim]]
    __le__: ClassVar[Callable[[Expr, Dim], Dim]]
    __gt__: ClassVar[Callable[[Expr, Dim], Dim]]
    __lt__: ClassVar[Callable[[Expr, Dim], Dim]]


Dim: TypeAlias = int | Expr


def _multiply(left: Monomial, right: Monomial) -> Monomial:
    if not left or not right:
        return left or right
    # c * c = c for an atom that is 0 or 1
    right = tuple(a for a in right if not (a.low == 0 and a.high == 1 and a in left))
    return tuple(sorted(left + right, key=_serial))


def terms_of(dim: Dim) -> Mapping[Monomial, int]:
    return dim.terms if isinstance(dim, Expr) else {(): int(dim)}


def from_terms(terms: Mapping[Monomial, int]) -> Dim:
    kept = {monomial: factor for monomial, factor in terms.items() if factor}
    return Expr(kept) if any(kept) else kept.get((), 0)


def _times(a: Bound, b: Bound) -> Bound:
    if not a or not b:
        return 0
    if isinstance(a, float) or isinstance(b, float):
        return math.inf if (a > 0) == (b > 0) else -math.inf
    return a * b


def bounds(dim: Dim) -> tuple[Bound, Bound]:
    """An interval that holds every value of the expression."""
    if not isinstance(dim, Expr):
        return dim, dim
    if dim._bounds is None:
        low: Bound = 0
        high: Bound = 0
        for monomial, factor in dim.terms.items():
            least: Bound = factor
            most: Bound = factor
            for atom in monomial:
                if atom.low >= 0:  # as nearly all are, which tells the corners that matter
                    least = _times(least, atom.low if least >= 0 else atom.high)
                    most = _times(most, atom.high if most >= 0 else atom.low)
                    continue
                corners = [_times(a, b) for a in (least, most) for b in (atom.low, atom.high)]
                least, most = min(corners), max(corners)
            low, high = low + least, high + most
        dim._bounds = low, high
    return dim._bounds


def nominal(dim: Dim) -> int:
    """The value at the reference size."""
    if not isinstance(dim, Expr):
        return dim
    total = 0
    for monomial, factor in dim.terms.items():
        for atom in monomial:
            factor *= atom.nominal
        total += factor
    return total


def leaves(dim: Dim) -> frozenset[Atom]:
    """The symbols, and other atoms without parts, on which the value depends."""
    if not isinstance(dim, Expr):
        return frozenset()
    if dim._leaves is None:
        dim._leaves = frozenset().union(*(a.leaves for monomial in dim.terms for a in monomial))
    return dim._leaves


def weight(dim: Dim) -> int:
    """How long the expression is when written out."""
    if not isinstance(dim, Expr):
        return 0
    return len(dim.terms) - 1 + sum(atom.weight for monomial in dim.terms for atom in monomial)
