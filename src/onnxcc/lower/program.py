"""A model as steps over buffers, ready for its memory to be planned."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from onnxcc.emit import Buffer
from onnxcc.loops import Scalar
from onnxcc.loops.rewrite import nodes
from onnxcc.loops.scope import Check, Define, Origin, Size
from onnxcc.symbolic import Dim
from onnxcc.target import Target


@dataclass(eq=False)
class Call:
    """Runs a function (see `emit.function`) over `work` units."""

    origin: Origin
    kind: str  # the kernel's name
    summary: str  # the shapes, for a comment
    body: str
    buffers: list[Buffer]
    written: set[Buffer]
    sizes: list[Dim]
    work: Dim
    grain: Dim
    unit_cycles: float
    scratch: Buffer | None
    flops: Dim = 0
    terms: Dim = 0  # that its reductions go through, which tells how long it may take
    grows: bool = False  # it adds a row to its result, whose earlier rows must be kept
    batch: Size | None = None  # a first size along which each place is worked out on its own
    offsets: dict[Buffer, Dim] = field(default_factory=dict)  # the elements that it is to skip


@dataclass(eq=False)
class Branch:
    condition: Dim
    arms: tuple[list[Step], list[Step]]


@dataclass(eq=False)
class Repeat:
    counter: Size
    trips: Dim | None
    condition: Scalar | None
    body: list[Step]


Step: TypeAlias = Call | Define | Check | Branch | Repeat


@dataclass
class Program:
    """`early` is what planning does, from the inputs alone. `steps` is what a run does."""

    target: Target
    inputs: list[Buffer]
    outputs: list[Buffer]
    threads: Size
    early: list[Define | Check]
    steps: list[Step]
    shared: dict[str, str]  # functions that the calls' bodies use


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Every step, each before those inside it."""
    for step in steps:
        yield step
        if isinstance(step, Branch):
            yield from walk([*step.arms[0], *step.arms[1]])
        elif isinstance(step, Repeat):
            yield from walk(step.body)


def buffers_of(step: Step) -> list[Buffer]:
    """Those that a step itself reads or writes."""
    if isinstance(step, Call):
        return [*step.buffers, *filter(None, [step.scratch])]
    value = (
        step.value
        if isinstance(step, Define)
        else step.condition
        if isinstance(step, Repeat)
        else None
    )
    return [] if value is None else [node.detail for node in nodes(value) if node.op == "read"]
