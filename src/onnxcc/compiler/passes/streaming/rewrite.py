"""Applies the choices of the search: each region becomes a loop over its bands."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnxcc import loops
from onnxcc.compiler.ir.buffers import Buffer, View
from onnxcc.compiler.ir.loop_transforms import bindings, counters
from onnxcc.compiler.kernels.problems import Range, narrowed
from onnxcc.compiler.passes.bands import narrow, shifted
from onnxcc.compiler.passes.streaming.layers import Barrier, Cut, Layer, describe
from onnxcc.compiler.passes.streaming.regions import Region
from onnxcc.compiler.passes.streaming.rounds import Rounds
from onnxcc.compiler.passes.streaming.search import Choice, homes, search, search_for_speed
from onnxcc.compiler.schedule import Call, Compute, Schedule, Slide, Step
from onnxcc.loops import Scalar, Tensor, apply, const
from onnxcc.loops.rewrite import Rewriter
from onnxcc.loops.scalar import Counter, Fold, identity_of


def stream_layers(schedule: Schedule) -> None:
    """Reorder the layers, compute some in place, and stream others, for the smallest arena.

    For speed, on a core with slow memory, layers are streamed so that they stay in the cache.
    """
    target, core = schedule.target, schedule.target.core
    if not (target.saves_memory or core.streams):
        return

    def best(steps: list[Step], outputs: Sequence[Buffer]) -> Sequence[Choice]:
        items = [describe(schedule, step) for step in steps]
        if target.saves_memory:
            return search(items, outputs)
        for item in items:
            if isinstance(item, Layer):
                item.cuts = [cut for cut in item.cuts if _is_in_one_piece(schedule, item, cut)]
        byte_cost = target.lanes * core.multiplies_per_cycle / core.memory_bandwidth
        return search_for_speed(items, outputs, core.l3, byte_cost)

    def change(steps: list[Step]) -> list[Step]:
        outputs = schedule.outputs if steps is schedule.steps else []
        way, result = best(steps, outputs), list[Step]()
        home = homes(way)
        for choice in way:
            if isinstance(choice, Region):
                result += _region(schedule, choice)
                continue
            if not isinstance(item := choice.item, Barrier) and item.buffer in home:
                strides = schedule.view(item.whole).strides
                schedule.views[item.whole] = View(home[item.buffer], 0, strides)
            result.append(item.step)
        return result

    schedule.rewrite(change)


def _is_in_one_piece(schedule: Schedule, layer: Layer, cut: Cut) -> bool:
    """Whether a band of an image is. If not, kernels would copy it, or divide to find it."""
    tensor = layer.step.tensor
    long = (axis for axis in schedule.order(tensor) if axis and tensor.shape[axis] != 1)
    return cut.axis in (None, 0, next(long, None))


def _filled(tensor: Tensor, value: Scalar) -> Compute:
    index = counters(tensor.shape)
    return Compute(tensor, index, tensor.shape, index, value)


def _region(schedule: Schedule, region: Region) -> Iterator[Step]:
    rounds, body, finish = Rounds(schedule, region), list[Step](), list[Step]()
    for window in region.windows.values():
        tensor = window.tensor
        view, gone, kept = rounds.window(window, schedule.order(tensor))
        schedule.views[tensor] = view
        for copy in schedule.concatenated.get(tensor, ()):
            schedule.views.pop(copy, None)  # it follows its parent when it is next asked for
        if window.demand.kept:
            # Besides giving the first slide something to move, this keeps the window alive.
            flat = schedule.temporary(tensor, (gone + kept,), tensor.dtype)
            schedule.views[flat] = View(view.buffer, 0, (1,))
            yield _filled(flat, const(0, tensor.dtype))
            slide = Slide(view.buffer, gone, kept)
            body.append(
                Call(tensor.origin, "slide", repr(tensor), slide, [view.buffer], {view.buffer})
            )
    for member in region.members:
        step, cut, rows = member.layer.step, member.cut, rounds.rows(member)
        image = rounds.images.ranges(step) if rounds.images else {}
        if cut.axis is None:
            start, advance, last = _running_total(schedule, step, cut, image, rows)
            yield start
            body.append(advance)
            finish.append(last)
            continue
        body.append(band := narrow(step, image | {step.index.index(cut.row.expr): rows}))
        if band.product and step.product:
            band.product = replace(band.product, flops=rounds.share_of(step.product.flops))
    yield from (rounds.loop(body), *finish)


def _running_total(
    schedule: Schedule, step: Compute, cut: Cut, image: dict[int, Range], rows: Range
) -> tuple[Compute, Compute, Compute]:
    """A reduction over the rows: the steps that start its total, add a band, and finish."""
    total = cut.total
    assert total is not None
    (op, variables), shape = total.detail, narrowed(step.shape, image)
    running, index = schedule.temporary(step.tensor, step.shape, total.dtype), counters(shape)
    schedule.fused[running] = schedule.fused.get(step.tensor, [])
    place, row = shifted(index, image), Counter(rows.length, "k")
    rewriter = Rewriter(bindings(step.index, place) | {cut.row: rows.start + row.expr})
    fold = Fold(op, tuple(row if variable is cut.row else variable for variable in variables))
    extents = loops.replace(total.dims, variables.index(cut.row), rows.length)
    term = rewriter(total.args[0])
    added = Scalar("reduce", total.dtype, (term,), tuple(map(rewriter.dim, extents)), fold)
    advance = Compute(running, index, shape, place, apply(op, running[place], added))
    rewriter = Rewriter({})
    rewriter.replace(total, running[step.index])
    start = _filled(running, identity_of(op, total.dtype))
    return start, advance, replace(step, value=rewriter(step.value))
