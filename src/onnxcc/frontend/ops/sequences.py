"""Sequences and optional values. Neither exists at run time: both are resolved while compiling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from onnxcc import symbolic
from onnxcc.base.dtypes import BOOL, INT64
from onnxcc.base.errors import ModelError, UnsupportedError
from onnxcc.frontend.ops.arguments import constant_size
from onnxcc.frontend.ops.movement import concat, narrow, reshape_to, split, stack
from onnxcc.frontend.ops.registry import Subgraph, op
from onnxcc.loops import Tensor, normalize_axis, replace, require, to_size
from onnxcc.loops.scalar import switch
from onnxcc.symbolic import Dim

MAX_LENGTH = 4096
"""Tensors in a sequence that is written out, and iterations of a loop that is unrolled."""


@dataclass(frozen=True)
class TensorSequence:
    """A sequence of tensors. `at` gives the one at a position, which must be in range."""

    length: Dim
    at: Callable[[Dim], Tensor]

    @staticmethod
    def of(tensors: Sequence[Tensor]) -> TensorSequence:
        if len({tensor.dtype for tensor in tensors}) > 1:
            raise ModelError("would make a sequence of tensors of different types")
        return TensorSequence(len(tensors), lambda position: _chosen(tensors, position))

    def tensors(self) -> list[Tensor]:
        length = constant_size(self.length)
        if length > MAX_LENGTH:
            raise UnsupportedError(f"needs {length:,} tensors, and the limit is {MAX_LENGTH:,}")
        return [self.at(position) for position in range(length)]


class Nothing:
    """An empty optional value. A non-empty one is represented by its element."""


type Value = Tensor | TensorSequence | Nothing


def _chosen(tensors: Sequence[Tensor], position: Dim) -> Tensor:
    if isinstance(position, int) or len({tensor.rank for tensor in tensors}) != 1:
        return tensors[constant_size(position)]
    shape = [
        sizes[0]
        if len(set(sizes)) == 1
        else sum(symbolic.equal(position, k) * size for k, size in enumerate(sizes))
        for sizes in zip(*(tensor.shape for tensor in tensors))
    ]
    cases, dtype = range(len(tensors)), tensors[0].dtype
    return Tensor(shape, dtype, lambda i: switch(position, cases, lambda k: tensors[k][i]))


def _place(position: Tensor, length: Dim, last: Dim) -> Dim:
    place = to_size(position.item(), "position")
    fits = symbolic.all_of(place >= -length, place <= last)
    require(fits, "gets the position {} for a sequence of length {}", place, length)
    return symbolic.select(place < 0, place + length, place)


@op("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> TensorSequence:
    return TensorSequence.of([])


@op("SequenceConstruct")
def sequence_construct(*tensors: Tensor) -> TensorSequence:
    return TensorSequence.of(tensors)


@op("SequenceLength")
def sequence_length(sequence: TensorSequence) -> Tensor:
    return Tensor((), INT64, lambda _: sequence.length)


@op("SequenceAt")
def sequence_at(sequence: TensorSequence, position: Tensor) -> Tensor:
    return sequence.at(_place(position, sequence.length, sequence.length - 1))


@op("SequenceInsert")
def sequence_insert(
    sequence: TensorSequence, tensor: Tensor, position: Tensor | None = None
) -> TensorSequence:
    tensors = sequence.tensors()
    place = _place(position, len(tensors), len(tensors)) if position else len(tensors)
    tensors.insert(constant_size(place), tensor)
    return TensorSequence.of(tensors)


@op("SequenceErase")
def sequence_erase(sequence: TensorSequence, position: Tensor | None = None) -> TensorSequence:
    tensors = sequence.tensors()
    place = _place(position or Tensor.constant(-1), len(tensors), len(tensors) - 1)
    del tensors[constant_size(place)]
    return TensorSequence.of(tensors)


@op("SplitToSequence")
def split_to_sequence(
    x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorSequence:
    axis = normalize_axis(axis, x.rank)
    if sizes is not None and sizes.rank:
        return TensorSequence.of(split(x, sizes, axis=axis, outputs=constant_size(sizes.size)))
    total, chunk = x.shape[axis], to_size(sizes.item()) if sizes else 1
    require(chunk >= 1, "needs parts of at least one element and gets {}", chunk)

    def at(position: Dim) -> Tensor:
        length = symbolic.clamp(total - position * chunk, 1, chunk)
        part = narrow(x, axis, position * chunk, length)
        return part if sizes or keepdims else reshape_to(part, replace(x.shape, axis))

    return TensorSequence(symbolic.ceil_div(total, chunk), at)


@op("ConcatFromSequence")
def concat_from_sequence(sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> Tensor:
    if not (tensors := sequence.tensors()):
        raise ModelError("cannot join an empty sequence")
    return stack(tensors, axis) if new_axis else concat(*tensors, axis=axis)


@op("SequenceMap")
def sequence_map(
    sequence: TensorSequence, *others: Tensor | TensorSequence, body: Subgraph, outputs: int
) -> list[TensorSequence]:
    first = sequence.tensors()
    columns = [x.tensors() if isinstance(x, TensorSequence) else [x] * len(first) for x in others]
    if any(len(column) != len(first) for column in columns):
        raise ModelError("needs sequences of one length")
    rows = [body(*arguments) for arguments in zip(first, *columns)]
    return [TensorSequence.of([row[k] for row in rows]) for k in range(outputs)]


@op("Optional")
def optional(element: Value | None = None, *, type: Any = None) -> Value:
    return element or Nothing()


@op("OptionalHasElement")
def optional_has_element(value: Value | None = None) -> Tensor:
    return Tensor.constant(isinstance(value, Tensor | TensorSequence), BOOL)


@op("OptionalGetElement")
def optional_get_element(value: Value) -> Value:
    if isinstance(value, Nothing):
        raise ModelError("reads an optional value that is empty")
    return value
