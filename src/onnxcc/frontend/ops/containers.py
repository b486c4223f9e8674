"""Sequences and optional values, as tensors.

A sequence is a list of segments. A segment is one tensor, or a run of tensors whose number may be
known only at run time. So a sequence of known length costs nothing at run time, and appending to
any sequence copies nothing. Only control flow and the model's outputs need a whole sequence in one
place, and they get it as a `Packed` run.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from onnxcc import symbolic
from onnxcc.base import limits
from onnxcc.base.containers import NO_AXIS
from onnxcc.base.dtypes import INT64, DType
from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops.movement import concat, index_axis, narrow, reshape_to
from onnxcc.loops import (
    Index,
    Scalar,
    Shape,
    Tensor,
    branch,
    cast,
    choose,
    fold,
    holds,
    require,
    to_size,
    where,
)
from onnxcc.loops.control import largest, made_before, new_mark
from onnxcc.loops.scalar import switch
from onnxcc.loops.scope import current_scope
from onnxcc.symbolic import Atom, Dim, product

MAX_LISTED = 4096
"""The most tensors that are traced one by one where a loop would do as well."""


@dataclass(frozen=True)
class Form:
    """What the tensors of a run have in common.

    They differ in size on the `ragged` axes, for which `shape` holds an upper bound. If they differ
    in rank, every axis is ragged.
    """

    dtype: DType
    shape: Shape
    ragged: tuple[int, ...]
    ranks: frozenset[int]

    @staticmethod
    def uniform(dtype: DType, shape: Sequence[Dim]) -> Form:
        return Form(
            dtype, tuple(map(current_scope().canonical, shape)), (), frozenset([len(shape)])
        )

    @staticmethod
    def covering(forms: Sequence[Form], mark: Atom) -> Form:
        """The narrowest form that includes the others, in sizes that were made before `mark`."""
        if len({form.dtype for form in forms}) > 1:
            raise ModelError("would make a sequence of tensors of different types")
        ranks = frozenset[int]().union(*(form.ranks for form in forms))
        shape, ragged = [], []
        for axis, column in enumerate(
            itertools.zip_longest(*(f.shape for f in forms), fillvalue=1)
        ):
            size, *others = sizes = dict.fromkeys(map(current_scope().canonical, column))
            differs = len(ranks) > 1 or others or any(axis in form.ragged for form in forms)
            if differs or not made_before(size, mark):
                ragged.append(axis)
                size = symbolic.maximum(*(largest(each, mark) for each in sizes))
            shape.append(size)
        return Form(forms[0].dtype, tuple(shape), tuple(ragged), ranks)

    @property
    def row(self) -> Shape:
        """The sizes on which all the tensors agree."""
        return tuple(size for axis, size in enumerate(self.shape) if axis not in self.ragged)

    def unbounded(self) -> Form:
        shape = (limits.MAX_SIZE if a in self.ragged else n for a, n in enumerate(self.shape))
        return Form(self.dtype, tuple(shape), self.ragged, self.ranks)


@dataclass(frozen=True, eq=False)
class Packed:
    """A run whose tensors lie one after another in `values`, each in row-major order.

    A row of `values` has the shape `form.row`. A tensor takes as many rows as the product of its
    ragged sizes, which is one if there are none. If there are any, `table` has a row for each
    tensor: its first row in `values`, and then its shape.
    """

    form: Form
    values: Tensor
    table: Tensor | None = None

    @staticmethod
    def of(tensor: Tensor) -> Packed:
        return Packed.rows_of(reshape_to(tensor, (1, *tensor.shape)))

    @staticmethod
    def rows_of(tensor: Tensor) -> Packed:
        return Packed(Form.uniform(tensor.dtype, tensor.shape[1:]), tensor)

    @staticmethod
    def empty(form: Form) -> Packed:
        table = Tensor((0, 1 + len(form.shape)), INT64, lambda _: 0) if form.ragged else None
        return Packed(form, Tensor((0, *form.row), form.dtype, lambda _: 0), table)

    @staticmethod
    def from_tensors(form: Form, tensors: Iterator[Tensor]) -> Packed:
        """The inverse of `tensors`."""
        values = next(tensors)
        values = Tensor((values.shape[0], *form.row), form.dtype, values.__getitem__)
        return Packed(form, values, next(tensors) if form.ragged else None)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.values, self.table] if self.table else [self.values]

    @property
    def length(self) -> Dim:
        return self.tensors[-1].shape[0]

    def packed(self) -> Packed:
        return self

    def sizes(self, axis: int) -> Tensor:
        """Each tensor's size on a ragged axis."""
        assert self.table is not None
        return index_axis(self.table, 1, 1 + axis)

    def at(self, position: Dim) -> Tensor:
        form, table = self.form, self.table
        if table is None:
            return index_axis(self.values, 0, position)
        *lower, rank = sorted(form.ranks)
        for each in lower:
            ends = to_size(table[position, 1 + each].eq(NO_AXIS), "condition")
            if choose(ends, f"its tensor has {each} axes", False):
                rank = each
                break
        shape = [
            to_size(table[position, 1 + axis], "size", size) if axis in form.ragged else size
            for axis, size in enumerate(form.shape[:rank])
        ]
        count = product(size for axis, size in enumerate(shape) if axis in form.ragged)
        return reshape_to(narrow(self.values, 0, self._first_row(position), count), shape)

    def _first_row(self, position: Dim) -> Dim:
        """The row of `values` at which a tensor starts. The position may be the length."""
        total = self.values.shape[0]
        if self.table is None or position == 0:
            return position
        return to_size(where(position < self.length, self.table[position, 0], total), "row", total)

    def cut(self, position: Dim) -> tuple[Packed, Packed]:
        """The tensors before a position, and the rest."""
        row, table = self._first_row(position), self.table
        front = Packed(
            self.form, narrow(self.values, 0, 0, row), table and narrow(table, 0, 0, position)
        )
        back = Packed(
            self.form,
            narrow(self.values, 0, row, self.values.shape[0] - row),
            table and narrow(table, 0, position, self.length - position),
        )
        return front, back.converted(self.form, -row)

    def converted(self, form: Form, shift: Dim = 0) -> Packed:
        """The same tensors in a form that covers this one, for rows that will lie `shift` later."""
        own, table = self.form, self.table
        loosened = (axis for axis in form.ragged if axis not in own.ragged)
        factor = product(own.shape[axis] for axis in loosened if axis < len(own.shape))
        values = reshape_to(self.values, (self.values.shape[0] * factor, *form.row))

        def entry(position: Dim, column: int) -> Scalar:
            if column == 0:
                return (table[position, 0] if table else cast(position, INT64)) * factor + shift
            if table and column - 1 in own.ragged:
                return table[position, column]
            return cast(own.shape[column - 1] if column <= len(own.shape) else NO_AXIS, INT64)

        def element(i: Index) -> Scalar:
            return switch(i[1], range(columns), lambda column: entry(i[0], column))

        columns = 1 + len(form.shape)
        return Packed(
            form, values, Tensor((self.length, columns), INT64, element) if form.ragged else None
        )


