"""Makes every write to a given place, such as a part of a Concat or an output, a tensor of its own.

Such a copy is then fused like any other tensor. If all that remains of it is a copy, its source is
computed in that place to begin with.
"""

from onnxcc.compiler.passes.blocks import expressions_of, follow
from onnxcc.compiler.passes.views import source_of
from onnxcc.compiler.schedule import Part, Schedule
from onnxcc.loops import Concatenation, Routine, Tensor, replace
from onnxcc.loops.control import Assign, blocks_of, items_of
from onnxcc.loops.rewrite import loads
from onnxcc.loops.routine import Invoke
from onnxcc.loops.scope import Block, is_plan_time
from onnxcc.loops.tensor import SMALL
from onnxcc.symbolic import Dim


def insert_copies(schedule: Schedule) -> None:
    scope = schedule.facts.scope
    followers: dict[object, list[Tensor]] = {}
    needed = _needed(schedule)

    def copy(source: Tensor, elidable: bool = False, made: Tensor | None = None) -> Tensor:
        """`made` is the copy, if the caller has built it. The caller has set the origin."""
        result = made or source.map(lambda value: value)
        result.name, result.is_constant = source.name, False
        if elidable and source.block is result.block and source.body is not None:
            # Right behind its source, where that source's inputs are still in the cache.
            result.block.items.pop()
            followers.setdefault(source, []).append(result)
            schedule.elidable.add(result)
        return result

    def concatenate(tensor: Tensor, form: Concatenation) -> None:
        # A part may be written early only if no check on the way could have refused its place.
        settled = tensor.static_shape or (
            tensor.block is scope.root and all(map(is_plan_time, tensor.shape))
        )
        # An early part keeps the whole alive from then on, and its rows could not be streamed.
        early = bool(settled) and not schedule.target.saves_memory
        start: Dim = 0
        copies = schedule.concatenated[tensor] = []
        for part in _rejoined(form):
            shape = replace(tensor.shape, form.axis, part.shape[form.axis])
            made = Tensor(shape, part.dtype, part.__getitem__)
            copies.append(copy(part, early and shape == part.shape, made))
            schedule.parts[made] = Part(tensor, form.axis, start)
            start += shape[form.axis]

    def rewrite(block: Block) -> None:
        items, block.items = block.items, []
        with scope.active(), scope.nested(block):
            for item in items:
                for inner in blocks_of(item):
                    rewrite(inner)
                if isinstance(item, Tensor) and isinstance(item.structure, Concatenation):
                    small = item.static_shape is not None and item.nominal_size <= SMALL
                    if item.sources and not small and not item.is_constant:
                        scope.origin = item.origin
                        concatenate(item, item.structure)
                if isinstance(item, Assign):
                    if item.row is not None and item.target not in needed:
                        continue
                    scope.origin = item.target.origin
                    schedule.required.add(assigned := copy(item.source))
                    schedule.parts[assigned] = Part(item.target, None, item.row)
                else:
                    block.items.append(item)
            for _, tensor in schedule.facts.outputs if block is scope.root else ():
                scope.origin = tensor.origin
                schedule.results.append(copy(tensor, elidable=True))
        follow(block, followers)

    rewrite(scope.root)
    schedule.required.update(schedule.results)


def _needed(schedule: Schedule) -> set[Tensor]:
    """The tensors that may be read. A loop need not collect the rows of any other."""
    pending = [tensor for _, tensor in schedule.facts.outputs]
    for item in items_of(schedule.facts.scope.root):
        pending += (load.detail for load in loads(*expressions_of(item)))
        if isinstance(item, Assign):
            pending.append(item.source)
        elif isinstance(item, Routine):
            calls = (each for each in item.all_statements() if isinstance(each, Invoke))
            pending += (a for call in calls for a in call.arguments if isinstance(a, Tensor))
    found = set[Tensor]()
    while pending:
        if (tensor := pending.pop()) not in found:
            found.add(tensor)
            pending += tensor.sources
    return found


def _rejoined(form: Concatenation) -> list[Tensor]:
    """The parts, with a tensor that was split and is joined again in order taken whole."""
    parts: list[Tensor] = []
    run, covered = 0, 0  # how many of the last parts are consecutive slices of `whole`, to where
    whole = None
    for part in form.parts:
        index, base, place = source_of(part)
        size = part.shape[form.axis]
        if base is not whole or place != replace(index, form.axis, index[form.axis] + covered):
            whole, run, covered = base, 0, 0
        parts.append(part)
        if isinstance(size, int) and place == replace(index, form.axis, index[form.axis] + covered):
            run, covered = run + 1, covered + size
            if base.shape == replace(part.shape, form.axis, covered):
                parts[-run:], whole = [base], None
        else:
            whole = None
    return parts
