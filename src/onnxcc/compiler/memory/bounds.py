"""Upper bounds on buffers and on the arena, for any data and for any input sizes."""

from collections.abc import Mapping
from dataclasses import replace

from onnxcc import symbolic
from onnxcc.compiler.ir.buffers import Buffer, aligned
from onnxcc.compiler.memory.placement import Placement
from onnxcc.loops.ceilings import ceiling, clamped
from onnxcc.loops.scope import Size, is_plan_time
from onnxcc.symbolic import Atom, Dim

Capacities = Mapping[Size, int]


def at_worst(buffer: Buffer, capacities: Capacities) -> Buffer:
    """A buffer that is as large as any data can make this one, and whose shape planning knows."""
    shape = (ceiling(dim, is_plan_time, capacities) for dim in buffer.shape)
    return replace(buffer, shape=tuple(shape))


def most_bytes(buffer: Buffer, fixed: Mapping[Atom, Dim]) -> int:
    """The largest that a buffer of plan-time sizes can be, with some of those `fixed`."""
    count = buffer.dtype.itemsize
    for dim in buffer.shape:
        count *= max(clamped(symbolic.bounds(symbolic.substitute(dim, fixed))[1]), 0)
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
