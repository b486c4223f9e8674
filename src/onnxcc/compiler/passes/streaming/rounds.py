"""The counters of a region's loops, and the rows that its layers and windows have in each round."""

from onnxcc import symbolic
from onnxcc.base import limits
from onnxcc.compiler.ir.buffers import Buffer, View
from onnxcc.compiler.kernels.problems import Range
from onnxcc.compiler.passes.bands import ImageLoop, band_size
from onnxcc.compiler.passes.streaming.regions import Member, Region, Window
from onnxcc.compiler.schedule import Repeat, Schedule, Step
from onnxcc.loops import replace
from onnxcc.loops.scalar import from_dim
from onnxcc.loops.scope import Define
from onnxcc.symbolic import Dim


class Rounds:
    def __init__(self, schedule: Schedule, region: Region) -> None:
        self._schedule, self._region = schedule, region
        self._defined: list[Step] = []
        self._rows: dict[tuple[Dim, int, Dim], Range] = {}
        last = region.members[-1].layer.whole
        self.images = ImageLoop(schedule, last.shape[0]) if region.by_image else None
        # In the first rounds only the layers that lead have rows to compute.
        self._delay = max(-(-member.lead // self._rate(member)) for member in region.members)
        self._trips = self._delay + symbolic.maximum(
            *(symbolic.ceil_div(m.cut.height - m.lead, self._rate(m)) for m in region.members)
        )
        most = min(symbolic.bounds(self._trips)[1], limits.MAX_SIZE)
        self._round = band_size(schedule, "round", 0, int(most))

    def share_of(self, total: Dim) -> Dim:
        """A round's share of a whole layer's work. Bands vary, and reports count every round."""
        return total // symbolic.maximum(
            (self.images.images if self.images else 1) * self._trips, 1
        )

    def _rate(self, member: Member) -> int:
        return int(member.rate * self._region.band)

    def rows(self, member: Member) -> Range:
        rate, height = self._rate(member), member.cut.height
        first = rate * (self._round.expr - self._delay) + member.lead
        if (key := (first, rate, height)) not in self._rows:
            start = band_size(self._schedule, "first_row", 0, height)
            length = band_size(self._schedule, "rows", 0, rate, min(rate, symbolic.nominal(height)))
            end = symbolic.minimum(first + rate, height)
            self._defined += [
                Define(start, from_dim(symbolic.clamp(first, 0, height))),
                Define(length, from_dim(symbolic.maximum(end - start.expr, 0))),
            ]
            self._rows[key] = Range(start.expr, length.expr)
        return self._rows[key]

    def window(self, window: Window, order: tuple[int, ...]) -> tuple[View, Dim, Dim]:
        """The view of the whole tensor through its window, and how many elements go and stay.

        Rows are the outermost axis, so that sliding is one move.
        """
        tensor, demand = window.tensor, window.demand
        rate = int(demand.rate * self._region.band)
        shape = replace(tensor.shape, demand.axis, rate + demand.kept)
        shape = replace(shape, 0, 1) if self._region.by_image else shape
        order = (demand.axis, *(axis for axis in order if axis != demand.axis))
        view = View.dense(Buffer(tensor.name, tensor.dtype, shape), shape, order)
        top = rate * (self._round.expr - self._delay) + demand.lead - demand.kept
        view, row = view.shifted(demand.axis, -top), view.strides[demand.axis]
        if self._region.by_image:
            view = View(view.buffer, view.offset, replace(view.strides, 0, 0))
        return view, rate * row, demand.kept * row

    def loop(self, body: list[Step]) -> Step:
        loop = Repeat(self._round, self._trips, None, [*self._defined, *body])
        return self.images.around([loop]) if self.images else loop
