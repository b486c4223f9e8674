"""From tensors to buffers: orders the steps, and turns their loads into reads at addresses."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxcc import symbolic
from onnxcc.base import limits
from onnxcc.base.dtypes import UINT8
from onnxcc.compiler.ir.buffers import ALIGNMENT, Buffer, Space, Store, View, aligned
from onnxcc.compiler.ir.loop_transforms import ArrangeReductions, loops_over
from onnxcc.compiler.kernels import Epilogue, Operand
from onnxcc.compiler.memory.liveness import live_ranges
from onnxcc.compiler.memory.offsets import colour
from onnxcc.compiler.passes.blocks import expressions_of
from onnxcc.compiler.passes.inlining import inline
from onnxcc.compiler.passes.views import is_movement, view_for
from onnxcc.compiler.schedule import (
    Banded,
    BandedCalls,
    Branch,
    CacheUpdate,
    Call,
    Compute,
    KernelCall,
    LoopNest,
    Order,
    Repeat,
    RoutineCall,
    Schedule,
    Source,
    Step,
    buffers_read,
    walk,
)
from onnxcc.loops import Index, Routine, Scalar, Tensor, control, routine
from onnxcc.loops.rewrite import Rewriter, nodes
from onnxcc.loops.scalar import Counter
from onnxcc.loops.scope import Block, Check, Define
from onnxcc.symbolic import Dim


def linearize(schedule: Schedule) -> None:
    """List the steps in the order of the model's nodes. What cannot be tiled is bufferized now."""

    def lowered(value: Scalar) -> Scalar:
        return ArrangeReductions()(_with_reads(schedule, inline(schedule, value)))

    def settled(item: Define | Check) -> Define | Check:
        return Define(item.size, lowered(item.value)) if isinstance(item, Define) else item

    def sequential(item: Routine) -> Call:
        statements = list(item.all_statements())
        places = (s.tensor[s.index] for s in statements if isinstance(s, routine.Store))
        reads = {value: lowered(value) for value in (*expressions_of(item), *places)}
        given = (
            a for s in statements if isinstance(s, routine.Invoke) for a in (*s.arguments, s.status)
        )
        # Any element shows the buffer, but a constant's first would be a literal.
        anywhere = Counter(limits.MAX_SIZE).expr
        passed = {a: lowered(a[[anywhere] * a.rank]).detail for a in given if isinstance(a, Tensor)}
        written = [schedule.view(tensor).buffer for tensor in item.tensors]
        buffers = list(dict.fromkeys([*written, *buffers_read(*reads.values()), *passed.values()]))
        body = RoutineCall(item, reads, passed)
        return Call(item.origin, "routine", repr(item.tensors[0]), body, buffers, set(written))

    def steps(block: Block) -> Iterator[Step]:
        for item in block.items:
            match item:
                case Tensor() if (step := schedule.stored.get(item)) and 0 not in item.shape:
                    yield step
                case Routine():
                    yield sequential(item)
                case Define() | Check():
                    yield settled(item)
                case control.Branch(condition, (first, second)):
                    yield Branch(condition, (list(steps(first)), list(steps(second))))
                case control.Repeat(counter, trips, going, body, kept):
                    test = None if going is None else lowered(going)
                    buffers = [schedule.view(x).buffer for x in kept if 0 not in x.shape]
                    yield Repeat(counter, trips, test, list(steps(body)), buffers)

    schedule.planning = list(map(settled, schedule.facts.scope.plan))
    schedule.steps = list(steps(schedule.facts.scope.root))


def _view(schedule: Schedule, tensor: Tensor, order: Order | None = None) -> View:
    """A constant lies among the weights, once for each order that its readers want."""
    if not tensor.is_constant:
        return schedule.view(tensor)
    order = order or tuple(range(tensor.rank))
    if (tensor, order) not in schedule.constants:
        buffer = Buffer(tensor.name, tensor.dtype, tensor.shape, Space.WEIGHTS)
        buffer.content = lambda: [np.transpose(tensor.numpy(), order)]
        schedule.constants[tensor, order] = View.dense(buffer, tensor.shape, order)
    return schedule.constants[tensor, order]


