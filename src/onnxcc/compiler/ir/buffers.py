"""Memory as the generated code sees it: buffers, and strided views into them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from onnxcc import symbolic
from onnxcc.base.dtypes import Array, DType
from onnxcc.loops import Scalar, Shape
from onnxcc.symbolic import Dim

ALIGNMENT = 64  # bytes, of every buffer


def aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


class Space(Enum):
    ARENA = "arena"
    INPUT = "input"
    OUTPUT = "output"
    WEIGHTS = "weights"
    RANDOM = "random"  # the seed and the run's number, from the caller's context
    PRESENCE = "presence"  # whether the data of an optional input is not null
    SCRATCH = "scratch"  # private to one thread, for the length of one step


@dataclass(eq=False)
class Buffer:
    """`position` says which input or output it is.

    Weights are made only when they are written to their file: `content` gives them piece by piece.
    """

    name: str
    dtype: DType
    shape: Shape
    space: Space = Space.ARENA
    position: int = 0
    content: Callable[[], Iterable[Array]] | None = None

    @property
    def nominal_bytes(self) -> int:
        return max(symbolic.nominal(symbolic.product(self.shape)), 0) * self.dtype.itemsize

    def __repr__(self) -> str:
        return self.name

    def __getitem__(self, address: Dim) -> Scalar:
        return Scalar("read", self.dtype, dims=(symbolic.recombine(address),), detail=self)


@dataclass(frozen=True)
class View:
    """A tensor in a buffer. Offset and strides count elements."""

    buffer: Buffer
    offset: Dim
    strides: tuple[Dim, ...]

    @staticmethod
    def dense(buffer: Buffer, shape: Shape, order: Sequence[int]) -> View:
        """Packed without gaps, with the axes in `order` from outermost to innermost."""
        place = {axis: depth for depth, axis in enumerate(order)}
        strides = (
            symbolic.product(shape[inner] for inner in order[place[axis] + 1 :])
            for axis in range(len(shape))
        )
        return View(buffer, 0, tuple(strides))

    def address(self, index: Sequence[Dim]) -> Dim:
        steps = (i * stride for i, stride in zip(index, self.strides))
        return symbolic.recombine(sum(steps, self.offset))

    def shifted(self, axis: int, start: Dim) -> View:
        return View(self.buffer, self.offset + start * self.strides[axis], self.strides)

    def __getitem__(self, index: Sequence[Dim]) -> Scalar:
        return self.buffer[self.address(index)]


class Store(NamedTuple):
    buffer: Buffer
    address: Dim
    value: Scalar