@dataclass(frozen=True, eq=False)
class Computed:
    """A run whose tensors `at` defines, so that they need not be copied to be read."""

    form: Form
    length: Dim
    at: Callable[[Dim], Tensor]
    packed: Callable[[], Packed]


type Segment = Tensor | Packed | Computed


def reduced_size(op: str, sizes: Tensor, bound: Dim | None = None) -> Dim:
    """The sum, the least or the greatest of some integers. `bound` is as in `to_size`."""
    reduced = Tensor((), INT64, lambda _: fold(op, sizes.shape, sizes.__getitem__))
    return to_size(reduced.item(), "size", bound)


def length_of(segment: Segment) -> Dim:
    return 1 if isinstance(segment, Tensor) else segment.length


def form_of(segment: Segment) -> Form:
    return (
        Form.uniform(segment.dtype, segment.shape) if isinstance(segment, Tensor) else segment.form
    )


def pack(segments: Sequence[Segment], form: Form, shift: Dim = 0) -> Packed:
    """Segments as one run of a form that covers them all. `shift` is as in `Packed.converted`."""
    runs = []
    for segment in segments:
        run = Packed.of(segment) if isinstance(segment, Tensor) else segment.packed()
        runs.append(run.converted(form, shift))
        shift += runs[-1].values.shape[0]
    columns = zip(*(run.tensors for run in runs or [Packed.empty(form)]))
    return Packed(form, *(concat(*column, axis=0) for column in columns))


