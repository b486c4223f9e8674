"""The steps of a model as the search sees them: what each reads, and how it can be cut up."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from onnxcc import symbolic
from onnxcc.compiler.ir.buffers import Buffer
from onnxcc.compiler.kernels.problems import typical
from onnxcc.compiler.memory.liveness import arena_buffers
from onnxcc.compiler.passes.bands import divisible_axis, reads_own_image
from onnxcc.compiler.passes.bufferize import operand_view
from onnxcc.compiler.passes.streaming.reach import Reach, reach, tabulated_reach
from onnxcc.compiler.schedule import Compute, Part, Read, Schedule, Step, walk
from onnxcc.loops import Scalar, Tensor
from onnxcc.loops.rewrite import cost, nodes
from onnxcc.loops.scope import is_plan_time
from onnxcc.symbolic import Atom, Dim, Expr

_ELEMENT = 8  # what storing an element costs, in multiply-adds


@dataclass(eq=False)
class Cut:
    """A way to do a layer band by band: along an axis, or else along a reduction's variable.

    `needs` has, for each buffer that is read in bands too, the axis and the rows that are reached.
    """

    row: Atom
    height: Dim
    axis: int | None
    total: Scalar | None = None  # the reduction
    needs: dict[Buffer, tuple[int, Reach]] = field(default_factory=dict)


@dataclass(eq=False)
class Layer:
    """A step that writes all of `whole` or, in a Concat, a `part` of it.

    `work` is counted in multiply-adds, and `weights` in the elements that each band reads anew.
    `copied` is the size in bytes of the operands that its kernel needs in another layout.
    """

    step: Compute
    whole: Tensor
    part: Part | None
    buffer: Buffer
    reads: list[Buffer]
    cuts: list[Cut]
    divides_batch: bool
    by_image: set[Buffer]  # those of which each image reads only its own
    overwritable: list[Buffer]  # those that are read only at the very place that is written
    work: int
    weights: int
    copied: int

    @property
    def buffers(self) -> list[Buffer]:
        return [*self.reads, self.buffer]


@dataclass(eq=False)
class Barrier:
    """A step that nothing is moved across: control flow, a routine, a definition or a check."""

    step: Step
    buffers: list[Buffer]


def describe(schedule: Schedule, step: Step) -> Layer | Barrier:
    part = schedule.parts.get(step.tensor) if isinstance(step, Compute) else None
    if not isinstance(step, Compute) or (part and part.axis is None):  # which writes state
        return Barrier(step, arena_buffers(schedule, walk([step])))
    tensor, view = step.tensor, schedule.view(step.tensor)
    reads: dict[Buffer, list[Read]] = {}
    for read in step.reads():
        if not read.tensor.is_constant:
            reads.setdefault(schedule.view(read.tensor).buffer, []).append(read)
    work, weights, copied = tensor.nominal_size * (_ELEMENT + cost(step.value)), 0, 0
    if product := step.product:
        work += symbolic.nominal(product.flops) // 2
        weights = 0 if (array := product.kernel.problem.weights) is None else array.size
        for operand, source in zip(product.kernel.operands, product.operands):
            if operand_view(schedule, operand, source) is None:
                copied += typical(*operand.shape) * source.base.dtype.itemsize
    cuts = list(_cuts(schedule, step)) if all(map(is_plan_time, tensor.shape)) else []
    for cut in cuts:
        cut.needs = {buffer: need for buffer, group in reads.items() if (need := _need(cut, group))}

    def is_aligned(read: Read) -> bool:
        same = (read.tensor.shape, read.tensor.dtype, read.place) == (
            tensor.shape,
            tensor.dtype,
            step.place,
        )
        return same and not read.by_kernel and schedule.view(read.tensor).strides == view.strides

    return Layer(
        step,
        whole=part.parent if part else tensor,
        part=part,
        buffer=view.buffer,
        reads=list(reads),
        cuts=cuts,
        divides_batch=divisible_axis(step, 0) is not None and not (part and part.axis == 0),
        by_image={b for b, group in reads.items() if all(reads_own_image(r, step) for r in group)},
        overwritable=[buffer for buffer, group in reads.items() if all(map(is_aligned, group))],
        work=work,
        weights=weights,
        copied=copied,
    )


def _cuts(schedule: Schedule, step: Compute) -> Iterator[Cut]:
    totals = [node for node in nodes(step.value) if node.op == "reduce"]
    for axis in schedule.order(step.tensor):
        row = i.atom if isinstance(i := step.place[axis], Expr) else None
        # A reduction that all the rows share would be done again for every band.
        if row and divisible_axis(step, axis) is not None and all(row in t.leaves for t in totals):
            yield Cut(row, step.tensor.shape[axis], axis)
    guarded = nodes(*(node for node in nodes(step.value) if node.op == "guard"))
    if step.product or len(totals) != 1 or totals[0] in guarded:
        return
    # The running total is as large as the layer, so it has to differ for every element.
    if all(symbolic.leaves(i) <= totals[0].leaves for i in step.index):
        for variable, extent in zip(totals[0].detail.variables, totals[0].dims):
            if is_plan_time(extent):
                yield Cut(variable, extent, None, totals[0])


def _need(cut: Cut, reads: list[Read]) -> tuple[int, Reach] | None:
    """The axis of a buffer along which all the reads keep pace with the cut."""
    for axis in range(reads[0].tensor.rank):
        found = [_reach(cut, read, axis) for read in reads]
        if len(known := [each for each in found if each]) == len(found):
            slopes, lows, highs = zip(*known)
            if len(set(slopes)) == 1:
                return axis, Reach(slopes[0], min(lows), max(highs))
    return None


def _reach(cut: Cut, read: Read, axis: int) -> Reach | None:
    position, size = read.place[axis], read.tensor.shape[axis]
    return reach(position, cut.row, read.loops) or tabulated_reach(
        position, cut.row, cut.height, size
    )
