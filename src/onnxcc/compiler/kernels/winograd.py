"""Winograd convolution: fewer multiplications, on tiles of outputs.

A block of input tiles is transformed once. Each panel of filters then takes one GEMM for every
point of the transformed tile, and an output transform that ends in the epilogue.

The transforms spread rounding errors, and any NaN, over a whole tile. So a pixel that those would
drown is computed again by the plain definition. So is a map that turns out to be tiny, for which
fetching the transformed weights would take longer.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, product

import numpy as np

from onnxcc import symbolic
from onnxcc.base.dtypes import FLOAT32, Array
from onnxcc.compiler.ir.buffers import View
from onnxcc.compiler.ir.step_builder import StepBuilder
from onnxcc.compiler.ir.syntax import NULL, Expression, call, name
from onnxcc.compiler.kernels import winograd_transforms as transforms
from onnxcc.compiler.kernels.addressing import Addressing, Rows
from onnxcc.compiler.kernels.bandwidth import over_sizes
from onnxcc.compiler.kernels.kernel import (
    Epilogue,
    Kernel,
    Operand,
    Workspace,
    padded,
    round_up,
    scratch,
)
from onnxcc.compiler.kernels.microkernel import PREFETCH_DISTANCE, RegisterEpilogue, gemm
from onnxcc.compiler.kernels.microkernel_spec import MicroKernelSpec
from onnxcc.compiler.kernels.packing import PackedWeights, Panel, Panels
from onnxcc.compiler.kernels.partitioning import Block, blocks
from onnxcc.compiler.kernels.problems import Conv2d, typical
from onnxcc.compiler.kernels.winograd_matrices import Algorithm
from onnxcc.compiler.kernels.winograd_tiling import Tiling, noise
from onnxcc.loops import Index, Scalar, Window, unflatten_index
from onnxcc.symbolic import Dim

_TINY = 12  # pixels
_WORTH_IT = 0.9  # the weights grow, so it has to beat direct convolution by this much
_PRICE_OF_SCRATCH = 1.03  # one that takes most of the cache evicts the maps, and grows the arena
_PRICE_OF_NOISE = 4e-6  # errors add up over layers, so a noisier tile has to be that much quicker


@dataclass(frozen=True)
class Winograd(Kernel):
    problem: Conv2d
    panels: Panels
    down: Algorithm
    across: Algorithm

    @cached_property
    def tiling(self) -> Tiling:
        return Tiling(self.problem, self.panels, self.down, self.across)

    @property
    def name(self) -> str:
        return self.panels.spec.labelled(f"winograd {self.down.outputs}x{self.across.outputs}")

    @property
    def tile(self) -> str:
        return self.panels.tile

    @property
    def cycles(self) -> float:
        return self.tiling.cycles(1)

    @cached_property
    def cost(self) -> float:
        price = 1 + _PRICE_OF_NOISE * noise(self.problem, self.down, self.across)
        if 4 * self.tiling.most * self.row_pitch > self.panels.spec.target.core.l2 // 2:
            price *= _PRICE_OF_SCRATCH
        return over_sizes(self.problem, self.tiling.cycles) * price / _WORTH_IT

    @property
    def weight_bytes(self) -> int:
        return self.problem.groups * self.tiling.weight_bytes

    @property
    def operands(self) -> Sequence[Operand]:
        conv = self.problem
        return [Operand(conv.input_shape, conv.order, overreads=conv.channels != self.tiling.pitch)]

    @property
    def divisible_axes(self) -> Sequence[int]:
        return (0,)  # a band's edges would cut through tiles

    @cached_property
    def transformed(self) -> PackedWeights:
        return PackedWeights(self.panels, self.problem.groups, self.tiling.depths)

    @cached_property
    def untransformed(self) -> PackedWeights:
        target, conv = self.panels.spec.target, self.problem
        spec = MicroKernelSpec(target, target.isa.multiplies["f32"], FLOAT32)
        depths = (conv.taps * conv.channels,)
        vectors = self.panels.width // target.lanes
        panels = replace(
            self.panels, spec=spec, vectors=vectors, columns=self.panels.padded_columns
        )
        return PackedWeights(panels, conv.groups, depths, "untransformed")

    @property
    def columns(self) -> int:
        """That are multiplied before their output transform."""
        return min(self.tiling.together * self.panels.width, self.panels.padded_columns)

    @cached_property
    def products_at(self) -> int:
        """Each tile of a block has a row of scratch, with its sums and from here its products."""
        tiling = self.tiling
        if self.columns < self.panels.padded_columns:
            return tiling.points * self.columns
        # With a single pass, a point's sums can replace its products.
        ends = accumulate(depth // tiling.channels * tiling.step for depth in tiling.depths)
        return max(0, *(k * self.columns - end for k, end in enumerate(ends, 1)))

    @property
    def row_pitch(self) -> int:
        """An odd number of cache lines spreads the rows over all the sets of a cache."""
        line = self.panels.spec.target.core.line // 4
        return round_up(self.products_at + self.tiling.products * self.tiling.step, line) | line

    @property
    def _filter_transform(self) -> Array:
        """Each product's factors for the taps, in the order of the points."""
        down, across = self.down, self.across
        pairs = product(range(down.points), range(across.points))
        factors = (
            np.einsum(
                "iy,jx->jiyx",
                down.filter_transform[row :: down.points],
                across.filter_transform[column :: across.points],
            ).reshape(-1, self.problem.taps)
            for row, column in pairs
        )
        return np.vstack(list(factors), dtype=FLOAT32)

    def mixing(self, name: str) -> Array | None:
        return self._filter_transform if name == self.transformed.name else None

    def arranged(self, name: str, weights: Array, epilogue: Epilogue) -> Iterable[Array]:
        if name != self.transformed.name:
            return super().arranged(name, weights, epilogue)
        whole = padded(weights, 3, self.tiling.channels)
        content = self.transformed.buffers(whole, epilogue)[name].content
        assert content is not None
        return content()

    def workspace(self, epilogue: Epilogue) -> Workspace:
        tiling, down, across, spec = self.tiling, self.down, self.across, self.panels.spec
        matrix = self._filter_transform

        def transform(block: Array) -> Array:
            taps = padded(block, 2, tiling.channels).reshape(self.problem.taps, -1)
            return np.reshape(matrix @ taps, (-1, block.shape[-1]))

        return (
            scratch("rows", tiling.most * self.row_pitch)
            | (scratch("factors", tiling.most) if tiling.narrows else {})
            | scratch("tile", down.outputs * across.outputs * self.panels.width)
            | (spec.staging_area(tiling.most, max(tiling.depths)) if spec.stages(1) else {})
            | self.untransformed.buffers(self.problem.weights, replace(epilogue, bias=None))
            | self.transformed.buffers(self.problem.weights, epilogue, transform=transform)
        )

    def build(
        self, out: StepBuilder, views: Sequence[View], epilogue: Epilogue, workspace: Workspace
    ) -> None:
        _Driver(self, out, views[0], epilogue, workspace).build()


