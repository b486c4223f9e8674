"""Multiplies a block of rows by one panel and finishes the sums: the core of the GEMM kernels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnxcc import symbolic
from onnxcc.dtypes import FLOAT32
from onnxcc.emit import Buffer, Function
from onnxcc.emit.vectors import is_native
from onnxcc.kernels.gemm import Activation, Depth, Panel, Panels, micro_kernel, tile_rows
from onnxcc.kernels.interface import Output, round_up, typical
from onnxcc.loops import Index
from onnxcc.loops.rewrite import cost, nodes
from onnxcc.loops.scalar import Counter
from onnxcc.symbolic import Dim
from onnxcc.target import Target

_IN_REGISTERS = 6  # the most operations of an epilogue that is compiled into the micro-kernel


def block_rows(target: Target, panels: Panels, rows: Dim, depth: Dim) -> int:
    """How many rows to take through all the panels before moving on."""
    every = max(symbolic.bounds(rows)[1], 1)  # scratch for more than these would lie idle
    if target.bare:
        return int(min(panels.rows, every))  # memory is scarce, and there is little cache to use
    row_bytes = 4 * typical(depth)
    small = row_bytes * panels.padded_columns <= target.l2 // 4
    most = (target.l1 // 2 if small else target.l2 * 2 // 5) // row_bytes
    most = max(min(most, target.l1 // (8 * panels.width)), 4 * panels.rows)
    blocks = -(-typical(rows) // most)
    balanced = -(-typical(rows) // blocks) if isinstance(rows, int) or blocks > 1 else most
    return int(min(round_up(balanced, panels.rows), every))


@dataclass
class Rows:
    """Rows of the left operand: a pointer, their number (at most `most`), and their stride."""

    pointer: str
    count: Dim
    most: int
    stride: Dim
    depth: Dim
    layout: Depth | None = None


class Multiplier:
    def __init__(self, out: Function, panels: Panels, output: Output, most_rows: int) -> None:
        self._out, self._panels, self._output, self._most = out, panels, output, most_rows
        self._tile: Buffer | None = None

    def multiply(
        self, rows: Rows, panel: Panel, weights: str, bias: str, index: Callable[[Dim, Dim], Index]
    ) -> None:
        """`index` gives the output index of a row of the block and a column of the panel."""
        out, width = self._out, panel.vectors * self._out.target.lanes

        def call(activation: Activation | None, target: str, stride: Dim) -> None:
            name = micro_kernel(out, panel.vectors, activation, rows.layout)
            sizes = f"{out.dim(rows.count)}, {out.dim(rows.depth)}"
            left = f"{rows.pointer}, {out.dim(rows.stride)}, 0"
            out.line(
                f"{name}(1, {sizes}, {left}, {weights}, {bias}, {target}, {out.dim(stride)}, 0);"
            )

        if (
            panel.columns == width
            and not rows.layout
            and (direct := self._direct(rows, width, index))
        ):
            call(*direct)
            return
        if self._tile is None:
            self._tile = out.scratch("tile", self._tile_size(whole_tiles=bool(rows.layout)))
        tile = self._tile
        call(None, tile.name, width)
        self._output.finish(
            out, (rows.count, panel.columns), lambda i: (tile[i[0] * width + i[1]], index(*i))
        )

    def _tile_size(self, whole_tiles: bool) -> int:
        target = self._panels.target
        return target.lanes * max(
            vectors * round_up(self._most, tile_rows(target, vectors) if whole_tiles else 1)
            for vectors in range(1, self._panels.vectors + 1)
        )

    def _direct(
        self, rows: Rows, width: int, index: Callable[[Dim, Dim], Index]
    ) -> tuple[Activation | None, str, Dim] | None:
        """How to let the micro-kernel store the results itself, if the epilogue is that simple."""
        source, lane = Activation.trial()
        row, column = Counter(rows.most), Counter(width)
        buffer, address, value = self._output.epilogue(
            source[lane.expr], index(row.expr, column.expr)
        )
        parts = list(nodes(value))
        plain = value.leaves == {lane} and cost(value) <= _IN_REGISTERS and buffer.dtype == FLOAT32
        if not plain or not all(
            n.op == "const" or (lane in n.leaves and is_native(n, lane)) for n in parts
        ):
            return None
        across = symbolic.split_linear(address, column)
        down = across and symbolic.split_linear(across[1], row)
        if not across or not down or across[0] != 1:
            return None
        activation = Activation(source, lane, value) if len(parts) > 1 else None
        return activation, self._out.pointer(buffer, down[1], write=True), down[0]
