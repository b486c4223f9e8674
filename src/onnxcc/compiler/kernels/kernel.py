"""The interface of a kernel: what it needs, what it costs, and how its code is built."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import ClassVar, Self

import numpy as np

from onnxcc.base.dtypes import FLOAT32, Array, DType
from onnxcc.compiler.ir.buffers import Buffer, Space, Store, View
from onnxcc.compiler.ir.loop_transforms import Readdress, bindings, counters, loops_over
from onnxcc.compiler.ir.nests import build_nest, prefetch
from onnxcc.compiler.ir.step_builder import StepBuilder
from onnxcc.compiler.ir.vector_forms import known_stride
from onnxcc.compiler.kernels.fixed_point import FixedPoint
from onnxcc.compiler.kernels.problems import Conv2d, Footprint, MatMul, Ranges
from onnxcc.loops import Index, Scalar, Shape, Tensor
from onnxcc.loops.rewrite import nodes
from onnxcc.symbolic import Dim, Expr

type Workspace = Mapping[str, Buffer]  # a kernel's packed weights and scratch, by name


@dataclass(frozen=True)
class Operand:
    """What a kernel asks of the view through which it reads a tensor.

    With an `order`, the last axis in it has stride one, and the `merged` axes, which are next to
    each other in it, can be walked as one. With `overreads`, the kernel may read a
    vector that starts in the tensor and ends past it.
    """

    shape: Shape
    order: tuple[int, ...] | None = None
    merged: tuple[int, ...] = ()
    overreads: bool = False


def sums_of(dtype: DType) -> Scalar:
    """Stands for a kernel's result in the expression of its epilogue."""
    return Scalar("local", dtype, detail="sums")


@dataclass(frozen=True)
class Epilogue:
    """What becomes of the result at `index`: the kernel applies `scale` and `bias`, one for each
    channel, and `store` takes the outcome from there as `sums_of(dtype)`."""

    index: Index
    dtype: DType
    store: Store
    scale: Array | None
    bias: Array | None
    fixed_point: FixedPoint | None = None  # in their place, where `dtype` is a byte

    @cached_property
    def strides(self) -> tuple[Dim, ...]:
        """Of the place that is stored to."""
        variables = (i.atom if isinstance(i, Expr) else None for i in self.index)
        return tuple(known_stride(self.store.address, v) if v else 0 for v in variables)

    def at(self, sums: Scalar, index: Index) -> Store:
        rewriter = Readdress(bindings(self.index, index))
        rewriter.replace(sums_of(self.dtype), sums.cast(self.dtype))
        return Store(
            self.store.buffer, rewriter.dim(self.store.address), rewriter(self.store.value)
        )

    def build(
        self,
        out: StepBuilder,
        extents: Sequence[Dim],
        sums: Callable[[Index], tuple[Scalar, Index]],
    ) -> None:
        """Run over a tile. `sums` gives, for a place in it, the result and its index."""
        place = counters(extents)
        build_nest(out, loops_over(place, extents), self.at(*sums(place)))

    def prefetch(
        self, out: StepBuilder, extents: Sequence[Dim], index: Callable[[Index], Index]
    ) -> None:
        """Start to fetch what will be read and written for a tile."""
        place = counters(extents)
        buffer, address, value = self.at(sums_of(self.dtype), index(place))
        prefetch(out, loops_over(place, extents), buffer[address], write=True)
        for node in nodes(value):
            if node.op == "read":
                prefetch(out, loops_over(place, extents), node)


@dataclass(frozen=True)
class Kernel(ABC):
    """One candidate for a problem: an algorithm, with every size of its tiles chosen."""

    problem: MatMul | Conv2d

    folds: ClassVar[bool] = True  # whether it can take an epilogue's scale and bias

    @property
    @abstractmethod
    def name(self) -> str:
        """The algorithm and its arithmetic, as reports show them."""

    @property
    @abstractmethod
    def tile(self) -> str:
        """The rows and columns that it keeps in registers."""

    @property
    @abstractmethod
    def cycles(self) -> float:
        """An estimate for the reference size, on one core."""

    @property
    def requantizes(self) -> bool:
        """Whether it can take an epilogue's `fixed_point`, where the target has the helpers."""
        return False

    @property
    def cost(self) -> float:
        """By which the candidates for one problem are compared."""
        return self.cycles

    @property
    @abstractmethod
    def weight_bytes(self) -> int:
        """About as many as one run reads."""

    @property
    @abstractmethod
    def operands(self) -> Sequence[Operand]: ...

    def inputs(self, first: Tensor, second: Tensor) -> list[Tensor]:
        """The tensor for each operand, given the two factors. It may define new tensors."""
        return [first]

    @abstractmethod
    def workspace(self, epilogue: Epilogue) -> Workspace: ...

    def mixing(self, name: str) -> Array | None:
        """The matrix of [products, taps], if that entry of the workspace holds sums of taps."""
        return None

    def arranged(self, name: str, weights: Array, epilogue: Epilogue) -> Iterable[Array]:
        """That entry's content for other weights. Those have been through any `mixing` already."""
        other = replace(self, problem=replace(self.problem, weights=weights))
        buffer = other.workspace(epilogue)[name]
        assert buffer.content is not None
        return (np.asarray(piece, buffer.dtype) for piece in buffer.content())

    @abstractmethod
    def build(
        self, out: StepBuilder, views: Sequence[View], epilogue: Epilogue, workspace: Workspace
    ) -> None: ...

    @property
    def divisible_axes(self) -> Sequence[int]:
        """The axes of the result that `narrowed` takes."""
        return self.problem.order[:-1]

    def narrowed(self, ranges: Ranges) -> tuple[Self, list[Ranges]]:
        """The kernel for a part of the result, and the part of each operand that it reads."""
        problem, read = self.problem.narrowed(ranges)
        return replace(self, problem=problem), [read]

    def footprints(self, index: Index) -> list[Footprint]:
        return [self.problem.footprint(index)]


def scratch(name: str, count: int, dtype: DType = FLOAT32) -> dict[str, Buffer]:
    """An entry of a workspace that is private to a thread. A vector may be read past its end."""
    return {name: Buffer(name, dtype, (count,), Space.SCRATCH)}


def packed(name: str, count: int, content: Callable[[], Iterable[Array]]) -> dict[str, Buffer]:
    """An entry of a workspace that lies in the weights file, as 32-bit words."""
    return {name: Buffer(name, FLOAT32, (count,), Space.WEIGHTS, content=content)}


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def padded(array: Array, axis: int, multiple: int) -> Array:
    """With zeros added along one axis, up to a multiple."""
    if not (extra := -array.shape[axis] % multiple):
        return array
    return np.pad(array, [(0, extra * (a == axis % array.ndim)) for a in range(array.ndim)])


def merged_stride(strides: Sequence[Dim], shape: Sequence[Dim], axes: Sequence[int]) -> Dim:
    """The stride at which some axes are walked as one."""
    return next((strides[axis] for axis in reversed(axes) if shape[axis] != 1), 0)


def is_merged(strides: Sequence[Dim], shape: Sequence[Dim], axes: Sequence[int]) -> bool:
    """Whether some axes can be walked as one."""
    long = [axis for axis in axes if shape[axis] != 1]
    return all(strides[a] == strides[b] * shape[b] for a, b in pairwise(long))
