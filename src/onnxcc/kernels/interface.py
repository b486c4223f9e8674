"""What a kernel generator asks of the compiler, and what it is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from onnxcc import symbolic
from onnxcc.dtypes import FLOAT32, Array
from onnxcc.emit import Assignment, Buffer, Function, Space, View, emit_nest
from onnxcc.emit.axes import loops_over
from onnxcc.loops import Index, Scalar, Tensor
from onnxcc.loops.scalar import Counter
from onnxcc.symbolic import Dim


@dataclass(frozen=True)
class Operand:
    """A tensor that a kernel reads through a view.

    With an `order`, the last axis in it has stride one, and the `merged` axes, which are next to each
    other in it, have strides that let them be walked as one. With `overreads`, the kernel may read
    a vector that starts in the tensor and ends past it.
    """

    tensor: Tensor
    order: tuple[int, ...] | None = None
    merged: tuple[int, ...] = ()
    overreads: bool = False


@dataclass(frozen=True)
class Output:
    """Where a kernel's sums go. The kernel applies `scale` and `bias`, one for each channel."""

    scale: Array | None
    bias: Array | None
    epilogue: Callable[[Scalar, Index], Assignment]

    def finish(
        self, out: Function, extents: Sequence[Dim], sums: Callable[[Index], tuple[Scalar, Index]]
    ) -> None:
        """Run the epilogue over a tile. `sums` gives, for a place in it, the sum and its index."""
        place = tuple(0 if extent == 1 else Counter(extent).expr for extent in extents)
        emit_nest(out, loops_over(place, extents), self.epilogue(*sums(place)))

    def scaled(self, weights: Array) -> Array:
        """Weights whose first axis is the channel, with the scale folded in."""
        if self.scale is None:
            return weights
        return weights * self.scale.reshape(-1, *[1] * (weights.ndim - 1))


class Kernel(Protocol):
    name: str
    operands: Sequence[Operand]
    order: tuple[int, ...]  # the layout in which it would like to write; the channel comes last
    folds: bool  # whether it can take a scale and a bias
    flops: Dim  # as the plain definition would count them

    def emit(self, out: Function, views: Sequence[View], output: Output) -> None: ...


def weights_buffer(count: int, content: Callable[[], Array]) -> Buffer:
    return Buffer("packed", FLOAT32, (count,), Space.WEIGHTS, content=content)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def padded(array: Array, axis: int, multiple: int) -> Array:
    """With zeros added along one axis, up to a multiple."""
    extra = -array.shape[axis] % multiple
    return (
        np.pad(array, [(0, extra * (a == axis % array.ndim)) for a in range(array.ndim)])
        if extra
        else array
    )


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def typical(*dims: Dim) -> int:
    """The product of some sizes at the reference size."""
    return max(symbolic.nominal(symbolic.product(dims)), 1)


def merged_stride(view: View, shape: Sequence[Dim], axes: Sequence[int]) -> Dim:
    """The stride at which an operand's merged axes are walked."""
    return next((view.strides[axis] for axis in reversed(axes) if shape[axis] != 1), 0)
