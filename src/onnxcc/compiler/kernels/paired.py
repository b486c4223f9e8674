"""Float32 products with a third fewer multiplications, for cores that add while they multiply.

Winograd's inner product of 1968 takes two terms for one multiplication and two additions:

    x0 w0 + x1 w1 = (x1 + w0) (x0 + w1) - x0 x1 - w0 w1

The last two products depend on the row alone or the column alone, so they are summed beforehand.
Of every three terms two are paired and one is plain, which fills two adders and two multipliers.

The sums `x + w` keep the digits of both only if both are of one size. So each row and each column
is scaled to a mean square near one, by powers of two, which is exact. Each step along the depth
has a factor as well, which evens out channels of unlike ranges, and whose random sign keeps the
sum of `x0 x1` from growing when all the inputs are positive.

A row in which one element dwarfs the others would lose the digits of those. It is marked while it
is staged, and then multiplied plainly.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from onnxcc import symbolic
from onnxcc.base.dtypes import FLOAT32, UINT32, Array, DType
from onnxcc.compiler.ir.buffers import Buffer, Space
from onnxcc.compiler.ir.builder import Builder, Library
from onnxcc.compiler.ir.step_builder import StepBuilder
from onnxcc.compiler.ir.syntax import (
    INDEX,
    Expression,
    Function,
    Variable,
    call,
    expression,
    listed,
)
from onnxcc.compiler.kernels.addressing import Addressing, Rows, Tile
from onnxcc.compiler.kernels.kernel import padded, round_up, scratch
from onnxcc.compiler.kernels.microkernel_spec import Matrix, MicroKernelSpec, Results, bias_at
from onnxcc.compiler.kernels.problems import typical
from onnxcc.symbolic import Dim

_CHUNK = 16  # elements of a row in one vector: five triples and one left over
_TOGETHER = 4  # rows that are staged side by side
_DWARFED = 2**-7  # the size of the rest of a row, relative to an outlier


@dataclass(frozen=True)
class _Chunked(Addressing):
    """Staged rows lie as [chunk][row][lane]. Each row's first chunk is its header.

    Staging does too little to hide the time that rows take to arrive. So the micro-kernel
    prefetches the next block's from the address `coming`, unless that is zero.
    """

    parameters = ((INDEX, "chunk_stride"), ("uintptr_t", "coming"), ("uintptr_t", "coming_stride"))


@dataclass(frozen=True)
class _StagedRows(Rows):
    source: Rows

    def arguments(self, out: StepBuilder, first: Dim, last_panel: Dim = 0) -> list[Expression]:
        rows, coming = self.source, out.dim(0)
        if last_panel != 0 and rows.buffer.space is not Space.SCRATCH:
            place = out.raw_address(rows.buffer, rows.offset + (rows.count + first) * rows.stride)
            coming = out.dim(last_panel).ne(0).choose(place, 0)
        place = out.pointer(self.buffer, first * _CHUNK)
        return [place, out.dim(self.stride), coming, out.dim(4 * rows.stride)]


def _even(depth: Dim) -> Dim:
    """A row never ends with two terms of a triple."""
    return depth + symbolic.equal(depth % _CHUNK % 3, 2)


def _power_of_two(values: Array) -> Array:
    """The nearest, within limits that leave room for a square and a reciprocal."""
    exponents = np.frexp(values * np.float32(2**-0.5))[1]
    return np.asarray(np.exp2(np.where(values > 0, exponents, -126).clip(-126, 126)), FLOAT32)


def _chunk_stride(rows: int) -> int:
    return (round_up(rows, _TOGETHER) | 1) * _CHUNK


@dataclass(frozen=True)
class PairedSpec(MicroKernelSpec):
    balances = True

    @property
    def name(self) -> str:
        return "paired"

    @property
    def header(self) -> int:
        return 2

    @property
    def widths(self) -> tuple[int, ...]:
        return 2, 3

    def words(self, depth: int) -> int:
        return self.header + typical(_even(depth))

    def rows(self, vectors: int, tallest: int) -> int:
        """Two registers go to each vector of weights, two to the row, and two to the sums."""
        return min((self.target.isa.registers - 2 * vectors - 4) // vectors, 10)

    def cycles(self, rows: float, vectors: int, depth: int) -> float:
        sums = rows * vectors
        triple = max((1.08 + 0.02 * (vectors - 2)) * sums, 1.75 * (rows + vectors), 9)
        return triple * depth * 5.5 / _CHUNK + 1.5 * sums + 12

    def stages(self, depth: Dim) -> bool:
        return True

    def stage_cycles(self, depth: int) -> float:
        return 4.5 * -(-depth // _CHUNK) + 8

    @property
    def staged_addressing(self) -> Addressing:
        return _Chunked()

    def staging_area(self, rows: int, depth: int) -> dict[str, Buffer]:
        return scratch("staged", (1 + -(-depth // _CHUNK)) * _chunk_stride(rows))

    def stage(
        self, out: StepBuilder, rows: Rows, most: int, area: Buffer, balance: Expression
    ) -> Rows:
        sizes, target = map(out.dim, (rows.count, rows.depth)), out.base(area)
        arguments = (*sizes, *rows.arguments(out, 0), balance, target, out.dim(_chunk_stride(most)))
        out.call(out.library.function(_stage_rows), *arguments)
        depth = rows.depth if rows.depth % _CHUNK == 0 else _even(rows.depth)
        return _StagedRows(area, 0, rows.count, _chunk_stride(most), depth, rows)

    def pack(self, weights: Array, zero: int) -> Matrix:
        depth, columns = weights.shape
        words = np.zeros((self.words(depth), columns), FLOAT32)
        body = words[self.header : self.header + depth]
        peaks = np.maximum(weights.max(0), -weights.min(0))
        scales = _power_of_two(peaks)
        np.multiply(weights, 1 / scales, out=body)
        squares = np.square(body)
        means = squares.mean(0)
        balance = _power_of_two(np.sqrt(squares @ (1 / np.maximum(means, 1e-9)) / columns))
        balance = np.maximum(balance, np.float32(2**-50 if peaks.any() else 1))
        sizes = _power_of_two(np.sqrt(balance**-2 @ squares / depth))
        balance *= np.random.default_rng(0).choice(np.array([-1, 1], FLOAT32), depth)
        body *= (1 / balance)[:, None]
        body *= 1 / sizes
        steps = np.arange(depth - 1) % _CHUNK
        firsts = np.flatnonzero((steps % 3 == 0) & (steps < _CHUNK - 1))
        words[0] = -np.einsum("kn,kn->n", body[firsts], body[firsts + 1])
        words[1] = scales * sizes * (peaks > 0)
        balance *= weights.any(1)  # an input that no column reads must not count in a row's scale
        return Matrix(words.view(UINT32), padded(balance, 0, _CHUNK))

    def accumulate(self, out: Builder, tile: Tile, addressing: Addressing, dtype: DType) -> Results:
        height, width = tile.height, tile.vectors * _CHUNK
        (chunk_stride, coming, coming_stride), columns = tile.layout, range(0, width, _CHUNK)
        header = out.declare("const float *", "header", tile.left + tile.row * _CHUNK)
        starts = [call("vload", tile.panel + at) for at in columns]
        sums = [
            [out.declare("vf", "sum", s + header[r * _CHUNK]) for s in starts]
            for r in range(height)
        ]
        line = out.declare("const float *", "line", tile.panel + 2 * width)
        chunk = out.declare("const float *", "chunk", header + chunk_stride)
        pace = out.declare("uintptr_t", "pace", (tile.pace * _CHUNK + 4) / 5)
        later = out.declare(
            "uintptr_t", "later", coming + tile.row.cast("uintptr_t") * coming_stride
        )

        def weights(term: int) -> list[Variable]:
            loads = (call("vload", line + (term * width + at)) for at in columns)
            return [out.declare("vf", "w", call("vheld", load)) for load in loads]

        def element(row: int, term: int) -> Variable:
            return out.declare("vf", "x", call("vheld", call("vsplat", terms[row * _CHUNK + term])))

        def pair(row: int, firsts: Sequence[Variable], seconds: Sequence[Variable]) -> None:
            x, y = element(row, 0), element(row, 1)
            for total, first, second in zip(sums[row], firsts, seconds):
                out.assign(total, call("vpaired", total, y, first, x, second))

        def single(row: int, term: int, vectors: Sequence[Variable]) -> None:
            x = element(row, term)
            for total, weight in zip(sums[row], vectors):
                out.assign(total, call("vsingle", total, x, weight))

        def triple() -> None:
            """Mixed, pairs and singles keep all four units busier. Every row has its pair first."""
            spare = (height + 3) * tile.vectors + 5 <= self.target.isa.registers
            lag, both = min(2, height) if spare else height, (weights(0), weights(1))
            for row in range(lag):
                pair(row, *both)
            thirds = weights(2)
            for row in range(height):
                single(row, 2, thirds)
                if row + lag < height:
                    pair(row + lag, *both)
            out.call("prefetch", tile.ahead)
            with out.when(pace > self.target.core.line):
                for k in range(1, -(-3 * tile.vectors // 2)):
                    out.call("prefetch", tile.ahead + k * self.target.core.line)

        with out.range("k", 0, tile.depth, _CHUNK) as k:
            terms = out.declare("const float *", "terms", chunk)
            rest = out.declare(INDEX, "rest", call("min64", tile.depth - k, _CHUNK))
            with out.when(coming):
                for row in range(height):
                    out.call("prefetch", later + row * coming_stride)
                out.add(later, 4 * _CHUNK)
            with out.repeat_while(rest >= 3):
                triple()
                for variable, step in (
                    (rest, -3),
                    (terms, 3),
                    (line, 3 * width),
                    (tile.ahead, pace),
                ):
                    out.add(variable, step)
            with out.when(rest):
                last = weights(0)
                for row in range(height):
                    single(row, 0, last)
                out.add(line, width)
            out.add(chunk, chunk_stride)
        scales = [
            out.declare("vf", "scale", call("vload", tile.panel + (width + at))) for at in columns
        ]
        biases = [out.declare("vf", "shift", bias_at(tile.bias, at)) for at in columns]
        return lambda r, v: sums[r][v] * header[r * _CHUNK + 1] * scales[v] + biases[v]

    def repair(
        self,
        out: Builder,
        tile: Tile,
        height: Variable,
        store: Function,
        result: Callable[..., Expression],
    ) -> None:
        width, chunk_stride = tile.vectors * _CHUNK, tile.layout[0]
        with out.range("r", 0, height) as row:
            header = out.declare("const float *", "header", tile.left + (tile.row + row) * _CHUNK)
            with out.when(header[1] < 0), out.range("at", 0, width, _CHUNK) as at:
                terms = (tile.depth, header + chunk_stride, chunk_stride, tile.panel + at, width)
                sums = call(out.library.function(_plain_sums), *terms)
                out.call(store, result(row, at), sums + bias_at(tile.bias, at))


def _plain_sums(library: Library) -> Function:
    """A staged row that was not scaled, by one vector of a panel's columns."""
    out = Builder(library)
    (depth,), row = out.indices("depth"), out.parameter("const float *", "row")
    (chunk_stride,), panel = out.indices("chunk_stride"), out.parameter("const float *", "panel")
    (width,), sums = out.indices("width"), out.declare("vf", "sums", call("vsplat", 0))
    with out.range("k", 0, depth) as k:
        weights = call("vload", panel + (k + 2) * width) * call("vload", panel + width)
        out.add(sums, weights * row[k / _CHUNK * chunk_stride + k % _CHUNK])
    out.jump("return", sums)
    return out.function("paired_plain_sums", "vf")


