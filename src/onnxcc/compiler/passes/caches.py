"""Finds the key-value caches that are updated in place if a caller gives one buffer for both ends.

Such a cache is an input that only one step reads, which puts new rows in it to make an output.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from onnxcc import symbolic
from onnxcc.compiler.ir.loop_transforms import counters
from onnxcc.compiler.passes.blocks import expressions_of
from onnxcc.compiler.passes.inlining import inline
from onnxcc.compiler.schedule import Cache, Compute, Schedule, walk
from onnxcc.loops import Tensor, replace
from onnxcc.loops.control import Branch, Repeat, items_of
from onnxcc.loops.rewrite import Rewriter
from onnxcc.loops.scope import Check
from onnxcc.loops.structures import Appended
from onnxcc.symbolic import Atom, Expr


def find_caches(schedule: Schedule) -> None:
    steps = [
        (step, form)
        for step in schedule.steps
        if isinstance(step, Compute) and isinstance(form := step.tensor.structure, Appended)
    ]
    if not steps:
        return
    readers = Counter(b for step in walk(schedule.steps) for b in set(schedule.buffers(step)))
    users, scope = defaultdict[Atom, list[object]](list), schedule.facts.scope
    for item in (*scope.plan, *items_of(scope.root)):
        for size in set(_sizes(item)):
            users[size].append(item)

    def is_own(item: object, step: Compute, form: Appended) -> bool:
        if isinstance(item, Check):
            return item.origin == step.tensor.origin
        if isinstance(item, Tensor) and item in schedule.results:
            return schedule.view(item).buffer is schedule.view(step.tensor).buffer
        return item is form.past or item is step.tensor

    for step, form in steps:
        if not form.past.is_input or step.product or step.index != step.tensor.index:
            continue
        past, present = (schedule.view(each).buffer for each in (form.past, step.tensor))
        if present in schedule.outputs and readers[past] == 1:
            rows = past.shape[form.axis]
            length = rows.atom if isinstance(rows, Expr) and rows in form.past.shape else None
            spare = length is not None and all(is_own(item, step, form) for item in users[length])
            new_rows = _new_rows(schedule, step, form)
            schedule.caches[step] = Cache(past, present, form.axis, spare, new_rows)


def _sizes(item: object) -> Iterator[Atom]:
    """Those on which an item depends."""
    values = list(expressions_of(item))
    match item:
        case Tensor():
            dims, values = item.shape, [] if item.body is None else [item.body]
        case Check() | Branch():
            dims = (item.condition,)
        case Repeat() if item.trips is not None:
            dims = (item.trips,)
        case _:
            dims = ()
    yield from (leaf for dim in dims for leaf in symbolic.leaves(dim))
    yield from (leaf for value in values for leaf in value.leaves)


def _new_rows(schedule: Schedule, step: Compute, form: Appended) -> Compute:
    shape = replace(step.shape, form.axis, form.count)
    index = counters(shape)
    row = inline(schedule, form.row(index)).index(0)
    place = replace(index, form.axis, row)
    value = Rewriter(step.tensor.bindings(place))(step.value)
    return Compute(step.tensor, index, shape, place, value)
