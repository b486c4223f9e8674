"""Direct convolution: gathers what a block of outputs reads, then multiplies it by the weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxcc import symbolic
from onnxcc.emit import Assignment, Buffer, Function, View, emit_nest
from onnxcc.emit.axes import loops_over
from onnxcc.kernels.gemm import Depth, Panels
from onnxcc.kernels.interface import (
    Operand,
    Output,
    channels_last,
    round_up,
    typical,
    weights_buffer,
)
from onnxcc.kernels.planar import Planar
from onnxcc.kernels.rows import Multiplier, Rows, block_rows
from onnxcc.loops import Index, Scalar, const, unflatten_index
from onnxcc.loops.scalar import Counter
from onnxcc.symbolic import Dim, Symbol
from onnxcc.target import Target


def copy(
    out: Function,
    extents: Sequence[Dim],
    target: Buffer,
    move: Callable[[Index], tuple[Dim, Scalar]],
) -> None:
    """Store, for every index below `extents`, a value at an address."""
    index = tuple(0 if extent == 1 else Counter(extent).expr for extent in extents)
    emit_nest(out, loops_over(index, extents), Assignment(target, *move(index)))


class _Direct:
    folds = True

    def __init__(self, target: Target, conv: Planar, rows: int) -> None:
        self._target, self._conv = target, conv
        self._depth = conv.channels * conv.y.kernel * conv.x.kernel
        self._panels = Panels.best(target, conv.filters, rows)
        self.order, self.flops = channels_last(conv.result.rank), conv.flops

    def _multiply(
        self,
        out: Function,
        output: Output,
        axes: tuple[int, ...],
        rows: Rows,
        group: Dim,
        position: Dim,
        place: Callable[[Dim, Dim], Index],
    ) -> None:
        """`axes` orders the weights' axes as the rows have them. `place` takes a row and a channel."""
        conv, panels = self._conv, self._panels
        packed = weights_buffer(
            conv.groups * panels.padded_columns * self._depth,
            lambda: panels.pack(conv.weights(output.scaled).transpose(axes)),
        )
        bias, multiplier = (
            panels.bias(output.bias, conv.groups),
            Multiplier(out, panels, output, rows.most),
        )
        for panel in panels.select(out, position):
            start, channel = (
                group * panels.padded_columns + panel.start,
                group * conv.filters + panel.start,
            )
            multiplier.multiply(
                rows,
                panel,
                out.pointer(packed, start * self._depth),
                out.pointer(bias, start) if bias else "NULL",
                lambda row, column, channel=channel: place(row, channel + column),  # type: ignore[misc]
            )


class PatchConvolution(_Direct):
    """Copies each output pixel's patch into a row. This serves any filter and any size of map."""

    name = "direct"

    def __init__(self, target: Target, conv: Planar) -> None:
        self._pixels = conv.batch * conv.y.count * conv.x.count
        super().__init__(target, conv, typical(self._pixels))
        self._most = block_rows(target, self._panels, self._pixels, self._depth)
        self.operands = [Operand(conv.form.input, self.order if conv.channels > 4 else None)]

    @property
    def cycles(self) -> float:
        conv, pixels = self._conv, typical(self._pixels)
        copies = conv.y.kernel * conv.x.kernel * (6 + 1.5 * conv.channels / self._target.lanes)
        return conv.groups * (self._panels.cycles(pixels) * self._depth + pixels * (copies + 10))

    def emit(self, out: Function, views: Sequence[View], output: Output) -> None:
        conv, panels, most, (view,) = self._conv, self._panels, self._most, views
        pitch = round_up(self._depth, 16) | 16  # an odd number of cache lines
        patches, shape = (
            out.scratch("patches", most * pitch),
            (conv.batch, conv.y.count, conv.x.count),
        )
        extents = (conv.groups, symbolic.ceil_div(self._pixels, most), panels.count)
        with out.units(extents, self.cycles / typical(*extents), panels.count) as (
            group,
            block,
            position,
        ):
            first = out.let(block * most, "pixel")
            count = out.let(symbolic.clamp(self._pixels - first, 1, most), "rows")
            with (
                out.block(f"if (unit == begin || {out.dim(position)} == 0)"),
                out.count(count, "r") as row,
            ):
                image, y, x = (out.let(i) for i in unflatten_index(first + row, shape))
                with out.count(conv.y.kernel, "ky") as ky, out.count(conv.x.kernel, "kx") as kx:
                    source = [
                        out.let(conv.y.source(y, ky), "y"),
                        out.let(conv.x.source(x, kx), "x"),
                    ]
                    start = row * pitch + (ky * conv.x.kernel + kx) * conv.channels
                    inside = symbolic.all_of(
                        *(c for i, a in zip(source, (conv.y, conv.x)) for c in (i >= 0, i < a.size))
                    )
                    with out.block(f"if (({out.dim(inside)}) != 0)"):
                        copy(
                            out,
                            [conv.channels],
                            patches,
                            lambda c: (
                                start + c[0],
                                view[conv.index(image, group * conv.channels + c[0], *source)],
                            ),
                        )
                    with out.block("else"):
                        copy(
                            out,
                            [conv.channels],
                            patches,
                            lambda c: (start + c[0], const(0, patches.dtype)),
                        )

            def place(row: Dim, channel: Dim) -> Index:
                image, y, x = unflatten_index(first + row, shape)
                return conv.index(image, channel, y, x)

            rows = Rows(patches.name, count, most, pitch, self._depth)
            self._multiply(out, output, (0, 1, 2, 3, 4), rows, group, position, place)