def _with_reads(schedule: Schedule, value: Scalar, loops: Sequence[Dim] = ()) -> Scalar:
    """Constants are laid out as the `loops`, from outermost to innermost, go through them."""

    def read(load: Scalar, index: Index) -> Scalar:
        tensor: Tensor = load.detail
        if (element := tensor[index]).op != "load":
            return element
        long, order = [axis for axis, size in enumerate(tensor.shape) if size != 1], None
        if tensor.is_constant and all(load.dims[axis] in loops for axis in long):
            wanted = sorted(long, key=lambda axis: loops.index(load.dims[axis]))
            if wanted != long:
                order = (*(axis for axis in range(tensor.rank) if axis not in long), *wanted)
        return _view(schedule, tensor, order)[element.dims]

    return Rewriter({}, read)(value)


def operand_view(schedule: Schedule, operand: Operand, source: Source) -> View | None:
    """None if the operand has to be copied first, because its place does not suit the kernel."""
    base = _view(schedule, source.base)
    may_overread = base.buffer.space in (Space.ARENA, Space.SCRATCH)
    return view_for(operand, source, base) if may_overread or not operand.overreads else None


def copy_operands(schedule: Schedule) -> None:
    """Give each kernel a copy of any operand that it cannot read in place."""

    def largest(size: Dim) -> Dim:
        varies = not schedule.band_sizes.isdisjoint(symbolic.leaves(size))
        return int(symbolic.bounds(size)[1]) if varies else size

    def with_copies(step: Compute, space: Space) -> Iterator[Compute]:
        if step.product:
            sources = list(step.product.operands)
            for k, (operand, source) in enumerate(zip(step.product.kernel.operands, sources)):
                if operand_view(schedule, operand, source) is None:
                    shape, (at, base, place) = operand.shape, source
                    copy = schedule.temporary(base, shape, base.dtype)
                    copy.origin = step.product.origin
                    buffer = Buffer(base.name, base.dtype, tuple(map(largest, shape)), space)
                    schedule.views[copy] = View.dense(
                        buffer, shape, operand.order or range(len(shape))
                    )
                    sources[k] = Source(at, copy, at)
                    yield Compute(copy, at, shape, at, base[place])
            step.product = replace(step.product, operands=sources)
        yield step

    def expanded(step: Step) -> Sequence[Step]:
        if isinstance(step, Banded):
            step.body = [new for old in step.body for new in with_copies(old, Space.SCRATCH)]
        return list(with_copies(step, Space.ARENA)) if isinstance(step, Compute) else [step]

    schedule.rewrite(lambda steps: [new for old in steps for new in expanded(old)])


def bufferize(schedule: Schedule) -> None:
    """Turn every step into a call over buffers, with its packed weights and its scratch."""

    def change(step: Step) -> Step:
        if not isinstance(step, Compute | Banded):
            return step
        call = _call(schedule, step) if isinstance(step, Compute) else _banded(schedule, step)
        if call.private_bytes != 0:
            call.scratch = Buffer("scratch", UINT8, (schedule.thread_count, call.private_bytes))
        return call

    schedule.rewrite(lambda steps: list(map(change, steps)))


