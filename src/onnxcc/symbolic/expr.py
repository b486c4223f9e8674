"""Integer polynomials in canonical form, with interval bounds."""

import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Mapping
from operator import attrgetter
from typing import ClassVar

from onnxcc.symbolic.memo import forget

type Bound = int | float  # a float only for the two infinities


class Interned[Made]:
    """A hash-consing table: finds an object by its parts, for as long as the object is in use.

    The keys are weak too, or an object that its own parts refer back to would never be freed.
    Each object keeps its key alive. A key is a frozenset, since a tuple has no weak reference.
    """

    def __init__(self) -> None:
        self._table: dict[weakref.ref[frozenset[Hashable]], weakref.ref[Made]] = {}

    def find(self, key: frozenset[Hashable]) -> Made | None:
        found = self._table.get(weakref.ref(key))
        return None if found is None else found()

    def add(self, key: frozenset[Hashable], made: Made) -> Made:
        """Returns an equal object instead if another thread was first. `made` must hold `key`."""
        entry = weakref.ref(key, self._table.pop), weakref.ref(made)
        while (first := self._table.setdefault(*entry)()) is None:
            self._table.pop(entry[0], None)  # its key outlived it, as in a traceback
        return first


class Atom:
    """A variable of a polynomial: a symbol, or an operation such as floor division.

    Atoms compare by identity. `serial` counts up as they are created, so an atom sorts after the
    atoms inside it. `low` and `high` are inclusive bounds. `nominal` is the value for typical input
    sizes, with every loop variable at zero; cost models use it. `leaves` and `weight` are as for
    the functions of those names.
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
    """A named unknown, such as a size or a loop variable, that is at most `limit`."""

    __slots__ = ("_expr", "limit", "name")

    def __init__(
        self, name: str, low: Bound = 0, limit: Dim | None = None, nominal: int = 0
    ) -> None:
        high = math.inf if limit is None else max(low, bounds(limit)[1])
        super().__init__(low, high, nominal)
        self.name, self.limit = name, limit
        self._expr = Expr({(self,): 1})

    @property
    def expr(self) -> Expr:
        return self._expr

    def narrow(self, low: Bound = -math.inf, high: Bound = math.inf) -> None:
        """Tighten the bounds, once a run-time check guarantees the new ones."""
        self.low, self.high = max(self.low, low), min(self.high, high)
        self.nominal = int(min(max(self.nominal, self.low), self.high))
        self._expr._bounds = None
        forget()


class Apply(Atom):
    """A non-polynomial operation, such as floor division or `min`. Build one through `rules`."""

    __slots__ = ("_key", "args", "op")
    _key: frozenset[Hashable]
    op: str
    args: tuple[Dim, ...]
    _interned: ClassVar[Interned[Apply]] = Interned()

    @classmethod
    def of(cls, op: str, args: tuple[Dim, ...], low: Bound, high: Bound, nominal: int) -> Dim:
        """The interned operation as an expression, or a constant if its bounds are equal."""
        if low == high:
            return int(low)
        key = frozenset([(op, args)])
        if (atom := cls._interned.find(key)) is None:
            atom = cls(low, high, nominal)
            atom._key, atom.op, atom.args = key, op, args
            atom.leaves = frozenset().union(*map(leaves, args))
            atom.weight = 1 + sum(map(weight, args))
            atom = cls._interned.add(key, atom)
        return atom.expr


type Monomial = tuple[Atom, ...]
_serial = attrgetter("serial")
NO_LEAVES: frozenset[Atom] = frozenset()


class Expr:
    """A polynomial that is not constant. `terms` maps each monomial to its coefficient.

    A monomial is a tuple of atoms sorted by `serial`, and `()` is the constant term. `==` compares
    structure, while `<`, `<=`, `>` and `>=` build conditions.
    """

    __slots__ = ("_bounds", "_hash", "_leaves", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash: int | None = None
        self._bounds: tuple[Bound, Bound] | None = None
        self._leaves: frozenset[Atom] | None = None

    @property
    def atom(self) -> Atom | None:
        """The atom, if the expression is exactly one atom."""
        if len(self.terms) == 1:
            ((monomial, factor),) = self.terms.items()
            if factor == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    def atoms(self) -> list[Atom]:
        """The polynomial's own atoms, without those nested in them, in order of creation."""
        return sorted(set().union(*self.terms), key=_serial)

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __ne__(self, other: object) -> bool:
        return not isinstance(other, Expr) or self.terms != other.terms

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no truth value while compiling; use proved() or require()")

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other, 1)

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
        return _add(self, other, -1)

    def __rsub__(self, other: int) -> Dim:
        return self * -1 + other

    # These simplify as they build, so they are defined in `operators`, on top of the rules.
    __floordiv__: ClassVar[Callable[[Expr, Dim], Dim]]
    __rfloordiv__: ClassVar[Callable[[Expr, Dim], Dim]]
    __mod__: ClassVar[Callable[[Expr, Dim], Dim]]
    __rmod__: ClassVar[Callable[[Expr, Dim], Dim]]
    __ge__: ClassVar[Callable[[Expr, Dim], Dim]]
    __le__: ClassVar[Callable[[Expr, Dim], Dim]]
    __gt__: ClassVar[Callable[[Expr, Dim], Dim]]
    __lt__: ClassVar[Callable[[Expr, Dim], Dim]]


