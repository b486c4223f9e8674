"""A convolution seen in two dimensions, which is how the convolution kernels take it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from onnxcc import symbolic
from onnxcc.base.dtypes import Array
from onnxcc.emit import View
from onnxcc.kernels.interface import typical
from onnxcc.loops import Convolution, Index, Tensor
from onnxcc.symbolic import Dim


@dataclass(frozen=True)
class Axis:
    size: Dim  # of the input
    count: Dim  # of the output
    kernel: int
    stride: int
    dilation: int
    pad: Dim

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def source(self, position: Dim, tap: Dim = 0) -> Dim:
        return position * self.stride + tap * self.dilation - self.pad


class Strides(NamedTuple):
    batch: Dim
    channel: Dim
    y: Dim
    x: Dim


@dataclass(frozen=True)
class Planar:
    """One with a single spatial axis has a height of one. Channel counts are those of one group."""

    result: Tensor
    form: Convolution
    y: Axis
    x: Axis
    channels: int
    filters: int

    @staticmethod
    def of(result: Tensor, form: Convolution) -> Planar:
        filters, channels, *kernel = map(typical, form.weights.shape)
        sizes = zip(
            form.input.shape[2:], result.shape[2:], kernel, form.strides, form.dilations, form.pads
        )
        *_, y, x = Axis(1, 1, 1, 1, 1, 0), *(Axis(*fields) for fields in sizes)
        return Planar(result, form, y, x, channels, filters // form.groups)

    @property
    def batch(self) -> Dim:
        return self.result.shape[0]

    @property
    def groups(self) -> int:
        return self.form.groups

    @property
    def flops(self) -> Dim:
        return 2 * self.result.size * self.channels * self.y.kernel * self.x.kernel

    def weights(self) -> Array:
        """As [groups, height, width, channels, filters]."""
        shape = (self.groups, self.filters, self.channels, self.y.kernel, self.x.kernel)
        return self.form.weights.numpy().reshape(shape).transpose(0, 3, 4, 2, 1)

    def inside(self, y: Dim, x: Dim) -> Dim:
        """Whether a place is in the input, and not in its padding."""
        return symbolic.all_of(y >= 0, y < self.y.size, x >= 0, x < self.x.size)

    def strides(self, view: View) -> Strides:
        batch, channel, *spatial = view.strides
        return Strides(batch, channel, *[0, *spatial][-2:])

    def index(self, image: Dim, channel: Dim, y: Dim, x: Dim) -> Index:
        return (image, channel, y, x) if self.result.rank == 4 else (image, channel, x)
