"""If and Loop."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from onnxcc.base import limits
from onnxcc.base.dtypes import BOOL, INT64
from onnxcc.base.errors import ModelError, UnsupportedError
from onnxcc.frontend.ops.arguments import constant_size
from onnxcc.frontend.ops.movement import stack
from onnxcc.frontend.ops.registry import Subgraph, op
from onnxcc.frontend.ops.sequences import MAX_LENGTH, Nothing, TensorSequence, Value
from onnxcc.loops import NeedsValue, Tensor, branch, choose, repeat, to_size
from onnxcc.loops.scope import current_scope
from onnxcc.symbolic import Dim, maximum

Form = tuple[type, int]  # the kind of a value, and how many tensors it holds


@op("If")
def if_(cond: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Value]:
    condition = to_size(cond.item().cast(BOOL), "condition")
    scope, forms = current_scope(), list[list[Form]]()
    origin = scope.origin

    def flattened(graph: Subgraph) -> list[Tensor]:
        values = graph()
        groups = [_tensors_in(value) for value in values]
        forms.append([(type(value), len(group)) for value, group in zip(values, groups)])
        if forms[-1] != forms[0] and len(forms[-1]) == len(forms[0]):
            raise _FormsDiffer
        return [tensor for group in groups for tensor in group]

    try:
        flat = iter(
            branch(condition, lambda: flattened(then_branch), lambda: flattened(else_branch))
        )
    except _FormsDiffer:
        scope.origin = origin
        return then_branch() if choose(condition, "its condition") else else_branch()
    return [_assembled(kind, list(itertools.islice(flat, count))) for kind, count in forms[-1]]


class _FormsDiffer(Exception):
    """The branches give sequences of different lengths, or only one gives an optional value."""


def _tensors_in(value: Value) -> list[Tensor]:
    if isinstance(value, TensorSequence):
        return value.tensors()
    return [] if isinstance(value, Nothing) else [value]


def _assembled(kind: type, tensors: list[Tensor]) -> Value:
    if kind is TensorSequence:
        return TensorSequence.of(tensors)
    return Nothing() if kind is Nothing else tensors[0]


def _always(condition: Tensor) -> bool:
    return condition.is_constant and bool(condition.numpy().all())


@op("Loop")
def loop(
    trip_count: Tensor | None = None,
    cond: Tensor | None = None,
    *initial: Tensor,
    body: Subgraph,
    outputs: int,
) -> list[Tensor]:
    if body.input_count != 2 + len(initial):
        raise ModelError(f"carries {len(initial)} values into a body of {body.input_count} inputs")
    trips = None if trip_count is None else maximum(to_size(trip_count.item(), "trips"), 0)
    if isinstance(trips, int) and trips >= limits.MAX_SIZE:  # how exporters write "while"
        trips = None
    start, carried = Tensor.constant(True) if cond is None else cond, len(initial)

    def run(iteration: Dim, going: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        results = body(Tensor((), INT64, lambda _: iteration), going, *state)
        if len(results) <= carried:
            raise ModelError(f"carries {carried} values and has a body of {len(results)} outputs")
        return results

    if not all(isinstance(value, Tensor) for value in initial):
        if len(results := _unrolled(run, trips, start, initial)) == carried < outputs:
            raise UnsupportedError("carries a sequence and stacks rows, but makes no trips")
        return results

    def counted_step(i: Dim, state: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        going, *results = run(i, start, state)
        if not _always(going):
            raise _MayStop
        return results[:carried], results[carried:]

    def conditional_step(i: Dim, state: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        going, *results = run(i, state[0], state[1:])
        goes_on = going.item()
        return [Tensor(start.shape, BOOL, lambda _: goes_on), *results[:carried]], results[carried:]

    scope = current_scope()
    origin = scope.origin
    if trips is not None and _always(start) and origin not in scope.stopping:
        try:
            state, stacks = repeat(trips, initial, counted_step)
            return [*state, *stacks]
        except _MayStop:
            scope.origin = origin
            scope.stopping.add(origin)
    state, stacks = repeat(trips, [start, *initial], conditional_step, conditional=True)
    return [*state[1:], *stacks]


class _MayStop(Exception):
    """The body's condition is not always true, so the trip count is not the loop's length."""


def _unrolled(
    run: Callable[[Dim, Tensor, Sequence[Any]], list[Any]],
    trips: Dim | None,
    going: Tensor,
    state: Sequence[Any],
) -> list[Any]:
    """Unroll a loop that carries a sequence, since sequences exist only while compiling."""
    rows: list[list[Tensor]] = []
    try:
        count = None if trips is None else constant_size(trips)
        while len(rows) != count and all(going.constant_ints()):
            if len(rows) == MAX_LENGTH:
                raise UnsupportedError(f"carries a sequence through more than {MAX_LENGTH:,} trips")
            going, *results = run(len(rows), going, state)
            rows.append(results[len(state) :])
            state = results[: len(state)]
    except NeedsValue as error:
        error.args = ("carries a sequence, so its trips must be known when compiling",)
        raise
    return [*state, *(stack(column, 0) for column in zip(*rows))]
