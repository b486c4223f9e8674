"""The numbering that the plan function, the run function and the weights file share."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from onnxcc.base.dtypes import Array
from onnxcc.compiler.ir.buffers import Buffer, aligned
from onnxcc.compiler.memory.placement import Placement
from onnxcc.compiler.schedule import Schedule
from onnxcc.loops.scope import Check, Size
from onnxcc.symbolic import Apply, Dim, Expr

_LARGE = 1 << 22


class Tables:
    def __init__(self, name: str, schedule: Schedule, placement: Placement) -> None:
        self.name, self.schedule, self.placement = name, schedule, placement
        self.sizes: dict[Size, int] = {schedule.threads: 0}
        self.offsets = {buffer: k for k, buffer in enumerate(placement.below)}
        # Expressions of sizes, which the plan works out once and keeps behind the offsets.
        self.derived: dict[Dim, int] = {}
        self.checks: list[Check] = []
        self.weights: dict[Buffer, int] = {}
        self.weight_bytes = 0
        self.draws_random = False
        # Kernels may read a vector past the end of the last buffer.
        self.slack = aligned(schedule.target.isa.vector_bytes) if schedule.target.lanes > 1 else 0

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
