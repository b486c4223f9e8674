"""The run function: the steps in order, with the model's branches and loops around them."""

from collections.abc import Mapping, Sequence

from onnxcc import symbolic
from onnxcc.compiler.codegen.driver import Driver
from onnxcc.compiler.codegen.printer import Printer
from onnxcc.compiler.codegen.support import SMALL_ARENA, filled
from onnxcc.compiler.codegen.tables import Tables
from onnxcc.compiler.ir.buffers import Space
from onnxcc.compiler.ir.builder import Library
from onnxcc.compiler.ir.step_builder import StepFunction
from onnxcc.compiler.ir.syntax import NULL, Comment, listed, name
from onnxcc.compiler.schedule import Branch, Call, LoopNest, Repeat, Step
from onnxcc.loops.rewrite import nodes
from onnxcc.loops.scope import Check, Define, Size
from onnxcc.symbolic import Dim

_CHUNK = 48  # steps in one C function; the time to compile one grows faster than its length
_TERM = 16  # a term of a reduction takes as long as so many of a product's operations
_LONG_STEP = 5000  # cycles beside which an unoptimised call of a step costs nothing
_STATE = name("s")


def run_function(
    tables: Tables, library: Library, printer: Printer, functions: Mapping[Call, StepFunction]
) -> str:
    numbers = {call: k for k, call in enumerate(functions)}

    def sequence(out: Driver, steps: Sequence[Step]) -> None:
        for start in range(0, len(steps), _CHUNK):
            part, chunk = Driver(library, tables, running=True), steps[start : start + _CHUNK]
            for step in chunk:
                build(part, step)
            works = [functions[step].work for step in chunk if isinstance(step, Call)]
            cycles = sum(work.cycles * symbolic.nominal(work.units) for work in works)
            cold = cycles >= _LONG_STEP * len(chunk)
            out.attempt(part.part("run_part", cold, s="state *"), _STATE)

    def build(out: Driver, step: Step) -> None:
        match step:
            case Call():
                function = functions[step]
                _launch(out, step, numbers[step], printer.define(function.function).name, function)
            case Branch(condition, (first, second)):
                with out.when(out.dim(condition).ne(0)):
                    sequence(out, first)
                with out.otherwise():
                    sequence(out, second)
            case Repeat(size, trips, condition, body):
                out.assign(counter := out.atom(size), 0)
                with out.repeat_while(1 if trips is None else counter < out.dim(trips)):
                    if condition is not None:
                        with out.when(out.scalar(condition).negated()):
                            out.jump("break")
                    if tables.schedule.is_serial:
                        out.attempt("ask_to_stop", _STATE)
                    else:
                        out.attempt("poll_interrupt", _STATE, 0)
                    sequence(out, body)
                    out.add(counter, 1)
            case Define() | Check():
                out.settle(step)

    out = Driver(library, tables, running=True)
    sequence(out, tables.schedule.steps)
    for position, buffer in enumerate(tables.schedule.outputs):
        if buffer.space is Space.ARENA:
            out.assign(name(f"outputs[{position}].data"), out.address(buffer))
            for axis, dim in enumerate(buffer.shape):
                out.assign(name(f"outputs[{position}].shape")[axis], out.dim(dim))
    body = printer.fragment(out.statements)
    body = filled("random.c", tables.name, body=body) if tables.draws_random else body
    if not tables.is_static:
        body = filled("copy_sizes.c", tables.name, sizes=len(tables.sizes), body=body)
    check = filled("check_weights.c", tables.name) if tables.weight_bytes else ""
    return filled("run.c", tables.name, body=body, small_arena=SMALL_ARENA, check_weights=check)


def _launch(out: Driver, call: Call, number: int, label: str, function: StepFunction) -> None:
    others = ", ".join(str(origin) for origin in call.fused if origin != call.origin)
    what = f"{call.origin}: {call.kind}, {call.summary}" + f"; with {others}" * bool(others)
    out.statements.append(Comment(f"Step {number}. {what}"))
    with out.block():  # so that the calls' arrays share their place on the stack
        for buffer in call.buffers:
            slot = out.tables.placement.slots.get(buffer)
            if buffer in call.written and slot is not None:
                out.attempt("reserve", _STATE, slot, out.bytes_of(buffer), int(call.grows))
        work, length, room = function.work, _operations(call), call.scratch
        buffers = listed("void *const[]", *map(out.address, call.buffers))
        sizes, units = out.listed(function.sizes), out.dim(work.units)
        if out.tables.schedule.is_serial:
            with out.unless_empty([work.units]):
                scratch = out.address(room) if room else NULL
                out.call(function.function, buffers, sizes, 0, units, scratch)
            out.attempt("after_step", _STATE, number)
            return
        out.attempt(
            "launch",
            *(_STATE, number, name(label), buffers, sizes, units, out.dim(work.grain)),
            *(round(work.cycles), 0 if isinstance(length, int) else out.dim(length)),
            *((out.offset(room), out.dim(room.shape[1])) if room else (0, 0)),
        )


def _operations(call: Call) -> Dim:
    """How long a step is at any size, which says how often to ask whether to stop."""
    if not isinstance(call.body, LoopNest):
        return call.flops
    total: Dim = 0
    for node in (node for node in nodes(call.body.store.value) if node.op == "reduce"):
        outer = (extent for variable, extent in call.body.loops if variable in node.leaves)
        terms = symbolic.product((*outer, *node.dims))
        if all(isinstance(leaf, Size) for leaf in symbolic.leaves(terms)):
            total += _TERM * terms
    return total
