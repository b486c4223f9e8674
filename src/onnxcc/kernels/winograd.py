"""Convolution with fewer multiplications, on tiles of outputs.

A block of input tiles is transformed once. Each panel of filters then takes one matrix product for
every point of the transformed tile, and a transform back that ends in the epilogue.

A tile is done by the plain definition instead if its outputs are not finite, since the transforms
would spread one NaN over all of it and turn an infinity into NaN. So is a map that turns out to be
tiny, for which fetching the transformed weights would take longer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import accumulate

import numpy as np

from onnxcc import symbolic
from onnxcc.base.dtypes import FLOAT32, Array
from onnxcc.emit import Function, View
from onnxcc.kernels import microkernel, winograd_source
from onnxcc.kernels.interface import (
    Operand,
    Output,
    channels_last,
    labelled,
    padded,
    round_up,
    typical,
    weights_buffer,
)
from onnxcc.kernels.microkernel import NEAREST, Finish, Stream
from onnxcc.kernels.panels import Panel, Weights
from onnxcc.kernels.planar import Axis
from onnxcc.kernels.rows import Rows
from onnxcc.kernels.sharing import Block, blocks
from onnxcc.kernels.tiling import Tiling
from onnxcc.kernels.transforms import Algorithm
from onnxcc.loops import Index, Scalar, unflatten_index
from onnxcc.symbolic import Dim

_TINY = 12  # pixels


class Winograd:
    folds = True

    def __init__(self, tiling: Tiling) -> None:
        self._tiling, conv = tiling, tiling.conv
        size = f"{tiling.down.outputs}x{tiling.across.outputs}"
        self.name = labelled(f"winograd {size}", tiling.arithmetic.name)
        self.order, self.flops = channels_last(conv.result.rank), conv.flops
        ragged = conv.channels != tiling.pitch
        self.operands = [Operand(conv.form.input, self.order, overreads=ragged)]

    def emit(self, out: Function, views: Sequence[View], output: Output) -> None:
        _Emitter(self._tiling, out, views[0], output).emit()


def _transformed(tiling: Tiling, weights: Array) -> list[Array]:
    """Each point's matrix, from weights as [height, width, channels, filters]."""
    down, across = tiling.down, tiling.across
    weights = padded(weights, 2, tiling.channels)
    taps = weights.reshape(down.taps * across.taps, -1)

    def products(way: Algorithm, point: int) -> Array:
        return way.filter[point :: way.points]

    matrices = []
    for row in range(down.points):
        for column in range(across.points):
            factors = np.einsum("iy,jx->jiyx", products(down, row), products(across, column))
            matrix = factors.reshape(-1, len(taps)).astype(FLOAT32) @ taps
            matrices.append(matrix.reshape(-1, weights.shape[-1]))
    return matrices


def _within(start: Dim, size: Dim, step: int, most: int) -> list[Dim]:
    """The first of `most` places from `start` that lies in a size, and the one past the last."""
    return [symbolic.clamp(symbolic.ceil_div(edge - start, step), 0, most) for edge in (0, size)]