def _across_four(out: Builder, vectors: Sequence[Expression], helper: str = "") -> Expression:
    """Lane k gets the sum of all the lanes of vector k % 4, or what a helper makes of them."""

    def fold(a: Expression, b: Expression, step: int) -> Expression:
        """Joins lanes `step` apart: those of `a` in half of the result, and `b` in the rest."""
        own = [lane + _CHUNK * bool(lane & step) for lane in range(_CHUNK)]
        one, other = (call("SHUFFLE", a, b, *(lane ^ flip for lane in own)) for flip in (0, step))
        return out.declare("vf", "fold", call(helper, one, other) if helper else one + other)

    a, b, c, d = (out.declare("vf", "x", vector) for vector in vectors)
    quarters = fold(fold(a, b, 1), fold(c, d, 1), 2)
    halves = fold(quarters, quarters, 4)
    return fold(halves, halves, 8)


def _stage_rows(library: Library) -> Function:
    """A row's header is where its sums start, and then its scale.

    Where the squares leave the range of floats, the scale comes from the magnitudes. A row that is
    too extreme even for that, is not finite or has an outlier is only copied, with a scale of -1.
    """
    out, lanes, zero = Builder(library), range(_CHUNK), call("vsplat", 0)
    rows, depth = out.indices("rows", "depth")
    left, (row_stride,) = out.parameter("const float *", "left"), out.indices("row_stride")
    balance, staged = out.parameter("const float *", "balance"), out.parameter("float *", "staged")
    (chunk_stride,) = out.indices("chunk_stride")
    firsts = listed("vi", *(-(lane % 3 == 0 and lane < _CHUNK - 1) for lane in lanes))
    share = out.declare("float", "share", expression(1.0) / depth.cast("float"))

    def zeros(name: str) -> list[Variable]:
        return [out.declare("vf", name, zero) for _ in range(_TOGETHER)]

    def add_neighbours(row: int, x: Expression) -> None:
        out.add(products[row], x * call("SHUFFLE", x, x, *((lane + 1) % _CHUNK for lane in lanes)))

    def paired_sums() -> Expression:
        return _across_four(out, [(each.cast("vi") & firsts).cast("vf") for each in products])

    def reciprocal() -> Expression:
        return (0x7F000000 - size.cast("vu")).cast("vf")

    def copy(load: Callable[[Expression], Expression]) -> None:
        factors = out.declare("vf", "factors", call("vload", balance + k))
        out.add(last, chunk_stride)
        for row, source in enumerate(sources):
            x = out.declare("vf", "x", load(source + k) * factors)
            out.call("vstore", last + row * _CHUNK, x)
            out.add(squares[row], x * x)
            add_neighbours(row, x)
        out.add(k, _CHUNK)

    def revisit(visit: Callable[[int, Expression], None]) -> None:
        chunk = out.declare("float *", "chunk", last)
        with out.repeat_while(chunk.ne(staged)):
            for row in range(_TOGETHER):
                visit(row, chunk + row * _CHUNK)
            out.assign(chunk, chunk - chunk_stride)

    def scaled(row: int, place: Expression) -> Expression:
        return out.declare("vf", "x", call("vload", place) * factor[row])

    with out.range("row", 0, rows, _TOGETHER) as first:
        numbers = (call("min64", first + row, rows - 1) for row in range(_TOGETHER))
        sources = [out.declare(left.kind, "a", left + number * row_stride) for number in numbers]
        squares, products = zeros("squares"), zeros("products")
        last, k = out.declare("float *", "last", staged), out.declare(INDEX, "k", 0)
        with out.repeat_while(k + _CHUNK <= depth):
            copy(lambda place: call("vload", place))
        with out.when(k < depth):
            copy(lambda place: call("vload_some", place, depth - k))
        total, peak = _across_four(out, squares), _across_four(out, squares, "vabove")
        mean = out.declare("vf", "mean", total * share)
        half_exponent = (mean.cast("vu") + 0x40000000) >> 24 << 23
        size = out.declare("vf", "size", half_exponent.cast("vf"))
        factor = out.declare("vf", "factor", reciprocal())
        start = out.declare("vf", "start", -paired_sums() * factor * factor)
        in_range = out.declare("vi", "in_range", (mean > 2.0**-80) & (mean < 2.0**100))
        usual = out.declare("vi", "usual", in_range & (peak < total * (1 - _DWARFED**2)))
        with out.when(call("vany", ~usual)):
            sizes = zeros("magnitudes")
            revisit(lambda row, place: out.add(sizes[row], call("vabs", call("vload", place))))
            total, peak = _across_four(out, sizes), _across_four(out, sizes, "vabove")
            mean = out.declare("vf", "mean", total * share)
            tests = (~in_range, mean > 2.0**-110, mean < 2.0**80, peak < total * (1 - _DWARFED))
            tame = out.declare("vi", "tame", usual | reduce(operator.and_, tests))
            power = call(
                "vselect", tame, (mean.cast("vu") >> 23 << 23).cast("vf"), call("vsplat", 1)
            )
            out.assign(size, call("vselect", usual, size, power))
            out.assign(factor, reciprocal())
            mark = call("vselect", total.eq(0), zero, call("vsplat", -1))
            out.assign(size, call("vselect", tame, size, mark))
            for each in products:
                out.assign(each, zero)
            revisit(lambda row, place: add_neighbours(row, scaled(row, place)))
            out.assign(
                start, call("vselect", usual, start, call("vselect", tame, -paired_sums(), zero))
            )
        for row in range(_TOGETHER):
            header = call("SHUFFLE", start, size, *[row, _CHUNK + row] * (_CHUNK // 2))
            out.call("vstore", staged + row * _CHUNK, header)
        revisit(lambda row, place: out.call("vstore", place, scaled(row, place)))
        out.add(staged, _TOGETHER * _CHUNK)
    return out.function("paired_stage_rows")
