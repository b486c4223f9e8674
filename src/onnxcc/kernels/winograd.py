"""Convolution with fewer multiplications, on tiles of outputs.

A block of input tiles is transformed once. Each panel of filters then takes one matrix product for
every position in the transformed tile, and a transform back that ends in the epilogue.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from onnxcc import symbolic
from onnxcc.dtypes import Array
from onnxcc.emit import Buffer, Function, View
from onnxcc.kernels.gemm import Panels, micro_kernel
from onnxcc.kernels.interface import (
    Operand,
    Output,
    channels_last,
    round_up,
    typical,
    weights_buffer,
)
from onnxcc.kernels.planar import Axis, Planar
from onnxcc.kernels.traffic import Traffic
from onnxcc.kernels.transforms import Algorithm, linear_map
from onnxcc.loops import Index, Scalar, unflatten_index
from onnxcc.symbolic import Dim


def _odd_lines(floats: int) -> int:
    """A stride of an odd number of cache lines, which spreads over all the sets of a cache."""
    return round_up(floats, 16) | 16


class Winograd:
    folds = True

    def __init__(self, traffic: Traffic, conv: Planar, down: Algorithm, across: Algorithm) -> None:
        self._traffic, self._target, self._conv = traffic, traffic.target, conv
        self._down, self._across = down, across
        self.name = f"winograd {down.outputs}x{across.outputs}"
        self.order, self.flops = channels_last(conv.result.rank), conv.flops
        ragged = conv.channels % self._target.lanes != 0
        self.operands = [Operand(conv.form.input, self.order, overreads=ragged)]
        self._positions = down.products * across.products
        self._channels = round_up(conv.channels, self._target.lanes)
        # A dilated filter is a plain one on each of the interleaved lattices of the map.
        self._grid = (
            conv.batch,
            conv.y.dilation,
            conv.x.dilation,
            symbolic.ceil_div(conv.y.count, down.outputs * conv.y.dilation),
            symbolic.ceil_div(conv.x.count, across.outputs * conv.x.dilation),
        )
        self._tiles = typical(*self._grid)
        self._panels = Panels.best(self._target, conv.filters, min(self._tiles, 24))
        self._weight_bytes = 4 * self._positions * conv.channels * self._panels.padded_columns

    @cached_property
    def _most(self) -> int:
        """Tiles in a block: few while the weights stay close, and else enough to pay for fetching them."""
        target, rows = self._target, self._panels.rows
        tile_bytes = 4 * self._positions * (self._channels + self._panels.width)
        if self._weight_bytes <= target.l2 * 2:
            most = max(
                rows * max(min(target.l2 // 4 // tile_bytes, 12) // rows, 1),
                2 * rows if self._weight_bytes > target.l2 // 2 else 0,
            )
        else:
            most = max(
                target.l2 // 2 // tile_bytes, 24 if self._weight_bytes < target.l3 // 4 else 48
            )
        if self._tiles <= most and not isinstance(symbolic.product(self._grid), int):
            return most
        balanced = -(-self._tiles // -(-self._tiles // most))
        return min(round_up(balanced, rows), self._tiles)

    @cached_property
    def cycles(self) -> float:
        conv, down, across, lanes = self._conv, self._down, self._across, self._target.lanes
        tiles = (
            typical(*self._grid[:3]) * _typical_tiles(conv.y, down) * _typical_tiles(conv.x, across)
        )
        rows = min(self._most, self._tiles)
        products = self._panels.cycles(rows) / rows * tiles * self._positions * (conv.channels + 4)
        stores = down.products * (across.inputs + across.products)
        forth = down.operations[0] * across.inputs + across.operations[0] * down.products
        loads = across.products * (down.products + down.outputs)
        back = down.operations[1] * across.products + across.operations[1] * down.outputs
        transforms = tiles * (
            self._channels / lanes * (1.2 * stores + forth / 4)
            + self._panels.padded_columns / lanes * (loads / 2 + back / 3 + 20)
            + 100
        )
        passes = -(-self._tiles // self._most)
        return conv.groups * (
            self._traffic.overlapped(products, self._weight_bytes, passes) + transforms
        )

    def _packed(self, output: Output) -> Array:
        matrix = np.kron(self._down.filter, self._across.filter).astype(np.float32)
        weights = self._conv.weights(output.scaled)
        return self._panels.pack(weights, lambda panel: matrix @ panel.reshape(matrix.shape[1], -1))

    def emit(self, out: Function, views: Sequence[View], output: Output) -> None:
        conv, panels, most, (view,) = self._conv, self._panels, self._most, views
        down, across, lanes = self._down, self._across, self._target.lanes
        pitch = self._channels if self._channels % 128 else self._channels + 16
        input_step, sum_step = _odd_lines(most * pitch), _odd_lines(most * panels.width)
        inputs = out.scratch("inputs", self._positions * input_step)
        sums = out.scratch("sums", self._positions * sum_step)
        tile = out.scratch("tile", down.outputs * across.outputs * panels.width)
        weights = weights_buffer(
            conv.groups * self._weight_bytes // 4, lambda: self._packed(output)
        )
        bias, strides = panels.bias(output.bias, conv.groups), conv.strides(view)
        name = f"{down.name}_{across.name}"
        forth = out.share(f"winograd_in_{name}", lambda: _input_source(name, down, across, lanes))
        back = out.share(f"winograd_out_{name}", lambda: _output_source(name, down, across, lanes))
        tiles = symbolic.product(self._grid)
        extents = (conv.groups, symbolic.ceil_div(tiles, most), panels.count)

        def corner(number: Dim) -> tuple[Dim, Dim, Dim]:
            image, phase_y, phase_x, row, column = (
                out.let(i) for i in unflatten_index(number, self._grid)
            )
            y = out.let(row * down.outputs * conv.y.dilation + phase_y, "y")
            return image, y, out.let(column * across.outputs * conv.x.dilation + phase_x, "x")

        def within(start: Dim, size: Dim, step: int, most: int) -> tuple[Dim, Dim]:
            """The first of `most` places from `start` that lies in a size, and the one past the last."""
            low, high = (
                symbolic.clamp(symbolic.ceil_div(edge - start, step), 0, most) for edge in (0, size)
            )
            return low, high

        with out.units(extents, self.cycles / typical(*extents), panels.count) as (
            group,
            block,
            position,
        ):
            first = out.let(block * most, "tile")
            count = out.let(symbolic.clamp(tiles - first, 1, most), "tiles")
            with (
                out.block(f"if (unit == begin || {out.dim(position)} == 0)"),
                out.count(count, "t") as t,
            ):
                image, y, x = corner(first + t)
                y, x = conv.y.source(y), conv.x.source(x)
                arguments = (
                    view.address(conv.index(image, group * conv.channels, y, x)),
                    strides.y * conv.y.dilation,
                    strides.x * conv.x.dilation,
                    *within(y, conv.y.size, conv.y.dilation, down.inputs),
                    *within(x, conv.x.size, conv.x.dilation, across.inputs),
                    self._channels,
                )
                listed = ", ".join(map(out.dim, arguments))
                out.line(
                    f"{forth}({out.base(view.buffer)}, {listed}, {out.pointer(inputs, t * pitch)}, {input_step});"
                )
            for panel in panels.select(out, position):
                width, start = panel.vectors * lanes, group * panels.padded_columns + panel.start
                out.line(
                    f"{micro_kernel(out, panel.vectors)}({self._positions}, {out.dim(count)}, {conv.channels}, "
                    f"{inputs.name}, {pitch}, {input_step}, {out.pointer(weights, start * self._positions * conv.channels)}, "
                    f"NULL, {sums.name}, {width}, {sum_step});"
                )
                with out.count(count, "t") as t:
                    image, y, x = corner(first + t)
                    shift = out.pointer(bias, start) if bias else "NULL"
                    out.line(
                        f"{back}({out.pointer(sums, t * width)}, {sum_step}, {width}, {shift}, {tile.name});"
                    )
                    valid = [
                        size
                        if axis.count % (size * axis.dilation) == 0
                        else out.let(within(at, axis.count, axis.dilation, size)[1])
                        for at, axis, size in (
                            (y, conv.y, down.outputs),
                            (x, conv.x, across.outputs),
                        )
                    ]
                    origin = (image, group * conv.filters + panel.start, y, x)
                    self._finish(out, output, tile, (*valid, panel.columns), width, origin)

    def _finish(
        self,
        out: Function,
        output: Output,
        tile: Buffer,
        extents: Sequence[Dim],
        width: int,
        origin: Index,
    ) -> None:
        conv, (image, channel, y, x) = self._conv, origin

        def element(i: Index) -> tuple[Scalar, Index]:
            place = conv.index(
                image, channel + i[2], y + i[0] * conv.y.dilation, x + i[1] * conv.x.dilation
            )
            return tile[(i[0] * self._across.outputs + i[1]) * width + i[2]], place

        output.finish(out, extents, element)


def _typical_tiles(axis: Axis, algorithm: Algorithm) -> float:
    """A size that is not fixed wastes part of a tile on average, whatever the reference size does."""
    step = algorithm.outputs * axis.dilation
    exact = -(-typical(axis.count) // step)
    return (
        exact
        if axis.count % step == 0 or isinstance(axis.count, int)
        else (exact + (typical(axis.count) + (step - 1) / 2) / step) / 2
    )


def _lines(lines: Sequence[str], depth: int) -> str:
    return "\n".join("    " * depth + line for line in lines)


def _input_source(name: str, down: Algorithm, across: Algorithm, lanes: int) -> str:
    """What lies outside rows `top..bottom` and columns `left..right` of the tile is padding."""
    rows, columns = range(down.inputs), range(across.inputs)
    return f"""\
