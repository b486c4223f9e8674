"""The micro-kernel for float16 arithmetic.

Sums cannot overflow: each column of weights is scaled by a power of two, and so is a block of rows
that is very large or very small. Both factors are undone as the bias is added, which is in float32
unless the results are clamped to a small range. A long sum is made in chunks, so that its rounding
error grows with the length of one.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxcc.base.dtypes import FLOAT16, FLOAT32, UINT32, Array, DType
from onnxcc.compiler.ir.buffers import Buffer
from onnxcc.compiler.ir.builder import Builder, Library
from onnxcc.compiler.ir.step_builder import StepBuilder
from onnxcc.compiler.ir.syntax import (
    INDEX,
    NULL,
    Expression,
    Function,
    Variable,
    call,
    expression,
    name,
    template,
)
from onnxcc.compiler.kernels.addressing import Addressing, Overlapping, Rows, Tile
from onnxcc.compiler.kernels.kernel import padded
from onnxcc.compiler.kernels.microkernel_spec import Matrix, MicroKernelSpec, Results
from onnxcc.compiler.kernels.problems import typical
from onnxcc.symbolic import Dim

type Limits = tuple[float, float]

COLUMN_SUM = 64  # at most, of the sizes of a column's weights
QUIETEST, LOUDEST = 2.0**-8, 2.0**9  # a block's largest value; the product is under 65504
LARGEST = 65504.0


@dataclass(frozen=True)
class _Scaled(Addressing):
    parameters = (*Addressing.parameters, ("float", "factor"))


@dataclass(frozen=True)
class ScaledStrips(Overlapping):
    parameters = _Scaled.parameters


@dataclass(frozen=True)
class _ScaledRows(Rows):
    factor: Expression  # that gives back their true size

    def arguments(self, out: StepBuilder, first: Dim, last_panel: Dim = 0) -> list[Expression]:
        return [*super().arguments(out, first, last_panel), self.factor]


def clamped(value: Expression, limits: Limits) -> Expression:
    """For a vector of float16."""
    return call("vclamp_float16", value, *map(float, limits))


@dataclass(frozen=True)
class HalfSpec(MicroKernelSpec):
    """Rows that are in float16 already must be within `loudest`."""

    limits: Limits | None = None  # to which results are clamped, if they stay in float16
    loudest: float = LOUDEST
    chunk: int = 96  # terms

    @property
    def sums(self) -> DType:
        return FLOAT32

    @property
    def lanes(self) -> int:
        return 2 * self.target.lanes

    @property
    def header(self) -> int:
        return 1  # the column's scale

    @property
    def widths(self) -> tuple[int, ...]:
        return 4, 3, 2, 1

    def cycles(self, rows: float, vectors: int, depth: int) -> float:
        """A word takes two steps. Widening a vector of sums takes as long as ten."""
        plain = super().cycles(rows, vectors, 2 * depth)
        chunks = depth // self.chunk if depth > 2 * self.chunk else 0
        return plain + (2 * chunks + (1 if self.limits else 4)) * rows * vectors

    def stages(self, depth: Dim) -> bool:
        return self.source != FLOAT16

    def stage_cycles(self, depth: int) -> float:
        return self.stages(depth) * (2.5 * depth / self.target.lanes + 6)

    @property
    def staged_addressing(self) -> Addressing:
        return _Scaled()

    def stage(
        self, out: StepBuilder, rows: Rows, most: int, area: Buffer, balance: Expression
    ) -> Rows:
        pitch = typical(*area.shape) // most
        sizes = map(out.dim, (rows.stride, rows.count, rows.depth, pitch))
        factor = out.declare("float", "factor")
        given = out.pointer(rows.buffer, rows.offset), out.base(area), *sizes
        out.assign(factor, call(out.library.function(_narrow_rows), *given))
        return _ScaledRows(area, 0, rows.count, pitch, rows.depth, factor)

    def pack(self, weights: Array, zero: int) -> Matrix:
        """It is given one panel at a time, so a line of words can hold two whole steps."""
        scales = np.ldexp(
            np.float32(self.loudest / LOUDEST / COLUMN_SUM), np.frexp(abs(weights).sum(0))[1]
        )
        steps = padded((weights / scales).astype(FLOAT16, order="C"), 0, 2)
        words = steps.reshape(len(steps) // 2, -1).view(UINT32)
        return Matrix(np.vstack([scales.astype(FLOAT32).view(UINT32), words]))

    def finishing(
        self, out: Builder, width: int, layout: Sequence[Variable], panel: Variable, bias: Variable
    ) -> Variable:
        """With limits, the scales and then the bias in float16."""
        if not self.limits:
            return bias
        lines, lanes = out.array("float", "lines", width), self.target.lanes
        shifts = out.declare(bias.kind, "shifts", call("or_zeros", bias))
        for at in range(0, width, self.lanes):
            scales = [call("vload", panel + at + k) for k in (0, lanes)]
            scales = [x * layout[1] for x in scales] if layout[1:] else scales
            scales = [call("vbelow", call("vsplat", LARGEST), x) for x in scales]
            out.call("vstore", lines + at // 2, call("vnarrow", *scales))
            halves = (call("vload", shifts + at + k) for k in (0, lanes))
            out.call("vstore", lines + (width + at) // 2, call("vnarrow", *halves))
        out.call("held_memory", lines)
        return out.declare(bias.kind, "finishing", lines)

    def accumulate(self, out: Builder, tile: Tile, addressing: Addressing, dtype: DType) -> Results:
        sums, lanes = self._chunked(out, tile, addressing), self.target.lanes
        if limits := self.limits:
            scales = [
                out.declare("vf", "scale", call("vload", tile.bias + v * lanes))
                for v in range(tile.vectors)
            ]
            shifts = [
                out.declare(tile.bias.kind, "shift", call("held_address", tile.bias)) for _ in sums
            ]

            def narrow(row: int, vector: int) -> Expression:
                shift = call("vload", shifts[row] + (tile.vectors + vector) * lanes)
                return clamped(
                    call("vfma_float16", shift, sums[row][vector], scales[vector]), limits
                )

            return narrow
        given, bias = self._scales_and_bias(tile)
        true = out.declare(given.kind, "scales", given)
        for factor in tile.layout[1:]:  # which staged rows have
            undone = out.array("float", "undone", width := tile.vectors * self.lanes)
            with out.when(factor.ne(1)):
                with out.range("c", 0, width, lanes) as c:
                    out.call("vstore", undone + c, call("vload", true + c) * factor)
                out.assign(true, undone)
        shift = out.declare(given.kind, "shift", call("or_zeros", bias))

        def wide(row: int, vector: int) -> Expression:
            x = call("vwiden_high" if vector % 2 else "vwiden_low", sums[row][vector // 2])
            return x * call("vload", true + vector * lanes) + call("vload", shift + vector * lanes)

        return wide

    def _scales_and_bias(self, tile: Tile) -> tuple[Variable, Expression]:
        return tile.panel, tile.bias

    def _chunked(self, out: Builder, tile: Tile, addressing: Addressing) -> list[list[Variable]]:
        sums = [[out.declare("vf", "sum") for _ in range(tile.vectors)] for _ in range(tile.height)]
        header = self.header * tile.vectors * self.lanes
        line = out.declare(tile.panel.kind, "line", tile.panel + header)
        tile = tile._replace(layout=tile.layout[:1])
        if addressing.whole_tiles:  # a first layer, whose sums are short
            self._sum(out, tile, addressing, sums, line)
            return sums
        earlier = out.array("vf", "earlier", tile.height, tile.vectors)
        pairs = [(x, earlier[r][v]) for r, row in enumerate(sums) for v, x in enumerate(row)]
        first = out.declare(INDEX, "first", 0)
        short = tile.depth <= 2 * self.chunk  # and so not worth cutting
        most = out.declare(INDEX, "most", short.choose(tile.depth, self.chunk))
        with out.repeat_while(1):
            left = out.declare(tile.left.kind, "left", tile.left + first)
            depth = out.declare(INDEX, "depth", call("min64", tile.depth - first, most))
            self._sum(out, tile._replace(left=left, depth=depth), addressing, sums, line)
            with out.when(first):
                for total, kept in pairs:
                    out.assign(total, call("vadd_float16", total, kept))
            out.add(first, depth)
            with out.when(first >= tile.depth):
                out.jump("break")
            for total, kept in pairs:
                out.assign(kept, total)
            out.call("held_memory", earlier)
        return sums

    def _sum(
        self,
        out: Builder,
        tile: Tile,
        addressing: Addressing,
        sums: list[list[Variable]],
        line: Variable,
    ) -> None:
        lanes = self.target.lanes
        for row in sums:
            zeros = out.declare(line.kind, "zeros", call("held_address", call("or_zeros", NULL)))
            for v, total in enumerate(row):
                out.assign(total, call("vload", zeros + v * lanes))
        for words in addressing.sweep(out, tile, 1, self.lanes):
            if addressing.prefetches and (lane := words[0].lane) is not None and lane % 2 == 0:
                self.prefetch(out, tile, 1)
            weights = [
                out.declare("vf", "w", call("vload", line + v * lanes)) for v in range(tile.vectors)
            ]
            for totals, word in zip(sums, words):
                if word.lane is None:
                    x = out.declare("vf", "x", call("vload_one_float16", word.start))
                else:
                    x = self.row_vector(out, word, "vf")
                step = self.multiply.step.replace("{lane}", str(word.lane or 0))
                for total, weight in zip(totals, weights):
                    out.assign(total, template(step, total, weight, x))
            out.add(line, tile.vectors * lanes)


@dataclass(frozen=True)
class RuntimeHalfSpec(HalfSpec):
    """For weights that are computed. Their columns' scales come in the place of a bias."""

    @property
    def header(self) -> int:
        return 0

    @property
    def widths(self) -> tuple[int, ...]:
        return 4, 3, 5, 2, 1

    def _scales_and_bias(self, tile: Tile) -> tuple[Variable, Expression]:
        return tile.bias, NULL


