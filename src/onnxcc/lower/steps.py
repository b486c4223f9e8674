"""Writes a function for each stage and routine, in the order of the model's nodes."""

from __future__ import annotations

from collections.abc import Iterator

from onnxcc import symbolic
from onnxcc.base.dtypes import UINT8
from onnxcc.emit import Assignment, Buffer, Function, Space, View, emit_nest
from onnxcc.emit.axes import ArrangeReductions, loops_over
from onnxcc.emit.statements import emit_routine
from onnxcc.frontend.infer import Facts
from onnxcc.kernels import Operand, Output
from onnxcc.loops import Index, Routine, Scalar, Tensor, control
from onnxcc.loops.rewrite import Load, Rewriter, nodes
from onnxcc.loops.scope import Block, Check, Define, Origin, Size
from onnxcc.lower.batches import Separation, batch_of, image_by_image
from onnxcc.lower.copies import prepare_work
from onnxcc.lower.epilogue import Peeled, peel
from onnxcc.lower.fusion import Stage, fuse
from onnxcc.lower.idioms import cheapened
from onnxcc.lower.layout import Layout
from onnxcc.lower.movement import view_for
from onnxcc.lower.program import Branch, Call, Program, Repeat, Step, walk
from onnxcc.lower.requantizing import requantized
from onnxcc.symbolic import Dim
from onnxcc.target import Target

MOST_THREADS = 256


def _share_scratch(steps: list[Step]) -> None:
    """Make the scratches of fixed size one, so that each thread's stays in its own cache."""
    calls = [step for step in walk(steps) if isinstance(step, Call)]
    calls = [call for call in calls if call.scratch and isinstance(call.scratch.shape[1], int)]
    every = [call.scratch for call in calls if call.scratch]
    largest = max(every, key=lambda scratch: scratch.nominal_bytes, default=None)
    for call in calls:
        call.scratch = largest


