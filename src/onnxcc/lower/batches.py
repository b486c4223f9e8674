"""Takes a batch through runs of layers one image at a time, so that their maps stay in the cache.

The steps are the ones written for the whole batch. Each is called with a batch size of one, and
with its buffers moved along to the image.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import numpy as np

from onnxcc import symbolic
from onnxcc.emit import Buffer, Space, View
from onnxcc.loops import Index, Scalar, Tensor
from onnxcc.loops.rewrite import nodes
from onnxcc.loops.scope import Scope, Size, is_early
from onnxcc.lower.program import Call, Repeat, Step, buffers_of, walk
from onnxcc.symbolic import Dim, Expr

_CALL = 1 << 15  # what one more call on fewer rows costs, in bytes fetched
_EDGE = 4  # and each byte that crosses an end of a loop, in fetching and in memory
_GROWTH = 1.05  # of the arena for a single image, at most


def batch_of(tensor: Tensor) -> Size | None:
    """The first size, if it is a symbol of its own that may be one."""
    size = tensor.shape[0].atom if tensor.shape and isinstance(tensor.shape[0], Expr) else None
    return size if isinstance(size, Size) and size.early and size.low <= 1 else None


class Separation:
    """Tests of whether work on one image, whose number is `image`, leaves the others alone."""

    def __init__(self, batch: Size, image: Dim, view: Callable[[Tensor], View]) -> None:
        self._batch, self._image, self._view = batch, image, view
        self._leaves = {batch, *symbolic.leaves(image)}

    def _ignores(self, *dims: Dim) -> bool:
        return all(self._leaves.isdisjoint(symbolic.leaves(dim)) for dim in dims)

    def holds_for_index(self, tensor: Tensor, index: Index) -> bool:
        if tensor.shape[:1] != (self._batch.expr,):
            return self._ignores(*tensor.shape, *index)
        return index[0] == self._image and self._ignores(*tensor.shape[1:], *index[1:])

    def holds_for_access(self, tensor: Tensor, index: Index) -> bool:
        if tensor.is_constant:
            return self._ignores(*index)
        view = self._view(tensor)
        shape = view.buffer.shape
        strides = [stride for stride, size in zip(view.strides, tensor.shape) if size != 1]
        if not self.holds_for_index(tensor, index) or not all(map(is_early, shape)):
            return False
        if tensor.shape[:1] != (self._batch.expr,):
            return self._ignores(*shape, view.offset, *strides)
        outermost = (shape[0], strides[0]) == (self._batch.expr, symbolic.product(shape[1:]))
        return outermost and self._ignores(*shape[1:], view.offset, *strides)

    def holds_for_value(self, value: Scalar, computed: Tensor | None) -> bool:
        """The tensor that is `computed` on the way is in no buffer."""
        for node in nodes(value):
            if node.op != "load":
                holds = self._ignores(*node.dims)
            elif computed and node.detail is computed:
                holds = self.holds_for_index(computed, node.dims)
            else:
                holds = self.holds_for_access(node.detail, node.dims)
            if not holds:
                return False
        return True


def image_by_image(steps: Sequence[Step], outputs: Sequence[Buffer], scope: Scope) -> list[Step]:
    life, result = _Life(steps, outputs), list[Step]()
    for batch, group in groupby(steps, lambda step: step.batch if isinstance(step, Call) else None):
        if batch is None:
            result += group
            continue
        for looped, run in _runs([step for step in group if isinstance(step, Call)], life):
            result += [_loop(run, batch, life, scope)] if looped and life.allows(run) else run
    return result


class _Life:
    """When the buffers of the arena are in use, and their bytes at the reference size."""

    def __init__(self, steps: Sequence[Step], outputs: Sequence[Buffer]) -> None:
        self._times = {step: time for time, step in enumerate(steps) if isinstance(step, Call)}
        uses = ([b for inner in walk([step]) for b in buffers_of(inner)] for step in steps)
        self._spans: dict[Buffer, tuple[int, int]] = {}
        for time, buffers in enumerate([*uses, outputs]):
            for buffer in buffers:
                if buffer.space is Space.ARENA:
                    self._spans[buffer] = self._spans.get(buffer, (time,))[0], time
        self._during, self._before = np.zeros((2, len(steps) + 2))
        for buffer, (first, last) in self._spans.items():
            self._during[first : last + 1] += buffer.nominal_bytes
            self._before[first + 1 : last + 1] += buffer.nominal_bytes

    def crossing(self, call: Call, after: bool = False) -> float:
        return float(self._before[self._times[call] + after])

    def is_private(self, buffer: Buffer, run: Sequence[Call]) -> bool:
        first, last = self._spans.get(buffer, (-1, -1))
        return self._times[run[0]] <= first and last <= self._times[run[-1]]

    def allows(self, run: Sequence[Call]) -> bool:
        """A loop keeps what enters or leaves it alive throughout, even for a batch of one."""
        start, end = self._times[run[0]], self._times[run[-1]] + 1
        alive = self._during[start:end].copy()
        for buffer in {b for call in run for b in call.buffers if b in self._spans}:
            if not self.is_private(buffer, run):
                first, last = self._spans[buffer]
                alive[: max(first - start, 0)] += buffer.nominal_bytes
                alive[last + 1 - start :] += buffer.nominal_bytes
        return bool(alive.max() <= _GROWTH * self._during.max())


def _runs(calls: Sequence[Call], life: _Life) -> Iterator[tuple[bool, list[Call]]]:
    """The best runs to loop over. Each saves fetching its maps, and fetches its weights again."""
    scores, choices = (0.0, 0.0), []  # with the last call outside a loop, and inside
    for call in calls:
        made = sum(buffer.nominal_bytes for buffer in call.written)
        weights = sum(b.nominal_bytes for b in call.buffers if b.space is Space.WEIGHTS)
        edge = _EDGE * life.crossing(call)
        outside, inside = (scores[0], scores[1] - edge), (scores[0] - edge, scores[1])
        choices.append((outside[1] > outside[0], inside[1] > inside[0]))
        scores = max(outside), max(inside) + 2 * made - weights - _CALL
    states = [scores[1] - _EDGE * life.crossing(calls[-1], after=True) > scores[0]]
    for earlier in choices[:0:-1]:
        states.append(earlier[states[-1]])
    for looped, run in groupby(zip(reversed(states), calls), lambda pair: pair[0]):
        yield looped, [call for _, call in run]


def _loop(calls: Sequence[Call], batch: Size, life: _Life, scope: Scope) -> Repeat:
    image = scope.size("image", "", early=False, low=0, limit=batch.expr - 1, nominal=0)
    for buffer in (buffer for call in calls for buffer in call.buffers):
        if buffer.shape[:1] == (batch.expr,) and life.is_private(buffer, calls):
            buffer.shape = (1, *buffer.shape[1:])

    def single(dim: Dim) -> Dim:
        return symbolic.substitute(dim, {batch: 1})

    for call in calls:
        call.sizes, call.flops = list(map(single, call.sizes)), single(call.flops)
        call.work, call.grain = single(call.work), single(call.grain)
        call.offsets = {
            buffer: image.expr * symbolic.product(buffer.shape[1:])
            for buffer in call.buffers
            if buffer.shape[:1] == (batch.expr,)
        }
    return Repeat(image, batch.expr, None, list(calls))
