"""The plan function: checks the inputs' sizes, and works out every offset in the arena."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from onnxcc.base import limits
from onnxcc.base.errors import quote
from onnxcc.codegen import support
from onnxcc.codegen.support import TOO_LARGE
from onnxcc.codegen.tables import Driver, Tables
from onnxcc.emit import Buffer
from onnxcc.loops.scope import is_early
from onnxcc.memory.ceilings import at_worst
from onnxcc.symbolic import Expr

_CHUNK = 100  # statements in one C function; the time to compile one grows faster than its length

Statement = Callable[[Driver], None]


def _listed(values: Iterable[int]) -> str:
    return textwrap.indent(textwrap.fill(", ".join(map(str, values)) or "0", 96), "    ")


def _read_input(buffer: Buffer, out: Driver) -> None:
    for axis, dim in enumerate(buffer.shape):
        given = f"inputs[{buffer.position}].shape[{axis}]"
        if isinstance(dim, Expr):
            out.line(f"{out.dim(dim)} = {given};")
            wrong, wanted = f"{given} < 0 || {given} > {limits.MAX_SIZE}", "a size"
        else:
            wrong, wanted = f"{given} != {dim}", str(dim)
        place = f"input {quote(buffer.name)}".replace("{}", "{ }")
        message = f"{place} needs {wanted} on axis {axis} and has {{}}"
        out.line(f"if ({wrong}) {out.fail('BAD_INPUT', message, f'1, &{given}')}")


def _give_output(position: int, buffer: Buffer, out: Driver) -> None:
    for axis, dim in enumerate(buffer.shape):
        out.line(f"outputs[{position}].shape[{axis}] = {out.dim(dim) if is_early(dim) else -1};")
    if buffer not in out.tables.placement.slots:
        out.line(f"if ({out.bytes_of(buffer)} > TOO_LARGE) {out.fail('TOO_LARGE', TOO_LARGE)}")


def _measure(buffer: Buffer, out: Driver) -> None:
    with out.block():
        out.line(f"plan->offset[{out.tables.offsets[buffer]}] = {out.bytes_of(buffer)};")


def _allow_for_slot(buffers: list[Buffer], out: Driver) -> None:
    """Add room for the slot's largest buffer, with every late size at its bound."""
    worst = (out.bytes_of(at_worst(b, out.tables.placement.capacities)) for b in buffers)
    with out.block():
        out.line("int64_t most = 0;")
        for count in dict.fromkeys(worst):
            out.line(f"most = max64(most, {count});")
        out.line("plan->arena_bytes += most;")


def _statements(tables: Tables, measured: Iterable[Buffer]) -> Iterator[Statement]:
    program = tables.program
    yield from (partial(_read_input, buffer) for buffer in program.inputs)
    yield from (partial(Driver.settle, item=item) for item in program.early)
    yield from (partial(_give_output, *pair) for pair in enumerate(program.outputs))
    yield from (partial(_measure, buffer) for buffer in measured)
    yield from (partial(_allow_for_slot, buffers) for buffers in tables.placement.sharing())


def plan_function(tables: Tables) -> str:
    name, below, numbers = tables.name, tables.placement.below, tables.offsets
    firsts: dict[object, Buffer] = {}
    models = [firsts.setdefault((b.dtype.itemsize, b.shape), b) for b in below]
    statements, parts, calls = list(_statements(tables, firsts.values())), [], Driver(tables)
    for number, start in enumerate(range(0, len(statements), _CHUNK)):
        out = Driver(tables)
        for statement in statements[start : start + _CHUNK]:
            statement(out)
        parts.append(support.filled("plan_part.c", name, number=number, body=out.text()))
        calls.line(f"if ((status = plan_{number}(plan, inputs, outputs, fault))) return status;")
    under = (k for others in below.values() for k in (-1, *map(numbers.__getitem__, others)))
    slack, stretches = tables.slack, tables.placement.stretches
    room = {
        "buffers": len(below),
        "slack": slack,
        "late_slack": slack * bool(tables.placement.slots),
    }
    centre = ""
    if stretches:
        listed, count = _listed(map(stretches.__getitem__, below)), max(stretches.values()) + 1
        centre = support.filled("centre.c", name, stretches=listed, count=count, **room)
    return "\n".join(parts) + support.filled(
        "plan.c",
        name,
        centre=centre,
        index_bits=16 if len(below) < 2**15 else 32,
        same_size=_listed(map(numbers.__getitem__, models)),
        below=_listed([*under, -1]),
        most_threads=tables.program.threads.high,
        calls=calls.text(),
        too_large=TOO_LARGE,
        **room,
    )
