"""Runs of layers that advance together, a band of rows at a time.

In round `t` a layer computes the rows from `rate * t + lead` up to those of the next round. The
last layer has no lead, and every other is as far ahead as its readers need. A buffer that nothing
outside the region uses shrinks to a window, which slides along at the rate of its writers.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from onnxcc import symbolic
from onnxcc.compiler.ir.buffers import Buffer, Space
from onnxcc.compiler.memory.liveness import Lifetime
from onnxcc.compiler.passes.streaming.layers import Barrier, Cut, Layer
from onnxcc.compiler.passes.streaming.reach import Reach
from onnxcc.loops import Tensor

_LONGEST = 32  # layers in a region
# What cutting a layer up adds to each round, in multiply-adds.
_CALL = 1000
_PER_WEIGHT = 2
_PER_MOVED_BYTE = 0.5


class Member(NamedTuple):
    """`rate` is in rows for each row of the region's last layer."""

    layer: Layer
    cut: Cut
    rate: Fraction
    lead: int


class Demand(NamedTuple):
    """A round's readers need the rows from `rate * t + oldest` to `rate * (t + 1) + lead`."""

    axis: int
    rate: Fraction
    oldest: int
    lead: int

    @property
    def kept(self) -> int:
        """The rows that one round leaves for the next."""
        return max(self.lead - self.oldest, 0)


class Window(NamedTuple):
    tensor: Tensor
    demand: Demand
    row_bytes: int


@dataclass(frozen=True, eq=False)
class Region:
    """The last member computes `band` rows in a round.

    Of the `peak` bytes that are alive meanwhile, `private` are in its windows and bands.
    """

    members: tuple[Member, ...]
    windows: Mapping[Buffer, Window]
    by_image: bool
    band: int
    private: int
    peak: int
    overhead: float


def arena_bytes(buffer: Buffer) -> int:
    return buffer.nominal_bytes if buffer.space is Space.ARENA else 0


def regions_ending(
    order: Sequence[Layer | Barrier], end: int, spans: Mapping[Buffer, Lifetime], after: int
) -> Iterator[Region]:
    """Those whose last layer is `order[end]`, after which `after` bytes are alive."""
    last = order[end]
    if isinstance(last, Barrier):
        return
    for cut in last.cuts:
        growing = _Growing(last, cut, spans, end, after)
        yield from growing.regions()
        for position in range(end - 1, max(end - _LONGEST, -1), -1):
            layer = order[position]
            if isinstance(layer, Barrier) or not growing.prepend(layer, position):
                break
            yield from growing.regions()


class _Growing:
    """A region that is built from its end, since a layer's lead follows from its readers'."""

    def __init__(
        self, last: Layer, cut: Cut, spans: Mapping[Buffer, Lifetime], end: int, after: int
    ) -> None:
        self._spans, self._end = spans, end
        self._by_image = last.whole.shape[:1] not in ((), (1,)) and cut.axis != 0
        self._by_image &= last.divides_batch
        self._images = max(symbolic.nominal(last.whole.shape[0]), 1) if self._by_image else 1
        self._members: list[Member] = []
        self._demands: dict[Buffer, Demand | None] = {}  # None where it is needed all at once
        self._windows: dict[Buffer, Window] = {}
        self._whole_bytes = after
        self._lasting = 0.0  # for each row of the band, the bytes of the windows that slide
        self._passing: list[tuple[Lifetime, float]] = []  # and of what lives for part of a round
        self._add(Member(last, cut, Fraction(1), 0), end)

    def prepend(self, layer: Layer, position: int) -> bool:
        """Whether the layer could join. It must feed the region, and in step with it."""
        demand, span = self._demands.get(layer.buffer), self._spans[layer.buffer]
        if demand is None or (layer.part and layer.part.axis == demand.axis):
            return False
        cut = next((cut for cut in layer.cuts if cut.axis == demand.axis), None)
        if cut is None or (self._by_image and (cut.axis == 0 or not layer.divides_batch)):
            return False
        if span.first == position and span.last <= self._end and arena_bytes(layer.buffer):
            shape = enumerate(layer.whole.shape)
            others = (n for axis, n in shape if axis != cut.axis and (axis or not self._by_image))
            row_bytes = math.prod(map(symbolic.nominal, others)) * layer.whole.dtype.itemsize
            self._windows[layer.buffer] = Window(layer.whole, demand, row_bytes)
            if demand.kept:
                self._lasting += demand.rate * row_bytes
            else:
                self._passing.append((span, float(demand.rate * row_bytes)))
            self._whole_bytes -= arena_bytes(layer.buffer)
        self._add(Member(layer, cut, demand.rate, demand.lead), position)
        return True

    def _add(self, member: Member, position: int) -> None:
        self._members.append(member)
        if member.layer.copied:
            rows = self._images * max(symbolic.nominal(member.cut.height), 1)
            share = float(member.rate) * member.layer.copied / rows
            self._passing.append((Lifetime(position, position), share))
        for buffer in dict.fromkeys(member.layer.buffers):
            if self._spans[buffer].last == position:
                self._whole_bytes += arena_bytes(buffer)
        for buffer in member.layer.reads:
            need = member.cut.needs.get(buffer)
            usable = not self._by_image or buffer in member.layer.by_image
            demand = _demand(member, *need) if need and usable else None
            self._demands[buffer] = _joined(demand, self._demands.get(buffer, demand))

    def regions(self) -> Iterator[Region]:
        """One for each size of band at which the layers still do more work than their overhead."""
        if not self._windows and not self._passing:
            return
        members, windows = tuple(reversed(self._members)), dict(self._windows)
        kept = sum(w.demand.kept * w.row_bytes for w in windows.values())
        each_round = _PER_MOVED_BYTE * kept + sum(
            _CALL + _PER_WEIGHT * member.layer.weights for member in members
        )
        fresh = self._lasting + _most_alive(self._passing)
        height, work = symbolic.nominal(members[-1].cut.height), sum(m.layer.work for m in members)
        band = math.lcm(*(member.rate.denominator for member in members))
        while band < height:
            overhead = each_round * self._images * height / band
            if overhead <= work:
                private = kept + int(fresh * band)
                peak = self._whole_bytes + private
                yield Region(members, windows, self._by_image, band, private, peak, overhead)
            band *= 2


def _demand(reader: Member, axis: int, reach: Reach) -> Demand:
    oldest = math.ceil(reach.slope * reader.lead + reach.low)
    newest = math.floor(reach.slope * (reader.lead - 1) + reach.high)
    return Demand(axis, reach.slope * reader.rate, oldest, newest + 1)


def _joined(one: Demand | None, other: Demand | None) -> Demand | None:
    if one is None or other is None or (one.axis, one.rate) != (other.axis, other.rate):
        return None
    return one._replace(oldest=min(one.oldest, other.oldest), lead=max(one.lead, other.lead))


def _most_alive(sizes: Sequence[tuple[Lifetime, float]]) -> float:
    changes = sorted(
        change for span, size in sizes for change in ((span.first, size), (span.last + 1, -size))
    )
    return max(itertools.accumulate((size for _, size in changes), initial=0.0))
