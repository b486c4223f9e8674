"""Direct convolution: three ways to present what a block of outputs reads as rows of a product."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import Self

from onnxcc import symbolic
from onnxcc.base.dtypes import INT32, INT64, Array
from onnxcc.emit import Buffer, Function, View
from onnxcc.emit.axes import loops_over
from onnxcc.emit.prefetch import prefetch
from onnxcc.kernels.arithmetic import Arithmetic
from onnxcc.kernels.interface import (
    Operand,
    Output,
    channels_last,
    copy,
    counters,
    labelled,
    padded,
    round_up,
    typical,
)
from onnxcc.kernels.multiplier import Multiplier, Place, block_rows
from onnxcc.kernels.panels import Panels, Weights
from onnxcc.kernels.planar import Axis, Planar
from onnxcc.kernels.rows import Rows, Strips, Windows
from onnxcc.kernels.sharing import Block, blocks
from onnxcc.loops import Index, Scalar, Tensor, const, unflatten_index, where
from onnxcc.symbolic import Dim, Symbol
from onnxcc.target import Target

_FEW = 4  # channels, up to which the input is taken in whatever layout it has


class _Direct:
    folds = True
    operands: Sequence[Operand]
    cycles: float

    def __init__(
        self, name: str, arithmetic: Arithmetic, conv: Planar, channels: int, highest: int = 8
    ) -> None:
        """`channels` is the number in a row for each tap, with any padding."""
        self._target, self._conv, self._arithmetic = arithmetic.target, conv, arithmetic
        self._depth = channels * conv.y.kernel * conv.x.kernel
        self._shape = (conv.batch, conv.y.count, conv.x.count)
        self._pixels = symbolic.product(self._shape)
        rows = typical(self._pixels)
        self._panels = Panels.best(arithmetic, conv.filters, rows, self._depth, highest)
        self._products = conv.groups * self._panels.cycles(rows, self._depth)
        self.name = labelled(name, arithmetic.name)
        self.order, self.flops = channels_last(conv.result.rank), conv.flops

    def prepared(self) -> Self:
        """Called on the kernel that is chosen, which may then add tensors to the program."""
        return self

    def _matrices(self) -> Array:
        """The weights as [groups, ..., filters], in the order of a row."""
        return self._conv.weights()

    def _multiply(
        self, out: Function, output: Output, block: Block, rows: Rows, place: Place
    ) -> None:
        """The block's first index is its group. `place` takes a row and a channel."""
        shape, group = (self._conv.groups, self._depth, self._conv.filters), block.outer[0]
        weights = Weights(
            self._panels, output, shape[0], [self._depth], lambda: self._matrices().reshape(shape)
        )
        multiplier = Multiplier(out, self._panels, output, rows)
        for panel in multiplier.panels(block, weights.balance(out, group)):

            def index(row: Dim, column: Dim, start: Dim = panel.start) -> Index:
                return place(row, group * self._conv.filters + start + column)

            pointers = weights.panel(out, group, panel.start), weights.bias(out, group, panel.start)
            multiplier.multiply(panel, *pointers, weights.words, index)

    @contextmanager
    def _blocks(self, out: Function, most: int) -> Iterator[Block]:
        """Pixels of one group. Groups share cache lines, so each row of a map goes through all."""
        conv, panels = self._conv, self._panels
        lines, width = conv.batch * conv.y.count, conv.x.count
        if conv.groups == 1 or typical(width) < panels.rows:
            lines, width = 1, self._pixels
        with blocks(out, [lines, conv.groups], width, panels, most, self.cycles) as block:
            line, group = block.outer
            yield replace(block, outer=(group,), first=out.let(line * width + block.first))

    def _by_pixel(self, first: Dim) -> Place:
        def place(row: Dim, channel: Dim) -> Index:
            image, y, x = unflatten_index(first + row, self._shape)
            return self._conv.index(image, channel, y, x)

        return place


