"""The plan function: checks the inputs' sizes, and works out every offset in the arena."""

import textwrap
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from onnxcc.base import limits
from onnxcc.base.errors import quote
from onnxcc.compiler.codegen.driver import Driver
from onnxcc.compiler.codegen.printer import Printer
from onnxcc.compiler.codegen.support import TOO_LARGE, filled
from onnxcc.compiler.codegen.tables import Tables
from onnxcc.compiler.ir.buffers import Buffer
from onnxcc.compiler.ir.builder import Library
from onnxcc.compiler.ir.syntax import Function, call, name, string
from onnxcc.compiler.memory.bounds import at_worst
from onnxcc.loops.scope import is_plan_time
from onnxcc.symbolic import Dim, Expr

_CHUNK = 100  # tasks in one C function; the time to compile one grows faster than its length

Task = Callable[[Driver], None]


def _listed(values: Iterable[int]) -> str:
    return textwrap.indent(textwrap.fill(", ".join(map(str, values)) or "0", 96), "    ")


def _read_input(buffer: Buffer, out: Driver) -> None:
    for axis, dim in enumerate(buffer.shape):
        given = name(f"inputs[{buffer.position}].shape")[axis]
        place = f"input {quote(buffer.name)}".replace("{}", "{ }")
        wanted = "a size" if isinstance(dim, Expr) else dim
        message = f"{place} needs {wanted} on axis {axis} and has {{}}"
        if isinstance(dim, Expr):
            out.fail_if((given < 0).either(given > limits.MAX_SIZE), "BAD_INPUT", message, given)
            out.assign(out.dim(dim), given)
        else:
            pointer = name(f"&inputs[{buffer.position}].shape[{axis}]")
            out.attempt("check_axis", name("fault"), pointer, dim, string(message))


def _give_output(position: int, buffer: Buffer, out: Driver) -> None:
    for axis, dim in enumerate(buffer.shape):
        out.assign(
            name(f"outputs[{position}].shape")[axis], out.dim(dim) if is_plan_time(dim) else -1
        )
    if buffer not in out.tables.placement.slots and not out.tables.is_static:
        out.fail_if(out.bytes_of(buffer) > name("TOO_LARGE"), "TOO_LARGE", TOO_LARGE)


def _measure(buffer: Buffer, out: Driver) -> None:
    with out.block():
        out.assign(out.offset(buffer), out.bytes_of(buffer))


def _allow_for_slot(buffers: list[Buffer], out: Driver) -> None:
    """Add room for the slot's largest buffer, with every run-time size at its bound."""
    worst = (at_worst(buffer, out.tables.placement.capacities) for buffer in buffers)
    with out.block():
        most = out.declare("int64_t", "most", 0)
        for buffer in {(each.dtype.itemsize, each.shape): each for each in worst}.values():
            out.assign(most, call("larger", most, out.bytes_of(buffer)))
        out.add(name("plan->arena_bytes"), most)


def _fixed_plan_function(tables: Tables, library: Library, printer: Printer) -> str:
    out, plan = Driver(library, tables, running=False), tables.fixed_plan()
    assert plan is not None
    for buffer in tables.schedule.inputs:
        _read_input(buffer, out)
    for position, buffer in enumerate(tables.schedule.outputs):
        _give_output(position, buffer, out)
    calls = printer.fragment(out.statements)
    return filled("fixed_plan.c", tables.name, calls=calls, **plan._asdict())


def plan_function(tables: Tables, library: Library, printer: Printer) -> str:
    """It has to come after the run function, which says what to derive from the sizes."""
    if tables.is_static:
        return _fixed_plan_function(tables, library, printer)
    printer.called |= {"larger", "smaller"}
    schedule, below, numbers = tables.schedule, tables.placement.below, tables.offsets
    prefix, ready = tables.name, set[Dim]()
    parameters = {
        "plan": f"{prefix}_plan *",
        "inputs": f"const {prefix}_tensor *",
        "outputs": f"{prefix}_tensor *",
        "fault": f"{prefix}_fault *",
    }

    def parts(tasks: Sequence[Task], ready: Collection[Dim] | None) -> Iterable[Function]:
        for start in range(0, len(tasks), _CHUNK):
            out = Driver(library, tables, running=False, ready=ready)
            for task in tasks[start : start + _CHUNK]:
                task(out)
            yield out.part("plan_part", True, **parameters)

    def derive(dim: Dim, out: Driver) -> None:
        out.assign(out.entries[tables.derived[dim]], out.dim(dim))
        ready.add(dim)

    firsts: dict[object, Buffer] = {}
    models = [firsts.setdefault((b.dtype.itemsize, b.shape), b) for b in below]
    checking: list[Task] = [partial(_read_input, buffer) for buffer in schedule.inputs]
    checking += (partial(Driver.settle, item=item) for item in schedule.planning)
    measuring: list[Task] = [partial(_give_output, *pair) for pair in enumerate(schedule.outputs)]
    measuring += (partial(_measure, buffer) for buffer in firsts.values())
    measuring += (partial(_allow_for_slot, buffers) for buffers in tables.placement.sharing())
    last, calls = list(parts(measuring, None)), Driver(library, tables, running=False)
    for part in (
        *parts([*checking, *(partial(derive, dim) for dim in tables.derived)], ready),
        *last,
    ):
        calls.attempt(part, *map(name, parameters))

    under = (k for others in below.values() for k in (-1, *map(numbers.__getitem__, others)))
    slack, stretches = tables.slack, tables.placement.stretches
    room = {
        "buffers": len(below),
        "slack": slack,
        "late_slack": slack if tables.placement.slots else 0,
    }
    centre = ""
    if stretches:
        listed, count = _listed(map(stretches.__getitem__, below)), max(stretches.values()) + 1
        centre = filled("centre.c", prefix, stretches=listed, count=count, **room)
    return filled(
        "plan.c",
        prefix,
        centre=centre,
        index_bits=16 if len(below) < 2**15 else 32,
        same_size=_listed(map(numbers.__getitem__, models)),
        below=_listed([*under, -1]),
        most_threads=schedule.threads.high,
        calls=printer.fragment(calls.statements),
        too_large=TOO_LARGE,
        **room,
    )
