"""TopK, and the heap that it shares with other operators that take elements in order."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from onnxcc.dtypes import BOOL, INT32, INT64, DType
from onnxcc.loops import (
    Local,
    Operand,
    Routine,
    Scalar,
    Tensor,
    normalize_axis,
    replace,
    require,
    to_size,
)
from onnxcc.ops.registry import op
from onnxcc.symbolic import Dim


class Heap:
    """Keys with their positions, to be taken out best first. Of equal keys the earliest is best.

    NaN counts as the largest key.
    """

    def __init__(self, routine: Routine, capacity: Dim, dtype: DType, largest: bool) -> None:
        self._routine, self._largest = routine, largest
        self._keys = routine.tensor([capacity], dtype)
        self._places = routine.tensor([capacity], INT32)
        self.count = routine.local(0)

    def add(self, key: Scalar, place: Operand) -> None:
        self._put(self.count.index, key, place)
        self.count.set(self.count.value + 1)

    def _put(self, slot: Dim, key: Scalar, place: Operand) -> None:
        self._routine.store(self._keys, slot, key)
        self._routine.store(self._places, slot, place)

    def _entry(self, slot: Dim) -> tuple[Scalar, Scalar]:
        return self._keys[slot], self._places[slot]

    def _better(self, one: tuple[Scalar, Scalar], other: tuple[Scalar, Scalar]) -> Scalar:
        high, low = (one[0], other[0]) if self._largest else (other[0], one[0])
        return ~((high < low) | (high.eq(high) & ~low.eq(low))) & (
            (high > low) | (low.eq(low) & ~high.eq(high)) | (one[1] < other[1])
        )

    def _sift(self, start: Operand, source: Dim) -> None:
        """Let the entry at `source` sink from the slot `start` to where it belongs."""
        routine = self._routine
        key, place = map(routine.local, self._entry(source))
        slot, sinking = routine.local(start, INT64), routine.local(True, BOOL)
        with routine.repeat_while(sinking.value & (2 * slot.value + 1 < self.count.value)):
            child = routine.local(2 * slot.value + 1)
            with routine.when(child.value + 1 < self.count.value):
                right = self._better(self._entry(child.index + 1), self._entry(child.index))
                child.set(child.value + right.cast(INT64))
            sinking.set(self._better(self._entry(child.index), (key.value, place.value)))
            with routine.when(sinking.value):
                self._put(slot.index, *self._entry(child.index))
                slot.set(child.value)
        self._put(slot.index, key.value, place.value)

    @contextmanager
    def drain(self, wanted: Scalar) -> Iterator[tuple[Local, Local]]:
        """Loop over the keys and positions, best first, while `wanted` holds; then be empty."""
        routine = self._routine
        with routine.loop(self.count.value / 2) as step:
            slot = (self.count.value / 2).index() - 1 - step
            self._sift(slot, slot)
        with routine.repeat_while(wanted & (self.count.value > 0)):
            key, place = map(routine.local, self._entry(0))
            self.count.set(self.count.value - 1)
            self._sift(0, self.count.index)
            yield key, place
        self.count.set(0)


@op("TopK")
def top_k(
    x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    axis, count = normalize_axis(axis, x.rank), to_size(k.item(), "k")
    size = x.shape[axis]
    require(count <= size, "asks for the top {} of {} elements", count, size)
    with Routine() as routine:
        shape = replace(x.shape, axis, count)
        values, places = routine.tensor(shape, x.dtype), routine.tensor(shape, INT64)
        heap = Heap(routine, size, x.dtype, bool(largest))
        with routine.loops(replace(x.shape, axis, 1)) as row:
            with routine.loop(size) as j:
                heap.add(x[replace(row, axis, j)], j)
            taken = routine.local(0)
            with heap.drain(taken.value < count) as (key, place):
                routine.store(values, replace(row, axis, taken.index), key.value)
                routine.store(places, replace(row, axis, taken.index), place.value)
                taken.set(taken.value + 1)
    return values, places