class PatchConvolution(_Direct):
    """Copies each output pixel's patch into a row. This needs the least memory."""

    def __init__(self, arithmetic: Arithmetic, conv: Planar) -> None:
        super().__init__("direct", arithmetic, conv, conv.channels)
        self.operands = [Operand(conv.form.input, self.order if conv.channels > _FEW else None)]
        copies = conv.y.kernel * conv.x.kernel * (6 + 1.5 * conv.channels / self._target.lanes)
        each = copies + 10 + arithmetic.stage_cycles(self._depth)
        self.cycles = self._products + typical(conv.groups, self._pixels) * each

    def emit(self, out: Function, views: Sequence[View], output: Output) -> None:
        (view,), most = views, block_rows(self._panels, self._pixels, self._depth)
        line = 64 // view.buffer.dtype.itemsize
        pitch = self._depth if self._target.bare else round_up(self._depth, line) | line
        patches = out.scratch("patches", most * pitch, view.buffer.dtype)
        with self._blocks(out, most) as block:
            with out.count(block.count, "row") as row:
                pixel = [out.let(i) for i in unflatten_index(block.first + row, self._shape)]
                self._gather(out, view, (*block.outer, *pixel), patches, row * pitch)
            rows = Rows(patches, 0, block.count, most, pitch, self._depth)
            self._multiply(out, output, block, rows, self._by_pixel(block.first))

    def _gather(self, out: Function, view: View, place: Index, patches: Buffer, row: Dim) -> None:
        conv, (group, image, y, x) = self._conv, place
        with out.count(conv.y.kernel, "ky") as ky, out.count(conv.x.kernel, "kx") as kx:
            source = out.let(conv.y.source(y, ky), "y"), out.let(conv.x.source(x, kx), "x")
            start = row + (ky * conv.x.kernel + kx) * conv.channels

            def element(channel: Dim) -> Scalar:
                return view[conv.index(image, group * conv.channels + channel, *source)]

            with out.block(f"if (({out.dim(conv.inside(*source))}) != 0)"):
                copy(out, [conv.channels], patches, [1], element, start)
            with out.block("else"):
                zero = const(conv.form.zero, patches.dtype)
                copy(out, [conv.channels], patches, [1], lambda _: zero, start)


def _reach(axis: Axis) -> Dim:
    """How much of an axis the windows cover, with its padding."""
    return symbolic.maximum(axis.count - 1, 0) * axis.stride + axis.span


class WindowConvolution(_Direct):
    """Reads each output pixel's window in place, from a map that has its padding.

    That map is a tensor of its own, so a conversion or a quantization fuses into the copy.
    """

    def __init__(self, arithmetic: Arithmetic, conv: Planar) -> None:
        self._channels = round_up(conv.channels, arithmetic.group)
        super().__init__("windows", arithmetic, conv, self._channels)
        axes = (conv.y, conv.x)
        inside = all(a.pad == 0 and symbolic.proved(_reach(a) <= a.size) for a in axes)
        self._in_place = inside and not arithmetic.stages(conv.channels)
        area = typical(conv.batch, *map(_reach, axes)) * (not self._in_place)
        copies = area * (3 + conv.groups * conv.channels / self._target.lanes)
        taps = typical(conv.groups, self._pixels) * (2 + conv.y.kernel / 2)
        self.cycles = self._products + copies + taps

    def prepared(self) -> Self:
        source = self._conv.form.input if self._in_place else self._map()
        self.operands = [Operand(source, self.order)]
        return self

    def _map(self) -> Tensor:
        conv, arithmetic, source = self._conv, self._arithmetic, self._conv.form.input

        def value(i: Index, place: Dim) -> Scalar:
            group, channel = unflatten_index(place, (conv.groups, self._channels))
            y, x = (j - a.pad for j, a in zip((0, *i[2:])[-2:], (conv.y, conv.x)))
            exists = symbolic.all_of(conv.inside(y, x), channel < conv.channels)
            element = source[conv.index(i[0], group * conv.channels + channel, y, x)]
            return arithmetic.operand(where(exists, element, conv.form.zero))

        def word(i: Index) -> Scalar:
            """Whole words can be made from planes of channels, a vector of pixels at a time."""
            size: int = 256**arithmetic.left.itemsize
            parts: Iterator[Scalar] = (
                (value(i, i[1] * arithmetic.group + k).cast(INT32) & (size - 1)) * size**k
                for k in range(arithmetic.group)
            )
            return reduce(lambda low, high: low | high, parts)

        channels, reach = conv.groups * self._channels, (_reach(conv.y), _reach(conv.x))
        if arithmetic.sums == INT32 and self._channels == arithmetic.group == channels:
            return Tensor(conv.index(conv.batch, 1, *reach), INT32, word)
        shape = conv.index(conv.batch, channels, *reach)
        return Tensor(shape, arithmetic.left, lambda i: value(i, i[1]))

    def _matrices(self) -> Array:
        return padded(self._conv.weights(), -2, self._arithmetic.group)

    def emit(self, out: Function, views: Sequence[View], output: Output) -> None:
        conv, panels, (view,) = self._conv, self._panels, views
        ratio = view.buffer.dtype.itemsize // self._arithmetic.left.itemsize
        batch, _, y, x = (stride * ratio for stride in conv.strides(view))
        joined = conv.x.kernel if x * conv.x.dilation == self._channels else 1
        runs = tuple(
            ky * conv.y.dilation * y + kx * conv.x.dilation * x
            for ky in range(conv.y.kernel)
            for kx in range(0, conv.x.kernel, joined)
        )
        fresh = self._channels * min(conv.y.kernel, conv.y.stride + 1) * conv.x.stride
        most = block_rows(panels, self._pixels, self._depth, fresh=fresh)
        starts = out.scratch("starts", most, INT64)
        pointer = f"(const void *)({out.pointer(view.buffer, view.offset)})"
        source, length = out.alias(self._arithmetic.left, pointer), joined * self._channels
        with self._blocks(out, most) as block:
            steps = (batch, y * conv.y.stride, x * conv.x.stride)
            listed = ", ".join(map(out.dim, (block.first, block.count, *self._shape[1:], *steps)))
            out.line(f"{out.share('locate_windows', lambda: _LOCATE)}({starts.name}, {listed});")
            offset = block.outer[0] * self._channels
            rows = Windows(source, offset, block.count, most, 0, length, starts, runs)
            self._multiply(out, output, block, rows, self._by_pixel(block.first))


