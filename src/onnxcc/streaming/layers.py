"""The stages of a model as the planner sees them: what each reads, and how it can be cut up."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxcc import symbolic
from onnxcc.emit import Buffer
from onnxcc.kernels import Kernel
from onnxcc.loops import Convolution, Index, Product, Scalar, Tensor
from onnxcc.loops.rewrite import Rewriter, cost, nodes
from onnxcc.loops.scope import is_early
from onnxcc.lower.copies import Part, Work
from onnxcc.lower.fusion import Fusion, Stage
from onnxcc.lower.layout import Layout
from onnxcc.lower.program import Step, buffers_of, walk
from onnxcc.streaming.reach import Enclosing, Reach, enclosed_loads, reach, tabulated_reach
from onnxcc.symbolic import Atom, Dim, Expr

_ELEMENT = 8  # what storing an element costs, in multiply-adds


class Read(NamedTuple):
    tensor: Tensor
    place: Index | None  # None if it is not known
    around: Enclosing = ()
    by_kernel: bool = False


@dataclass(eq=False)
class Cut:
    """A way to do a layer band by band: along an axis, or else along a reduction's variable.

    `needs` has, for each buffer that is read in bands too, the axis and the rows that are reached.
    If the layer is done one image at a time, so are the buffers in `by_image`.
    """

    row: Atom
    height: Dim
    axis: int | None
    total: Scalar | None = None  # the reduction
    needs: dict[Buffer, tuple[int, Reach]] = field(default_factory=dict)
    by_image: set[Buffer] = field(default_factory=set)


@dataclass(eq=False)
class Layer:
    """A stage, which writes all of `whole` or, in a Concat, a `part` of it.

    `work` is counted in multiply-adds, and `weights` in the elements that each band reads anew.
    `copied` is the size in bytes of the operands that its kernel needs in another layout.
    """

    stage: Stage
    value: Scalar
    whole: Tensor
    part: Part | None
    buffer: Buffer
    reads: list[Buffer]
    cuts: list[Cut]
    divides_batch: bool
    overwritable: list[Buffer]  # those that are read only at the very place that is written
    work: int
    weights: int
    copied: int

    @property
    def buffers(self) -> list[Buffer]:
        return [*self.reads, self.buffer]


@dataclass(eq=False)
class Barrier:
    """Steps that nothing is moved across: control flow, routines, definitions and checks."""

    steps: list[Step]

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for step in walk(self.steps) for buffer in buffers_of(step)]


class Describer:
    def __init__(self, work: Work, fusion: Fusion, layout: Layout) -> None:
        self._work, self._fusion, self._layout = work, fusion, layout

    def layer(self, stage: Stage, value: Scalar, copied: int) -> Layer:
        tensor, part = stage.tensor, self._work.parts.get(stage.tensor)
        reads: dict[Buffer, list[Read]] = {}
        weights, work = 0, tensor.nominal_size * (_ELEMENT + cost(value))
        for read in self._reads(stage, value):
            if not read.tensor.is_constant:
                reads.setdefault(self._layout.view(read.tensor).buffer, []).append(read)
        if stage.claimed:
            claimed = stage.claimed[0]
            weights = sum(source.nominal_size for source in claimed.sources if source.foldable)
            work += symbolic.nominal(self._work.kernels[claimed].flops) // 2
        cuts = list(self._cuts(stage, value)) if all(map(is_early, tensor.shape)) else []
        for cut in cuts:
            for buffer, group in reads.items():
                if need := _need(cut, group):
                    cut.needs[buffer] = need
                if all(_same_image(read, tensor) for read in group):
                    cut.by_image.add(buffer)
        return Layer(
            stage,
            value,
            part.parent if part else tensor,
            part,
            self._layout.view(tensor).buffer,
            list(reads),
            cuts,
            self._divides(stage, 0) and not (part and part.axis == 0),
            [b for b, group in reads.items() if all(self._aligned(r, tensor) for r in group)],
            work,
            weights,
            copied,
        )

    def _reads(self, stage: Stage, value: Scalar) -> Iterator[Read]:
        for load, around in enclosed_loads(value):
            if stage.claimed and load.detail is stage.claimed[0]:
                yield from self._kernel_reads(*stage.claimed)
            else:
                yield Read(load.detail, load.dims, around)

    def _kernel_reads(self, claimed: Tensor, place: Index) -> Iterator[Read]:
        """A kernel reads what the plain definition does, from where its operands are stored."""
        defined = list(enclosed_loads(claimed.at(place)))
        for operand in self._work.kernels[claimed].operands:
            source = self._fusion.sources[operand]
            found = [(load, around) for load, around in defined if load.detail is operand.tensor]
            for load, around in found:
                index = substituted(source.place, source.index, load.dims)
                yield Read(source.base, index, around, True)
            if not found:
                yield Read(source.base, None, (), True)

    def _cuts(self, stage: Stage, value: Scalar) -> Iterator[Cut]:
        tensor = stage.tensor
        totals = [node for node in nodes(value) if node.op == "reduce"]
        for axis in self._layout.order(tensor):
            row = _variable(tensor.index[axis])
            # A reduction that all the rows share would be done again for every band.
            if row and self._divides(stage, axis) and all(row in t.leaves for t in totals):
                yield Cut(row, tensor.shape[axis], axis)
        guarded = nodes(*(node for node in nodes(value) if node.op == "guard"))
        if stage.claimed or len(totals) != 1 or totals[0] in guarded:
            return
        # The running total is as large as the layer, so it has to differ for every element.
        if all(symbolic.leaves(i) <= totals[0].leaves for i in tensor.index):
            for variable, extent in zip(totals[0].detail.variables, totals[0].dims):
                if is_early(extent):
                    yield Cut(variable, extent, None, totals[0])

    def _divides(self, stage: Stage, axis: int) -> bool:
        """Whether a range of an axis can be computed on its own, by the same kind of kernel."""
        if not stage.claimed:
            return stage.tensor.rank > axis
        claimed, place = stage.claimed
        own = [k for k, i in enumerate(place) if _variable(i) and i == stage.tensor.index[axis]]
        return bool(own) and own[0] in _free_axes(claimed, self._work.kernels[claimed])

    def _aligned(self, read: Read, tensor: Tensor) -> bool:
        source, view = read.tensor, self._layout.view
        same = (source.shape, source.dtype) == (tensor.shape, tensor.dtype)
        return (
            same
            and not read.by_kernel
            and read.place == tensor.index
            and view(source).strides == view(tensor).strides
        )


def substituted(dims: Index, variables: Index, values: Index) -> Index:
    bound = {atom: value for i, value in zip(variables, values) if (atom := _variable(i))}
    return tuple(map(Rewriter(bound).dim, dims))


def _variable(i: Dim) -> Atom | None:
    return i.atom if isinstance(i, Expr) else None


def _free_axes(claimed: Tensor, kernel: Kernel) -> Sequence[int]:
    """The axes along which a piece of the tensor has the same structure and the same weights."""
    form, operands = claimed.structure, [operand.tensor for operand in kernel.operands]
    if isinstance(form, Convolution) and operands == [form.input]:
        return (0, *range(2, claimed.rank))
    if isinstance(form, Product) and operands == [form.left]:
        return range(claimed.rank - 1)
    return ()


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
    if read.place is None:
        return None
    position, size = read.place[axis], read.tensor.shape[axis]
    return reach(position, cut.row, read.around) or tabulated_reach(
        position, cut.row, cut.height, size
    )


def _same_image(read: Read, reader: Tensor) -> bool:
    return (
        read.place is not None
        and read.place[:1] == reader.index[:1]
        and read.tensor.shape[:1] == reader.shape[:1]
    )
