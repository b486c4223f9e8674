"""A micro-kernel's specification: its number types, registers, costs, packing and inner loop."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from onnxcc.base.dtypes import FLOAT32, INT8, INT32, UINT8, UINT32, Array, DType
from onnxcc.compiler.ir.buffers import Buffer, View
from onnxcc.compiler.ir.builder import Builder
from onnxcc.compiler.ir.nests import fill
from onnxcc.compiler.ir.step_builder import StepBuilder
from onnxcc.compiler.ir.syntax import Expression, Function, Variable, call, template
from onnxcc.compiler.kernels.addressing import Addressing, Rows, Tile
from onnxcc.compiler.kernels.kernel import padded, round_up, scratch
from onnxcc.compiler.kernels.problems import typical
from onnxcc.loops import Scalar, where
from onnxcc.symbolic import Dim
from onnxcc.targets import Multiply, Target

Results = Callable[[int, int], Expression]  # a tile's finished vector, by row and column


class Matrix(NamedTuple):
    """Weights as [words, columns], and the factor for each step along the depth, if any."""

    words: Array
    balance: Array | None = None


@dataclass(frozen=True)
class MicroKernelSpec:
    """Multiplies rows of `source` by one of the target's forms."""

    target: Target
    multiply: Multiply
    source: DType

    balances: ClassVar[bool] = False  # whether staging takes the factors that `pack` gives

    @cached_property
    def left(self) -> DType:
        return np.dtype(self.multiply.left or self.source)

    @cached_property
    def right(self) -> DType:
        return np.dtype(self.multiply.right)

    @property
    def name(self) -> str:
        return str(self.left)

    def labelled(self, algorithm: str) -> str:
        return algorithm if self.name == "float32" else f"{algorithm} {self.name}"

    @property
    def sums(self) -> DType:
        return FLOAT32 if self.source == FLOAT32 else INT32

    @property
    def group(self) -> int:
        """The elements in a word."""
        return 4 // self.left.itemsize

    @property
    def header(self) -> int:
        """The words that come before the weights in a column."""
        return int(self.sums == INT32)

    @property
    def widths(self) -> tuple[int, ...]:
        """The vectors that a panel may have. Of two that cost the same, the first is taken."""
        return (2, 3, 1) if self.target.isa.registers <= 16 else (4, 3, 5, 2, 1)

    def words(self, depth: int) -> int:
        return self.header + -(-depth // self.group)

    def rows(self, vectors: int, tallest: int) -> int:
        """As many as leave a register for each vector of weights, and some to work in."""
        registers = self.target.isa.registers
        spare = (1 if registers <= 16 else 3) + (self.multiply.instructions > 1)
        return min((registers - vectors - spare) // vectors, tallest)

    def cycles(self, rows: float, vectors: int, depth: int) -> float:
        """For one tile. Each step waits for the multipliers, the loads or the step before."""
        core, sums = self.target.core, rows * vectors
        multiplying = (sums * self.multiply.instructions + 0.5) / core.multiplies_per_cycle
        step = max(multiplying, (rows + vectors + 1) / core.loads_per_cycle, core.multiply_latency)
        return step * -(-depth // self.group) + sums + 10

    def operand(self, value: Scalar) -> Scalar:
        """An element of the rows in the type `left`."""
        moved = value.cast(INT32) + self._shift if self._shift else value
        return moved.cast(self.left)

    @property
    def _shift(self) -> int:
        return {(INT8, UINT8): 128, (UINT8, INT8): -128}.get((self.source, self.left), 0)

    def stages(self, depth: Dim) -> bool:
        """Whether rows have to be copied into another form before they can be multiplied."""
        return self.source != self.left or depth % self.group != 0

    def stage_cycles(self, depth: int) -> float:
        """For one row."""
        return self.stages(depth) * (1.5 * depth / self.target.lanes + 2)

    @property
    def staged_addressing(self) -> Addressing:
        return Addressing()

    def _pitch(self, depth: int) -> int:
        core = self.target.core
        return round_up(depth, core.line // self.left.itemsize if core.cached else self.group)

    def staging_area(self, rows: int, depth: int) -> dict[str, Buffer]:
        return scratch("staged", rows * self._pitch(depth), self.left)

    def stage(
        self, out: StepBuilder, rows: Rows, most: int, area: Buffer, balance: Expression
    ) -> Rows:
        """Copy at most `most` rows into the staging area."""

        def element(row: Dim, k: Dim) -> Scalar:
            value = rows.buffer[rows.offset + row * rows.stride + k]
            return self.operand(where(k < rows.depth, value, 0))

        depth = round_up(typical(rows.depth), self.group)
        fill(out, (rows.count, depth), View(area, 0, (self._pitch(depth), 1)), element)
        return Rows(area, 0, rows.count, self._pitch(depth), depth)

    def pack(self, weights: Array, zero: int) -> Matrix:
        """Takes [depth, columns], and the rows' zero point."""
        words = np.ascontiguousarray(weights, self.right)
        if self.group > 1:
            groups = padded(words, 0, self.group).reshape(-1, self.group, words.shape[1])
            words = np.ascontiguousarray(groups.transpose(0, 2, 1))
        words = words.view(UINT32).reshape(len(words), -1)
        if self.header:  # where the sums start, so that the rows need not be centred
            start = -(zero + self._shift) * weights.sum(0, dtype=np.int64)
            words = np.vstack([start.astype(UINT32), words])
        return Matrix(words)

    def accumulate(self, out: Builder, tile: Tile, addressing: Addressing, dtype: DType) -> Results:
        """Build the loop that sums one tile. Integers become floats by a scale and a bias."""
        lanes, width = self.target.lanes, tile.vectors * self.target.lanes
        columns, kind = range(0, width, lanes), "vi" if self.header else "vf"
        if self.header:
            starts = [call("viload", tile.panel + at) for at in columns]
        else:
            starts = [out.declare("vf", "start", bias_at(tile.bias, at)) for at in columns]
        sums = [[out.declare(kind, "sum", start) for start in starts] for _ in range(tile.height)]
        line = out.declare(tile.panel.kind, "line", tile.panel + self.header * width)
        step = self.multiply.step.replace("{left}", str(self.left))
        words, load = ("vf", "vload") if self.group == 1 else ("vi", "viload")
        for elements in addressing.sweep(out, tile, self.group):
            if addressing.prefetches:
                for at in range(0, 2 * width, self.target.core.line):
                    out.call("prefetch", tile.ahead + at)
                out.add(tile.ahead, tile.pace)
            weights = [out.declare(words, "w", call(load, line + at)) for at in columns]
            for totals, element in zip(sums, elements):
                for total, weight in zip(totals, weights):
                    out.assign(total, template(step, total, weight, element))
            out.add(line, width)

        def result(row: int, vector: int) -> Expression:
            if dtype == self.sums:
                return sums[row][vector]
            scale, bias = (call("vload", tile.bias + (columns[vector] + at)) for at in (width, 0))
            return call("vreal", sums[row][vector]) * scale + bias

        return result

    def repair(
        self,
        out: Builder,
        tile: Tile,
        height: Variable,
        store: Function,
        result: Callable[..., Expression],
    ) -> None:
        """Redo those rows of a tile which this arithmetic cannot take."""


def bias_at(bias: Expression, column: Expression | int) -> Expression:
    """A vector of a bias that may be null."""
    return bias.choose(call("vload", bias + column), call("vsplat", 0))
