"""Puts a model's C together, as one file or as units that compile side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxcc.compiler.codegen import stack, support
from onnxcc.compiler.codegen.helpers import prelude
from onnxcc.compiler.codegen.merging import merge
from onnxcc.compiler.codegen.plan_function import plan_function
from onnxcc.compiler.codegen.printer import Printed, Printer
from onnxcc.compiler.codegen.run_function import run_function
from onnxcc.compiler.codegen.step_functions import StepFunctions
from onnxcc.compiler.codegen.tables import Tables
from onnxcc.compiler.codegen.wrapping import wrapped
from onnxcc.compiler.ir.builder import Library
from onnxcc.compiler.memory.placement import Placement
from onnxcc.compiler.schedule import Call, Schedule, walk

_LINKED = '__attribute__((noinline, visibility("hidden"), min_vector_width(512)))'
_LOOP_LINES = 6
_FIXED_WORDS = 24  # in a run's state, its context and its fault
_SMALLEST_UNIT = 300  # lines that pay for starting another C compiler


@dataclass
class Generated:
    """`source` includes `header` as NAME.h. Steps are numbered as in `calls`."""

    prelude: str  # all that the kernels need
    foreign: list[str]  # the C of users' operators
    kernels: list[Printed]
    driver: str
    tables: Tables
    calls: list[Call]
    lengths: dict[str, int]  # of the header's arrays
    function_names: dict[Call, str]
    stack_bytes: int  # at most, without what users' C and the context's hooks need

    @property
    def source(self) -> str:
        return "\n".join([self.prelude, *self.foreign, *_definitions(self.kernels), self.driver])

    @property
    def readable_source(self) -> str:
        """The same C, with no long lines but users' own."""
        ours = map(wrapped, [*_definitions(self.kernels), self.driver])
        return "\n".join([wrapped(self.prelude), *self.foreign, *ours])

    def units(self, most: int) -> list[str]:
        """The source as up to `most` files. Each has some kernels, and the first the driver too."""
        lines = {each: _effort(each.body) for each in self.kernels if not each.inline}
        if (count := min(sum(lines.values()) // _SMALLEST_UNIT, most)) < 2:
            return [self.source]
        homes, loads = {}, [_effort(self.driver) * 3 // 5, *[0] * (count - 1)]
        for each in sorted(lines, key=lambda each: -lines[each]):
            homes[each] = home = loads.index(min(loads))
            loads[home] += lines[each]

        def unit(number: int) -> str:
            inline = _definitions([each for each in self.kernels if each.inline])
            linked = (
                f"{_LINKED} {k.signature} {k.body if homes[k] == number else ';'}" for k in lines
            )
            driver = self.driver if number == 0 else ""
            return "\n".join([self.prelude, *self.foreign, *inline, *linked, driver])

        return list(map(unit, range(count)))

    @property
    def header(self) -> str:
        return self.header_with("")

    def header_with(self, details: str, calls: str = "") -> str:
        return support.header(self.tables.name, details, calls, **self.lengths)

    @property
    def plan_words(self) -> int:
        """The size of the plan structure, in 64-bit words."""
        return 2 + self.lengths["sizes"] + self.lengths["offsets"]


def _effort(code: str) -> int:
    """How long C takes to compile, in plain lines. Loops are what the optimiser works on."""
    return len(code) // 50 + _LOOP_LINES * code.count("for (")


def _definitions(functions: Sequence[Printed]) -> list[str]:
    return [
        f"{'HELPER' if f.inline else 'COLD' if f.cold else 'KERNEL'} {f.signature} {f.body}"
        for f in functions
    ]


def generate(
    schedule: Schedule, placement: Placement, name: str = "model", rank: int = 0, values: int = 0
) -> Generated:
    """`rank` and `values` are the least lengths of the header's arrays for shapes and faults."""
    tables, library, printer = (
        Tables(name, schedule, placement),
        Library(schedule.target),
        Printer(schedule.target),
    )
    calls, built = (
        [step for step in walk(schedule.steps) if isinstance(step, Call)],
        StepFunctions(library),
    )
    functions = merge(printer, {call: built.of(call, schedule.thread_count) for call in calls})
    kernels = list(printer.functions.values())
    running = run_function(tables, library, printer, functions)
    planning = plan_function(tables, library, printer)
    parts = _definitions(list(printer.functions.values())[len(kernels) :])
    driver = "\n".join([support.support(tables, printer.called), *parts, running, planning])
    ranks = [len(buffer.shape) for buffer in (*schedule.inputs, *schedule.outputs)]
    lengths = {
        "inputs": len(schedule.inputs),
        "outputs": len(schedule.outputs),
        "rank": max(rank, 1, *ranks),
        "values": max(values, 1, *(len(check.values) for check in tables.checks)),
        "sizes": len(tables.sizes),
        "offsets": max(len(tables.offsets) + len(tables.derived), 1),
    }
    head = (
        f"/* The model for {schedule.target.name}. */\n"
        f'#include "{name}.h"\n\n#include <math.h>\n#include <string.h>\n'
    )
    steps = {call: printer.define(step.function) for call, step in functions.items()}
    # A plan function computes with sizes that it has yet to check.
    narrow = tables.is_static and max(library.largest_index, tables.weight_bytes) < 2**31
    helpers = prelude(schedule.target, printer.called, 32 if narrow else 64)
    return Generated(
        prelude="\n".join([head, helpers]),
        foreign=list(library.sources),
        kernels=kernels,
        driver=driver,
        tables=tables,
        calls=calls,
        lengths=lengths,
        function_names={call: printed.name for call, printed in steps.items()},
        stack_bytes=stack.bound(
            schedule.target,
            driver=printer.fragment_stack,
            steps=0 if schedule.is_serial else max((k.stack for k in kernels), default=0),
            state=_state_bytes(tables, lengths),
        ),
    )


def _state_bytes(tables: Tables, lengths: dict[str, int]) -> int:
    """The structures that the run function and its one-call wrapper keep on the stack."""
    tensors = (lengths["inputs"] + lengths["outputs"] + 2) * (lengths["rank"] + 1)
    slots = 3 * max(len(tables.placement.sharing()), 1)
    return 8 * (_FIXED_WORDS + lengths["sizes"] + lengths["values"] + slots + tensors)
