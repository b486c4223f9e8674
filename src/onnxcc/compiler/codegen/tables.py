"""The numbering that the plan function, the run function and the weights file share."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnxcc import symbolic
from onnxcc.base import limits
from onnxcc.base.dtypes import Array
from onnxcc.compiler.ir.buffers import Buffer, aligned
from onnxcc.compiler.memory.bounds import most_arena_bytes, most_bytes
from onnxcc.compiler.memory.placement import Placement
from onnxcc.compiler.schedule import Schedule
from onnxcc.loops.scope import Check, Size
from onnxcc.symbolic import Apply, Atom, Dim, Expr

_LARGE = 1 << 22


class Plan(NamedTuple):
    """The fields of the C structure."""

    arena_bytes: int
    least_arena_bytes: int
    sizes: list[int]
    entries: list[int]


class Tables:
    def __init__(self, name: str, schedule: Schedule, placement: Placement) -> None:
        self.name, self.schedule, self.placement = name, schedule, placement
        self.sizes: dict[Size, int] = {schedule.threads: 0}
        # With fixed sizes and one thread, offsets are constants. Otherwise the plan has them.
        self.is_static = schedule.is_serial and self._has_fixed_sizes()
        self.constant_offsets = self._offsets_for_one_thread() if self.is_static else {}
        self.offsets = {} if self.is_static else {b: k for k, b in enumerate(placement.below)}
        # Expressions of sizes, which the plan works out once and keeps behind the offsets.
        self.derived: dict[Dim, int] = {}
        self.checks: list[Check] = []
        self.weights: dict[Buffer, int] = {}
        self.weight_bytes = 0
        self.draws_random = False
        # Kernels may read a vector past the end of the last buffer.
        self.slack = aligned(schedule.target.isa.vector_bytes) if schedule.target.lanes > 1 else 0

    def _has_fixed_sizes(self) -> bool:
        """A model that is too large is left to the general plan, which says so."""
        schedule = self.schedule
        dims = (dim for buffer in schedule.inputs for dim in buffer.shape)
        buffers = {*self.placement.below, *schedule.outputs} - self.placement.slots.keys()
        return (
            not schedule.planning
            and all(isinstance(dim, int) for dim in dims)
            and all(buffer.nominal_bytes <= limits.MAX_TENSOR_BYTES for buffer in buffers)
        )

    def _offsets_for_one_thread(self) -> dict[Buffer, int]:
        one: dict[Atom, Dim] = {self.schedule.threads: 1}
        return self.placement.offsets({b: most_bytes(b, one) for b in self.placement.below})

    def fixed_plan(self) -> Plan | None:
        """What the plan function gives for one thread, if that does not depend on the inputs."""
        if not self._has_fixed_sizes():
            return None
        one: dict[Atom, Dim] = {self.schedule.threads: 1}
        least, for_data = most_arena_bytes(self.placement, self.slack, one)
        offsets = self._offsets_for_one_thread()
        entries = [offsets[buffer] for buffer in self.offsets]
        entries += (symbolic.nominal(symbolic.substitute(dim, one)) for dim in self.derived)
        most = least + min(for_data, 2 * limits.MAX_TENSOR_BYTES)
        return Plan(most, least, [1], entries or [0])

    def derive(self, dim: Dim) -> int:
        """The place of an expression among the plan's entries. Its parts come before it."""
        if dim not in self.derived:
            self._derive_parts(dim, whole=dim)
            self.derived[dim] = len(self.offsets) + len(self.derived)
        return self.derived[dim]

    def _derive_parts(self, dim: Dim, whole: Dim) -> None:
        for atom in dim.atoms() if isinstance(dim, Expr) else ():
            if isinstance(atom, Apply) and atom.expr != whole:
                self.derive(atom.expr)
            elif isinstance(atom, Apply):
                for argument in atom.args:
                    self._derive_parts(argument, whole)

    def weight_offset(self, buffer: Buffer) -> int:
        if buffer not in self.weights:
            self.weights[buffer] = self.weight_bytes
            self.weight_bytes += aligned(buffer.nominal_bytes)
        return self.weights[buffer]

    def write_weights(self, path: Path, threads: int = 1) -> None:
        """Pack the buffers side by side, each a piece at a time and straight into its place."""

        def write(buffer: Buffer) -> None:
            with path.open("r+b", buffering=1 << 18) as file:
                file.seek(self.weights[buffer])
                written = sum(map(file.write, weight_pieces(buffer)))
            assert written == buffer.nominal_bytes

        pool = ThreadPoolExecutor(threads)
        with path.open("wb") as file:
            file.truncate(self.weight_bytes)
            largest_first = sorted(self.weights, key=lambda buffer: -buffer.nominal_bytes)
            try:
                for buffer, _ in zip(largest_first, pool.map(write, largest_first)):
                    if buffer.nominal_bytes >= _LARGE:
                        os.fsync(file.fileno())  # the disk works while the rest is packed
            finally:
                pool.shutdown(cancel_futures=True)


def weight_pieces(buffer: Buffer) -> Iterator[memoryview]:
    """The bytes of a buffer of weights."""
    assert buffer.content is not None
    for piece in buffer.content():
        data: Array = np.ascontiguousarray(piece, buffer.dtype).reshape(-1).view(np.uint8)
        yield data.data