def factor_for(out: Builder, vectors: Iterable[Expression], loudest: float) -> Variable:
    """The power of two, divided by which the largest finite value is just under `loudest`."""
    peaks = out.declare("vf", "peaks", call("vsplat", 2.0**-100))
    for vector in vectors:
        size = out.declare("vf", "size", call("vabs", vector))
        out.assign(peaks, call("vselect", (size > peaks) & (size < name("INFINITY")), size, peaks))
    power = call("float32_of", call("float32_bits", call("vf_max", peaks)) & 0x7F800000)
    return out.declare("float", "factor", power * (2 / loudest))


def _narrow_rows(library: Library) -> Function:
    """Rounds a block of rows to float16, and returns the factor that gives back their true size."""
    out, lanes = Builder(library), library.target.lanes
    source, target = out.parameter("const float *", "source"), out.parameter("uint16_t *", "target")
    stride, rows, depth, pitch = out.indices("stride", "rows", "depth", "pitch")
    whole = out.declare(INDEX, "whole", depth & -(2 * lanes))
    peaks = out.declare("vf", "peaks", call("vsplat", 0))

    def each_pair(unroll: int = 1) -> Iterator[tuple[Expression, list[Expression]]]:
        """Two vectors of a row at a time, with their place in the target."""
        with out.range("row", 0, rows) as row:
            start = out.declare(source.kind, "start", source + row * stride)
            to = out.declare(target.kind, "to", target + row * pitch)
            done = expression(0)
            for step in dict.fromkeys((2 * lanes * unroll, 2 * lanes)):
                with out.range("k", done, done := depth & -step, step) as k:
                    for at in range(0, step, 2 * lanes):
                        yield to + k + at, [call("vload", start + k + (at + n)) for n in (0, lanes)]
            with out.when(whole < depth):
                rest = [call("min64", depth - whole - at, lanes) for at in (0, lanes)]
                places = start + whole, start + call("min64", whole + lanes, depth)
                yield to + whole, [call("vload_some", *pair) for pair in zip(places, rest)]

    for to, values in each_pair(unroll=4):
        narrow = out.declare("vf", "x", call("vnarrow", *values))
        out.call("vstore", to.cast("float *"), narrow)
        out.assign(peaks, call("vpeak_float16", peaks, narrow))
    peak = out.declare("float", "peak", call("vf_max_float16", peaks))
    with out.when((peak >= QUIETEST).both(peak <= LOUDEST)):
        out.jump("return", 1)
    factor = factor_for(out, (x for _, values in each_pair() for x in values), LOUDEST)
    inverse = out.declare("float", "inverse", expression(1.0) / factor)
    for to, values in each_pair():
        out.call("vstore", to.cast("float *"), call("vnarrow", *(x * inverse for x in values)))
    out.jump("return", factor)
    return out.function("narrow_rows", "float")
