"""Narrows a step to a band of its rows, or to one image. Every pass that tiles is built on this."""

from dataclasses import replace

from onnxcc.compiler.ir.loop_transforms import bindings, counters
from onnxcc.compiler.kernels.problems import Range, Ranges, narrowed
from onnxcc.compiler.schedule import Compute, Read, Repeat, Schedule, Source, Step
from onnxcc.loops import Index
from onnxcc.loops.rewrite import Rewriter
from onnxcc.loops.scope import Size
from onnxcc.symbolic import Dim, Expr


def shifted(index: Index, ranges: Ranges) -> Index:
    """The index in the whole of an index in the band."""
    return tuple(i + ranges[axis].start if axis in ranges else i for axis, i in enumerate(index))


def divisible_axis(step: Compute, axis: int) -> int | None:
    """The step's own axis for one of its tensor's, if a range of that can be computed alone."""
    if axis >= len(step.place) or not isinstance(step.place[axis], Expr):
        return None
    own = step.index.index(step.place[axis])
    return own if step.product is None or own in step.product.kernel.divisible_axes else None


def narrow(step: Compute, ranges: Ranges) -> Compute:
    """The step that computes some ranges of this one's own axes, from the same memory."""
    shape, product = narrowed(step.shape, ranges), step.product
    index = counters(shape)
    rewriter = Rewriter(bindings(step.index, shifted(index, ranges)))
    if product:
        kernel, read = product.kernel.narrowed(ranges)
        operands = []
        for source, operand, part in zip(product.operands, kernel.operands, read):
            at = counters(operand.shape)
            operands.append(Source(at, source.base, source.place_of(shifted(at, part))))
        product = replace(product, kernel=kernel, operands=operands, flops=kernel.problem.flops)
    place = tuple(map(rewriter.dim, step.place))
    return Compute(step.tensor, index, shape, place, rewriter(step.value), product)


def band_size(schedule: Schedule, name: str, low: int, limit: Dim, nominal: int = 0) -> Size:
    """A size that changes from one band or image to the next."""
    size = schedule.facts.scope.size(
        name, "", plan_time=False, low=low, limit=limit, nominal=nominal
    )
    schedule.band_sizes.add(size)
    return size


def reads_own_image(read: Read, step: Compute) -> bool:
    return read.place[:1] == step.place[:1] and read.tensor.shape[:1] == step.tensor.shape[:1]


class ImageLoop:
    """A loop over the first axis of some steps' tensors."""

    def __init__(self, schedule: Schedule, images: Dim) -> None:
        self.images, self._counter = images, band_size(schedule, "image", 0, images - 1)
        self.image = Range(self._counter.expr, 1)

    def ranges(self, step: Compute) -> dict[int, Range]:
        return {step.index.index(step.place[0]): self.image}

    def around(self, body: list[Step]) -> Repeat:
        return Repeat(self._counter, self.images, None, body)