class Lowering:
    """`streaming` extends this, to reorder the stages and to cut them into bands."""

    def __init__(self, facts: Facts, target: Target) -> None:
        self._facts, self._target = facts, target
        self._work = prepare_work(facts, target)
        self._fusion = fuse(facts.scope.root, self._work)
        self._values = {
            tensor: self._value(stage)
            for tensor, stage in self._fusion.stages.items()
            if tensor not in self._work.joined
        }
        self._layout = Layout(target, self._work, self._fusion, self._values)
        self._shared: dict[str, str] = {}
        self._threads = facts.scope.size(
            "threads", "", early=True, low=1, limit=MOST_THREADS, nominal=1
        )
        self._team: Dim = self._threads.expr  # the threads that share the step being written

    def _value(self, stage: Stage) -> Scalar:
        tensor = stage.tensor
        assert tensor.body is not None
        if tensor in self._work.kernels:
            return Scalar("load", tensor.dtype, dims=tensor.index, detail=tensor)
        return cheapened(requantized(self._fusion.expand(tensor.body), self._target))

    def program(self) -> Program:
        facts, inputs = self._facts, []
        for position, (name, tensor) in enumerate(facts.inputs.items()):
            inputs.append(Buffer(name, tensor.dtype, facts.declared[name], Space.INPUT, position))
            self._layout.place(tensor, inputs[-1])
        if (random := facts.scope.random) is not None:
            self._layout.place(random, Buffer("random", random.dtype, random.shape, Space.RANDOM))
        early = [
            self._define(item) if isinstance(item, Define) else item for item in facts.scope.early
        ]
        outputs = [self._layout.view(tensor).buffer for tensor in self._work.outputs]
        for buffer, (name, _) in zip(outputs, facts.outputs):
            buffer.name = name
        steps = list(self._steps(facts.scope.root))
        if not self._target.lean:
            _share_scratch(steps)
            steps = image_by_image(steps, outputs, facts.scope)
        return Program(self._target, inputs, outputs, self._threads, early, steps, self._shared)

    def _reader(self, stage: Tensor | None = None) -> Load:
        """Turns loads into reads. Constants are laid out as the stage goes through them."""
        depth = (
            {stage.index[axis]: k for k, axis in enumerate(self._layout.order(stage))}
            if stage
            else {}
        )

        def read(load: Scalar, index: Index) -> Scalar:
            tensor: Tensor = load.detail
            if (element := tensor[index]).op != "load":
                return element
            long = [axis for axis, size in enumerate(tensor.shape) if size != 1]
            if tensor.is_constant and all(load.dims[axis] in depth for axis in long):
                order = sorted(long, key=lambda axis: depth[load.dims[axis]])
                if order != long:
                    units = [axis for axis in range(tensor.rank) if axis not in long]
                    return self._layout.constant(tensor, (*units, *order))[element.dims]
            return self._layout.view(tensor)[element.dims]

        return read

    def _lowered(self, value: Scalar) -> Scalar:
        return ArrangeReductions()(Rewriter({}, self._reader())(self._fusion.expand(value)))

    def _define(self, definition: Define) -> Define:
        return Define(definition.size, self._lowered(definition.value))

    def _steps(self, block: Block) -> Iterator[Step]:
        for item in block.items:
            match item:
                case Tensor() if item in self._values and item not in self._layout.elided:
                    if 0 not in item.shape:
                        stage = self._fusion.stages[item]
                        batch = self._batch(stage)
                        for call in self._stage(stage):
                            call.batch = batch
                            yield call
                case Routine():
                    out = self._function()
                    for tensor in item.tensors:
                        out.base(self._layout.view(tensor).buffer, write=True)
                    emit_routine(out, item, self._lowered)
                    yield self._call(out, item.origin, "routine", repr(item.tensors[0]))
                case Define():
                    yield self._define(item)
                case Check():
                    yield item
                case control.Branch(condition, (first, second)):
                    yield Branch(condition, (list(self._steps(first)), list(self._steps(second))))
                case control.Repeat(counter, trips, going, body):
                    test = None if going is None else self._lowered(going)
                    yield Repeat(counter, trips, test, list(self._steps(body)))

    def _batch(self, stage: Stage) -> Size | None:
        """The stage's first size, if nothing crosses from one place along it to another."""
        tensor, (claimed, place) = stage.tensor, stage.claimed or (None, ())
        if (batch := batch_of(tensor)) is None:
            return None
        test = Separation(batch, tensor.index[0], self._layout.view)
        holds = test.holds_for_access(tensor, tensor.index)
        holds = holds and test.holds_for_value(self._values[tensor], claimed)
        for operand in self._work.kernels[claimed].operands if claimed else ():
            source = self._fusion.sources[operand]
            # A kernel's operands have the batch axes of its result, but for a plain matrix.
            holds = holds and operand.tensor.shape[0] == batch.expr and len(place) > 2
            own = Separation(batch, source.index[0], self._layout.view)
            holds = holds and own.holds_for_index(operand.tensor, source.index)
            holds = holds and own.holds_for_access(source.base, source.place)
        return batch if holds else None

    def _function(self) -> Function:
        return Function(self._target, self._shared, self._team)

    def _call(self, out: Function, origin: Origin, kind: str, summary: str, flops: Dim = 0) -> Call:
        shape = (self._team, out.scratch_bytes)
        scratch = Buffer("scratch", UINT8, shape) if out.scratch_bytes else None
        sizes: list[Dim] = [atom.expr for atom in out.sizes]
        return Call(
            origin,
            kind,
            summary,
            out.text(),
            list(out.buffers),
            out.written,
            sizes,
            out.work,
            out.grain,
            out.unit_cycles,
            scratch,
            flops,
        )

    def _loops(self, tensor: Tensor, index: Index, view: View, value: Scalar) -> Call:
        out = self._function()
        out.base(view.buffer, write=True)
        emit_nest(
            out,
            loops_over(index, tensor.shape),
            Assignment(view.buffer, view.address(index), value),
            whole=True,
        )
        call = self._call(out, tensor.origin, "loops", repr(tensor))
        for node in (node for node in nodes(value) if node.op == "reduce"):
            outer = (n for i, n in zip(index, tensor.shape) if symbolic.leaves(i) & node.leaves)
            terms = symbolic.product((*outer, *node.dims))
            if all(isinstance(leaf, Size) for leaf in symbolic.leaves(terms)):
                call.terms += terms
        return call

    def _stage(self, stage: Stage) -> Iterator[Call]:
        tensor, value = stage.tensor, self._values[stage.tensor]
        if stage.claimed:
            *copies, call = self._kernel(stage, stage.claimed[0], value)
            yield from copies
        else:
            value = Rewriter({}, self._reader(tensor))(value)
            call = self._loops(tensor, tensor.index, self._layout.view(tensor), value)
        part = self._work.parts.get(tensor)
        call.grows = part is not None and part.axis is None and part.start is not None
        yield call

    def _kernel(self, stage: Stage, claimed: Tensor, value: Scalar) -> Iterator[Call]:
        assert stage.claimed
        tensor, kernel, place = stage.tensor, self._work.kernels[claimed], stage.claimed[1]
        views: list[View] = []
        for operand in kernel.operands:
            yield from self._operand(operand, views)
        sums, axis = claimed[place], kernel.order[-1]
        peeled = Peeled(None, None, sums)
        if kernel.folds:
            peeled = peel(value, sums, place[axis], symbolic.nominal(claimed.shape[axis]))
        view, read = self._layout.view(tensor), self._reader(tensor)

        def epilogue(finished: Scalar, index: Index) -> Assignment:
            at = dict(zip(place, index))
            own = tuple(0 if size == 1 else at[i] for i, size in zip(tensor.index, tensor.shape))
            rewriter = Rewriter(tensor.bindings(own), read)
            rewriter.replace(peeled.sums, finished.cast(peeled.sums.dtype))
            return Assignment(view.buffer, view.address(own), rewriter(value))

        by_index = dict(zip(tensor.index, view.strides))
        strides = tuple(0 if i == 0 else by_index[i] for i in place)
        output = Output(peeled.sums.dtype, peeled.scale, peeled.bias, strides, epilogue)
        out = self._function()
        with out.unless_empty(claimed.shape):
            kernel.emit(out, views, output)
        summary = f"{symbolic.show_shape(kernel.operands[0].tensor.shape)} to {tensor!r}"
        yield self._call(out, claimed.origin, kernel.name, summary, kernel.flops)

    def _operand(self, operand: Operand, views: list[View]) -> Iterator[Call]:
        """Append the operand's view, after a copy if its place does not suit the kernel."""
        tensor, source = operand.tensor, self._fusion.sources[operand]
        base = self._layout.view(source.base)
        view = view_for(operand, source, base)
        if view is None or (operand.overreads and base.buffer.space is not Space.ARENA):
            buffer = Buffer(tensor.name, tensor.dtype, tensor.shape)
            view = View.dense(buffer, tensor.shape, operand.order or range(tensor.rank))
            yield self._loops(tensor, source.index, view, base[source.place])
        views.append(view)
