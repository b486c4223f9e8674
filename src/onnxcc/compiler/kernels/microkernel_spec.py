"""A micro-kernel's specification: its number types, registers, costs, packing and inner loop."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from typing import ClassVar, NamedTuple

import numpy as np

from onnxcc.base.dtypes import FLOAT32, INT8, INT32, UINT8, UINT16, UINT32, Array, DType
from onnxcc.compiler.ir.buffers import Buffer, View
from onnxcc.compiler.ir.builder import Builder
from onnxcc.compiler.ir.nests import fill
from onnxcc.compiler.ir.step_builder import StepBuilder
from onnxcc.compiler.ir.syntax import Expression, Function, Variable, call, template
from onnxcc.compiler.kernels.addressing import Addressing, Rows, Tile, Word
from onnxcc.compiler.kernels.kernel import padded, round_up, scratch
from onnxcc.compiler.kernels.problems import typical
from onnxcc.loops import Scalar, where
from onnxcc.symbolic import Dim
from onnxcc.targets import Multiply, Target

_TOGETHER = 4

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
    def lanes(self) -> int:
        """The columns in a vector of sums."""
        return self.target.lanes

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
        if self.multiply.by_lane and self.header:  # four vectors of sums make one of bytes
            return 4, 3, 2, 1
        return (2, 3, 1) if self.target.isa.registers <= 16 else (4, 3, 5, 2, 1)

    def words(self, depth: int) -> int:
        return self.header + -(-depth // self.group)

    def rows(self, vectors: int, tallest: int) -> int:
        """As many as leave a register for each vector of weights, and some to work in."""
        registers = self.target.isa.registers
        if self.multiply.by_lane:  # each row has a register too
            return min((registers - vectors - self.multiply.temporaries) // (vectors + 1), tallest)
        spare = (1 if registers <= 16 else 3) + (self.multiply.instructions > 1)
        return min((registers - vectors - spare) // vectors, tallest)

    @property
    def _run(self) -> int:
        """The words that are loaded from a row at once."""
        return self.target.lanes if self.multiply.by_lane else 1

    def cycles(self, rows: float, vectors: int, depth: int) -> float:
        """For one tile. Each step waits for the multipliers, the loads or the step before."""
        core, sums = self.target.core, rows * vectors
        multiplying = (sums * self.multiply.instructions + 0.5) / core.multiplies_per_cycle
        loads = rows / self._run + vectors + 1 / self._run
        step = max(multiplying, loads / core.loads_per_cycle, core.multiply_latency)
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
        words = self.interleaved(weights)
        if self.header:  # where the sums start, so that the rows need not be centred
            start = -(zero + self._shift) * weights.sum(0, dtype=np.int64)
            words = np.vstack([start.astype(UINT32), words])
        return Matrix(words)

    def interleaved(self, weights: Array) -> Array:
        """[depth, columns] as lines of words."""
        words = np.ascontiguousarray(weights, self.right)
        if self.group > 1:
            groups = padded(words, 0, self.group).reshape(-1, self.group, words.shape[1])
            words = np.ascontiguousarray(groups.transpose(0, 2, 1))
        if order := self.multiply.pair_order:
            words = words.view(UINT16).reshape(len(words), -1, len(order)).take(order, -1)
        return words.view(UINT32).reshape(len(words), -1)

    def finishing(
        self, out: Builder, width: int, layout: Sequence[Variable], panel: Variable, bias: Variable
    ) -> Variable:
        """What all the tiles of a panel take as their `bias`."""
        return bias

    def accumulate(self, out: Builder, tile: Tile, addressing: Addressing, dtype: DType) -> Results:
        """Build the loop that sums one tile. Integers become floats by a scale and a bias."""
        sums, lanes = self.sum_tile(out, tile, addressing), self.target.lanes

        def scaled(row: int, vector: int) -> Expression:
            places = (tile.bias + (vector + at) * lanes for at in (tile.vectors, 0))
            scale, bias = (call("vload", place) for place in places)
            return call("vreal", sums(row, vector)) * scale + bias

        return scaled if (self.sums, dtype) == (INT32, FLOAT32) else sums

    def sum_tile(self, out: Builder, tile: Tile, addressing: Addressing) -> Results:
        width, sums = tile.vectors * self.target.lanes, self.starts(out, tile)
        line = out.declare(tile.panel.kind, "line", tile.panel + self.header * width)
        for words in addressing.sweep(out, tile, self.group, self._run):
            if addressing.prefetches and (lane := words[0].lane) not in (0, 2):
                self.prefetch(out, tile, 1 if lane is None else 2)
            self.step(out, sums, words, line)
        return lambda row, vector: sums[row][vector]

    def starts(self, out: Builder, tile: Tile) -> list[list[Variable]]:
        """The sums of a tile, which begin as the panel's header or as the bias."""
        columns = range(0, tile.vectors * self.target.lanes, self.target.lanes)
        kind, load = ("vi", "viload") if self.header else ("vf", "vload")

        def row(values: Iterable[Expression]) -> list[Variable]:
            return [out.declare(kind, "sum", value) for value in values]

        def loaded() -> list[Variable]:
            source = tile.panel if self.header else call("or_zeros", tile.bias)
            start = out.declare("const float *", "start", call("held_address", source))
            return row(call(load, start + at) for at in columns)

        # A copy would take a multiplier, where there are load units to spare.
        if self.multiply.by_lane and self.target.core.loads_per_cycle >= 2:
            return [loaded() for _ in range(tile.height)]
        first = row(
            call(load, tile.panel + at) if self.header else bias_at(tile.bias, at) for at in columns
        )
        return [row(first) for _ in range(tile.height)]

    def prefetch(self, out: Builder, tile: Tile, steps: int) -> None:
        """The share of the next panel that falls to some steps."""
        for at in range(0, 2 * tile.vectors * self.lanes, self.target.core.line):
            out.call("prefetch", tile.ahead + at)
        out.add(tile.ahead, tile.pace * steps)

    def step(
        self, out: Builder, sums: list[list[Variable]], words: list[Word], line: Variable
    ) -> None:
        """Add the products of each row's word and a line of weights, and move on to the next."""
        lanes, text = self.target.lanes, self.multiply.step.replace("{left}", str(self.left))
        kind, load = ("vf", "vload") if self.group == 1 else ("vi", "viload")
        weights = [
            out.declare(kind, "w", call(load, line + k * lanes)) for k in range(len(sums[0]))
        ]
        for totals, word in zip(sums, words):
            row = self.row_vector(out, word, kind) if self.multiply.by_lane else word.start[0]
            step = text.replace("{lane}", str(word.lane or 0))
            self.multiply_add(out, step, [(*pair, row) for pair in zip(totals, weights)])
        out.add(line, len(weights) * lanes)

    def multiply_add(self, out: Builder, step: str, terms: Iterable[Sequence[Expression]]) -> None:
        """Each term is a vector of sums and its two factors.

        A few go through each stage of the step together, or an in-order core would wait at each.
        """
        *early, last = step.split("; ")
        for some in batched(terms, _TOGETHER, strict=False):
            results: list[list[Expression]] = [[] for _ in some]
            for stage in early:
                values = (template(stage, *term, *result) for term, result in zip(some, results))
                results = [[out.declare(self.multiply.intermediate, "t", x)] for x in values]
            for term, result in zip(some, results):
                out.assign(term[0], template(last, *term, *result))

    def row_vector(self, out: Builder, word: Word, kind: str) -> Variable:
        """The vector that holds a word. It is loaded once for all its lanes."""
        if word.lane is None:
            return out.declare(kind, "x", call("vload_word", word.start).cast(kind))
        if word.start not in out.known:  # held, or GCC would load its lanes one by one
            held = call("vheld", call("viload", word.start).cast("vf"))
            out.known[word.start] = out.declare(kind, "x", held.cast(kind))
        vector: Variable = out.known[word.start]
        return vector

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
