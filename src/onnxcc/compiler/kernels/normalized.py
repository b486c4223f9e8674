"""The micro-kernel for 16-bit integers in the place of floats, with no calibration.

Each row is scaled at run time so that its 2-norm is just under 2^15, and each column of weights so
that its own is just under 2^16. By Cauchy and Schwarz no sum can then overflow 32 bits. Both scales
are undone in float32, where the bias is added too.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxcc.base.dtypes import FLOAT32, UINT32, Array, DType
from onnxcc.compiler.ir.buffers import Buffer
from onnxcc.compiler.ir.builder import Builder, Library
from onnxcc.compiler.ir.step_builder import StepBuilder
from onnxcc.compiler.ir.syntax import INDEX, Expression, Function, Variable, call, expression, name
from onnxcc.compiler.kernels.addressing import Addressing, Rows, Tile
from onnxcc.compiler.kernels.kernel import round_up, scratch
from onnxcc.compiler.kernels.microkernel_spec import Matrix, MicroKernelSpec, Results, bias_at
from onnxcc.compiler.kernels.problems import typical
from onnxcc.symbolic import Dim

_ROW_NORM, _COLUMN_NORM = 32_700, 65_400  # less what rounding may add


@dataclass(frozen=True)
class _Normalized(Addressing):
    parameters = (*Addressing.parameters, ("const float *", "factors"))


@dataclass(frozen=True)
class _NormalizedRows(Rows):
    factors: Expression  # for each row, that which gives back its true size

    def arguments(self, out: StepBuilder, first: Dim, last_panel: Dim = 0) -> list[Expression]:
        return [*super().arguments(out, first, last_panel), self.factors + out.dim(first)]


@dataclass(frozen=True)
class NormalizedSpec(MicroKernelSpec):
    @property
    def header(self) -> int:
        return 1  # the column's scale

    def cycles(self, rows: float, vectors: int, depth: int) -> float:
        return super().cycles(rows, vectors, depth) + rows * vectors

    def stage_cycles(self, depth: int) -> float:
        return 2 * depth / self.target.lanes + 10

    @property
    def staged_addressing(self) -> Addressing:
        return _Normalized()

    def _padded_rows(self, rows: int) -> int:
        return round_up(rows, self.target.lanes)

    def staging_area(self, rows: int, depth: int) -> dict[str, Buffer]:
        """It starts with two floats for each row."""
        return scratch("staged", 4 * self._padded_rows(rows) + rows * self._pitch(depth), self.left)

    def stage(
        self, out: StepBuilder, rows: Rows, most: int, area: Buffer, balance: Expression
    ) -> Rows:
        offset = 4 * self._padded_rows(most)
        pitch = (typical(*area.shape) - offset) // most
        factors = out.base(area).cast("void *").cast("float *")
        out.call(
            out.library.function(_normalize_rows),
            *(out.pointer(rows.buffer, rows.offset), out.pointer(area, offset), factors),
            factors + out.dim(self._padded_rows(most)),
            *map(out.dim, (rows.stride, rows.count, rows.depth, pitch)),
        )
        depth = rows.depth + rows.depth % 2
        return _NormalizedRows(area, offset, rows.count, pitch, depth, factors)

    def pack(self, weights: Array, zero: int) -> Matrix:
        peaks = np.maximum(np.maximum(weights.max(0), -weights.min(0)), np.float32(2**-100))
        unit = weights / peaks
        norms = np.sqrt(np.einsum("kn,kn->n", unit, unit))
        steps = np.maximum(norms / (_COLUMN_NORM - math.sqrt(len(weights))), 1 / 32_767)
        unit /= steps
        scales = (steps * peaks).astype(FLOAT32).view(UINT32)
        return Matrix(np.vstack([scales, self.interleaved(np.rint(unit, out=unit))]))

    def starts(self, out: Builder, tile: Tile) -> list[list[Variable]]:
        zeros = [call("visplat", 0)] * tile.vectors
        return [[out.declare("vi", "sum", zero) for zero in zeros] for _ in range(tile.height)]

    def accumulate(self, out: Builder, tile: Tile, addressing: Addressing, dtype: DType) -> Results:
        stride, factors = tile.layout
        sums = self.sum_tile(out, tile._replace(layout=[stride]), addressing)
        columns = range(0, tile.vectors * self.lanes, self.lanes)
        biases = [out.declare("vf", "shift", bias_at(tile.bias, at)) for at in columns]

        def result(row: int, vector: int) -> Expression:
            scale = call("vload", tile.panel + columns[vector])
            return (
                call("vreal", sums(row, vector)) * scale * factors[tile.row + row] + biases[vector]
            )

        return result


def _normalize_rows(library: Library) -> Function:
    """Rounds rows to 16 bits. A row with NaN or infinity gets a factor of NaN."""
    out, lanes = Builder(library), library.target.lanes
    source, target = out.parameter("const float *", "source"), out.parameter("int16_t *", "target")
    factors, scales = (out.parameter("float *", each) for each in ("factors", "scales"))
    stride, rows, depth, pitch = out.indices("stride", "rows", "depth", "pitch")
    whole = out.declare(INDEX, "whole", depth & -(2 * lanes))
    norm = out.declare("float", "norm", _ROW_NORM - call("sqrtf", depth.cast("float")))

    def pairs(row: Expression) -> Iterator[tuple[Expression, list[Expression]]]:
        """Two vectors of a row at a time, with their place in it."""
        start = out.declare(source.kind, "start", source + row * stride)
        with out.range("k", 0, whole, 2 * lanes) as k:
            yield k, [out.declare("vf", "x", call("vload", start + k + at)) for at in (0, lanes)]
        with out.when(whole < depth):
            middle = out.declare(INDEX, "middle", call("min64", whole + lanes, depth))
            parts = ((whole, middle), (middle, depth))
            loads = (call("vload_some", start + first, end - first) for first, end in parts)
            yield whole, [out.declare("vf", "x", load) for load in loads]

    def norm_of(row: Expression, scale: Expression | int) -> Expression:
        sums = [out.declare("vf", "sum", call("vsplat", 0)) for _ in range(2)]
        for _, values in pairs(row):
            for total, value in zip(sums, values):
                out.add(total, (value * scale) * (value * scale))
        return call("vf_add", sums[0] + sums[1])

    with out.range("row", 0, rows) as row:
        out.assign(factors[row], norm_of(row, 1))
    with out.range("row", 0, rows, lanes) as row:
        squares = call("vload_some", factors + row, call("min64", rows - row, lanes))
        factor = out.declare("vf", "factor", call("vsqrt", squares) / norm)
        out.call("vstore", factors + row, factor)
        out.call("vstore", scales + row, expression(1.0) / factor)
    with out.range("row", 0, rows) as row:
        # Where the squares leave the range of floats, the row is measured by its largest element.
        with out.when((factors[row] > 2.0**-60).both(factors[row] < name("INFINITY")).negated()):
            peaks = out.declare("vf", "peaks", call("vsplat", 2.0**-100))
            for _, values in pairs(row):
                for value in values:
                    out.assign(peaks, call("vmax", peaks, call("vabs", value)))
            peak = out.declare("float", "peak", call("vf_max", peaks))
            squares = norm_of(row, out.declare("float", "inverse", expression(1.0) / peak))
            out.assign(factors[row], call("sqrtf", squares + 0.01) / norm * peak)
            out.assign(scales[row], expression(1.0) / factors[row])
        scale = out.declare("float", "scale", scales[row])
        for k, values in pairs(row):
            steps = (call("vnearest", value * scale) for value in values)
            out.call("vstore_int16", target + (row * pitch + k), *steps)
    return out.function("normalize_rows")
