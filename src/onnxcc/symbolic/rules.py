"""Constructors that simplify as they build. A comment gives the identity behind each rule.

A symbolic divisor is assumed to be positive. The caller either requires that, or divides inside a
loop that is empty otherwise.
"""

import math
from collections.abc import Callable, Iterable

from onnxcc.symbolic.expr import (
    Apply,
    Bound,
    Dim,
    Expr,
    Monomial,
    bounds,
    from_terms,
    nominal,
    terms_of,
)
from onnxcc.symbolic.memo import memoized
from onnxcc.symbolic.proof import prove_not_negative


def _parts(dim: Dim, op: str) -> tuple[Dim, ...] | None:
    """The arguments of `op`, if the expression is exactly one application of it."""
    atom = dim.atom if isinstance(dim, Expr) else None
    return atom.args if isinstance(atom, Apply) and atom.op == op else None


def _rank(monomial: Monomial) -> tuple[int, list[int]]:
    """A sort key for monomials: by degree, then by their newest atoms."""
    return len(monomial), [atom.serial for atom in reversed(monomial)]


def _in_order(dims: Iterable[Dim]) -> tuple[Dim, ...]:
    """The distinct expressions, in an order that does not depend on the one given."""

    def key(dim: Dim) -> list[tuple[tuple[int, list[int]], int]]:
        return sorted((_rank(m), factor) for m, factor in terms_of(dim).items())

    return tuple(sorted(set(dims), key=key))