class StripConvolution(_Direct):
    """For few channels in any layout, as in a first layer: copies padded strips of input rows.

    The micro-kernel then reads overlapping windows from the strips, so no patch is built.
    """

    name = "stem"

    def __init__(self, target: Target, conv: Planar) -> None:
        super().__init__(target, conv, typical(conv.x.count))
        self._runs = conv.channels * conv.y.kernel
        room = target.l1 // 2 // (4 * (self._runs * conv.x.stride + self._panels.width))
        pieces = -(-typical(conv.x.count) // max(room, self._panels.rows))
        self._most = round_up(-(-typical(conv.x.count) // pieces), self._panels.rows)
        self.operands = [Operand(conv.form.input)]

    @property
    def cycles(self) -> float:
        conv, most = self._conv, self._most
        copies = self._runs * (20 + most * conv.x.stride / self._target.lanes)
        strips = typical(conv.groups, conv.batch, conv.y.count) * -(-typical(conv.x.count) // most)
        return strips * (self._panels.cycles(most) * self._depth + copies + 100)

    def emit(self, out: Function, views: Sequence[View], output: Output) -> None:
        conv, panels, most, (view,) = self._conv, self._panels, self._most, views
        x, y = conv.x, conv.y
        pitch = round_up((most + 8) * x.stride + x.span, 16)
        strips = out.scratch("strips", self._runs * pitch)
        out.line(f"memset({strips.name}, 0, {4 * self._runs * pitch});")
        extents = (conv.batch, conv.groups, y.count, symbolic.ceil_div(x.count, most), panels.count)
        with out.units(extents, self.cycles / typical(*extents), panels.count) as (
            image,
            group,
            line,
            block,
            position,
        ):
            first = out.let(block * most, "pixel")
            count = out.let(symbolic.clamp(x.count - first, 1, most), "rows")
            with out.block(f"if (unit == begin || {out.dim(position)} == 0)"):
                left, length = (
                    out.let(x.source(first), "x"),
                    out.let((count - 1) * x.stride + x.span),
                )
                with out.count(conv.channels, "c") as channel, out.count(y.kernel, "ky") as ky:
                    source, start = (
                        out.let(y.source(line, ky), "y"),
                        (channel * y.kernel + ky) * pitch,
                    )
                    inside = symbolic.all_of(source >= 0, source < y.size)
                    low = out.let(symbolic.clamp(-left, 0, length))
                    high = out.let(
                        symbolic.select(inside, symbolic.clamp(x.size - left, low, length), low)
                    )
                    for begin, end in ((0, low), (high, length)):
                        with out.count(end - begin) as i:
                            out.store(strips, start + begin + i, const(0, strips.dtype))
                    channel += group * conv.channels
                    run = Symbol("run", 0, pitch, most * x.stride)
                    out.names[run] = out.assign("const int64_t", out.dim(high - low), "n")
                    copy(
                        out,
                        [run.expr],
                        strips,
                        lambda i: (
                            start + low + i[0],
                            view[conv.index(image, channel, source, left + low + i[0])],
                        ),
                    )
            layout = Depth(self._runs, pitch, tuple(range(0, x.span, x.dilation)), x.stride)
            rows = Rows(strips.name, count, most, x.stride, self._depth, layout)
            self._multiply(
                out,
                output,
                (0, 1, 4, 2, 3),
                rows,
                group,
                position,
                lambda row, channel: conv.index(image, channel, line, first + row),
            )
