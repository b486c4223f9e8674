"""Forms of definition that kernel generators and the memory planner recognise.

A structure is a hint: the tensor that carries one keeps its plain definition, which is used when
no generator claims it and which the generators are tested against.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from onnxcc.loops.scalar import Scalar
from onnxcc.loops.tensor import Index, Tensor
from onnxcc.symbolic import Dim, ceil_div, maximum, minimum


@dataclass(frozen=True)
class Window:
    """A window along one axis of length `size`, which has `count` positions.

    `before` and `after` are the padding at each end.
    """

    size: Dim
    kernel: int
    stride: int
    dilation: int
    before: Dim
    after: Dim
    count: Dim

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def source(self, position: Dim, tap: Dim = 0) -> Dim:
        return position * self.stride + tap * self.dilation - self.before

    def taps(self, position: Dim, padding: bool = False) -> tuple[Dim, Dim]:
        """The first tap that lies in the input, or in its padding too, and how many do."""
        start = self.source(position, 0)
        first = 0 if padding else maximum(ceil_div(-start, self.dilation), 0)
        end = self.size + (self.after if padding else 0)
        return first, minimum(ceil_div(end - start, self.dilation), self.kernel) - first


@dataclass(frozen=True, eq=False)
class Convolution:
    """`input` [N, C, ...] with `weights` [M, C/groups, ...] gives [N, M, ...]; no bias.

    An input of bytes gives int32 sums of its distances from `zero`, and has int32 weights.
    """

    input: Tensor
    weights: Tensor
    windows: tuple[Window, ...]  # for each spatial axis
    groups: int
    zero: int = 0

    def windows_of(self, result: Tensor) -> list[Window]:
        """With the simplest expressions for their lengths, which the two tensors have by now."""
        axes = zip(self.windows, self.input.shape[2:], result.shape[2:])
        return [replace(window, size=size, count=count) for window, size, count in axes]


@dataclass(frozen=True, eq=False)
class Product:
    """`left` [..., M, K] by `right`, which is [K, N] or has the same batch axes as `left`.

    `zero` is as for a convolution.
    """

    left: Tensor
    right: Tensor
    zero: int = 0


@dataclass(frozen=True, eq=False)
class Dequantized:
    """`(values - zero) * scale`, or without a scale the integer difference. Both broadcast."""

    values: Tensor
    zero: Tensor | None
    scale: Tensor | None = None


class AllowsByteRows:
    """Quantized weights whose file lets the rows that multiply them be rounded to 8 bits."""


@dataclass(frozen=True, eq=False)
class Quantized:
    """The nearest steps to `source`, for a `scale` and a `zero` that are single or broadcast."""

    source: Tensor
    zero: Tensor
    scale: Tensor


@dataclass(frozen=True, eq=False)
class Appended:
    """A key-value cache: `past`, with `count` new rows along an axis.

    `row` takes an index among the new rows, and gives its position along that axis.
    """

    past: Tensor
    axis: int
    count: Dim
    row: Callable[[Index], Scalar]


@dataclass(frozen=True, eq=False)
class Concatenation:
    parts: tuple[Tensor, ...]
    axis: int
