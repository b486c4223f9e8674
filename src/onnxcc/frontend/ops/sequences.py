"""The operators on sequences and optional values. `containers` says how those are represented."""

from collections.abc import Callable, Sequence
from typing import Any

from onnxcc import symbolic
from onnxcc.base import limits
from onnxcc.base.containers import NO_AXIS
from onnxcc.base.dtypes import BOOL, INT64
from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops.arguments import dtype_of, expect_rank
from onnxcc.frontend.ops.carrying import repeat_values
from onnxcc.frontend.ops.containers import (
    MAX_LISTED,
    Computed,
    Form,
    Maybe,
    Nothing,
    Packed,
    TensorSequence,
    Value,
    presence,
    reduced_size,
)
from onnxcc.frontend.ops.movement import (
    concat,
    move_axis,
    narrow,
    reshape_to,
    split,
    stack,
)
from onnxcc.frontend.ops.registry import Subgraph, op
from onnxcc.frontend.ops.scanning import cumulative_sum
from onnxcc.loops import (
    Routine,
    Tensor,
    holds,
    normalize_axis,
    replace,
    require,
    require_equal,
    to_size,
    unflatten_index,
)
from onnxcc.loops.scope import current_scope
from onnxcc.loops.tensor import SMALL
from onnxcc.symbolic import Dim, equal, product


def _place(position: Tensor, length: Dim, last: Dim) -> Dim:
    place = to_size(position.item(), "position")
    fits = symbolic.all_of(place >= -length, place <= last)
    require(fits, "gets the position {} for a sequence of length {}", place, length)
    return symbolic.select(place < 0, place + length, place)


def _collected(length: Dim, count: int, row: Callable[[Dim], Sequence[Tensor]]) -> list[Any]:
    """`count` sequences, whose tensors at each position are those of `row(position)`."""

    def step(position: Dim, state: list[Any]) -> tuple[list[Value], list[Tensor]]:
        return list(map(sequence_insert, state, row(position))), []

    empty = [sequence_empty()] * count
    return repeat_values(length, empty, step)[0] if length != 0 else list(empty)


