"""Takes a batch through runs of layers an image at a time, so that their maps stay cached."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from onnxcc import loops, symbolic
from onnxcc.compiler.ir.buffers import Buffer, Space, View
from onnxcc.compiler.kernels.compact import CompactMatMul
from onnxcc.compiler.memory.liveness import arena_buffers, live_bytes, live_ranges
from onnxcc.compiler.passes.bands import ImageLoop, divisible_axis, narrow, reads_own_image
from onnxcc.compiler.schedule import Banded, Compute, Schedule, Step, walk
from onnxcc.loops.rewrite import loads
from onnxcc.loops.scope import Size, is_plan_time
from onnxcc.loops.structures import Appended
from onnxcc.symbolic import Dim, Expr

_CALL = 1 << 15  # what one more call on fewer rows costs, in bytes fetched
_EDGE = 4  # and each byte that crosses an end of a loop, in fetching and in memory
_GROWTH = 1.05  # of the arena for a single image, at most


def run_by_image(schedule: Schedule) -> None:
    steps = schedule.steps
    batches = [_batch_dimension(schedule, step) for step in steps]
    if all(batch is None for batch in batches):
        return
    memory, result = _Memory(schedule), list[Step]()
    for batch, group in groupby(range(len(steps)), batches.__getitem__):
        positions = list(group)
        for looped, run in (
            [(False, positions)] if batch is None else _runs(schedule, positions, memory)
        ):
            body = steps[run[0] : run[-1] + 1]
            if batch is not None and looped and memory.allows(run):
                body = [_loop(schedule, body, batch, memory.private(run))]
            result += body
    schedule.steps = result


def _computes(step: Step) -> list[Compute]:
    return step.body if isinstance(step, Banded) else [step] if isinstance(step, Compute) else []


def _batch_dimension(schedule: Schedule, step: Step) -> Dim | None:
    """A step's first size, if it is a symbol that may be one, and no image needs another."""
    if not (computes := _computes(step)) or not (last := computes[-1]).tensor.rank:
        return None
    batch, written = last.tensor.shape[0], schedule.view(last.tensor).buffer
    size = batch.atom if isinstance(batch, Expr) else None
    if not (isinstance(size, Size) and size.low <= 1 and all(map(is_plan_time, written.shape))):
        return None
    if isinstance(step, Banded):
        divides = bool(step.grid.matrices) and last.place[0] == step.grid.matrices[0][0].expr
    else:  # the rows of a plain matrix are better off together
        divides = divisible_axis(last, 0) == 0 and (last.product is None or len(last.index) > 2)
    part = schedule.parts.get(last.tensor)
    if isinstance(last.tensor.structure, Appended):
        return None  # a cache that is updated in place has no maps to fetch
    if not divides or written.shape[:1] != (batch,) or (part and not part.axis):
        return None
    reads = (
        (each, read) for each in computes for read in each.reads() if not read.tensor.is_constant
    )
    separate = all(
        reads_own_image(read, each) or schedule.view(read.tensor).buffer.shape[:1] != (batch,)
        for each, read in reads
    )
    return batch if separate else None


class _Memory:
    """When the buffers of the arena are in use, and their bytes at the reference size."""

    def __init__(self, schedule: Schedule) -> None:
        self._uses = [arena_buffers(schedule, walk([step])) for step in schedule.steps]
        outputs = [buffer for buffer in schedule.outputs if buffer.space is Space.ARENA]
        self._spans = live_ranges([*self._uses, outputs])
        sizes = {buffer: buffer.nominal_bytes for buffer in self._spans}
        padding = [0] * (len(self._uses) + 1)
        self._during = live_bytes(self._spans, sizes) + padding
        self._peak = max(self._during)
        crossing = {b: span._replace(first=span.first + 1) for b, span in self._spans.items()}
        self.before = live_bytes(crossing, sizes) + padding  # what is handed on to each step

    def _used(self, run: Sequence[int]) -> set[Buffer]:
        return {buffer for position in run for buffer in self._uses[position]}

    def private(self, run: Sequence[int]) -> set[Buffer]:
        spans = self._spans
        return {b for b in self._used(run) if run[0] <= spans[b].first and spans[b].last <= run[-1]}

    def allows(self, run: Sequence[int]) -> bool:
        """A loop keeps what enters or leaves it alive throughout, even for a batch of one."""
        outside = [(self._spans[b], b.nominal_bytes) for b in self._used(run) - self.private(run)]
        return all(
            self._during[k]
            + sum(size for span, size in outside if not span.first <= k <= span.last)
            <= _GROWTH * self._peak
            for k in run
        )


def _gain(schedule: Schedule, step: Step) -> float:
    """By image, a step saves fetching its maps and fetches its weights again."""
    computes = _computes(step)
    constants = {x.detail for each in computes for x in loads(each.value) if x.detail.is_constant}
    weights = sum(tensor.nominal_size * tensor.dtype.itemsize for tensor in constants)
    kernel = step.product.kernel if isinstance(step, Compute) and step.product else None
    if kernel and (kernel.problem.weights is not None or isinstance(kernel, CompactMatMul)):
        weights += kernel.weight_bytes
    return 2 * schedule.view(computes[-1].tensor).buffer.nominal_bytes - weights - _CALL


def _runs(
    schedule: Schedule, positions: Sequence[int], memory: _Memory
) -> Iterator[tuple[bool, list[int]]]:
    """The best runs of steps to loop over, by dynamic programming."""
    scores, choices = (0.0, 0.0), []  # with the last step outside a loop, and inside
    for position in positions:
        edge = _EDGE * memory.before[position]
        outside, inside = (scores[0], scores[1] - edge), (scores[0] - edge, scores[1])
        choices.append((outside[1] > outside[0], inside[1] > inside[0]))
        scores = max(outside), max(inside) + _gain(schedule, schedule.steps[position])
    states = [scores[1] - _EDGE * memory.before[positions[-1] + 1] > scores[0]]
    for earlier in choices[:0:-1]:
        states.append(earlier[states[-1]])
    for looped, run in groupby(zip(reversed(states), positions), lambda pair: pair[0]):
        yield looped, [position for _, position in run]


def _loop(schedule: Schedule, steps: Sequence[Step], batch: Dim, private: set[Buffer]) -> Step:
    loop, body = ImageLoop(schedule, batch), list[Step]()
    for step in steps:
        if isinstance(step, Banded):
            (size, _), *others = step.grid.matrices
            grid = replace(step.grid, matrices=((size, loop.image), *others))
            body.append(replace(step, grid=grid, flops=step.flops // batch))
        elif isinstance(step, Compute):
            body.append(narrow(step, loop.ranges(step)))
    # What stays inside the loop needs the room of one image, if its images lie one after another.
    tensors = (
        t
        for step in steps
        for c in _computes(step)
        for t in (c.tensor, *(r.tensor for r in c.reads()))
    )
    views = {
        t: view
        for t in tensors
        if not t.is_constant and (view := schedule.view(t)).buffer in private
    }
    for tensor, view in views.items():
        if view.strides[0] == symbolic.product(view.buffer.shape[1:]):
            schedule.views[tensor] = View(
                view.buffer, view.offset, loops.replace(view.strides, 0, 0)
            )
            view.buffer.shape = loops.replace(view.buffer.shape, 0, 1)
    return loop.around(body)
