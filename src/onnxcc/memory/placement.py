"""Places the buffers of the arena.

The buffers are placed once, greedily, at the reference size, and only the resulting order is kept:
each buffer starts where the highest of the live buffers below it ends. That cannot overlap at any
size. Buffers whose size only a run can tell go above all those, into slots that are found room for
as the run reaches them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxcc.emit import Buffer
from onnxcc.emit.function import ALIGNMENT
from onnxcc.loops.scope import Size, is_early
from onnxcc.lower import Program
from onnxcc.memory.capacities import counts, read_capacities
from onnxcc.memory.lifetimes import Lifetime, lifetimes
from onnxcc.memory.stacking import load, stack, take_turns

Sizes = Mapping[Buffer, int]


def aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


@dataclass
class Placement:
    spans: dict[Buffer, Lifetime]
    below: dict[Buffer, list[Buffer]]  # in an order in which each comes after those below it
    slots: dict[Buffer, int]
    capacities: dict[Size, int] = field(default_factory=dict)  # a user's bounds on late sizes

    def offsets(self, sizes: Sizes) -> dict[Buffer, int]:
        offsets: dict[Buffer, int] = {}
        for buffer, others in self.below.items():
            offsets[buffer] = max((offsets[o] + aligned(sizes[o]) for o in others), default=0)
        return offsets

    def height(self, sizes: Sizes) -> int:
        return max((at + aligned(sizes[b]) for b, at in self.offsets(sizes).items()), default=0)

    def sharing(self) -> list[list[Buffer]]:
        """For each slot, the buffers that take turns in it."""
        groups: dict[int, list[Buffer]] = {}
        for buffer, slot in self.slots.items():
            groups.setdefault(slot, []).append(buffer)
        return list(groups.values())

    def lower_bound(self, sizes: Sizes) -> int:
        """The most that is alive at one time, which no placement of this schedule can beat."""
        spans = {buffer: self.spans[buffer] for buffer in self.below}
        return max(load(spans, {buffer: aligned(sizes[buffer]) for buffer in spans}))


def place(program: Program, capacity: str | int | None = None) -> Placement:
    """`capacity` is the option of that name."""
    spans = lifetimes(program)
    late = {buffer: span for buffer, span in spans.items() if not all(map(is_early, buffer.shape))}
    planned = {buffer: span for buffer, span in spans.items() if buffer not in late}
    sizes = {buffer: max(aligned(buffer.nominal_bytes), ALIGNMENT) for buffer in planned}
    capacities = {} if capacity is None else read_capacities(str(capacity), counts(program, late))
    return Placement(spans, stack(planned, sizes), take_turns(late), capacities)