@op("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> TensorSequence:
    return TensorSequence(dtype_of(dtype))


@op("SequenceConstruct")
def sequence_construct(first: Tensor, *others: Tensor) -> TensorSequence:
    return TensorSequence.of(first, *others)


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
    if not isinstance(tensor, Tensor):
        raise ModelError("needs a tensor to insert")
    if position is None:
        return TensorSequence.of(*sequence.segments, tensor)
    front, back = sequence.cut(_place(position, sequence.length, sequence.length))
    return TensorSequence.of(*front.segments, tensor, *back.segments)


@op("SequenceErase")
def sequence_erase(sequence: TensorSequence, position: Tensor | None = None) -> TensorSequence:
    length = sequence.length
    front, rest = sequence.cut(_place(position or Tensor.constant(-1), length, length - 1))
    return TensorSequence(sequence.dtype, [*front.segments, *rest.cut(1)[1].segments])


@op("SplitToSequence")
def split_to_sequence(
    x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorSequence:
    axis = normalize_axis(axis, x.rank)
    if sizes is not None and sizes.rank:
        return _split_by_sizes(x, sizes.cast(INT64), axis)
    total, chunk = x.shape[axis], to_size(sizes.item()) if sizes else 1
    require(chunk >= 1, "needs parts of at least one element and gets {}", chunk)
    length, even = symbolic.ceil_div(total, chunk), holds(equal(total % chunk, 0))
    part = [chunk] if sizes or keepdims else []

    def at(position: Dim) -> Tensor:
        size = chunk if even else symbolic.clamp(total - position * chunk, 1, chunk)
        piece = narrow(x, axis, position * chunk, size)
        return piece if part else reshape_to(piece, replace(x.shape, axis))

    if isinstance(length, int) and length <= (SMALL if even else MAX_LISTED):
        return TensorSequence(x.dtype, list(map(at, range(length))))
    if not even:
        return _slices(x, axis, symbolic.minimum(chunk, total), length, at)
    grouped = reshape_to(x, replace(x.shape, axis, length, *part))
    return TensorSequence.of(Packed.rows_of(move_axis(grouped, axis, 0)))


def _split_by_sizes(x: Tensor, sizes: Tensor, axis: int) -> TensorSequence:
    expect_rank(sizes, "sizes", 1)
    (length,), total = sizes.shape, x.shape[axis]
    if isinstance(length, int) and 0 < length <= (16 * SMALL if sizes.foldable else SMALL):
        return TensorSequence.of(*split(x, sizes, axis=axis, outputs=length))
    least, most = reduced_size("min", sizes.stored()), reduced_size("max", sizes)
    require(least >= 0, "cannot give a negative size, and would get {}", least)
    require(most <= total, "has a part of size {} on an axis of size {}", most, total)
    require_equal(
        reduced_size("add", sizes), total, "has parts that add up to {} on an axis of size {}"
    )
    starts = cumulative_sum(sizes, Tensor.constant(0), exclusive=1)

    def at(position: Dim) -> Tensor:
        start, size = (to_size(each[position], "size", total) for each in (starts, sizes))
        return narrow(x, axis, start, size)

    return _slices(x, axis, total, length, at)


def _slices(
    x: Tensor, axis: int, most: Dim, length: Dim, at: Callable[[Dim], Tensor]
) -> TensorSequence:
    """The sequence of some slices of a tensor, of up to `most` elements along an axis."""
    form = Form(x.dtype, replace(x.shape, axis, most), (axis,), frozenset([x.rank]))

    def packed() -> Packed:
        (whole,) = _collected(length, 1, lambda position: [at(position)])
        run: Packed = whole.packed().converted(form)
        # The slices add up to the tensor, which is a far lower bound than their number implies.
        return Packed(form, narrow(run.values, 0, 0, x.shape[axis]), run.table)

    return TensorSequence.of(Computed(form, length, at, packed))


@op("ConcatFromSequence")
def concat_from_sequence(sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> Tensor:
    require(sequence.length >= 1, "cannot join an empty sequence")
    if tensors := sequence.listed:
        return stack(tensors, axis) if new_axis else concat(*tensors, axis=axis)
    run = sequence.packed()
    shape = run.at(0).shape
    axis = normalize_axis(axis, len(shape) + bool(new_axis))
    along = None if new_axis else axis
    for other in run.form.ragged:
        sizes = run.sizes(other)
        if other != along:
            wanted = shape[other] if other < len(shape) else NO_AXIS
            message = f"needs equal sizes on axis {other} and would get {{}} and {{}}"
            for extreme in ("min", "max"):
                require_equal(wanted, reduced_size(extreme, sizes), message)
        elif len(run.form.ranks) > 1:
            require(reduced_size("min", sizes) > NO_AXIS, "cannot join tensors of different ranks")
    if along in run.form.ragged:
        return _joined_along_ragged_axis(run, shape, axis)
    stacked = move_axis(reshape_to(run.values, (run.length, *shape)), 0, axis)
    return (
        stacked if new_axis else reshape_to(stacked, replace(shape, axis, run.length * shape[axis]))
    )


def _joined_along_ragged_axis(run: Packed, shape: Sequence[Dim], axis: int) -> Tensor:
    sizes, values, total = run.sizes(axis), run.values, run.values.shape[0]
    if len(run.form.ragged) > 1:
        most = symbolic.minimum(run.length * run.form.shape[axis], limits.MAX_SIZE)
        total = reduced_size("add", sizes, most)
    outer, inner = product(shape[:axis]), product(shape[axis + 1 :])
    if outer != 1:
        with Routine() as routine:
            joined = routine.tensor((outer, total, inner), values.dtype)
            read, done = routine.local(0), routine.local(0)
            with routine.loop(run.length) as k:
                with routine.loop(outer) as a, routine.loop(sizes[k]) as b:
                    with routine.loop(inner) as c:
                        element = values[unflatten_index(read.index + c, values.shape)]
                        routine.store(joined, (a, done.index + b, c), element)
                    read.set(read.value + inner)
                done.set(done.value + sizes[k])
        values = joined
    return reshape_to(values, replace(shape, axis, total))


@op("SequenceMap")
def sequence_map(
    sequence: TensorSequence, *others: Tensor | TensorSequence, body: Subgraph, outputs: int
) -> list[TensorSequence]:
    length = sequence.length
    for other in others:
        if isinstance(other, TensorSequence):
            length = require_equal(length, other.length, "gets sequences of lengths {} and {}")

    def row(position: Dim) -> list[Tensor]:
        operands = (sequence, *others)
        return body(*(x.at(position) if isinstance(x, TensorSequence) else x for x in operands))

    most = MAX_LISTED if sequence.listed else current_scope().most_unrolled
    if isinstance(length, int) and 0 < length <= most:
        return [TensorSequence.of(*column) for column in zip(*map(row, range(length)))]
    return _collected(length, outputs, row)


@op("Optional")
def optional(element: Value | None = None, *, type: Any = None) -> Value:
    return element or Nothing()


@op("OptionalHasElement")
def optional_has_element(value: Value | None = None) -> Tensor:
    return Tensor((), BOOL, lambda _: presence(value))


@op("OptionalGetElement")
def optional_get_element(value: Value) -> Value:
    if isinstance(value, Nothing):
        raise ModelError("reads an optional value that is empty")
    return value.element() if isinstance(value, Maybe) else value
