"""What a kernel generator asks of the compiler, and what it is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np

from onnxcc import symbolic
from onnxcc.base.dtypes import FLOAT32, Array, DType
from onnxcc.emit import Assignment, Buffer, Function, Space, View, emit_nest
from onnxcc.emit.axes import loops_over
from onnxcc.emit.prefetch import prefetch
from onnxcc.loops import Index, Scalar, Tensor
from onnxcc.loops.rewrite import nodes
from onnxcc.loops.scalar import Counter
from onnxcc.symbolic import Dim


@dataclass(frozen=True)
class Operand:
    """A tensor that a kernel reads through a view.

    With an `order`, the last axis in it has stride one, and the `merged` axes, which are next to
    each other in it, can be walked as one. With `overreads`, the kernel may read a
    vector that starts in the tensor and ends past it.
    """

    tensor: Tensor
    order: tuple[int, ...] | None = None
    merged: tuple[int, ...] = ()
    overreads: bool = False


@dataclass(frozen=True)
class Output:
    """Where a kernel's sums go, as `dtype`. It applies `scale` and `bias`, one for each channel.

    `strides` are those of the place where the epilogue stores, along the axes of the sums.
    """

    dtype: DType
    scale: Array | None
    bias: Array | None
    strides: tuple[Dim, ...]
    epilogue: Callable[[Scalar, Index], Assignment]

    def finish(
        self, out: Function, extents: Sequence[Dim], sums: Callable[[Index], tuple[Scalar, Index]]
    ) -> None:
        """Run the epilogue over a tile. `sums` gives, for a place in it, the sum and its index."""
        place = counters(extents)
        emit_nest(out, loops_over(place, extents), self.epilogue(*sums(place)))

    def anticipate(
        self, out: Function, extents: Sequence[Dim], index: Callable[[Index], Index]
    ) -> None:
        """Start to fetch what the epilogue will read and write for a tile."""
        place, sums = counters(extents), Buffer("sums", self.dtype, (1,), Space.LOCAL)
        buffer, address, value = self.epilogue(sums[0], index(place))
        prefetch(out, loops_over(place, extents), buffer[address], write=True)
        for node in nodes(value):
            if node.op == "read":
                prefetch(out, loops_over(place, extents), node)

    def scaled(self, weights: Array) -> Array:
        """Weights as [groups, ..., channels of a group], with the scale folded in."""
        if self.scale is None:
            return weights
        scaled: Array = weights * self.scale.reshape(len(weights), *[1] * (weights.ndim - 2), -1)
        return scaled


class Kernel(Protocol):
    name: str
    order: tuple[int, ...]  # the layout in which it would like to write; the channel comes last
    folds: bool  # whether it can take a scale and a bias
    flops: Dim  # as the plain definition would count them

    @property
    def operands(self) -> Sequence[Operand]: ...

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


def merged_stride(strides: Sequence[Dim], shape: Sequence[Dim], axes: Sequence[int]) -> Dim:
    """The stride at which some axes are walked as one."""
    return next((strides[axis] for axis in reversed(axes) if shape[axis] != 1), 0)


def is_merged(strides: Sequence[Dim], shape: Sequence[Dim], axes: Sequence[int]) -> bool:
    """Whether some axes can be walked as one."""
    long = [axis for axis in axes if shape[axis] != 1]
    return all(strides[a] == strides[b] * shape[b] for a, b in pairwise(long))


def labelled(kernel: str, arithmetic: str) -> str:
    return f"{kernel} {arithmetic}".rstrip()


def counters(extents: Sequence[Dim]) -> Index:
    return tuple(0 if extent == 1 else Counter(extent).expr for extent in extents)


def copy(
    out: Function,
    extents: Sequence[Dim],
    target: Buffer,
    strides: Sequence[Dim],
    element: Callable[..., Scalar],
    offset: Dim = 0,
) -> None:
    """Store `element(*index)` for every index below `extents`."""
    index = counters(extents)
    address = View(target, offset, tuple(strides)).address(index)
    emit_nest(out, loops_over(index, extents), Assignment(target, address, element(*index)))