class TensorSequence:
    """A sequence of tensors of one type. An empty one takes the type of what is put into it."""

    def __init__(self, dtype: DType, segments: Sequence[Segment] = ()) -> None:
        self.dtype, self.segments = dtype, tuple(s for s in segments if length_of(s) != 0)
        if any(form_of(segment).dtype != dtype for segment in segments):
            raise ModelError("would make a sequence of tensors of different types")

    @staticmethod
    def of(*segments: Segment) -> TensorSequence:
        return TensorSequence(form_of(segments[0]).dtype, segments)

    @property
    def length(self) -> Dim:
        return current_scope().canonical(sum(map(length_of, self.segments)))

    @property
    def listed(self) -> list[Tensor] | None:
        """The tensors, if each is a segment of its own."""
        tensors = [segment for segment in self.segments if isinstance(segment, Tensor)]
        return tensors if len(tensors) == len(self.segments) else None

    def packed(self) -> Packed:
        if not self.segments:
            return Packed.empty(Form.uniform(self.dtype, ()))
        return pack(self.segments, Form.covering(list(map(form_of, self.segments)), new_mark()))

    def at(self, position: Dim) -> Tensor:
        """The tensor at a position, which must be in range."""
        segments, tensors = self.segments, self.listed
        if not segments:
            raise ModelError("reads a sequence that is empty")
        if tensors and isinstance(position, int):
            return tensors[position]
        if tensors and len({tensor.rank for tensor in tensors}) == 1:
            return _chosen(tensors, position)
        if len(segments) == 1 and not isinstance(segments[0], Tensor):
            return segments[0].at(position)
        half = len(segments) // 2
        front, back = TensorSequence.of(*segments[:half]), TensorSequence.of(*segments[half:])
        middle = front.length
        (result,) = branch(
            position < middle, lambda: [front.at(position)], lambda: [back.at(position - middle)]
        )
        return result

    def cut(self, position: Dim) -> tuple[TensorSequence, TensorSequence]:
        """The tensors before a position, and the rest."""
        starts = itertools.accumulate(map(length_of, self.segments), initial=0)
        for count, start in enumerate(starts):
            if holds(symbolic.equal(position, start)):
                front, back = self.segments[:count], self.segments[count:]
                return TensorSequence(self.dtype, front), TensorSequence(self.dtype, back)
        before, after = self.packed().cut(position)
        return TensorSequence.of(before), TensorSequence.of(after)


def _chosen(tensors: Sequence[Tensor], position: Dim) -> Tensor:
    shape = [
        sizes[0]
        if len(set(sizes)) == 1
        else sum(symbolic.equal(position, k) * size for k, size in enumerate(sizes))
        for sizes in zip(*(tensor.shape for tensor in tensors))
    ]
    cases, dtype = range(len(tensors)), tensors[0].dtype
    return Tensor(shape, dtype, lambda i: switch(position, cases, lambda k: tensors[k][i]))


class Nothing:
    """An optional value that is known to be empty. One that is known not to be is its element."""


@dataclass(frozen=True)
class Maybe:
    """An optional value that is `present` or not, as the run finds.

    Its element is `items` itself, or if `single`, the one tensor that `items` then holds.
    """

    present: Dim
    items: TensorSequence
    single: bool

    def element(self) -> Tensor | TensorSequence:
        require(self.present, "reads an optional value that is empty")
        return self.items.at(0) if self.single else self.items


type Value = Tensor | TensorSequence | Nothing | Maybe


def presence(value: Value | None) -> Dim:
    """The condition that an optional value is not empty."""
    return (
        value.present
        if isinstance(value, Maybe)
        else int(isinstance(value, Tensor | TensorSequence))
    )
