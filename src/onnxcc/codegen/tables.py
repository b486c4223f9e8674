"""The numbering that the plan function, the run function and the weights file share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from onnxcc.emit import Buffer, Space
from onnxcc.emit.ctext import comment, storage_type, string
from onnxcc.emit.writer import Writer
from onnxcc.loops.scope import Check, Define, Size
from onnxcc.lower import Program
from onnxcc.memory import Placement
from onnxcc.memory.placement import aligned
from onnxcc.symbolic import Apply, Atom, Dim


class Tables:
    def __init__(self, name: str, program: Program, placement: Placement) -> None:
        self.name, self.program, self.placement = name, program, placement
        self.sizes: dict[Size, int] = {program.threads: 0}
        self.offsets = {buffer: k for k, buffer in enumerate(placement.below)}
        self.checks: list[Check] = []
        self.weights: dict[Buffer, int] = {}
        self.weight_bytes = 0
        self.draws_random = False
        # Kernels may read a vector past the end of the last buffer.
        self.slack = aligned(4 * program.target.lanes) if program.target.lanes > 1 else 0

    def weight_offset(self, buffer: Buffer) -> int:
        if buffer not in self.weights:
            self.weights[buffer] = self.weight_bytes
            self.weight_bytes += aligned(buffer.nominal_bytes)
        return self.weights[buffer]

    def write_weights(self, file: BinaryIO) -> None:
        """Each buffer is made, written and dropped in turn, so they never all exist at once."""
        for buffer in self.weights:
            assert buffer.content is not None
            data = np.ascontiguousarray(buffer.content(), buffer.dtype).reshape(-1).view(np.uint8)
            assert data.size == buffer.nominal_bytes
            file.write(data.data)
            file.write(bytes(aligned(data.size) - data.size))


class Driver(Writer):
    """Writes code that is outside any step, where `size`, `inputs` and `fault` are in scope."""

    def __init__(self, tables: Tables) -> None:
        super().__init__(tables.program.target)
        self.tables = tables

    def text(self) -> str:
        return "\n".join(self.lines)

    def size(self, atom: Atom) -> str | None:
        if not isinstance(atom, Size):
            return None
        return f"size[{self.tables.sizes.setdefault(atom, len(self.tables.sizes))}]"

    def is_plain(self, division: Apply) -> bool:
        return False  # the checks that would make it so may be yet to come

    def address(self, buffer: Buffer, skipped: Dim = 0) -> str:
        tables = self.tables
        if skipped != 0:
            return f"(char *){self.address(buffer)} + ({self.dim(skipped * buffer.dtype.itemsize)})"
        if buffer.space is Space.WEIGHTS:
            return f"(void *)(s->weights + {tables.weight_offset(buffer)})"
        if buffer.space is Space.RANDOM:
            tables.draws_random = True
            return "s->random"
        if buffer.space is not Space.ARENA:
            side = "inputs" if buffer.space is Space.INPUT else "s->outputs"
            return f"{side}[{buffer.position}].data"
        return f"s->arena + {self.offset(buffer)}"

    def offset(self, buffer: Buffer) -> str:
        if (slot := self.tables.placement.slots.get(buffer)) is not None:
            return f"s->slot[{slot}].offset"
        return f"s->plan->offset[{self.tables.offsets[buffer]}]"

    def base(self, buffer: Buffer, write: bool = False) -> str:
        return f"((const {storage_type(buffer.dtype)} *)(const void *)({self.address(buffer)}))"

    def listed(self, dims: Sequence[Dim]) -> str:
        return f"(const int64_t[]){{{', '.join(map(self.dim, dims))}}}" if dims else "NULL"

    def bytes_of(self, buffer: Buffer) -> str:
        return (
            f"bytes_of({buffer.dtype.itemsize}, {len(buffer.shape)}, {self.listed(buffer.shape)})"
        )

    def status(self, name: str) -> str:
        return f"{self.tables.name.upper()}_{name}"

    def fail(self, status: str, message: str, values: str = "0, NULL", check: int = -1) -> str:
        return f"return fail(fault, {self.status(status)}, {string(message)}, {check}, {values});"

    def settle(self, item: Define | Check) -> None:
        if isinstance(item, Define):
            with self.block():
                self.line(
                    f"{self.size(item.size)} = {self.scalar(item.value)}; {comment(item.size.name)}"
                )
                if (capacity := self.tables.placement.capacities.get(item.size)) is not None:
                    what = f"{item.size.name}, {item.size.meaning},".replace("{}", "{ }")
                    message = f"{what} is {{}} and has a capacity of {capacity}"
                    refuse = self.fail("OVER_CAPACITY", message, f"1, &{self.size(item.size)}")
                    self.line(f"if ({self.size(item.size)} > {capacity}) {refuse}")
            return
        message = f"{str(item.origin).replace('{}', '{ }')} {item.message}"
        values = f"{len(item.values)}, {self.listed(item.values)}"
        with self.block(f"if (({self.dim(item.condition)}) == 0)"):
            self.line(self.fail("BAD_INPUT", message, values, len(self.tables.checks)))
        self.tables.checks.append(item)
