"""Multiplies a block of rows by one panel and finishes the sums: the core of the GEMM kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from onnxcc import symbolic
from onnxcc.emit import Buffer, Function
from onnxcc.emit.vectors import is_native, vector_type
from onnxcc.kernels import microkernel
from onnxcc.kernels.interface import Output, round_up, typical
from onnxcc.kernels.microkernel import NEAREST, Finish, Stream
from onnxcc.kernels.panels import Panel, Panels
from onnxcc.kernels.rows import Rows
from onnxcc.kernels.sharing import Block
from onnxcc.kernels.transposing import transpose
from onnxcc.loops import Index, Scalar
from onnxcc.loops.rewrite import cost, nodes
from onnxcc.loops.scalar import Counter
from onnxcc.symbolic import Dim

_IN_REGISTERS = 9  # the most operations of an epilogue that is compiled into the micro-kernel
_PIECE = 60  # vectors of sums that are finished together
_MOST_ROWS = 200

Place = Callable[[Dim, Dim], Index]  # the output index of a row of a block and a column of a panel


def block_rows(panels: Panels, rows: Dim, depth: Dim, grain: int = 0, fresh: int = 0) -> int:
    """How many rows to take through all the panels before moving on.

    Where rows overlap, `fresh` is how many elements each adds to those of its neighbours.
    """
    target = panels.arithmetic.target
    every = max(symbolic.bounds(rows)[1], 1)  # scratch for more than these would lie idle
    if target.bare:
        return int(min(panels.rows, every))  # memory is scarce, and there is little cache to use
    arithmetic = panels.arithmetic
    small = typical(depth) * arithmetic.right.itemsize * panels.padded_columns <= target.l2 // 4
    room = target.l1 // 3 if small and not arithmetic.balances else target.l2 // 5
    most = room // (arithmetic.left.itemsize * (fresh or typical(depth)))
    most = max(min(most, _MOST_ROWS), 4 * panels.rows)
    return int(min(round_up(most, grain or panels.rows), every))


class Multiplier:
    """With `transposed`, it is rows and not columns that lie side by side in the output."""

    def __init__(
        self, out: Function, panels: Panels, output: Output, rows: Rows, transposed: bool = False
    ) -> None:
        self._out, self._panels, self._output, self._rows = out, panels, output, rows
        self._transposed = transposed
        self._tiles: dict[str, Buffer] = {}
        few = panels.rows * -(-_PIECE // (panels.rows * panels.vectors))
        if transposed:
            few = round_up(3 * panels.rows, panels.lanes)
        self._piece = min(few, rows.most)  # whose results can drain while the next is multiplied

    def panels(self, block: Block, balance: str) -> Iterator[Panel]:
        """Bring the rows into the form that the arithmetic takes, then yield for each panel."""
        out, arithmetic, source = self._out, self._panels.arithmetic, self._rows
        if arithmetic.stages(source.depth) and not source.converted:
            self._rows = arithmetic.staged(out, source)
            arithmetic.stage(out, source, self._rows, balance)
        rows = self._rows
        for place, panel in block.each_panel(out, self._panels):
            self._rows = rows.followed(out.dim(symbolic.equal(place + 1, block.run)))
            yield panel

    def multiply(self, panel: Panel, weights: str, bias: str, words: Dim, place: Place) -> None:
        """The panel has `words` lines. What follows it in memory is fetched meanwhile."""
        out, panels, rows = self._out, self._panels, self._rows
        width, pace = panel.vectors * panels.lanes, panels.pace(out, rows.count)
        distance = out.dim(symbolic.maximum(4 * width * words, NEAREST))
        stream = Stream(weights, bias, f"(uintptr_t)({weights}) + (uintptr_t)({distance})", pace)

        def call(span: tuple[Dim, Dim], finish: Finish, result: tuple[str, Dim]) -> None:
            share = out.dim(span[0] // panels.rows * words)
            part = replace(stream, ahead=f"{stream.ahead} + (uintptr_t)(({share}) * {pace})")
            microkernel.multiply(
                out, panels.arithmetic, rows, span, panel.vectors, part, finish, result
            )

        whole = panel.columns == width and not rows.whole_tiles
        if whole and (direct := self._direct(width, place)):
            call((0, rows.count), *direct)
            return
        tile = self._tile("tile")
        with out.pieces(rows.count, self._piece) as (first, count):
            extents = (count, panel.columns)
            rows.fetch_next(first, count)
            self._output.anticipate(out, extents, lambda i: place(first + i[0], i[1]))
            call((first, count), Finish.plain(tile.dtype), (tile.name, width))
            sums, strides = tile, (width, 1)
            if self._transposed:
                sums, strides = self._tile("turned"), (1, round_up(self._piece, panels.lanes))
                transpose(out, extents, (tile, width), (sums, strides[1]))

            def element(i: Index) -> tuple[Scalar, Index]:
                return sums[i[0] * strides[0] + i[1] * strides[1]], place(first + i[0], i[1])

            self._output.finish(out, extents, element)

    def _tile(self, name: str) -> Buffer:
        if name not in self._tiles:
            panels, rows = self._panels, self._rows

            def height(vectors: int) -> int:
                whole = panels.arithmetic.rows(vectors, rows.highest) if rows.whole_tiles else 1
                return round_up(self._piece, panels.lanes if self._transposed else whole)

            size = panels.lanes * max(n * height(n) for n in range(1, panels.vectors + 1))
            self._tiles[name] = self._out.scratch(name, size, self._output.dtype)
        return self._tiles[name]

    def _direct(self, width: int, place: Place) -> tuple[Finish, tuple[str, Dim]] | None:
        """How to let the micro-kernel store the results itself, if the epilogue is that simple."""
        trial = Finish.plain(self._output.dtype)
        lane, row, column = trial.lane, Counter(self._rows.most), Counter(width)
        buffer, address, value = self._output.epilogue(trial.sums, place(row.expr, column.expr))
        if value.leaves != {lane} or cost(value) > _IN_REGISTERS or not vector_type(buffer.dtype):
            return None
        if not all(
            node.op == "const" or (lane in node.leaves and is_native(node, lane))
            for node in nodes(value)
        ):
            return None
        across = symbolic.split_linear(address, column)
        down = across and symbolic.split_linear(across[1], row)
        if not across or not down or across[0] != 1:
            return None
        result = self._out.pointer(buffer, down[1], write=True), down[0]
        return replace(trial, value=value), result
