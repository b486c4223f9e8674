"""Upper bounds on buffers and on the arena, for any data and for any input sizes."""

from collections.abc import Mapping
from dataclasses import replace

from onnxcc import symbolic
from onnxcc.base import limits
from onnxcc.compiler.ir.buffers import Buffer, aligned
from onnxcc.compiler.memory.placement import Placement
from onnxcc.loops.scope import Size, is_plan_time
from onnxcc.symbolic import Apply, Atom, Dim
from onnxcc.symbolic.expr import terms_of

Capacities = Mapping[Size, int]


def _clamped(bound: float) -> int:
    return int(min(max(bound, -limits.MAX_SIZE), limits.MAX_SIZE))


def _ceiling(dim: Dim, capacities: Capacities) -> Dim:
    """An upper bound on `dim` in plan-time sizes: each rising term is taken at its highest."""
    if is_plan_time(dim):
        return dim
    total: Dim = 0
    for monomial, factor in terms_of(dim).items():
        term = factor * symbolic.product(atom.expr for atom in monomial)
        if is_plan_time(term):
            total += term
        elif factor > 0 and (len(monomial) == 1 or all(atom.low >= 0 for atom in monomial)):
            total += factor * symbolic.product(_highest(atom, capacities) for atom in monomial)
        elif abs(high := symbolic.bounds(term)[1]) <= limits.MAX_SIZE:
            total += int(high)
        else:
            return limits.MAX_SIZE
    # No axis is longer than this, and a product of bounds could overflow where it is evaluated.
    return total if symbolic.bounds(total)[1] < 2**62 else limits.MAX_SIZE


def _highest(atom: Atom, capacities: Capacities) -> Dim:
    if is_plan_time(atom.expr):
        return atom.expr
    if isinstance(atom, Size) and atom.limit is not None:
        limit = symbolic.maximum(_ceiling(atom.limit, capacities), _clamped(atom.low))
        return symbolic.minimum(limit, capacities[atom]) if atom in capacities else limit
    if isinstance(atom, Apply):
        args = [_ceiling(arg, capacities) for arg in atom.args]
        match atom.op:
            case "div" if is_plan_time(atom.args[1]) and symbolic.proved(args[1] > 0):
                return args[0] // args[1]
            case "min":
                return symbolic.minimum(*args)
            case "max" | "broadcast":
                return symbolic.maximum(*args)
            case "select":
                return symbolic.maximum(*args[1:])
    return _clamped(atom.high)


def at_worst(buffer: Buffer, capacities: Capacities) -> Buffer:
    """A buffer that is as large as any data can make this one, and whose shape planning knows."""
    shape = (symbolic.minimum(_ceiling(dim, capacities), limits.MAX_SIZE) for dim in buffer.shape)
    return replace(buffer, shape=tuple(shape))


def most_bytes(buffer: Buffer, fixed: Mapping[Atom, Dim]) -> int:
    """The largest that a buffer of plan-time sizes can be, with some of those `fixed`."""
    count = buffer.dtype.itemsize
    for dim in buffer.shape:
        count *= max(_clamped(symbolic.bounds(symbolic.substitute(dim, fixed))[1]), 0)
    return count


def most_arena_bytes(
    placement: Placement, slack: int, fixed: Mapping[Atom, Dim]
) -> tuple[int, int]:
    """At least what any plan asks for: for the plan-time buffers, and for the run-time ones.

    Offsets rise with sizes, so the largest sizes give it. With every size fixed, it is exact.
    """
    planned = placement.height({buffer: most_bytes(buffer, fixed) for buffer in placement.below})
    dynamic = sum(
        max(aligned(most_bytes(at_worst(b, placement.capacities), fixed)) for b in buffers)
        for buffers in placement.sharing()
    )
    return planned + slack, dynamic + slack * bool(placement.slots)
