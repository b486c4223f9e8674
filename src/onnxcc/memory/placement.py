"""Stacks the buffers of the arena.

The buffers are placed once, greedily, at the reference size, and only the resulting order is kept:
each buffer starts where the highest of the live buffers below it ends. That cannot overlap at any
size. Buffers whose size only a run can tell go above all those, into slots that are found room for
as the run reaches them.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxcc.emit import Buffer
from onnxcc.emit.function import ALIGNMENT
from onnxcc.loops.scope import Size, is_early
from onnxcc.lower import Program
from onnxcc.memory.capacities import counts, read_capacities
from onnxcc.memory.lifetimes import Lifetime, lifetimes, overlapping

_ATTEMPTS = 24  # reorderings tried while the arena is above its lower bound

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
        return _peak({buffer: self.spans[buffer] for buffer in self.below}, sizes)

    def check(self, sizes: Sizes) -> None:
        """Fail if two buffers that are alive together share a byte or a slot."""
        offsets = self.offsets(sizes)
        for a, b in overlapping(self.spans):
            if a in offsets and b in offsets:
                clash = max(offsets[a], offsets[b]) < min(
                    offsets[a] + sizes[a], offsets[b] + sizes[b]
                )
            else:
                clash = self.slots.get(a) == self.slots.get(b)
            if clash:
                raise AssertionError(f"the memory plan lets {a} and {b} overlap")


def _peak(spans: Mapping[Buffer, Lifetime], sizes: Sizes) -> int:
    changes = sorted(
        change
        for buffer, span in spans.items()
        for change in (
            (span.first, aligned(sizes[buffer])),
            (span.last + 1, -aligned(sizes[buffer])),
        )
    )
    return max(itertools.accumulate((change for _, change in changes), initial=0))


def _greedy(
    order: list[Buffer], sizes: Sizes, neighbours: Mapping[Buffer, list[Buffer]]
) -> dict[Buffer, int]:
    """Put each buffer into the lowest gap that holds it."""
    offsets: dict[Buffer, int] = {}
    for buffer in order:
        at = 0
        for start, end in sorted(
            (offsets[o], offsets[o] + sizes[o]) for o in neighbours[buffer] if o in offsets
        ):
            if start >= at + sizes[buffer]:
                break
            at = max(at, end)
        offsets[buffer] = at
    return offsets


def stack(spans: dict[Buffer, Lifetime], sizes: Sizes) -> dict[Buffer, list[Buffer]]:
    """For each buffer, the live ones below it."""
    sizes = {buffer: max(aligned(sizes[buffer]), ALIGNMENT) for buffer in spans}
    neighbours: dict[Buffer, list[Buffer]] = {buffer: [] for buffer in spans}
    for a, b in overlapping(spans):
        neighbours[a].append(b)
        neighbours[b].append(a)

    def height(offsets: dict[Buffer, int]) -> int:
        return max((at + sizes[buffer] for buffer, at in offsets.items()), default=0)

    order, bound = sorted(spans, key=lambda buffer: -sizes[buffer]), _peak(spans, sizes)
    best = offsets = _greedy(order, sizes, neighbours)
    for _ in range(_ATTEMPTS):
        if height(best) <= bound * 1.01:
            break
        # Those that stuck out get the first choice next time.
        order.sort(key=lambda buffer, placed=offsets: placed[buffer] + sizes[buffer] <= bound)  # type: ignore[misc]
        offsets = _greedy(order, sizes, neighbours)
        best = min(best, offsets, key=height)
    return {
        b: [o for o in neighbours[b] if best[o] < best[b]]
        for b in sorted(best, key=best.__getitem__)
    }


def _slots(spans: dict[Buffer, Lifetime]) -> dict[Buffer, int]:
    slots: dict[Buffer, int] = {}
    busy_until: list[int] = []
    for buffer in sorted(spans, key=spans.__getitem__):
        slot = next(
            (k for k, last in enumerate(busy_until) if last < spans[buffer].first), len(busy_until)
        )
        busy_until[slot : slot + 1] = [spans[buffer].last]
        slots[buffer] = slot
    return slots


def place(program: Program, capacity: str | int | None = None) -> Placement:
    """`capacity` is the option of that name."""
    spans = lifetimes(program)
    late = {buffer: span for buffer, span in spans.items() if not all(map(is_early, buffer.shape))}
    sizes = {buffer: buffer.nominal_bytes for buffer in spans}
    placement = Placement(
        spans, stack({b: s for b, s in spans.items() if b not in late}, sizes), _slots(late)
    )
    if capacity is not None:
        placement.capacities = read_capacities(str(capacity), counts(program, late))
    placement.check(sizes)
    return placement