def _divide(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Polynomial long division: `dividend = quotient * divisor + rest`."""
    if isinstance(divisor, int):
        whole: dict[Monomial, int] = {}
        rest: dict[Monomial, int] = {}
        for monomial, factor in terms_of(dividend).items():
            if not monomial:
                whole[()], rest[()] = divmod(factor, divisor)
            elif factor % divisor:
                rest[monomial] = factor
            else:
                whole[monomial] = factor // divisor
        return from_terms(whole), from_terms(rest)
    lead = max(divisor.terms, key=_rank)
    quotient: Dim = 0
    for _ in range(4 * len(terms_of(dividend))):
        for monomial in sorted(terms_of(dividend), key=_rank, reverse=True):
            factor, remainder = divmod(terms_of(dividend)[monomial], divisor.terms[lead])
            if factor and not remainder and all(monomial.count(a) >= lead.count(a) for a in lead):
                others = list(monomial)
                for atom in lead:
                    others.remove(atom)
                term = from_terms({tuple(others): factor})
                quotient, dividend = quotient + term, dividend - term * divisor
                break
        else:
            break
    return quotient, dividend


def _below(value: Dim, limit: Dim) -> bool:
    """Whether `0 <= value < limit` is proved."""
    return prove_not_negative(limit - 1 - value) and prove_not_negative(value)


def _common_factor(value: Dim, divisor: Dim) -> tuple[Dim, Dim, Dim, Dim] | None:
    """Find g, x, y and d with `value = g*x + y`, `divisor = g*d` and `0 <= y < g`."""
    if len(terms_of(divisor)) > 1:
        return None
    ((atoms, constant),) = terms_of(divisor).items()
    candidates = {
        (tuple(a for a in dict.fromkeys(atoms) if a in monomial), math.gcd(factor, constant))
        for monomial, factor in terms_of(value).items()
        if monomial
    } - {((), 1), (atoms, constant)}
    for shared, factor in sorted(candidates, key=lambda c: (_rank(c[0]), c[1]), reverse=True):
        common = from_terms({shared: factor})
        high, low = _divide(value, common)
        if low == 0 or _below(low, common):
            return common, high, low, _divide(divisor, common)[0]
    return None


def _floor(value: Bound, divisor: Bound) -> Bound:
    return value if isinstance(value, float) else int(value // divisor)


@memoized
def floor_div(value: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, int):
        if divisor <= 0:
            return floor_div(-value, -divisor) if divisor else 0
        if isinstance(value, int):
            return value // divisor
    whole, rest = _divide(value, divisor)  # (q*d + r) // d = q + r // d
    if rest == 0 or _below(rest, divisor):
        return whole
    if split := _common_factor(rest, divisor):  # (g*x + y) // (g*d) = x // d
        return whole + floor_div(split[1], split[3])
    offset = terms_of(rest).get((), 0)
    if inner := _parts(rest - offset, "div"):  # (x // a + c) // d = (x + c*a) // (a*d)
        return whole + floor_div(inner[0] + offset * inner[1], inner[1] * divisor)
    low, high = bounds(rest)
    if low < 0 and prove_not_negative(rest):
        low = 0
    least, most = (max(bound, 1) for bound in bounds(divisor))
    low = _floor(low, most if low >= 0 else least)
    high = _floor(high, least if high >= 0 else most)
    typical = nominal(rest) // max(nominal(divisor), 1)
    return whole + Apply.of("div", (rest, divisor), low, high, typical)


@memoized
def modulo(value: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, int):
        if divisor <= 0:
            return -modulo(-value, -divisor) if divisor else value
        if isinstance(value, int):
            return value % divisor
    rest = _divide(value, divisor)[1]  # (q*d + r) % d = r % d
    if rest == 0 or _below(rest, divisor):
        return rest
    if split := _common_factor(rest, divisor):  # (g*x + y) % (g*d) = g * (x % d) + y
        return split[0] * modulo(split[1], split[3]) + split[2]
    if (inner := _parts(rest, "mod")) and _divide(inner[1], divisor)[1] == 0:
        return modulo(inner[0], divisor)  # x % (k*d) % d = x % d
    typical = nominal(rest) % max(nominal(divisor), 1)
    return Apply.of("mod", (rest, divisor), 0, max(bounds(divisor)[1] - 1, 0), typical)


def ceil_div(value: Dim, divisor: Dim) -> Dim:
    return floor_div(value + divisor - 1, divisor)


def truncating_div(value: Dim, divisor: Dim) -> Dim:
    """Division toward zero, as in ONNX and C, by a positive divisor."""
    return floor_div(maximum(value, 0), divisor) - floor_div(maximum(-value, 0), divisor)


@memoized
def _extreme(op: str, pick: Callable[..., Bound], sign: int, dims: tuple[Dim, ...]) -> Dim:
    """`min` or `max` of the arguments, dropping those that provably cannot be the result."""
    if all(isinstance(dim, int) for dim in dims):
        return int(pick(dims))
    kept: list[Dim] = []
    for dim in _in_order(part for each in dims for part in _parts(each, op) or (each,)):
        if not any(prove_not_negative(sign * (other - dim)) for other in kept):
            kept = [other for other in kept if not prove_not_negative(sign * (dim - other))]
            kept.append(dim)
    if len(kept) == 1:
        return kept[0]
    low, high = (pick(side) for side in zip(*map(bounds, kept)))
    return Apply.of(op, tuple(kept), low, high, int(pick(map(nominal, kept))))


def minimum(*dims: Dim) -> Dim:
    return _extreme("min", min, -1, dims)


def maximum(*dims: Dim) -> Dim:
    return _extreme("max", max, 1, dims)


def clamp(value: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(value, low), high)


def broadcast(*dims: Dim) -> Dim:
    """The size that results from broadcasting: the one that is not 1, or else 1."""
    parts = _in_order(p for dim in dims for p in _parts(dim, "broadcast") or (dim,) if p != 1)
    if len(parts) < 2:
        return parts[0] if parts else 1
    lows, highs = zip(*map(bounds, parts))
    typical = min((size for size in map(nominal, parts) if size != 1), default=1)
    return Apply.of("broadcast", parts, max(lows) if min(lows) > 0 else 0, max(highs), typical)


def _content(dim: Expr) -> int:
    """The greatest common divisor of the coefficients, leaving out the constant term."""
    return math.gcd(*(factor for monomial, factor in dim.terms.items() if monomial))


@memoized
def not_negative(dim: Dim) -> Dim:
    """The condition `dim >= 0`."""
    if prove_not_negative(dim):
        return 1
    if not isinstance(dim, Expr) or prove_not_negative(-1 - dim):
        return 0
    dim = _divide(dim, _content(dim))[0]  # g*x + c >= 0 exactly when x + c // g >= 0
    return Apply.of("not_negative", (dim,), 0, 1, int(nominal(dim) >= 0))


def equal(left: Dim, right: Dim) -> Dim:
    """The condition that two expressions have the same value."""
    if left == right:
        return 1
    difference = left - right
    return _zero(difference) if isinstance(difference, Expr) else int(difference == 0)


@memoized
def _zero(difference: Expr) -> Dim:
    reduced, rest = _divide(difference, _content(difference))
    if rest != 0 or prove_not_negative(reduced - 1) or prove_not_negative(-reduced - 1):
        return 0
    if bounds(reduced) == (0, 1):
        return 1 - reduced
    if prove_not_negative(reduced) and prove_not_negative(-reduced):
        return 1
    terms = terms_of(reduced)
    if terms[max(terms, key=_rank)] < 0:
        reduced = -reduced
    return Apply.of("zero", (reduced,), 0, 1, int(nominal(reduced) == 0))


def proved(condition: Dim) -> bool:
    """Whether a condition always holds. False means "not proved"."""
    return isinstance(condition, int) and bool(condition)


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def all_of(*conditions: Dim) -> Dim:
    # A product of sums would multiply out, so conditions that are sums are joined by `min`.
    if any(len(terms_of(condition)) > 1 for condition in conditions):
        return minimum(*(condition + 0 for condition in conditions))
    return product(conditions)


def any_of(*conditions: Dim) -> Dim:
    return maximum(0, *(condition + 0 for condition in conditions))


def select(condition: Dim, if_true: Dim, if_false: Dim) -> Dim:
    if isinstance(condition, int):
        return if_true if condition else if_false
    if if_true == if_false:
        return if_true
    lows, highs = zip(bounds(if_true), bounds(if_false))
    typical = nominal(if_true if nominal(condition) else if_false)
    return Apply.of("select", (condition, if_true, if_false), min(lows), max(highs), typical)


def build(op: str, args: Iterable[Dim]) -> Dim:
    """Apply the operation of an `Apply` atom to other arguments."""
    return _BUILDERS[op](*args)


_BUILDERS: dict[str, Callable[..., Dim]] = {
    "div": floor_div,
    "mod": modulo,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
    "not_negative": not_negative,
    "zero": lambda dim: equal(dim, 0),
    "select": select,
}
