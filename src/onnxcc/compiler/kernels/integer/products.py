"""Multiplies rows of bytes by packed weights, in each of the layouts of a `ProductTile`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxcc.base.dtypes import INT8, UINT8, Array, DType
from onnxcc.compiler.ir.builder import Builder, Library
from onnxcc.compiler.ir.syntax import (
    OFFSET,
    Expression,
    Function,
    Operand,
    call,
    expression,
    pointer_type,
)
from onnxcc.compiler.kernels.integer.bands import copy, signed
from onnxcc.compiler.kernels.integer.scaling import Finisher, Scaling
from onnxcc.compiler.kernels.kernel import padded
from onnxcc.targets.integer_units import ProductTile

type Totals = Sequence[Sequence[Expression]]  # by row and column; unsigned, so that they may wrap


def _unsigned(value: Expression) -> Expression:
    return value.cast("uint32_t")


@dataclass(frozen=True)
class Layout(ABC):
    """How a tile's operands lie in memory, and the C that stages and multiplies them."""

    tile: ProductTile

    @staticmethod
    def of(tile: ProductTile) -> Layout:
        if tile.layout == "bytes":
            return _Bytes(tile)
        return _Halfwords(tile) if tile.layout == "halfwords" else _Pairs(tile)

    @property
    def kind(self) -> str:
        """The C type of what is staged."""
        return "uint32_t"

    @property
    def step_bytes(self) -> int:
        """Of the staged rows, for one step."""
        return 2 * self.tile.rows * self.tile.depth

    def takes(self, weights: Array) -> bool:
        """Whether it is exact for some int8 weights of [depth, columns]."""
        return True

    def pack(self, weights: Array) -> Array:
        """From [depth, columns] to [panel, step, what a step reads]."""
        depth, columns = self.tile.depth, self.tile.columns
        whole = padded(padded(weights, 0, depth), 1, columns)
        steps = whole.reshape(-1, depth, whole.shape[1] // columns, columns)
        return self._ordered(steps.transpose(2, 0, 3, 1)).astype(INT8)

    def _ordered(self, steps: Array) -> Array:
        """Given as [panel, step, column, term]."""
        return steps

    @abstractmethod
    def stage(
        self, out: Builder, staged: Expression, row: Expression, source: Expression,
        depth: Expression, dtype: DType,
    ) -> None:  # fmt: skip
        """Put `depth` bytes in the place of one of the tile's rows, and read no more than those."""

    @abstractmethod
    def step(
        self, out: Builder, totals: Totals, rows: Expression, weights: Expression, dtype: DType
    ) -> None:
        """Add the terms of one step. `dtype` is that of a row that is read in place."""

    def results(self, totals: Totals) -> Totals:
        return totals


class _Bytes(Layout):
    @property
    def kind(self) -> str:
        return "int8_t"

    @property
    def step_bytes(self) -> int:
        return self.tile.rows * self.tile.depth

    def stage(
        self, out: Builder, staged: Expression, row: Expression, source: Expression,
        depth: Expression, dtype: DType,
    ) -> None:  # fmt: skip
        function = out.library.function(copy, dtype, self.step_bytes)
        out.call(function, staged + row * self.tile.depth, source, depth)

    def step(
        self, out: Builder, totals: Totals, rows: Expression, weights: Expression, dtype: DType
    ) -> None:
        depth = self.tile.depth

        def term(k: Operand) -> None:
            for row, sums in enumerate(totals):
                x = out.declare("int32_t", "x", signed(rows[k + row * depth], dtype))
                for column, total in enumerate(sums):
                    out.add(total, _unsigned(x * weights[k + column * depth]))

        if depth <= 4:
            for k in range(depth):
                term(k)
        else:
            with out.range("k", 0, depth, kind=OFFSET) as counter:
                term(counter)


class _InWords(Layout):
    """Staged as 32-bit words, from `_unit` bytes of a row at a time."""

    _unit: int

    @abstractmethod
    def _stage_unit(
        self, out: Builder, to: Expression, at: Expression, dtype: DType, odd: bool
    ) -> None: ...

    def _stage_row(
        self, out: Builder, start: Expression, source: Expression, depth: Expression,
        dtype: DType, odd: bool = False,
    ) -> None:  # fmt: skip
        unit, to = self._unit, out.declare("uint32_t *", "to", start)
        whole = out.declare(OFFSET, "whole", depth & -unit)
        with out.range("k", 0, whole, unit, kind=OFFSET) as k:
            self._stage_unit(out, to, source + k, dtype, odd)
            out.add(to, unit * self.tile.rows // 2)
        with out.when(whole < depth):
            rest = out.array(f"{dtype}_t", "rest", unit)
            for j in range(unit):
                out.assign(rest[j], (whole + j < depth).choose(source[whole + j], 0))
            self._stage_unit(out, to, rest, dtype, odd)


class _Halfwords(_InWords):
    """Of four terms, one word has the first and third, and the next word the second and fourth.

    That is how SXTB16 widens bytes. A word of weights has two such terms of two columns.
    """

    _unit = 4

    def takes(self, weights: Array) -> bool:
        high = weights[:, 1::2]
        fits = high.min(initial=0) > -128 and 128 * np.abs(high).sum(0).max(initial=0) < 2**23
        return bool(fits) or not self.tile.overlaid

    def _ordered(self, steps: Array) -> Array:
        # The axes are the pair of columns, the column, four terms, the half, and the word.
        parts = steps.reshape(*steps.shape[:2], -1, 2, self.tile.depth // 4, 2, 2).copy()
        if self.tile.overlaid:
            parts[:, :, :, 1] -= parts[:, :, :, 0] < 0  # the low byte's borrow
        return parts.transpose(0, 1, 4, 6, 2, 5, 3)

    def stage(
        self, out: Builder, staged: Expression, row: Expression, source: Expression,
        depth: Expression, dtype: DType,
    ) -> None:  # fmt: skip
        self._stage_row(out, staged + row, source, depth, dtype)

    def _stage_unit(
        self, out: Builder, to: Expression, at: Expression, dtype: DType, odd: bool
    ) -> None:
        word = out.declare("uint32_t", "word", call(f"signed_word_{dtype}", at))
        out.assign(to[0], call("even_bytes", word))
        out.assign(to[self.tile.rows], call("odd_bytes", word))

    def step(
        self, out: Builder, totals: Totals, rows: Expression, weights: Expression, dtype: DType
    ) -> None:
        tile = self.tile
        with out.range("k", 0, tile.depth, kind=OFFSET) as k:
            word = out.declare(OFFSET, "word", k / 4 * 2 + k % 2)
            half = out.declare(OFFSET, "half", k / 2 % 2)
            at = out.declare(OFFSET, "at", word * (2 * tile.columns) + half * 2)
            for row, sums in enumerate(totals):
                halfword = (rows[word * tile.rows + row] >> (half * 16)).cast("int16_t")
                x = out.declare(
                    "int32_t", "x", halfword if tile.rows > 1 else signed(rows[k], dtype)
                )
                for column, total in enumerate(sums):
                    place = at + (column // 2 * 4 + column % 2)
                    weight = weights[place]
                    if tile.overlaid and column % 2:
                        weight += (weights[place - 1] < 0).cast("int32_t")
                    out.add(total, _unsigned(x * weight))


class _Pairs(_InWords):
    """A word is `a + 65536 * b` for the terms of two rows, and two products of those fit in it.

    One total adds up whole words, and the other their rounded top halves, which is the sum for `b`.
    """

    _unit = 2

    def takes(self, weights: Array) -> bool:
        return not ((weights[:-1:2] == -128) & (weights[1::2] == -128)).any()

    def stage(
        self, out: Builder, staged: Expression, row: Expression, source: Expression,
        depth: Expression, dtype: DType,
    ) -> None:  # fmt: skip
        with out.when((row & 1).eq(0)):
            self._stage_row(out, staged + row, source, depth, dtype)
        with out.otherwise():
            self._stage_row(out, staged + (row - 1), source, depth, dtype, odd=True)

    def _stage_unit(
        self, out: Builder, to: Expression, at: Expression, dtype: DType, odd: bool
    ) -> None:
        for k in range(2):
            value = _unsigned(signed(at[k], dtype))
            out.assign(to[k], to[k] + (value << 16) if odd else value)

    def step(
        self, out: Builder, totals: Totals, rows: Expression, weights: Expression, dtype: DType
    ) -> None:
        tile = self.tile
        for k in range(0, tile.depth, 2):
            for column in range(tile.columns):
                at = column * tile.depth + k
                a, b = (out.declare("uint32_t", "w", _unsigned(weights[at + j])) for j in range(2))
                for row in range(0, len(totals), 2):
                    at = k // 2 * tile.rows + row
                    both = out.declare("uint32_t", "both", rows[at] * a + rows[at + 1] * b)
                    out.add(totals[row][column], both)
                    top = (both + 0x8000).cast("int32_t") >> 16
                    out.add(totals[row + 1][column], _unsigned(top))

    def results(self, totals: Totals) -> Totals:
        return [
            row
            for wholes, tops in zip(totals[::2], totals[1::2])
            for row in ([whole - (top << 16) for whole, top in zip(wholes, tops)], tops)
        ]


def _multiply(library: Library, tile: ProductTile, height: int, dtype: DType) -> Function:
    """The sums of some rows by each of at least one panel of weights, over at least one step."""
    out, layout = Builder(library), Layout.of(tile)
    kind = pointer_type(dtype) if tile.rows == 1 else f"const {layout.kind} *"
    rows, weights = out.parameter(kind, "rows"), out.parameter("const int8_t *", "weights")
    sums, (steps, panels) = out.parameter("int32_t *", "sums"), out.offsets("steps", "panels")
    in_words = tile.rows > 1 and layout.kind == "uint32_t"
    w = out.declare(weights.kind, "w", weights)
    with out.range("panel", 0, panels, kind=OFFSET) as panel:
        x = out.declare(kind, "x", rows)
        totals = [
            [out.declare("uint32_t", "total", 0) for _ in range(tile.columns)]
            for _ in range(height)
        ]
        with out.range("step", 0, steps, kind=OFFSET):
            layout.step(out, totals, x, w, dtype)
            out.add(x, tile.rows * tile.depth // (2 if in_words else 1))
            out.add(w, tile.columns * tile.depth)
        for row, results in enumerate(layout.results(totals)):
            for column, result in enumerate(results):
                place = panel * tile.columns + (row * tile.pitch + column)
                out.assign(sums[place], result.cast("int32_t"))
    function = out.function(f"multiply_{tile.layout}_{height}x{tile.columns}")
    function.intrinsic = tile.assembly(tile, height, dtype == UINT8) if tile.assembly else None
    return function


def matmul(library: Library, tile: ProductTile, dtype: DType, scaling: Scaling) -> Function:
    """Multiplies some rows, `stride` apart, by some columns, and finishes them into `target`.

    The weights start at the first of those columns, which is the channel `first` in the table.
    A tile of one row reads whole steps in place. Any other needs room in `staged` and `sums`.
    """
    out, layout, in_place = Builder(library), Layout.of(tile), tile.rows == 1
    target, (pitch,) = (
        out.parameter(pointer_type(scaling.dtype, True), "target"),
        out.offsets("pitch"),
    )
    source = out.parameter(pointer_type(dtype), "source")
    stride, rows, depth = out.offsets("stride", "rows", "depth")
    weights = out.parameter("const int8_t *", "weights")
    finisher = Finisher(out, scaling, out.parameter("const int32_t *", "table"))
    first, columns = out.offsets("first", "columns")
    if in_place:
        staged, sums = source, out.array("int32_t", "sums", tile.pitch)
    else:
        room, sums = out.parameter("void *", "room"), out.parameter("int32_t *", "sums")
        staged = out.declare(f"{layout.kind} *", "staged", room)

    def ceiling(name: str, count: Expression, divisor: int) -> Expression:
        return out.declare(
            OFFSET, name, ((count + (divisor - 1)).cast("size_t") / divisor).cast(OFFSET)
        )

    def at_most(name: str, count: Expression, most: int) -> Expression:
        return out.declare(OFFSET, name, (count < most).choose(count, most))

    steps = ceiling("steps", depth, tile.depth)
    with out.range("top", 0, rows, tile.rows, kind=OFFSET) as top:
        height = expression(1) if in_place else at_most("height", rows - top, tile.rows)
        if not in_place:
            with out.range("row", 0, height, kind=OFFSET) as row:
                layout.stage(out, staged, row, source + (top + row) * stride, depth, dtype)
        with out.range("left", 0, columns, tile.pitch, kind=OFFSET) as left:
            width = at_most("width", columns - left, tile.pitch)
            operands = (
                source + top * stride if in_place else staged,
                weights + left * steps * tile.depth,
                *(sums, steps, ceiling("panels", width, tile.columns)),
            )

            def choose(tallest: int, *others: int) -> None:
                function = library.function(_multiply, tile, tallest, dtype if in_place else INT8)
                if not others:
                    out.call(function, *operands)
                    return
                with out.when(height > others[0]):
                    out.call(function, *operands)
                with out.otherwise():
                    choose(*others)

            choose(*tile.heights)
            with out.range("row", 0, height, kind=OFFSET) as row:
                place = target + ((top + row) * pitch + left)
                finisher.row(place, sums + row * tile.pitch, first + left, width)
    return out.function(f"matmul_{dtype}_to_{scaling.dtype}_{tile.rows}x{tile.columns}")