KERNEL void winograd_in_{name}(const float *map, int64_t corner, int64_t y_step, int64_t x_step,
        int64_t top, int64_t bottom, int64_t left, int64_t right, int64_t channels,
        float *result, int64_t step) {{
    vf half[{down.products}][{across.inputs}];
    const int whole = top == 0 && bottom == {down.inputs};
    if (left > 0 || right < {across.inputs}) memset(half, 0, sizeof half);
    for (int64_t c = 0; c < channels; c += {lanes}) {{
        NO_UNROLL
        for (int64_t j = left; j < right; j++) {{
            const int64_t at = corner + j * x_step + c;
            vf {", ".join(f"x{i}" for i in rows)};
            if (whole) {{
{_lines([f"x{i} = vload(map + at + {i} * y_step);" for i in rows], 4)}
            }} else {{
{_lines([f"x{i} = top <= {i} && {i} < bottom ? vload(map + (at + {i} * y_step)) : vsplat(0);" for i in rows], 4)}
            }}
{_lines(linear_map(down.forth, [f"x{i}" for i in rows], "y"), 3)}
{_lines([f"half[{p}][j] = y{p};" for p in range(down.products)], 3)}
        }}
        float *to = result + c;
        NO_UNROLL
        for (int p = 0; p < {down.products}; p++, to += {across.products} * step) {{
{_lines(linear_map(across.forth, [f"half[p][{j}]" for j in columns], "y"), 3)}
{_lines([f"vstore(to + {q} * step, y{q});" for q in range(across.products)], 3)}
        }}
    }}
}}
"""


def _output_source(name: str, down: Algorithm, across: Algorithm, lanes: int) -> str:
    loads = [f"vload(from + {q} * step)" for q in range(across.products)]
    stores = [
        f"vstore(tile + ({i * across.outputs} + j) * width + c, y{i} + shift);"
        for i in range(down.outputs)
    ]
    return f"""\
KERNEL void winograd_out_{name}(const float *sums, int64_t step, int64_t width, const float *bias,
        float *tile) {{
    vf half[{across.outputs}][{down.products}];
    for (int64_t c = 0; c < width; c += {lanes}) {{
        const vf shift = bias ? vload(bias + c) : vsplat(0);
        const float *from = sums + c;
        NO_UNROLL
        for (int p = 0; p < {down.products}; p++, from += {across.products} * step) {{
{_lines(linear_map(across.back, loads, "y"), 3)}
{_lines([f"half[{j}][p] = y{j};" for j in range(across.outputs)], 3)}
        }}
        NO_UNROLL
        for (int j = 0; j < {across.outputs}; j++) {{
{_lines(linear_map(down.back, [f"half[j][{p}]" for p in range(down.products)], "y"), 3)}
{_lines(stores, 3)}
        }}
    }}
}}
"""
