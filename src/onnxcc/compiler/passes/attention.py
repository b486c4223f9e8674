"""Fuses attention into one step over bands of queries, so that its scores never exist whole.

No operator is matched. Attention is two products of computed tensors, with any work between them
whose rows need only the same rows.
"""

from collections.abc import Sequence
from functools import cache
from itertools import islice

from onnxcc import symbolic
from onnxcc.compiler.ir.buffers import Buffer, Space, View
from onnxcc.compiler.kernels.matmul import RuntimeMatMul
from onnxcc.compiler.kernels.problems import Range
from onnxcc.compiler.kernels.unpacked import UnpackedMatMul
from onnxcc.compiler.passes.bands import band_size, narrow
from onnxcc.compiler.schedule import Banded, BandGrid, Compute, Schedule, Step, walk
from onnxcc.loops import Shape
from onnxcc.loops.scope import Check, Define, is_plan_time

_BAND = 48  # rows at most, which is enough to pay for reading the keys and the values
_FARTHEST = 64  # steps from the first product to the second


def fuse_attention(schedule: Schedule) -> None:
    if not any(map(_multiplies_tensors, walk(schedule.steps))):
        return
    users: dict[Buffer, set[Step | None]] = {buffer: {None} for buffer in schedule.outputs}
    for step in walk(schedule.steps):
        for buffer in schedule.buffers(step):
            users.setdefault(buffer, set()).add(step)

    @cache  # so that equal layers have equal steps
    def grid(rows: Shape) -> BandGrid:
        *outer, height = rows
        most = -(-height // -(-height // _BAND)) if isinstance(height, int) else _BAND
        matrices = tuple((band_size(schedule, "matrix", 0, n - 1), Range(0, n)) for n in outer)
        first, count = (
            band_size(schedule, "first_row", 0, height),
            band_size(schedule, "rows", 1, most, most),
        )
        return BandGrid(matrices, first, count, height, most)

    def change(steps: list[Step]) -> list[Step]:
        fused: dict[Step, Step | None] = {}  # a chain is done in the place of its last step
        for position, step in enumerate(steps):
            if _multiplies_tensors(step):
                chain = _chain(schedule, steps, position, users)
                if chain and fused.keys().isdisjoint(chain):
                    banded = _banded(schedule, chain, grid(chain[0].shape[:-1]))
                    fused.update(dict.fromkeys(chain))
                    fused[chain[-1]] = banded
        return list(filter(None, (fused.get(step, step) for step in steps)))

    schedule.rewrite(change)


def _multiplies_tensors(step: Step) -> bool:
    return isinstance(step, Compute) and isinstance(
        step.product and step.product.kernel, RuntimeMatMul | UnpackedMatMul
    )


def _chain(
    schedule: Schedule, steps: Sequence[Step], start: int, users: dict[Buffer, set[Step | None]]
) -> list[Compute]:
    """The steps from a product to the next one that reads it, if they can go band by band."""
    chain: list[Compute] = []
    for step in islice(steps, start, start + _FARTHEST):
        if isinstance(step, Check | Define):
            continue
        part = schedule.parts.get(step.tensor) if isinstance(step, Compute) else None
        if not isinstance(step, Compute) or (chain and part and part.axis is None):
            return []  # nothing may move past a write of state
        if not chain or any(step in users[schedule.view(each.tensor).buffer] for each in chain):
            chain.append(step)
            if step.product and len(chain) > 1:
                return (
                    chain
                    if _multiplies_tensors(step) and _goes_by_rows(schedule, chain, users)
                    else []
                )
    return []


def _goes_by_rows(
    schedule: Schedule, chain: list[Compute], users: dict[Buffer, set[Step | None]]
) -> bool:
    """Whether only the last step's result is wanted, and all go along the same rows."""
    inner, rows = {step.tensor for step in chain[:-1]}, chain[0].shape[:-1]
    for step in chain[:-1]:
        buffer = schedule.view(step.tensor).buffer
        private = users[buffer] <= set(chain) and step.tensor not in schedule.parts
        whole = buffer.shape == step.shape and step.index == step.place
        if not (private and whole and all(map(is_plan_time, step.shape))):
            return False
    reads = ((step, read) for step in chain for read in step.reads() if read.tensor in inner)
    aligned = all(read.place[:-1] == step.index[:-1] for step, read in reads)
    return aligned and all(step.shape[:-1] == rows for step in chain)


def _banded(schedule: Schedule, chain: Sequence[Compute], grid: BandGrid) -> Banded:
    lanes, rows = schedule.target.lanes, Range(grid.first.expr, grid.rows.expr)
    for step in chain[:-1]:  # each gets room for one band, whose rows start at vectors
        tensor, pitch = step.tensor, symbolic.ceil_div(step.shape[-1], lanes) * lanes
        buffer = Buffer("band", tensor.dtype, (grid.most, pitch), Space.SCRATCH)
        schedule.views[tensor] = View(
            buffer, -rows.start * pitch, (*[0] * (tensor.rank - 2), pitch, 1)
        )
    matrices = enumerate(grid.matrices)
    ranges = {axis: Range(size.expr, 1) for axis, (size, whole) in matrices if whole.length != 1}
    body = [narrow(step, ranges | {len(grid.matrices): rows}) for step in chain]
    products = [step.product for step in chain if step.product]
    summary = f"{symbolic.show_shape(chain[0].shape)} to {chain[-1].tensor!r}"
    return Banded(grid, body, products[-1].origin, summary, sum(each.flops for each in products))
