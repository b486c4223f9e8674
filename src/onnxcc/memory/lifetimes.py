"""When each buffer of the arena holds something, counted in steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnxcc.emit import Buffer, Space
from onnxcc.lower.program import Branch, Program, Repeat, Step, buffers_of


class Lifetime(NamedTuple):
    first: int
    last: int


def lifetimes(program: Program) -> dict[Buffer, Lifetime]:
    """A buffer that exists before a loop and is used in it lives to the loop's end.

    So does one that is used after the loop, from the loop's start. The arms of a branch count as
    one after the other, so what is private to each shares memory with the other.
    """
    spans: dict[Buffer, Lifetime] = {}
    loops: dict[Buffer, list[Lifetime]] = {}
    clock = 0

    def touch(buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            if buffer.space is Space.ARENA:
                spans[buffer] = Lifetime(spans.get(buffer, (clock,))[0], clock)

    def visit(steps: Sequence[Step]) -> set[Buffer]:
        nonlocal clock
        used: set[Buffer] = set()
        for step in steps:
            start = clock = clock + 1
            touch(buffers_of(step))
            used.update(buffers_of(step))
            if isinstance(step, Branch):
                used |= visit(step.arms[0]) | visit(step.arms[1])
            elif isinstance(step, Repeat):
                inside = visit(step.body) | set(buffers_of(step))
                for buffer in inside:
                    loops.setdefault(buffer, []).append(Lifetime(start, clock))
                used |= inside
        return used

    visit(program.steps)
    clock += 1
    touch(program.outputs)
    for buffer, (first, last) in spans.items():
        crossed = [
            loop for loop in loops.get(buffer, ()) if first <= loop.first or last > loop.last
        ]
        spans[buffer] = Lifetime(
            min([first, *(c.first for c in crossed)]), max([last, *(c.last for c in crossed)])
        )
    return spans
