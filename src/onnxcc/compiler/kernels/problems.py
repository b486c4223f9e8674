"""What a kernel is asked to compute, as sizes alone: a matrix product or a 2-D convolution.

Two layers with equal problems can run the same code, so the weights take no part in comparing.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from onnxcc import loops, symbolic
from onnxcc.base.dtypes import Array, DType
from onnxcc.compiler.ir.buffers import View
from onnxcc.compiler.ir.loop_transforms import Loop, counters, loops_over
from onnxcc.loops import Index, Shape, Window
from onnxcc.symbolic import Dim


class Range(NamedTuple):
    start: Dim
    length: Dim


type Ranges = Mapping[int, Range]  # by axis; the others are whole


class Footprint(NamedTuple):
    """The elements of an operand that one element of the result reads: `index`, over `loops`."""

    place: Index
    loops: list[Loop]


def narrowed(shape: Shape, ranges: Ranges) -> Shape:
    return tuple(ranges[axis].length if axis in ranges else n for axis, n in enumerate(shape))


def typical(*dims: Dim) -> int:
    """The product of some sizes at the reference size."""
    return max(symbolic.nominal(symbolic.product(dims)), 1)


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


@dataclass(frozen=True)
class MatMul:
    """`left` has its depth on the last axis of `order`, where the result has its columns.

    The constant `weights` are [depth, columns]. Without them the right operand is computed, and
    has a matrix for each place along the first `batched` axes.
    """

    left: Shape
    order: tuple[int, ...]
    columns: Dim
    source: DType  # of `left`
    zero: int  # its zero point
    batched: int = 0
    weights: Array | None = field(default=None, compare=False, repr=False)

    @property
    def algorithm(self) -> str:
        """As reports name it. A pointwise convolution sums along an axis other than its last."""
        return "matmul" if self.order[-1] == len(self.order) - 1 else "pointwise"

    @property
    def depth(self) -> Dim:
        return self.left[self.order[-1]]

    @property
    def rows(self) -> Dim:
        """Of one matrix."""
        return symbolic.product(self.left[axis] for axis in self.order[self.batched : -1])

    @property
    def flops(self) -> Dim:
        return 2 * symbolic.product(self.left) * self.columns

    def narrowed(self, ranges: Ranges) -> tuple[MatMul, Ranges]:
        """A part of the result, and the part of the input that it reads."""
        return replace(self, left=narrowed(self.left, ranges)), ranges

    def footprint(self, index: Index) -> Footprint:
        along = counters([self.depth])
        return Footprint(
            loops.replace(index, self.order[-1], along[0]), loops_over(along, [self.depth])
        )


class Strides(NamedTuple):
    batch: Dim
    channel: Dim
    y: Dim
    x: Dim


@dataclass(frozen=True)
class Conv2d:
    """One with a single spatial axis has rank 3 and a height of 1. Channels are those of a group.

    `weights` are [groups, height, width, channels, filters].
    """

    rank: int
    batch: Dim
    y: Window
    x: Window
    groups: int
    channels: int
    filters: int
    source: DType  # of the input
    zero: int  # its zero point
    cached: bool  # whether the model is small enough for its weights to stay cached between runs
    weights: Array = field(compare=False, repr=False)

    @property
    def order(self) -> tuple[int, ...]:
        return channels_last(self.rank)

    @property
    def input_shape(self) -> Shape:
        return self.index(self.batch, self.groups * self.channels, self.y.size, self.x.size)

    @property
    def pixels(self) -> Dim:
        return self.batch * self.y.count * self.x.count

    @property
    def taps(self) -> int:
        return self.y.kernel * self.x.kernel

    @property
    def flops(self) -> Dim:
        return 2 * self.pixels * self.groups * self.filters * self.channels * self.taps

    def inside(self, y: Dim, x: Dim) -> Dim:
        """Whether a place is in the input, and not in its padding."""
        return symbolic.all_of(y >= 0, y < self.y.size, x >= 0, x < self.x.size)

    def strides(self, view: View) -> Strides:
        batch, channel, *spatial = view.strides
        return Strides(batch, channel, *[0, *spatial][-2:])

    def index(self, image: Dim, channel: Dim, y: Dim, x: Dim) -> Index:
        return (image, channel, y, x) if self.rank == 4 else (image, channel, x)

    def narrowed(self, ranges: Ranges) -> tuple[Conv2d, Ranges]:
        """A part of the result, and the part of the input that it reads."""
        read, windows = dict(ranges), [self.y, self.x]
        for axis in ranges.keys() - {0}:
            read[axis], windows[axis - self.rank] = _under(windows[axis - self.rank], ranges[axis])
        batch = ranges[0].length if 0 in ranges else self.batch
        return replace(self, batch=batch, y=windows[0], x=windows[1]), read

    def footprint(self, index: Index) -> Footprint:
        extents = (self.groups * self.channels, self.y.kernel, self.x.kernel)
        channel, down, across = along = counters(extents)
        y, x = self.y.source(index[-2], down), self.x.source(index[-1], across)
        return Footprint(self.index(index[0], channel, y, x), loops_over(along, extents))


def _under(window: Window, rows: Range) -> tuple[Range, Window]:
    """The rows of the input that lie under some positions of a window, and the window on those."""
    top, length = window.source(rows.start), (rows.length - 1) * window.stride + window.span
    above, below = symbolic.maximum(-top, 0), symbolic.maximum(top + length - window.size, 0)
    # Written as a difference, the length has an evident bound whatever the height.
    size = symbolic.maximum(length - above - below, 0)
    part = replace(window, size=size, before=above, count=rows.length)
    return Range(symbolic.maximum(top, 0), size), part