Dim = int | Expr  # a plain union, which `isinstance` takes


def _add(left: Expr, right: Dim, sign: int) -> Dim:
    """`left + sign * right`. Nothing in the compiler runs more often."""
    if isinstance(right, Expr):
        added = right.terms
    elif not isinstance(right, int):
        return NotImplemented
    elif right:
        added = {(): right}
    else:
        return left
    total = left.terms.copy()
    for monomial, factor in added.items():
        if factor := total.get(monomial, 0) + sign * factor:
            total[monomial] = factor
        else:
            del total[monomial]
    return Expr(total) if any(total) else total.get((), 0)


def _multiply(left: Monomial, right: Monomial) -> Monomial:
    if not left or not right:
        return left or right
    # c * c = c for an atom that is 0 or 1
    right = tuple(a for a in right if not (a.low == 0 and a.high == 1 and a in left))
    return tuple(sorted(left + right, key=_serial))


def terms_of(dim: Dim) -> Mapping[Monomial, int]:
    return dim.terms if isinstance(dim, Expr) else {(): int(dim)}


def from_terms(terms: dict[Monomial, int]) -> Dim:
    """The sum of the terms. The result may keep the dictionary, so do not change it afterwards."""
    if not all(terms.values()):
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
    return Expr(terms) if any(terms) else terms.get((), 0)


def _times(a: Bound, b: Bound) -> Bound:
    if not a or not b:
        return 0
    if isinstance(a, float) or isinstance(b, float):
        return math.inf if (a > 0) == (b > 0) else -math.inf
    return a * b


def bounds(dim: Dim) -> tuple[Bound, Bound]:
    """Inclusive lower and upper bounds on the expression, by interval arithmetic."""
    if not isinstance(dim, Expr):
        return dim, dim
    if dim._bounds is None:
        low: Bound = 0
        high: Bound = 0
        for monomial, factor in dim.terms.items():
            if len(monomial) == 1:  # as nearly all are
                atom = monomial[0]
                low += factor * (atom.low if factor > 0 else atom.high)
                high += factor * (atom.high if factor > 0 else atom.low)
                continue
            least: Bound = factor
            most: Bound = factor
            for atom in monomial:
                if atom.low >= 0:  # which tells the corners that matter
                    least = _times(least, atom.low if least >= 0 else atom.high)
                    most = _times(most, atom.high if most >= 0 else atom.low)
                    continue
                corners = [_times(a, b) for a in (least, most) for b in (atom.low, atom.high)]
                least, most = min(corners), max(corners)
            low, high = low + least, high + most
        dim._bounds = low, high
    return dim._bounds


def nominal(dim: Dim) -> int:
    """The value for typical input sizes, with every loop variable at zero."""
    if not isinstance(dim, Expr):
        return dim
    total = 0
    for monomial, factor in dim.terms.items():
        for atom in monomial:
            factor *= atom.nominal
        total += factor
    return total


def leaves(dim: Dim) -> frozenset[Atom]:
    """The free variables: the symbols and data-dependent atoms that the value depends on."""
    if not isinstance(dim, Expr):
        return NO_LEAVES
    if dim._leaves is None:
        found = NO_LEAVES
        for monomial in dim.terms:
            for atom in monomial:
                found = found | atom.leaves if found else atom.leaves
        dim._leaves = found
    return dim._leaves


def weight(dim: Dim) -> int:
    """The size of the expression tree, as a measure of its complexity."""
    if not isinstance(dim, Expr):
        return 0
    return len(dim.terms) - 1 + sum(atom.weight for monomial in dim.terms for atom in monomial)