def _within(start: Dim, size: Dim, step: int, most: int) -> list[Dim]:
    """The first of `most` places from `start` that lies in a size, and the one past the last."""
    return [symbolic.clamp(symbolic.ceil_div(edge - start, step), 0, most) for edge in (0, size)]


@dataclass(frozen=True)
class _NarrowRows(Rows):
    """Float16 values, in a buffer of floats."""

    def arguments(self, out: StepBuilder, first: Dim, last_panel: Dim = 0) -> list[Expression]:
        pointer, stride = super().arguments(out, first, last_panel)
        return [pointer.cast("const uint16_t *"), stride * 2]


class _Driver:
    def __init__(
        self,
        kernel: Winograd,
        out: StepBuilder,
        view: View,
        epilogue: Epilogue,
        workspace: Workspace,
    ) -> None:
        self._kernel, self._out, self._view = kernel, out, view
        self._epilogue, self._workspace = epilogue, workspace
        self._conv = conv = kernel.problem
        # A dilated filter is a plain one on each of the interleaved lattices of the map.
        self._grid = (
            *(conv.batch, conv.y.dilation, conv.x.dilation),
            symbolic.ceil_div(conv.y.count, kernel.down.outputs * conv.y.dilation),
            symbolic.ceil_div(conv.x.count, kernel.across.outputs * conv.x.dilation),
        )
        self._tiled = out.let(conv.pixels > _TINY, "tiled") if typical(conv.pixels) > _TINY else 1

    def build(self) -> None:
        kernel, out, conv = self._kernel, self._out, self._conv
        tiling, panels, tiles = kernel.tiling, kernel.panels, symbolic.product(self._grid)
        masked = tiling.channels != conv.channels
        algorithms, factors = (kernel.down, kernel.across), self._workspace.get("factors")
        with blocks(out, [conv.groups], tiles, panels, tiling.most, kernel.cycles) as block:
            (group,) = block.outer
            with out.holds(self._tiled), out.count(block.rows, "t") as t:
                place = out.pointer(
                    self._workspace["rows"], t * kernel.row_pitch + kernel.products_at
                )
                tile = self._input(group, self._corner(block.first + t))
                given = (*tile, place, out.dim(tiling.step))
                if factors:
                    transform = out.library.function(transforms.narrow_input_transform, *algorithms)
                    out.assign(out.base(factors)[out.dim(t)], call(transform, *given))
                else:
                    transform = out.library.function(
                        transforms.input_transform, *algorithms, masked
                    )
                    out.call(transform, *given)
            with out.pieces(block.run, tiling.together) as (done, run):
                part = block._replace(position=block.position + done, run=run)
                with out.holds(self._tiled):
                    self._multiply(part)
                with out.count(block.rows, "t") as t:
                    corner = self._corner(block.first + t)
                    if factors:
                        self._rescale(t, out.base(factors)[out.dim(t)])
                    for p, panel in part.each_panel(out, panels):
                        self._finish(group, corner, panel, t * kernel.row_pitch + p * panels.width)

    def _rescale(self, tile: Dim, factor: Expression) -> None:
        """Give a tile's sums their true size, if its inputs were too large or small for float16."""
        kernel, out = self._kernel, self._out
        sums = out.pointer(self._workspace["rows"], tile * kernel.row_pitch)
        count = out.dim(kernel.tiling.points * kernel.columns)
        with (
            out.holds(self._tiled),
            out.when(factor.ne(1)),
            out.range("k", 0, count, out.target.lanes) as k,
        ):
            out.call("vstore", sums + k, call("vload", sums + k) * factor)

    def _corner(self, number: Dim) -> Index:
        """The image, row and column of a tile's first output."""
        kernel, out, conv = self._kernel, self._out, self._conv
        image, phase_y, phase_x, row, column = map(out.let, unflatten_index(number, self._grid))
        y = out.let(row * kernel.down.outputs * conv.y.dilation + phase_y, "y")
        return image, y, out.let(column * kernel.across.outputs * conv.x.dilation + phase_x, "x")

    def _input(self, group: Dim, corner: Index) -> list[Expression]:
        """The arguments that say where an input tile is."""
        kernel, view, conv = self._kernel, self._view, self._conv
        y, x, strides = conv.y.source(corner[1]), conv.x.source(corner[2]), conv.strides(view)
        sizes = (
            view.address(conv.index(corner[0], group * conv.channels, y, x)),
            *(strides.y * conv.y.dilation, strides.x * conv.x.dilation),
            *_within(y, conv.y.size, conv.y.dilation, kernel.down.inputs),
            *_within(x, conv.x.size, conv.x.dilation, kernel.across.inputs),
            conv.channels,
        )
        return [self._out.base(view.buffer), *map(self._out.dim, sizes)]

    def _multiply(self, block: Block) -> None:
        """Every point's matrix product."""
        kernel, out, workspace = self._kernel, self._out, self._workspace
        tiling, panels, down, across = kernel.tiling, kernel.panels, kernel.down, kernel.across
        spec, pace, (group,) = panels.spec, panels.pace(out, block.rows), block.outer
        with out.count(down.points, "row") as row, out.count(across.points, "column") as column:
            point, twins = row * across.points + column, out.let(1 + (row < down.doubled))
            depth = tiling.channels * out.let(twins * (1 + (column < across.doubled)))
            earlier = out.let(
                (row + symbolic.minimum(row, down.doubled)) * across.products
                + (column + symbolic.minimum(column, across.doubled)) * twins
            )
            offset = kernel.products_at + earlier * tiling.step
            kind = _NarrowRows if tiling.narrows else Rows
            rows = kind(workspace["rows"], offset, block.rows, kernel.row_pitch, depth)
            if spec.stages(1):
                balance = kernel.transformed.balance(out, workspace, group, earlier * tiling.pitch)
                rows = spec.stage(out, rows, tiling.most, workspace["staged"], balance)
            each = spec.words(tiling.channels) - spec.header
            lines = out.let(earlier * each + point * spec.header)
            for p, panel in block.each_panel(out, panels):
                addressing = spec.staged_addressing if spec.stages(1) else Addressing()
                tile = (addressing, panel.vectors, RegisterEpilogue.identity(FLOAT32))
                at = (
                    kernel.transformed.address(group, panel.start)
                    + lines * panel.vectors * panels.lanes
                )
                out.call(
                    out.library.function(gemm, spec, *tile),
                    *map(out.dim, (block.rows, rows.depth)),
                    *rows.arguments(out, 0),
                    *(out.pointer(workspace["weights"], at), NULL),
                    *(
                        self._ahead(block, p, lines, depth // spec.group + spec.header),
                        out.dim(pace),
                    ),
                    out.pointer(workspace["rows"], point * kernel.columns + p * panels.width),
                    out.dim(kernel.row_pitch),
                )

    def _ahead(self, block: Block, place: Dim, lines: Dim, length: Dim) -> Expression:
        """The weights to fetch: the run's next panel, or after the last the first's next point."""
        out, panels = self._out, self._kernel.panels
        last = symbolic.equal(place + 1, block.run)
        start = out.let((block.position + (1 - last) * (place + 1)) * panels.width)
        width: Dim = panels.width
        if panels.padded_columns % panels.width:
            width = out.let(symbolic.minimum(panels.padded_columns - start, panels.width))
        distance = symbolic.maximum(length * width, PREFETCH_DISTANCE // 4)
        first = self._kernel.transformed.address(block.outer[0], start)
        return out.raw_address(self._workspace["weights"], first + lines * width + last * distance)

    def _finish(self, group: Dim, corner: Index, panel: Panel, sums: Dim) -> None:
        kernel, out, conv, workspace = self._kernel, self._out, self._conv, self._workspace
        (image, y, x), tile, width = corner, workspace["tile"], panel.vectors * kernel.panels.lanes
        results = kernel.transformed.bias(out, workspace, group, panel.start), out.base(tile)

        def valid(at: Dim, axis: Window, size: int) -> Dim:
            whole = axis.count % (size * axis.dilation) == 0
            return size if whole else out.let(_within(at, axis.count, axis.dilation, size)[1])

        def element(i: Index) -> tuple[Scalar, Index]:
            channel = group * conv.filters + panel.start + i[2]
            index = conv.index(
                image, channel, y + i[0] * conv.y.dilation, x + i[1] * conv.x.dilation
            )
            return tile[(i[0] * kernel.across.outputs + i[1]) * width + i[2]], index

        extents = (valid(y, conv.y, kernel.down.outputs), valid(x, conv.x, kernel.across.outputs))
        transform = out.library.function(transforms.output_transform, kernel.down, kernel.across)
        limit = out.declare("float", "limit", name("NAN"))
        with out.holds(self._tiled):
            place = out.pointer(workspace["rows"], sums), out.dim(kernel.columns), width
            out.assign(limit, call(transform, *place, *results))
        with out.when(limit.ne(0)):
            filters = (conv.y.kernel, conv.x.kernel, conv.y.stride, conv.x.stride)
            out.call(
                out.library.function(transforms.direct_sums, width // out.target.lanes),
                *self._input(group, corner),
                *map(out.dim, (*extents, kernel.across.outputs, *filters)),
                out.pointer(
                    workspace["untransformed"], kernel.untransformed.address(group, panel.start)
                ),
                *(*results, limit),
            )
        self._epilogue.build(out, (*extents, panel.columns), element)
