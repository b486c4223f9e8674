"""Liveness analysis: from which step to which each buffer of the arena must keep its contents."""

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

from onnxcc.compiler.ir.buffers import Buffer, Space
from onnxcc.compiler.schedule import Repeat, Schedule, Step, walk

Key = TypeVar("Key")


class Lifetime(NamedTuple):
    first: int
    last: int


def live_ranges[Key](uses: Iterable[Iterable[Key]]) -> dict[Key, Lifetime]:
    """For straight-line steps, given what each uses."""
    spans: dict[Key, Lifetime] = {}
    for position, keys in enumerate(uses):
        for key in keys:
            spans[key] = Lifetime(spans.get(key, (position,))[0], position)
    return spans


def live_bytes[Key](spans: Mapping[Key, Lifetime], sizes: Mapping[Key, int]) -> list[int]:
    """At each step, and after the last."""
    changes = [0] * (max((span.last for span in spans.values()), default=0) + 2)
    for key, span in spans.items():
        changes[span.first] += sizes[key]
        changes[span.last + 1] -= sizes[key]
    return list(itertools.accumulate(changes))


def arena_buffers(schedule: Schedule, steps: Iterable[Step]) -> list[Buffer]:
    buffers = (buffer for step in steps for buffer in schedule.buffers(step))
    return [buffer for buffer in buffers if buffer.space is Space.ARENA]


def lifetimes(schedule: Schedule) -> dict[Buffer, Lifetime]:
    """By position in a walk over all the steps.

    A buffer that exists before a loop and is used in it lives to the loop's end. So does one that
    is used after the loop, from the loop's start. The arms of a branch count as one after the
    other, so what is private to each shares memory with the other.
    """
    steps = list(walk(schedule.steps))
    uses = [arena_buffers(schedule, [step]) for step in steps]
    used = live_ranges([*uses, (b for b in schedule.outputs if b.space is Space.ARENA)])
    spans = dict(used)
    for start, step in enumerate(steps):
        if isinstance(step, Repeat):
            end = start + sum(1 for _ in walk(step.body))
            for buffer in itertools.chain(*uses[start : end + 1]):
                if used[buffer].first <= start or used[buffer].last > end:
                    first, last = spans[buffer]
                    spans[buffer] = Lifetime(min(first, start), max(last, end))
    return spans
