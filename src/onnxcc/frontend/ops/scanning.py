"""Scan, CumSum and CumProd, which carry a value along an axis."""

from collections.abc import Callable, Sequence

from onnxcc.base.dtypes import INT64, computed_as
from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops.arguments import expect_length, expect_rank
from onnxcc.frontend.ops.movement import flip, index_axis, move_axis, pad_with, stack
from onnxcc.frontend.ops.registry import Subgraph, op
from onnxcc.frontend.ops.windows import Ints
from onnxcc.loops import (
    Index,
    Routine,
    Scalar,
    Tensor,
    apply,
    checked_indices,
    fold,
    normalize_axis,
    repeat,
    replace,
    require_equal,
    to_size,
)
from onnxcc.loops.scalar import cast, identity_of
from onnxcc.loops.tensor import SMALL
from onnxcc.symbolic import Dim

_FOLDED_TERMS = 1 << 22  # a running total of constants may take this many steps to fold
Results = tuple[Sequence[Tensor], Sequence[Tensor]]


def scan_loop(
    length: Dim, initial: Sequence[Tensor], step: Callable[[Dim, list[Tensor]], Results]
) -> Results:
    """Like `repeat`, but a single step, as in most streaming models, is inlined."""
    if length != 1:
        return repeat(length, initial, step)
    state, rows = step(0, list(initial))
    return state, [stack([row], 0) for row in rows]


def _per_tensor(values: Ints, name: str, count: int) -> Sequence[int]:
    listed = values or [0] * count
    expect_length(listed, name, count)
    return listed


def _divided(values: Sequence[Tensor], scanned_count: int) -> Results:
    if not 1 <= scanned_count <= len(values):
        raise ModelError(f"scans {scanned_count} of {len(values)} inputs")
    return values[:-scanned_count], values[-scanned_count:]


@op("Scan", since=9)
def scan(
    *values: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = None,
    scan_input_directions: Ints = None,
    scan_output_axes: Ints = None,
    scan_output_directions: Ints = None,
) -> list[Tensor]:
    initial, inputs = _divided(values, num_scan_inputs)
    listed = _per_tensor(scan_input_axes, "input axes", len(inputs))
    axes = [normalize_axis(axis, x.rank) for axis, x in zip(listed, inputs)]
    backwards = _per_tensor(scan_input_directions, "input directions", len(inputs))
    length = inputs[0].shape[axes[0]]
    for x, axis in zip(inputs, axes):
        length = require_equal(length, x.shape[axis], "scans sequences of lengths {} and {}")

    def step(t: Dim, state: list[Tensor]) -> Results:
        places = (length - 1 - t if backward else t for backward in backwards)
        results = body(*state, *map(index_axis, inputs, axes, places))
        if len(results) < len(state):
            raise ModelError(f"carries {len(state)} values and has {len(results)} in its body")
        return results[: len(state)], results[len(state) :]

    final, stacks = scan_loop(length, initial, step)
    reverses = _per_tensor(scan_output_directions, "output directions", len(stacks))
    stacks = [flip(stack, 0) if reverse else stack for stack, reverse in zip(stacks, reverses)]
    targets = _per_tensor(scan_output_axes, "output axes", len(stacks))
    return [*final, *(move_axis(stack, 0, axis) for stack, axis in zip(stacks, targets))]


@op("Scan", since=8)
def batched_scan(
    sequence_lens: Tensor | None = None,
    *values: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Ints = None,
) -> Sequence[Tensor]:
    carried = len(_divided(values, num_scan_inputs)[0])
    expect_rank(values[-1], "a scanned input", 2, 99)
    batch, longest = values[-1].shape[:2]
    for x in filter(None, (sequence_lens, *values)):
        require_equal(x.shape[0], batch, "has batches of {} and {}")
    read = sequence_lens and checked_indices(sequence_lens, longest + 1, negative=False)

    def one_sample(b: Dim, _: list[Tensor]) -> Results:
        sample = [index_axis(x, 0, b) for x in values]
        spare = longest - to_size(cast(read((b,)), INT64), "length", longest) if read else 0

        def resized(x: Tensor, change: Dim) -> Tensor:
            return pad_with(x, [0] * x.rank, replace([0] * x.rank, 0, change), "constant")

        results = scan(
            *sample[:carried],
            *(resized(x, -spare) for x in sample[carried:]),
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
        )
        return [], [*results[:carried], *(resized(x, spare) for x in results[carried:])]

    return scan_loop(batch, [], one_sample)[1]


def _cumulative(primitive: str) -> Callable[..., Tensor]:
    def definition(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        listed = axis.constant_ints()
        expect_length(listed, "axis", 1)
        along = normalize_axis(listed[0], x.rank)
        length, working = x.shape[along], computed_as(x.dtype)

        def place(row: Index, step: Dim) -> Index:
            return replace(row, along, length - 1 - step if reverse else step)

        def element(i: Index) -> Scalar:
            count = place(i, i[along])[along] + (not exclusive)
            return fold(primitive, [count], lambda k: x[place(i, k[0])].cast(working))

        # Summing afresh for each element is quadratic, but can be folded and keeps sizes symbolic.
        terms = x.size * length
        if isinstance(terms, int) and terms <= (_FOLDED_TERMS if x.is_constant else SMALL):
            return Tensor(x.shape, x.dtype, element)
        with Routine() as routine:
            result = routine.tensor(x.shape, x.dtype)
            with routine.loops(replace(x.shape, along, 1)) as row:
                total = routine.local(identity_of(primitive, working))
                with routine.loop(length) as step:
                    following = apply(primitive, total.value, x[place(row, step)].cast(working))
                    routine.store(result, place(row, step), total.value if exclusive else following)
                    total.set(following)
        return result

    return definition


cumulative_sum = op("CumSum")(_cumulative("add"))
op("CumProd")(_cumulative("mul"))
