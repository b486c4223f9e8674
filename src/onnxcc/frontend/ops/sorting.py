"""TopK and Unique, and the heap that they share with NonMaxSuppression."""

from collections.abc import Iterator
from contextlib import contextmanager

from onnxcc.base.dtypes import BOOL, INT32, INT64, DType
from onnxcc.frontend.ops.movement import move_axis, narrow, reshape_to
from onnxcc.frontend.ops.registry import op
from onnxcc.loops import (
    Index,
    Local,
    Operand,
    Routine,
    Scalar,
    Tensor,
    cast,
    fold,
    normalize_axis,
    replace,
    require,
    to_size,
    where,
)
from onnxcc.symbolic import Dim, ceil_div, minimum, product

_BLOCK = 128  # elements that TopK passes over at once, if none of them is good enough


def _below(a: Scalar, b: Scalar) -> Scalar:
    """`a < b` in the sorting order, in which NaN is above every number."""
    return (a < b) | (a.eq(a) & ~b.eq(b))


class Heap:
    """A binary heap of (key, position) pairs, in generated code. Ties go to the lower position.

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
        return ~_below(high, low) & (_below(low, high) | (one[1] < other[1]))

    def _sift(self, start: Operand, source: Dim) -> None:
        """Sift down: place the entry at `source` into the subtree whose root is `start`."""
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

    def heapify(self) -> None:
        with self._routine.loop(self.count.value / 2) as step:
            slot = (self.count.value / 2).index() - 1 - step
            self._sift(slot, slot)

    @contextmanager
    def drain(self, wanted: Scalar) -> Iterator[tuple[Local, Local]]:
        """Heapify, then loop over the entries, best first, while `wanted` holds; then clear."""
        routine = self._routine
        self.heapify()
        with routine.repeat_while(wanted & (self.count.value > 0)):
            key, place = map(routine.local, self._entry(0))
            self.count.set(self.count.value - 1)
            self._sift(0, self.count.index)
            yield key, place
        self.count.set(0)


class _Best(Heap):
    """The best entries so far. Its root is the worst of them, which a new one has to beat."""

    def _better(self, one: tuple[Scalar, Scalar], other: tuple[Scalar, Scalar]) -> Scalar:
        return super()._better(other, one)

    def cannot_enter(self, key: Scalar) -> Scalar:
        """A quick test for a later entry. It is false wherever a NaN takes part."""
        return key <= self._keys[0] if self._largest else key >= self._keys[0]

    def offer(self, key: Scalar, place: Dim) -> None:
        with self._routine.when(self._better(self._entry(0), (key, cast(place, INT32)))):
            self._put(0, key, place)
            self._sift(0, 0)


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
        best = _Best(routine, count, x.dtype, bool(largest))
        with routine.loops(replace(x.shape, axis, minimum(count, 1))) as row:

            def key_at(j: Dim) -> Scalar:
                return x[replace(row, axis, j)]

            with routine.loop(count) as j:
                best.add(key_at(j), j)
            best.heapify()
            with routine.loop(ceil_div(size - count, _BLOCK)) as block:
                first = count + block * _BLOCK
                length = minimum(size - first, _BLOCK)
                extreme = fold(
                    "max" if largest else "min", [length], lambda j: key_at(first + j[0])
                )
                with (
                    routine.when(~best.cannot_enter(extreme)),
                    routine.loop(length) as j,
                    routine.when(~best.cannot_enter(key_at(first + j))),
                ):
                    best.offer(key_at(first + j), first + j)
            with best.drain(cast(True, BOOL)) as (key, place):
                routine.store(values, replace(row, axis, best.count.index), key.value)
                routine.store(places, replace(row, axis, best.count.index), place.value)
    return values, places


class _RowHeap(Heap):
    """A heap of a matrix's row numbers, ordered by comparing the rows lexicographically."""

    def __init__(self, routine: Routine, rows: Tensor) -> None:
        super().__init__(routine, rows.shape[0], BOOL, largest=False)
        self._rows = rows

    def order(self, one: Scalar, other: Scalar) -> Scalar:
        """Below zero if the first row comes first, above if the second does, and zero if equal."""
        width = self._rows.shape[1]

        def verdict(k: Index) -> Scalar:  # smallest at the first column that differs
            a, b = (self._rows[row.index(0), k[0]] for row in (one, other))
            return where(_below(a, b), 2 * k[0], where(_below(b, a), 2 * k[0] + 1, 2 * width))

        first = fold("min", [width], verdict)
        return where(first < 2 * width, 2 * (first & 1) - 1, 0)

    def _better(self, one: tuple[Scalar, Scalar], other: tuple[Scalar, Scalar]) -> Scalar:
        return self.order(one[1], other[1]) < (one[1] < other[1]).cast(INT64)


@op("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    x = reshape_to(x, [x.size]) if axis is None else x
    along = normalize_axis(axis or 0, x.rank)
    size = x.shape[along]
    rows = reshape_to(move_axis(x, along, 0), (size, product(replace(x.shape, along)))).stored()
    with Routine() as routine:
        leaders, firsts, inverse, counts = (routine.tensor([size], INT64) for _ in range(4))
        total, found, heap = routine.tensor((), INT64), routine.local(0), _RowHeap(routine, rows)

        def enter(place: Dim, leader: Dim) -> None:
            """Count an element, given the first that equals it."""
            with routine.when(cast(place, INT64).eq(leader)):
                routine.store(firsts, found.index, place)
                routine.store(counts, found.index, 0)
                routine.store(inverse, place, found.value)
                found.set(found.value + 1)
            group = routine.local(inverse[leader])
            routine.store(inverse, place, group.value)
            routine.store(counts, group.index, counts[group.index] + 1)

        with routine.loop(size) as j:
            heap.add(cast(False, BOOL), j)
        leader = routine.local(0, INT32)
        with heap.drain(cast(True, BOOL)) as (_, place):
            with routine.when(~heap.order(leader.value, place.value).eq(0)):
                leader.set(place.value)
            if sorted:
                enter(place.index, leader.index)
            else:
                routine.store(leaders, place.index, leader.value)
        if not sorted:
            with routine.loop(size) as j:
                enter(j, leaders[j].index(0))
        routine.store(total, (), found.value)
    count = to_size(total.item(), "count", size)
    values = Tensor(
        replace(x.shape, along, count),
        x.dtype,
        lambda i: x[replace(i, along, firsts[i[along]].index(0))],
    )
    return [values, narrow(firsts, 0, 0, count), inverse, narrow(counts, 0, 0, count)]
