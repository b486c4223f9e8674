"""Gathers the input under a run of output pixels, with its padding, as signed bytes.

A band is ordered by column, then by row, then by channel. So the window of each pixel is one
stretch of it, and neighbouring windows share the columns in which they overlap.
"""

from dataclasses import dataclass

from onnxcc import symbolic
from onnxcc.base.dtypes import INT8, UINT8, DType
from onnxcc.compiler.ir.buffers import View
from onnxcc.compiler.ir.builder import Builder, Library
from onnxcc.compiler.ir.step_builder import StepBuilder
from onnxcc.compiler.ir.syntax import OFFSET, Expression, Function, pointer_type
from onnxcc.compiler.kernels.problems import Conv2d
from onnxcc.symbolic import Dim

FEW_CHANNELS = 8  # below this, bytes are copied one by one, and from any layout
_VECTOR = 16  # bytes


def signed_zero(dtype: DType, zero: int) -> int:
    """A zero point as it is once the bytes are signed."""
    return zero - 128 * (dtype == UINT8)


def signed(value: Expression, dtype: DType) -> Expression:
    return value.cast("int32_t") - 128 * (dtype == UINT8)


@dataclass(frozen=True)
class Band:
    """For a convolution of which `channels` are gathered at a time."""

    conv: Conv2d
    channels: int

    @property
    def _spacing(self) -> int:
        """Of the band's columns in the input."""
        x = self.conv.x
        return x.stride if x.kernel == 1 else x.dilation

    @property
    def _overlaps(self) -> bool:
        x = self.conv.x
        return x.stride % self._spacing == 0 and x.stride // self._spacing <= x.kernel

    @property
    def _advance(self) -> int:
        """Columns from one window to the next."""
        return self.conv.x.stride // self._spacing if self._overlaps else self.conv.x.kernel

    @property
    def pixel_step(self) -> int:
        return self._advance * self.conv.y.kernel * self.channels

    def size(self, pixels: int) -> int:
        return (pixels - 1) * self.pixel_step + self.conv.taps * self.channels

    def gather(
        self, out: StepBuilder, band: Expression, view: View, corner: tuple[Dim, ...], pixels: Dim
    ) -> None:
        """`corner` is the image, the first channel, and the line and column of the first pixel."""
        conv, (image, channel, line, pixel) = self.conv, corner
        x, y, strides, spacing = conv.x, conv.y, conv.strides(view), self._spacing
        wide = self.channels >= FEW_CHANNELS and strides.channel == 1
        function = out.library.function(_gather, conv.source, wide)
        top = out.let(y.source(line), "y")
        columns = (pixels - 1) * self._advance + x.kernel if self._overlaps else x.kernel
        with out.count(1 if self._overlaps else pixels, "pixel") as k:
            left = out.let(x.source(pixel + k), "x")
            sizes = (
                view.address(conv.index(image, channel, top, left)),
                *(y.kernel, strides.y * y.dilation),
                *(symbolic.ceil_div(edge - top, y.dilation) for edge in (0, y.size)),
                *(columns, strides.x * spacing),
                *(symbolic.ceil_div(edge - left, spacing) for edge in (0, x.size)),
                *(self.channels, strides.channel, signed_zero(conv.source, conv.zero)),
            )
            place = band + out.dim(k * self.pixel_step)
            out.call(function, place, out.base(view.buffer), *map(out.dim, sizes))


def _gather(library: Library, dtype: DType, wide: bool) -> Function:
    """Rows from `top` to `bottom` and columns from `left` to `right` exist. Those four may lie
    outside the band, and `corner`, where the band starts in the map, outside the map."""
    out = Builder(library)
    band, source = out.parameter("int8_t *", "band"), out.parameter(pointer_type(dtype), "map")
    corner, rows, y_step, top, bottom = out.offsets("corner", "rows", "y_step", "top", "bottom")
    columns, x_step, left, right = out.offsets("columns", "x_step", "left", "right")
    channels, channel_step, zero = out.offsets("channels", "channel_step", "zero")

    def clamped(
        name: str, value: Expression, low: Expression | int, high: Expression
    ) -> Expression:
        return out.declare(
            OFFSET, name, (value < low).choose(low, (value > high).choose(high, value))
        )

    first_row, first = clamped("first_row", top, 0, rows), clamped("first", left, 0, columns)
    end_row, end = clamped("end_row", bottom, 0, rows), clamped("end", right, first, columns)
    pitch = out.declare(OFFSET, "pitch", rows * channels)

    def pad(start: Expression | int, count: Expression) -> None:
        out.call(
            "fill_bytes", band + start * pitch, zero.cast("int"), (count * pitch).cast("size_t")
        )

    with out.when((end_row - first_row) < rows):
        pad(0, columns)
    with out.otherwise():
        for start, count in ((0, first), (end, columns - end)):
            with out.when(count > 0):
                pad(start, count)
    with out.range("row", first_row, end_row, kind=OFFSET) as row:
        line = out.declare(OFFSET, "line", corner + row * y_step + first * x_step)
        with out.block() if wide else out.range("c", 0, channels, kind=OFFSET) as c:
            at = out.declare(OFFSET, "at", line if c is None else line + c * channel_step)
            start = out.declare(OFFSET, "start", row * channels + (c or 0))
            places = start + first * pitch, out.declare(OFFSET, "stop", start + end * pitch)
            with out.range("to", *places, pitch, kind=OFFSET) as to:
                if wide:
                    out.call(library.function(copy, dtype), band + to, source + at, channels)
                else:
                    out.assign(band[to], signed(source[at], dtype).cast("int8_t"))
                out.add(at, x_step)
    return out.function(f"gather_{dtype}_{'pixels' if wide else 'bytes'}")


def copy(library: Library, dtype: DType, step: int = _VECTOR) -> Function:
    """Copies at least one byte and makes it signed. Each 16 go `step` beyond the 16 before."""
    out, unit = Builder(library), library.target.isa.integer_unit
    target, source = (
        out.parameter("int8_t *", "target"),
        out.parameter(pointer_type(dtype), "source"),
    )
    count = out.parameter(OFFSET, "count")
    if (dtype, step) == (INT8, _VECTOR):
        out.call("memcpy", target, source, count.cast("size_t"))
    else:
        with out.range("k", 0, count, kind=OFFSET) as k:
            place = k if step == _VECTOR else k / _VECTOR * step + k % _VECTOR
            out.assign(target[place], signed(source[k], dtype).cast("int8_t"))
    function = out.function(f"copy_{dtype}", inline=True)
    function.intrinsic = unit.copy(step, dtype == UINT8) if unit and unit.copy else None
    return function