def _call(schedule: Schedule, step: Compute) -> Call:
    tensor, view, part = step.tensor, schedule.view(step.tensor), schedule.parts.get(step.tensor)
    by_depth = (symbolic.leaves(step.place[axis]) for axis in schedule.order(tensor))
    loops = [i for leaves in by_depth for i in step.index if symbolic.leaves(i) & leaves]
    store = Store(view.buffer, view.address(step.place), _with_reads(schedule, step.value, loops))
    nest, buffers = (
        LoopNest(loops_over(step.index, step.shape), store),
        [view.buffer, *buffers_read(store.value)],
    )
    fused = schedule.fused.get(tensor, [tensor])
    call = Call(
        max(fused, key=_prominence).origin, "loops", repr(tensor), nest, buffers, {view.buffer}
    )
    call.fused = tuple(dict.fromkeys(each.origin for each in reversed(fused)))
    call.grows = part is not None and part.axis is None and part.start is not None
    if cache := schedule.caches.get(step):
        new = cache.new_rows  # whose place depends on data
        place, value = (_with_reads(schedule, x) for x in (tensor[new.place], new.value))
        rows = LoopNest(loops_over(new.index, new.shape), Store(view.buffer, place.dims[0], value))
        call.body = CacheUpdate(cache.past, nest, rows)
        buffers += buffers_read(place, value)
    if product := step.product:
        kernel = product.kernel
        pairs = zip(kernel.operands, product.operands)
        views = list(filter(None, (operand_view(schedule, *pair) for pair in pairs)))
        epilogue = Epilogue(
            step.index, product.dtype, store, product.scale, product.bias, product.fixed_point
        )
        workspace = kernel.workspace(epilogue)
        call.origin, call.kind, call.flops = product.origin, kernel.name, product.flops
        call.summary = f"{symbolic.show_shape(product.operands[0].base.shape)} to {tensor!r}"
        call.body = KernelCall(kernel, step.shape, views, epilogue, workspace)
        buffers += [each.buffer for each in views]
        for buffer in workspace.values():
            if buffer.space is Space.SCRATCH:
                call.private[buffer] = call.private_bytes
                call.private_bytes += aligned(buffer.nominal_bytes)
            else:
                buffers.append(buffer)
    call.buffers = list(dict.fromkeys(buffers))
    return call


def _prominence(tensor: Tensor) -> tuple[bool, bool]:
    """A step is named for a reduction in it, or else for its last node that does arithmetic."""
    if tensor.body is None or is_movement(tensor):
        return False, False
    converts = tensor.origin.op_type in ("QuantizeLinear", "DequantizeLinear", "Cast")
    return any(node.op == "reduce" for node in nodes(tensor.body)), not converts


def _banded(schedule: Schedule, step: Banded) -> Call:
    """A thread's scratch holds the inner calls' own, and then the bands that they hand on."""
    calls = [_call(schedule, inner) for inner in step.body]
    spans = live_ranges(inner.buffers for inner in calls)
    shared = [buffer for buffer in spans if buffer.space is not Space.SCRATCH]
    body, written = BandedCalls(step.grid, calls), calls[-1].written
    call = Call(step.origin, "attention", step.summary, body, shared, written, step.flops)
    call.grows = calls[-1].grows
    call.fused = tuple(dict.fromkeys(origin for inner in calls for origin in inner.fused))
    call.private_bytes = symbolic.maximum(*(inner.private_bytes for inner in calls))
    bands = [buffer for buffer in spans if buffer.space is Space.SCRATCH]
    for shape, dtype in dict.fromkeys((band.shape, band.dtype) for band in bands):
        size = symbolic.ceil_div(symbolic.product(shape) * dtype.itemsize, ALIGNMENT) * ALIGNMENT
        turns = colour({b: spans[b] for b in bands if (b.shape, b.dtype) == (shape, dtype)})
        call.private |= {band: call.private_bytes + turn * size for band, turn in turns.items()}
        call.private_bytes += (max(turns.values()) + 1) * size
    return call


def share_scratch(schedule: Schedule) -> None:
    """Make the scratches of fixed size one, so that each thread's stays in its own cache."""
    calls = (step for step in walk(schedule.steps) if isinstance(step, Call) and step.scratch)
    fixed = [call for call in calls if isinstance(call.private_bytes, int)]
    largest = max(fixed, key=lambda call: symbolic.nominal(call.private_bytes), default=None)
    for call in fixed:
        call.scratch = largest.scratch if largest else None