_LOCATE = """\
KERNEL void locate_windows(int64_t *starts, int64_t first, int64_t count, int64_t height,
        int64_t width, int64_t image_step, int64_t y_step, int64_t x_step) {
    int64_t x = first % width, y = first / width % height, image = first / width / height;
    for (int64_t row = 0; row < count; x = 0) {
        const int64_t line = image * image_step + y * y_step;
        for (; x < width && row < count; x++) starts[row++] = line + x * x_step;
        if (++y == height) y = 0, image++;
    }
}
"""


class StripConvolution(_Direct):
    """For few channels in any layout, as in a first layer: copies padded strips of input rows.

    The micro-kernel then reads overlapping windows from the strips, so no patch is built.
    """

    def __init__(self, target: Target, conv: Planar) -> None:
        super().__init__("stem", Arithmetic(target), conv, conv.channels, Strips.highest)
        width, panels = typical(conv.x.count), self._panels
        self._runs = conv.channels * conv.y.kernel
        room = target.l1 // 2 // (4 * self._runs * conv.x.stride)
        pieces = -(-width // max(min(room, 512), panels.rows))
        self._most = most = round_up(-(-width // pieces), panels.rows)
        self.operands = [Operand(conv.form.input)]
        copies = self._runs * (20 + most * conv.x.stride / target.lanes)
        strips = typical(conv.groups, conv.batch, conv.y.count) * -(-width // most)
        self.cycles = strips * (panels.cycles(most, self._depth) + copies + 100)

    def _matrices(self) -> Array:
        return self._conv.weights().transpose(0, 3, 1, 2, 4)

    def emit(self, out: Function, views: Sequence[View], output: Output) -> None:
        conv, panels, most, (view,) = self._conv, self._panels, self._most, views
        x = conv.x
        pitch = round_up((most + Strips.highest) * x.stride + x.span, 16)
        strips = out.scratch("strips", self._runs * pitch)
        out.line(f"memset({strips.name}, 0, {4 * self._runs * pitch});")
        lines, taps = (conv.groups, conv.batch, conv.y.count), tuple(range(0, x.span, x.dilation))
        with blocks(out, lines, x.count, panels, most, self.cycles, most) as block:
            self._gather(out, view, (*block.outer, block.first), block.count, strips)

            def place(row: Dim, channel: Dim) -> Index:
                return conv.index(block.outer[1], channel, block.outer[2], block.first + row)

            def fetch(first: Dim, count: Dim) -> None:
                group, image, line = block.outer
                extents = (conv.channels, conv.y.stride, count * x.stride)
                channel, row, column = index = counters(extents)
                y = conv.y.source(line) + conv.y.span + row
                column += (block.first + first) * x.stride
                element = view[conv.index(image, group * conv.channels + channel, y, column)]
                prefetch(out, loops_over(index, extents), element)

            walk = (self._runs, pitch, taps, fetch)
            rows = Strips(strips, 0, block.count, most, x.stride, self._depth, *walk)
            self._multiply(out, output, block, rows, place)

    def _gather(self, out: Function, view: View, place: Index, count: Dim, strips: Buffer) -> None:
        conv, (group, image, line, first) = self._conv, place
        x, y, pitch = conv.x, conv.y, typical(*strips.shape) // self._runs
        left, length = out.let(x.source(first), "x"), out.let((count - 1) * x.stride + x.span)
        with out.count(conv.channels, "c") as channel, out.count(y.kernel, "ky") as ky:
            source, start = out.let(y.source(line, ky), "y"), (channel * y.kernel + ky) * pitch
            inside = symbolic.all_of(source >= 0, source < y.size)
            low = out.let(symbolic.clamp(-left, 0, length))
            high = out.let(symbolic.select(inside, symbolic.clamp(x.size - left, low, length), low))
            for begin, end in ((0, low), (high, length)):
                with out.count(end - begin) as i:
                    out.store(strips, start + begin + i, const(0, strips.dtype))
            run = Symbol("run", 0, pitch, self._most * x.stride)
            out.names[run] = out.assign("const int64_t", out.dim(high - low), "n")
            plane = group * conv.channels + channel

            def element(i: Dim) -> Scalar:
                return view[conv.index(image, plane, source, left + low + i)]

            copy(out, [run.expr], strips, [1], element, start + low)
