"""If and Loop."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from onnxcc.base import limits
from onnxcc.base.dtypes import BOOL, INT64
from onnxcc.base.errors import ModelError, UnsupportedError
from onnxcc.frontend.ops.arguments import constant_size
from onnxcc.frontend.ops.carrying import branch_values, repeat_values
from onnxcc.frontend.ops.containers import MAX_LISTED, Value
from onnxcc.frontend.ops.movement import stack
from onnxcc.frontend.ops.registry import Subgraph, op
from onnxcc.loops import NeedsValue, Tensor, to_size
from onnxcc.loops.scope import current_scope
from onnxcc.symbolic import Dim, maximum

type Body = Callable[[Dim, Tensor, Sequence[Value]], list[Any]]


@op("If")
def if_(cond: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Value]:
    return branch_values(to_size(cond.item().cast(BOOL), "condition"), then_branch, else_branch)


def _always(condition: Tensor) -> bool:
    return condition.is_constant and bool(condition.numpy().all())


@op("Loop")
def loop(
    trip_count: Tensor | None = None,
    cond: Tensor | None = None,
    *initial: Value,
    body: Subgraph,
    outputs: int,
) -> list[Value]:
    if body.input_count != 2 + len(initial):
        raise ModelError(f"carries {len(initial)} values into a body of {body.input_count} inputs")
    trips = None if trip_count is None else maximum(to_size(trip_count.item(), "trips"), 0)
    if isinstance(trips, int) and trips >= limits.MAX_SIZE:  # how exporters write "while"
        trips = None
    start, carried = Tensor.constant(True) if cond is None else cond, len(initial)

    def run(iteration: Dim, going: Tensor, state: Sequence[Value]) -> list[Any]:
        results = body(Tensor((), INT64, lambda _: iteration), going, *state)
        if len(results) <= carried:
            raise ModelError(f"carries {carried} values and has a body of {len(results)} outputs")
        return results

    never = trips == 0 or (start.is_constant and not start.numpy().any())
    if never and outputs == carried:
        return list(initial)
    if all(isinstance(value, Tensor) for value in initial):
        return _rolled(run, trips, start, initial)
    # Unrolling keeps each tensor of a sequence apart, with sizes and values of its own.
    scope = current_scope()
    restore = scope.checkpoint()
    if trips is None or isinstance(trips, int):
        with suppress(NeedsValue):
            if results := _unrolled(run, trips, start, initial, scope.most_unrolled):
                return results
        restore()
    try:
        return _rolled(run, trips, start, initial)
    except UnsupportedError:  # as when an axis or a rank depends on the trip
        restore()
        if results := _unrolled(run, trips, start, initial, MAX_LISTED):
            return results
        raise


def _rolled(run: Body, trips: Dim | None, start: Tensor, initial: Sequence[Value]) -> list[Value]:
    carried = len(initial)

    def counted_step(i: Dim, state: list[Value]) -> tuple[list[Value], list[Tensor]]:
        going, *results = run(i, start, state)
        if not _always(going):
            raise _MayStop
        return results[:carried], results[carried:]

    def conditional_step(i: Dim, state: list[Any]) -> tuple[list[Value], list[Tensor]]:
        going, *results = run(i, state[0], state[1:])
        goes_on = going.item()
        return [Tensor(start.shape, BOOL, lambda _: goes_on), *results[:carried]], results[carried:]

    scope = current_scope()
    origin = scope.origin
    if trips is not None and _always(start) and origin not in scope.stopping:
        try:
            state, stacks = repeat_values(trips, initial, counted_step)
            return [*state, *stacks]
        except _MayStop:
            scope.origin = origin
            scope.stopping.add(origin)
    state, stacks = repeat_values(trips, [start, *initial], conditional_step, conditional=True)
    return [*state[1:], *stacks]


class _MayStop(Exception):
    """The body's condition is not always true, so the trip count is not the loop's length."""


def _unrolled(
    run: Body, trips: Dim | None, going: Tensor, state: Sequence[Value], most: int
) -> list[Value] | None:
    """The loop's results, if it makes from one to `most` trips. Raises if data decides that."""
    count = None if trips is None else constant_size(trips)
    if count is not None and count > most:
        return None
    rows: list[list[Tensor]] = []
    while len(rows) != count and all(going.constant_ints()):
        if len(rows) == most:
            return None
        going, *results = run(len(rows), going, state)
        rows.append(results[len(state) :])
        state = results[: len(state)]
    return [*state, *(stack(column, 0) for column in zip(*rows))] if rows else None
