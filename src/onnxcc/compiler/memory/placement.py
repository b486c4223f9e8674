"""Places the buffers of the arena.

The buffers are placed once, greedily, at the reference size, and only the resulting order is kept:
each buffer starts where the highest of the live buffers below it ends. That cannot overlap at any
size. Buffers whose size only a run can tell go above all those, into slots that are found room for
as the run reaches them.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from onnxcc import symbolic
from onnxcc.compiler.ir.buffers import ALIGNMENT, Buffer, aligned
from onnxcc.compiler.memory.capacities import counts, planned_counts, read_capacities
from onnxcc.compiler.memory.liveness import Lifetime, lifetimes, live_bytes
from onnxcc.compiler.memory.offsets import colour, stack, starts_of
from onnxcc.compiler.memory.thread_affinity import stretches
from onnxcc.compiler.schedule import Schedule
from onnxcc.loops.scope import Define, Size, is_plan_time
from onnxcc.symbolic import Atom, Dim

Sizes = Mapping[Buffer, int]


@dataclass
class Placement:
    spans: dict[Buffer, Lifetime]
    below: dict[Buffer, list[Buffer]]  # in an order in which each comes after those below it
    slots: dict[Buffer, int]
    capacities: dict[Size, int] = field(default_factory=dict)  # a user's bounds on run-time sizes
    stretches: dict[Buffer, int] = field(default_factory=dict)  # see `thread_affinity`

    def offsets(self, sizes: Sizes) -> dict[Buffer, int]:
        return starts_of(self.below, {buffer: aligned(sizes[buffer]) for buffer in self.below})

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
        return max(live_bytes(spans, {buffer: aligned(sizes[buffer]) for buffer in spans}))


def place(schedule: Schedule, capacity: str | int | None = None) -> Placement:
    """`capacity` is the option of that name."""
    spans = lifetimes(schedule)
    dynamic = {
        buffer: span for buffer, span in spans.items() if not all(map(is_plan_time, buffer.shape))
    }
    planned = {buffer: span for buffer, span in spans.items() if buffer not in dynamic}
    sizes = {buffer: max(aligned(buffer.nominal_bytes), ALIGNMENT) for buffer in planned}
    capacities = {}
    if capacity is not None:
        early = planned_counts(schedule, [*spans, *schedule.outputs])
        capacities = read_capacities(str(capacity), counts(schedule, dynamic), early)
    below = stack(planned, sizes, *_smaller(schedule, planned))
    roomy = {} if schedule.target.saves_memory else stretches(planned, sizes)
    return Placement(spans, below, colour(dynamic), capacities, roomy)


def _smaller(schedule: Schedule, buffers: Collection[Buffer]) -> Iterator[Sizes]:
    """The buffers' bytes at some sizes at which they are in other proportions to each other."""
    dims = {dim for buffer in buffers for dim in buffer.shape}
    every = {leaf for dim in dims for leaf in symbolic.leaves(dim) if leaf.nominal > 1}
    computed = every & {item.size for item in schedule.planning if isinstance(item, Define)}
    for shrunk, divisor in ((every, 3), (every, 8), (computed, 3)):
        if shrunk:
            values: dict[Atom, Dim] = {s: int(max(s.nominal // divisor, s.low, 1)) for s in shrunk}
            size = {dim: symbolic.nominal(symbolic.substitute(dim, values)) for dim in dims}
            yield {
                b: aligned(max(b.dtype.itemsize * math.prod(size[dim] for dim in b.shape), 1))
                for b in buffers
            }