class _Emitter:
    """Each tile of a block has a row of scratch, with its products and then its sums."""

    def __init__(self, tiling: Tiling, out: Function, view: View, output: Output) -> None:
        self._tiling, self._out, self._view, self._output = tiling, out, view, output
        conv, panels, down, across = tiling.conv, tiling.panels, tiling.down, tiling.across
        # A dilated filter is a plain one on each of the interleaved lattices of the map.
        self._grid = (
            *(conv.batch, conv.y.dilation, conv.x.dilation),
            symbolic.ceil_div(conv.y.count, down.outputs * conv.y.dilation),
            symbolic.ceil_div(conv.x.count, across.outputs * conv.x.dilation),
        )
        pixels = conv.batch * conv.y.count * conv.x.count
        self._tiny = out.let(pixels <= _TINY, "tiny") if typical(pixels) > _TINY else 0
        self._weights = Weights(
            panels,
            output,
            conv.groups,
            tiling.depths,
            conv.weights,
            lambda weights: _transformed(tiling, weights),
        )
        self._plain = weights_buffer(
            conv.groups * down.taps * across.taps * conv.channels * panels.padded_columns,
            lambda: padded(output.scaled(conv.weights()), -1, panels.lanes),
        )
        self._columns = min(tiling.together * panels.width, panels.padded_columns)
        sums = tiling.points * self._columns
        self._products_at = sums
        if self._columns == panels.padded_columns:  # a point's sums can replace its products
            ends = accumulate(depth // tiling.channels * tiling.pitch for depth in tiling.depths)
            self._products_at = max(0, *(k * self._columns - end for k, end in enumerate(ends, 1)))
        # An odd number of cache lines spreads the rows over all the sets of a cache.
        self._pitch = round_up(self._products_at + tiling.products * tiling.pitch, 16) | 16
        self._rows = out.scratch("rows", tiling.most * self._pitch)
        self._tile = out.scratch("tile", down.outputs * across.outputs * panels.width)

    def _shared(self, kind: str, source: Callable[..., str], *options: int) -> str:
        down, across = self._tiling.down, self._tiling.across
        name = "_".join(["winograd", kind, down.name, across.name, *(f"{n:d}" for n in options)])
        lanes = self._out.target.lanes
        return self._out.share(name, lambda: source(name, down, across, lanes, *options))

    def emit(self) -> None:
        tiling, out, panels = self._tiling, self._out, self._tiling.panels
        tiles, masked = symbolic.product(self._grid), tiling.channels != tiling.conv.channels
        forth = self._shared("in", winograd_source.input_source, masked)
        with blocks(out, [tiling.conv.groups], tiles, panels, tiling.most, tiling.cycles) as block:
            (group,) = block.outer
            with self._unless_tiny(), out.count(block.count, "t") as t:
                place = out.pointer(self._rows, t * self._pitch + self._products_at)
                tile = self._input(group, self._corner(block.first + t))
                out.line(f"{forth}({tile}, {place}, {tiling.pitch});")
            with out.pieces(block.run, tiling.together) as (done, run):
                part = replace(block, position=block.position + done, run=run)
                with self._unless_tiny():
                    self._multiply(part)
                with out.count(block.count, "t") as t:
                    corner = self._corner(block.first + t)
                    for p, panel in part.each_panel(out, panels):
                        self._finish(group, corner, panel, t * self._pitch + p * panels.width)

    def _unless_tiny(self) -> AbstractContextManager[None]:
        return (
            self._out.block(f"if (!{self._out.dim(self._tiny)})")
            if self._tiny != 0
            else nullcontext()
        )

    def _corner(self, number: Dim) -> Index:
        """The image, row and column of a tile's first output."""
        tiling, out, conv = self._tiling, self._out, self._tiling.conv
        image, phase_y, phase_x, row, column = map(out.let, unflatten_index(number, self._grid))
        y = out.let(row * tiling.down.outputs * conv.y.dilation + phase_y, "y")
        return image, y, out.let(column * tiling.across.outputs * conv.x.dilation + phase_x, "x")

    def _input(self, group: Dim, corner: Index) -> str:
        """The arguments that tell a function of `winograd_source` where a tile is."""
        tiling, view, conv = self._tiling, self._view, self._tiling.conv
        y, x, strides = conv.y.source(corner[1]), conv.x.source(corner[2]), conv.strides(view)
        arguments = (
            view.address(conv.index(corner[0], group * conv.channels, y, x)),
            strides.y * conv.y.dilation,
            strides.x * conv.x.dilation,
            *_within(y, conv.y.size, conv.y.dilation, tiling.down.inputs),
            *_within(x, conv.x.size, conv.x.dilation, tiling.across.inputs),
            conv.channels,
        )
        return ", ".join([self._out.base(view.buffer), *map(self._out.dim, arguments)])

    def _multiply(self, block: Block) -> None:
        """Every point's matrix product."""
        tiling, out, weights, panels = self._tiling, self._out, self._weights, self._tiling.panels
        down, across, arithmetic = tiling.down, tiling.across, tiling.arithmetic
        pace, (group,) = panels.pace(out, block.count), block.outer
        with out.count(down.points, "row") as row, out.count(across.points, "column") as column:
            point, twins = row * across.points + column, out.let(1 + (row < down.doubled))
            depth = tiling.channels * out.let(twins * (1 + (column < across.doubled)))
            product = out.let(
                (row + symbolic.minimum(row, down.doubled)) * across.products
                + (column + symbolic.minimum(column, across.doubled)) * twins
            )
            offset = self._products_at + product * tiling.pitch
            rows = Rows(self._rows, offset, block.count, tiling.most, self._pitch, depth)
            if arithmetic.stages(depth):
                source, rows = rows, arithmetic.staged(out, rows)
                balance = weights.balance(out, group, product * tiling.pitch)
                arithmetic.stage(out, source, rows, balance)
            each = arithmetic.words(tiling.channels) - arithmetic.header
            lines = out.let(product * each + point * arithmetic.header)
            for p, panel in block.each_panel(out, panels):
                at = weights.panel(out, group, panel.start, lines * panel.vectors * panels.lanes)
                ahead = self._ahead(block, p, lines, depth + arithmetic.header)
                sums = out.pointer(self._rows, point * self._columns + p * panels.width)
                microkernel.multiply(
                    out,
                    arithmetic,
                    rows,
                    (0, block.count),
                    panel.vectors,
                    Stream(at, "NULL", ahead, pace),
                    Finish.plain(FLOAT32),
                    (sums, self._pitch),
                )

    def _ahead(self, block: Block, place: Dim, lines: Dim, length: Dim) -> str:
        """The weights to fetch: the run's next panel, or after the last the first's next point."""
        out, panels = self._out, self._tiling.panels
        last = symbolic.equal(place + 1, block.run)
        start = out.let((block.position + (1 - last) * (place + 1)) * panels.width)
        width = out.let(symbolic.minimum(panels.padded_columns - start, panels.width))
        distance = symbolic.maximum(length * width, NEAREST // 4)
        first = self._weights.panel(out, block.outer[0], start)
        return (
            f"(uintptr_t)({first}) + (uintptr_t)({out.dim(4 * (lines * width + last * distance))})"
        )

    def _finish(self, group: Dim, corner: Index, panel: Panel, sums: Dim) -> None:
        tiling, out, conv, tile = self._tiling, self._out, self._tiling.conv, self._tile
        (image, y, x), filters = corner, tiling.panels.padded_columns
        width, bias = panel.vectors * out.target.lanes, self._weights.bias(out, group, panel.start)

        def valid(at: Dim, axis: Axis, size: int) -> Dim:
            whole = axis.count % (size * axis.dilation) == 0
            return size if whole else out.let(_within(at, axis.count, axis.dilation, size)[1])

        def place(i: Index) -> Index:
            channel = group * conv.filters + panel.start + i[2]
            return conv.index(
                image, channel, y + i[0] * conv.y.dilation, x + i[1] * conv.x.dilation
            )

        def element(i: Index) -> tuple[Scalar, Index]:
            return tile[(i[0] * tiling.across.outputs + i[1]) * width + i[2]], place(i)

        extents = (
            valid(y, conv.y, tiling.down.outputs),
            valid(x, conv.x, tiling.across.outputs),
            panel.columns,
        )
        back = self._shared("out", winograd_source.output_source)
        plain = self._shared("plain", winograd_source.plain_source, panel.vectors)
        step = typical(*self._plain.shape) // conv.groups
        weights = out.pointer(self._plain, group * step + panel.start)
        rest, sizes = f"{bias}, {tile.name}", ", ".join(map(out.dim, extents[:2]))
        failed = f"!{back}({out.pointer(self._rows, sums)}, {self._columns}, {width}, {rest})"
        with out.block(f"if ({f'{out.dim(self._tiny)} || ' * (self._tiny != 0)}{failed})"):
            out.line(
                f"{plain}({self._input(group, corner)}, {sizes}, {weights}, {filters}, {rest});"
            )
        self._output.finish(out, extents, element)
