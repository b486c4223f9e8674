"""If and Loop."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcc import limits
from onnxcc.dtypes import BOOL, INT64
from onnxcc.errors import ModelError
from onnxcc.loops import Tensor, branch, repeat, to_size
from onnxcc.loops.scope import current_scope
from onnxcc.ops.registry import Subgraph, op
from onnxcc.symbolic import Dim, maximum


@op("If")
def if_(cond: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Tensor]:
    return list(branch(to_size(cond.item().cast(BOOL), "condition"), then_branch, else_branch))


def _always(condition: Tensor) -> bool:
    return condition.is_constant and bool(condition.numpy().all())


@op("Loop")
def loop(
    trip_count: Tensor | None = None, cond: Tensor | None = None, *initial: Tensor, body: Subgraph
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

    def counted_step(i: Dim, state: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        going, *results = run(i, start, state)
        if not _always(going):
            raise _MayStop
        return results[:carried], results[carried:]

    def conditional_step(i: Dim, state: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        going, *results = run(i, state[0], state[1:])
        goes_on = going.item()
        return [Tensor(start.shape, BOOL, lambda _: goes_on), *results[:carried]], results[carried:]

    if trips is not None and _always(start):
        origin = current_scope().origin
        try:
            state, stacks = repeat(trips, initial, counted_step)
            return [*state, *stacks]
        except _MayStop:
            current_scope().origin = origin
    state, stacks = repeat(trips, [start, *initial], conditional_step, conditional=True)
    return [*state[1:], *stacks]


class _MayStop(Exception):
    """The body's condition is not always true, so the trip count does not give the loop's length."""
