"""Upper bounds on a size that depends on data, in terms of sizes that are known earlier."""

from collections.abc import Callable, Mapping

from onnxcc import symbolic
from onnxcc.base import limits
from onnxcc.loops.scope import Size
from onnxcc.symbolic import Apply, Atom, Dim
from onnxcc.symbolic.expr import terms_of


def clamped(bound: float) -> int:
    return int(min(max(bound, -limits.MAX_SIZE), limits.MAX_SIZE))


def ceiling(dim: Dim, known: Callable[[Dim], bool], capacities: Mapping[Size, int]) -> Dim:
    """An upper bound on `dim` in `known` sizes: each rising term is taken at its highest."""

    def bound(dim: Dim) -> Dim:
        if known(dim):
            return dim
        total: Dim = 0
        for monomial, factor in terms_of(dim).items():
            term = factor * symbolic.product(atom.expr for atom in monomial)
            if known(term):
                total += term
            elif factor > 0 and (len(monomial) == 1 or all(atom.low >= 0 for atom in monomial)):
                total += factor * symbolic.product(map(highest, monomial))
            elif abs(high := symbolic.bounds(term)[1]) <= limits.MAX_SIZE:
                total += int(high)
            else:
                return limits.MAX_SIZE
        # No axis is longer than this, and a product of bounds could overflow where it is evaluated.
        return total if symbolic.bounds(total)[1] < 2**62 else limits.MAX_SIZE

    def highest(atom: Atom) -> Dim:
        if known(atom.expr):
            return atom.expr
        if isinstance(atom, Size) and atom.limit is not None:
            limit = symbolic.maximum(bound(atom.limit), clamped(atom.low))
            return symbolic.minimum(limit, capacities[atom]) if atom in capacities else limit
        if isinstance(atom, Apply):
            args = list(map(bound, atom.args))
            match atom.op:
                case "div" if known(atom.args[1]) and symbolic.proved(args[1] > 0):
                    return args[0] // args[1]
                case "min":
                    return symbolic.minimum(*args)
                case "max" | "broadcast":
                    return symbolic.maximum(*args)
                case "select":
                    return symbolic.maximum(*args[1:])
        return clamped(atom.high)

    return symbolic.minimum(bound(dim), limits.MAX_SIZE)
