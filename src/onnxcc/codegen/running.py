"""The run function: the steps in order, with the model's branches and loops around them."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc.codegen.support import SMALL_ARENA, filled
from onnxcc.codegen.tables import Driver, Tables
from onnxcc.emit import Buffer, Space
from onnxcc.emit.ctext import comment, identifier
from onnxcc.emit.function import PARAMETERS
from onnxcc.lower.program import Branch, Call, Repeat, Step

_CHUNK = 48  # steps in one C function; the time to compile one grows faster than its length


class Runner:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self.calls: list[Call] = []
        self._functions: dict[str, str] = {}  # names by body
        self._parts: list[str] = []

    def text(self) -> str:
        tables = self._tables
        out = Driver(tables)
        self._sequence(out, tables.program.steps)
        for position, buffer in enumerate(tables.program.outputs):
            if buffer.space is Space.ARENA:
                out.line(f"outputs[{position}].data = {out.address(buffer)};")
                for axis, dim in enumerate(buffer.shape):
                    out.line(f"outputs[{position}].shape[{axis}] = {out.dim(dim)};")
        run = filled(
            "run.c",
            tables.name,
            body=filled("random.c", tables.name, body=out.text())
            if tables.draws_random
            else out.text(),
            small_arena=SMALL_ARENA,
            has_weights=int(tables.weight_bytes > 0),
        )
        return "\n".join([*self._parts, run])

    def functions(self) -> list[str]:
        """Those of the steps, which `text` has to have been through."""
        return [
            f"KERNEL void {name}({PARAMETERS}) {body}" for body, name in self._functions.items()
        ]

    def _sequence(self, out: Driver, steps: Sequence[Step]) -> None:
        for start in range(0, len(steps), _CHUNK):
            part = Driver(self._tables)
            for step in steps[start : start + _CHUNK]:
                self._step(part, step)
            number, name = len(self._parts), self._tables.name
            self._parts.append(filled("run_part.c", name, number=number, body=part.text()))
            out.line(f"if ((status = steps_{number}(s))) return status;")

    def _step(self, out: Driver, step: Step) -> None:
        if isinstance(step, Call):
            self._call(out, step)
        elif isinstance(step, Branch):
            for header, arm in zip((f"if (({out.dim(step.condition)}) != 0)", "else"), step.arms):
                with out.block(header):
                    self._sequence(out, arm)
        elif isinstance(step, Repeat):
            counter = out.size(step.counter)
            test = "" if step.trips is None else f"{counter} < {out.dim(step.trips)}"
            with out.block(f"for ({counter} = 0; {test}; {counter}++)"):
                if step.condition is not None:
                    out.line(f"if (!{out.scalar(step.condition)}) break;")
                out.line("if ((status = poll_interrupt(s, 0))) return status;")
                self._sequence(out, step.body)
        else:
            out.settle(step)

    def _call(self, out: Driver, call: Call) -> None:
        label = identifier(call.origin.name) or identifier(call.origin.op_type)
        function = self._functions.setdefault(call.body, f"step{len(self._functions)}_{label}")
        addresses = (out.address(buffer, call.offsets.get(buffer, 0)) for buffer in call.buffers)
        pointers = f"(void *const[]){{{', '.join(addresses)}}}"
        room = call.scratch
        scratch = f"{out.offset(room)}, {out.dim(room.shape[1])}" if room else "0, 0"
        work = f"{out.dim(call.work)}, {out.dim(call.grain)}, {round(call.unit_cycles)}"
        flops = call.flops + 16 * call.terms  # a term takes as long as 16 of a product's operations
        work += f", {0 if isinstance(flops, int) else out.dim(flops)}"
        out.line(comment(f"{call.origin}: {call.kind}, {call.summary}"))
        with out.block():  # so that the calls' arrays share their place on the stack
            for buffer in call.buffers:
                if buffer in call.written:
                    self._reserve(out, buffer, call.grows)
            out.line(f"if ((status = launch(s, {len(self.calls)}, {function}, {pointers},")
            out.line(f"        {out.listed(call.sizes)}, {work}, {scratch}))) return status;")
        self.calls.append(call)

    def _reserve(self, out: Driver, buffer: Buffer, keep: bool) -> None:
        if (slot := self._tables.placement.slots.get(buffer)) is not None:
            reserve = f"reserve(s, {slot}, {out.bytes_of(buffer)}, {int(keep)})"
            out.line(f"if ((status = {reserve})) return status;")
