"""The micro-kernel for float16 arithmetic, on float32 rows and with float32 results.

Sums cannot overflow: each column of weights is scaled by a power of two, and so is a block of rows
that is very large or very small. Both factors are undone in float32, where the bias is added too.
A long sum is made in chunks, so that its rounding error grows with the length of one.
"""

from collections.abc import Iterator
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
    call,
    expression,
    name,
    template,
)
from onnxcc.compiler.kernels.addressing import Addressing, Rows, Tile
from onnxcc.compiler.kernels.kernel import padded
from onnxcc.compiler.kernels.microkernel_spec import Matrix, MicroKernelSpec, Results
from onnxcc.compiler.kernels.problems import typical
from onnxcc.symbolic import Dim

_CHUNK = 64  # terms
_COLUMN_SUM = 64  # at most, of the sizes of a column's weights
_QUIETEST, _LOUDEST = 2.0**-4, 2.0**9  # a block's largest value; the product is under 65504


@dataclass(frozen=True)
class _Scaled(Addressing):
    parameters = (*Addressing.parameters, ("float", "factor"))


@dataclass(frozen=True)
class _ScaledRows(Rows):
    factor: Expression  # that gives back their true size

    def arguments(self, out: StepBuilder, first: Dim, last_panel: Dim = 0) -> list[Expression]:
        return [*super().arguments(out, first, last_panel), self.factor]


@dataclass(frozen=True)
class HalfSpec(MicroKernelSpec):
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
        return plain * (1 + 2 / _CHUNK) + 4 * rows * vectors

    def stage_cycles(self, depth: int) -> float:
        return 2.5 * depth / self.target.lanes + 6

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
        return _ScaledRows(area, 0, rows.count, pitch, rows.depth + rows.depth % 2, factor)

    def pack(self, weights: Array, zero: int) -> Matrix:
        """Each vector of columns has its weights for one step, and then those for the next."""
        scales = np.ldexp(np.float32(1 / _COLUMN_SUM), np.frexp(abs(weights).sum(0))[1])
        pairs = padded((weights / scales).astype(FLOAT16), 0, 2)
        pairs = pairs.reshape(-1, 2, weights.shape[1] // self.lanes, self.lanes).swapaxes(1, 2)
        words = pairs.reshape(len(pairs), -1).view(UINT32)
        return Matrix(np.vstack([scales.astype(FLOAT32).view(UINT32), words]))

    def accumulate(self, out: Builder, tile: Tile, addressing: Addressing, dtype: DType) -> Results:
        lanes, width = self.target.lanes, tile.vectors * self.lanes
        stride, factor = tile.layout
        sums = [[out.declare("vf", "sum") for _ in range(tile.vectors)] for _ in range(tile.height)]
        earlier = out.array("vf", "earlier", tile.height, tile.vectors)
        pairs = [(x, earlier[r][v]) for r, row in enumerate(sums) for v, x in enumerate(row)]
        line = out.declare(tile.panel.kind, "line", tile.panel + width)
        first = out.declare(INDEX, "first", 0)
        with out.repeat_while(1):
            for row in sums:
                zeros = out.declare(
                    line.kind, "zeros", call("held_address", call("or_zeros", NULL))
                )
                for v, total in enumerate(row):
                    out.assign(total, call("vload", zeros + v * lanes))
            left = out.declare(tile.left.kind, "left", tile.left + first)
            depth = out.declare(INDEX, "depth", call("min64", tile.depth - first, _CHUNK))
            chunk = tile._replace(left=left, depth=depth, layout=[stride])
            for words in addressing.sweep(out, chunk, self.group, self._run):
                self.prefetch(out, tile, 1)
                rows = [self.row_vector(out, word, "vf") for word in words]
                for half in range(2):
                    places = (line + (2 * v + half) * lanes for v in range(tile.vectors))
                    weights = [out.declare("vf", "w", call("vload", place)) for place in places]
                    step = self.multiply.step.replace(
                        "{lane}", str(2 * (words[0].lane or 0) + half)
                    )
                    for totals, x in zip(sums, rows):
                        for total, weight in zip(totals, weights):
                            out.assign(total, template(step, total, weight, x))
                out.add(line, width)
            with out.when(first):
                for total, kept in pairs:
                    out.assign(total, call("vadd_float16", total, kept))
            out.add(first, _CHUNK)
            with out.when(first >= tile.depth):
                out.jump("break")
            for total, kept in pairs:
                out.assign(kept, total)
            out.call("held_memory", earlier)
        scales, undone = (
            out.declare(line.kind, "scales", tile.panel),
            out.array("float", "undone", width),
        )
        with out.when(factor.ne(1)):
            with out.range("c", 0, width, lanes) as c:
                out.call("vstore", undone + c, call("vload", scales + c) * factor)
            out.assign(scales, undone)
        bias = out.declare(line.kind, "shift", call("or_zeros", tile.bias))

        def result(row: int, vector: int) -> Expression:
            wide = call("vwiden_high" if vector % 2 else "vwiden_low", sums[row][vector // 2])
            return wide * call("vload", scales + vector * lanes) + call(
                "vload", bias + vector * lanes
            )

        return result


def _narrow_rows(library: Library) -> Function:
    """Rounds a block of rows to float16, and returns the factor that gives back their true size."""
    out, lanes = Builder(library), library.target.lanes
    source, target = out.parameter("const float *", "source"), out.parameter("uint16_t *", "target")
    stride, rows, depth, pitch = out.indices("stride", "rows", "depth", "pitch")
    whole = out.declare(INDEX, "whole", depth & -(2 * lanes))
    peaks = out.declare("vf", "peaks", call("vsplat", 0))

    def each_pair() -> Iterator[tuple[Expression, list[Expression]]]:
        """Two vectors of a row at a time, with their place in the target."""
        with out.range("row", 0, rows) as row:
            start = out.declare(source.kind, "start", source + row * stride)
            to = out.declare(target.kind, "to", target + row * pitch)
            with out.range("k", 0, whole, 2 * lanes) as k:
                yield to + k, [call("vload", start + k + at) for at in (0, lanes)]
            with out.when(whole < depth):
                rest = [call("min64", depth - whole - at, lanes) for at in (0, lanes)]
                places = start + whole, start + call("min64", whole + lanes, depth)
                yield to + whole, [call("vload_some", *pair) for pair in zip(places, rest)]

    for to, values in each_pair():
        narrow = out.declare("vf", "x", call("vnarrow", *values))
        out.call("vstore", to.cast("float *"), narrow)
        out.assign(peaks, call("vpeak_float16", peaks, narrow))
    peak = out.declare("float", "peak", call("vf_max_float16", peaks))
    with out.when((peak >= _QUIETEST).both(peak <= _LOUDEST)):
        out.jump("return", 1)
    out.assign(peaks, call("vsplat", 2.0**-100))
    for _, values in each_pair():
        for size in (out.declare("vf", "size", call("vabs", value)) for value in values):
            out.assign(
                peaks, call("vselect", (size > peaks) & (size < name("INFINITY")), size, peaks)
            )
    power = call("float32_of", call("float32_bits", call("vf_max", peaks)) & 0x7F800000)
    factor = out.declare("float", "factor", power * (2 / _LOUDEST))
    inverse = out.declare("float", "inverse", expression(1.0) / factor)
    for to, values in each_pair():
        out.call("vstore", to.cast("float *"), call("vnarrow", *(x * inverse for x in values)))
    out.jump("return", factor)
    return out.function("narrow_rows", "float")
