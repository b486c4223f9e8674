"""A compiled model's schedule and memory plan, evaluated at concrete sizes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxcc import symbolic
from onnxcc.compiler.codegen import Generated
from onnxcc.compiler.ir.buffers import Buffer, aligned
from onnxcc.compiler.memory.bounds import at_worst
from onnxcc.compiler.schedule import Branch, Call, Repeat, Step, walk
from onnxcc.frontend.infer.solving import Sizes
from onnxcc.runtime.manifest import Layer


@dataclass(frozen=True)
class Region:
    """A buffer's place in the arena, and its lifetime as the first and last step that use it."""

    name: str
    offset: int
    bytes: int
    first: int
    last: int


@dataclass(frozen=True)
class Memory:
    """Sizes in bytes. Buffers of data-dependent size can raise `arena` to `arena_at_most`."""

    arena: int
    arena_at_most: int
    lower_bound: int
    weights: int
    inputs: int
    outputs: int
    regions: list[Region]
    stack: int  # at most


def layers(generated: Generated, sizes: Sizes) -> list[Layer]:
    runs = dict(_runs(generated.tables.schedule.steps, sizes, 1))
    return [
        Layer(c.origin.name, c.origin.op_type, c.kind, c.summary, runs[c] * sizes.typical(c.flops))
        for c in generated.calls
    ]


def _runs(steps: Sequence[Step], sizes: Sizes, times: int) -> Iterator[tuple[Call, int]]:
    """How often each call runs. A data-dependent loop or branch counts as running once."""
    for step in steps:
        match step:
            case Call():
                yield step, times
            case Branch(condition, (first, second)):
                taken = sizes.known(condition)
                yield from _runs(first, sizes, times * (taken != 0))
                yield from _runs(second, sizes, times * (not taken))
            case Repeat():
                trips = None if step.trips is None else sizes.known(step.trips)
                sure = trips is not None and step.condition is None
                yield from _runs(step.body, sizes, times * max(trips or 0, 0) if sure else times)


def memory(generated: Generated, sizes: Sizes) -> Memory:
    tables = generated.tables
    placement, schedule = tables.placement, tables.schedule

    def bytes_of(buffer: Buffer) -> int:
        return sizes.typical(symbolic.product(buffer.shape)) * buffer.dtype.itemsize

    planned = {buffer: bytes_of(buffer) for buffer in placement.below}
    arena = placement.height(planned) + tables.slack
    # Lifetimes count every step from 1, and the schedule lists only the calls, from 0.
    calls = [0, *itertools.accumulate(isinstance(step, Call) for step in walk(schedule.steps))]

    def span(first: int, last: int) -> tuple[int, int]:
        end = max(calls[min(last, len(calls) - 1)] - 1, 0)
        return min(calls[max(first - 1, 0)], end), end

    data_dependent = sum(
        max(aligned(bytes_of(at_worst(buffer, placement.capacities))) for buffer in buffers)
        for buffers in placement.sharing()
    )
    return Memory(
        arena=arena,
        arena_at_most=arena + data_dependent + (tables.slack if placement.slots else 0),
        lower_bound=placement.lower_bound(planned),
        weights=tables.weight_bytes,
        inputs=sum(map(bytes_of, schedule.inputs)),
        outputs=sum(map(bytes_of, schedule.outputs)),
        stack=generated.stack_bytes,
        regions=[
            Region(buffer.name, offset, planned[buffer], *span(*placement.spans[buffer]))
            for buffer, offset in placement.offsets(planned).items()
        ],
    )
