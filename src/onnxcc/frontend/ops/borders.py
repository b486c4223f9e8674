"""Sequences and optional values as a model's inputs and outputs: see `base.containers`."""

from collections.abc import Sequence
from functools import reduce

from onnxcc import symbolic
from onnxcc.base import limits
from onnxcc.base.containers import NO_AXIS
from onnxcc.base.dtypes import BOOL, FLOAT64, INT64, DType
from onnxcc.frontend.ops.containers import (
    Form,
    Maybe,
    Nothing,
    Packed,
    TensorSequence,
    Value,
    presence,
    reduced_size,
)
from onnxcc.frontend.ops.movement import index_axis, narrow
from onnxcc.frontend.ops.scanning import cumulative_sum
from onnxcc.loops import Index, Scalar, Tensor, apply, require, require_equal, to_size, where
from onnxcc.symbolic import Dim


def given_sequence(
    values: Tensor,
    shapes: Tensor | None,
    most: Sequence[Dim],
    ragged: Sequence[int],
    ranks: Sequence[int],
) -> TensorSequence:
    """The sequence that a caller's tensors stand for. It checks that `shapes` fits `values`."""
    if not ranks:
        return TensorSequence(values.dtype)
    if shapes is None:
        return TensorSequence.of(Packed.rows_of(values))
    length, rank = shapes.shape

    def rows(position: Index) -> Scalar:
        sizes = (abs(shapes[position[0], axis].cast(FLOAT64)) for axis in ragged)
        return reduce(Scalar.__mul__, sizes)

    # Without the limit, a caller's sizes could overflow and still add up.
    counts = Tensor([length], INT64, lambda i: apply("min", rows(i), limits.MAX_SIZE + 1.0))
    for axis in ragged:
        sizes = index_axis(shapes, 1, axis)
        least, largest = reduced_size("min", sizes), reduced_size("max", sizes)
        require(least >= (0 if axis < min(ranks) else NO_AXIS), "lists the size {}", least)
        message = f"was compiled for sizes up to {most[axis]} on axis {axis} and gets {{}}"
        require(largest <= most[axis], message, largest)
    total = reduced_size("add", counts.stored())
    require_equal(total, values.shape[0], "has shapes that make {} rows, and {} rows of values")
    starts = cumulative_sum(counts, Tensor.constant(0), exclusive=1)

    def entry(i: Index) -> Scalar:
        return where(i[1] > 0, shapes[i[0], symbolic.maximum(i[1] - 1, 0)], starts[i[0]])

    form = Form(values.dtype, tuple(most), tuple(ragged), frozenset(ranks))
    return TensorSequence.of(Packed(form, values, Tensor((length, 1 + rank), INT64, entry)))


def given_optional(flag: Tensor, element: Tensor | TensorSequence) -> Maybe:
    """An optional input, whose element may be read only if `flag` is true."""
    present = to_size(flag.item(), "present")
    if isinstance(element, TensorSequence):
        return Maybe(present, element, single=False)
    rows = Tensor((present, *element.shape), element.dtype, lambda i: element[i[1:]])
    return Maybe(present, TensorSequence.of(Packed.rows_of(rows)), single=True)


def result_tensors(value: Value, dtype: DType) -> tuple[Packed, Tensor | None, Tensor | None]:
    """An output's tensors as one run, their shapes if those differ, and whether it is present."""
    items = value.items if isinstance(value, Maybe) else value
    run = (items if isinstance(items, TensorSequence) else TensorSequence(dtype)).packed()
    shapes = run.table and narrow(run.table, 1, 1, len(run.form.shape))
    is_optional = isinstance(value, Maybe | Nothing)
    return run, shapes, Tensor((), BOOL, lambda _: presence(value)) if is_optional else None
