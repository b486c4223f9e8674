"""Does attention as one step, a band of rows at a time, so that its scores never exist whole."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from onnxcc import symbolic
from onnxcc.base.dtypes import UINT8
from onnxcc.emit import Buffer, Function, View
from onnxcc.emit.ctext import digest
from onnxcc.emit.function import ALIGNMENT, PARAMETERS
from onnxcc.frontend.infer import Facts
from onnxcc.loops import Tensor
from onnxcc.loops.scope import Size
from onnxcc.lower import Program
from onnxcc.lower.fusion import Stage
from onnxcc.lower.program import Call
from onnxcc.streaming.bands import Range
from onnxcc.streaming.chains import Chains, row_of
from onnxcc.streaming.pieces import Piecewise
from onnxcc.symbolic import Atom, Dim
from onnxcc.target import Target

_BAND = 48  # rows at most, which is enough to pay for reading the keys and the values


def lower_for_speed(facts: Facts, target: Target) -> Program:
    """This uses up the facts: their blocks are rewritten."""
    return Attending(facts, target).program()


class Attending(Piecewise):
    def __init__(self, facts: Facts, target: Target) -> None:
        super().__init__(facts, target)
        finder = Chains(self._work, self._fusion, self._values)
        self._chains: dict[Tensor, list[Stage]] = {}  # under each of their tensors
        for tensor in reversed(self._values):
            chain = finder.starting(tensor)
            if not any(stage.tensor in self._chains for stage in chain):
                self._chains |= {stage.tensor: chain for stage in chain}

    def _stage(self, stage: Stage) -> Iterator[Call]:
        if stage.tensor not in self._chains:
            yield from super()._stage(stage)
        elif stage is self._chains[stage.tensor][-1]:
            scope = self._facts.scope
            with scope.active(), scope.nested():  # a block to take the bands' tensors
                call = self._chain(self._chains[stage.tensor])
            yield call

    def _batch(self, stage: Stage) -> Size | None:
        first, *others = map(super()._batch, self._chains.get(stage.tensor, [stage]))
        return first if all(other is first for other in others) else None

    def _chain(self, chain: Sequence[Stage]) -> Call:
        *outer, height, _ = chain[0].tensor.shape
        matrix = [self._size("matrix", 0, extent - 1) for extent in outer]
        most = -(-height // -(-height // _BAND)) if isinstance(height, int) else _BAND
        first, count = self._size("first_row", 0, height), self._size("rows", 1, most)
        ranges = [*(Range(i.expr, 1) for i in matrix), Range(first.expr, count.expr)]
        for stage in chain[:-1]:
            self._layout.move(stage.tensor, self._window(stage.tensor, first.expr, most))
        threads, self._team, calls = self._team, 1, list[Call]()
        for stage in chain:
            axes = {stage.tensor.index.index(i): r for i, r in zip(row_of(stage), ranges) if i != 0}
            calls += self._band(stage, axes)
        self._team = threads

        out = self._function()
        places, room = _laid_out(calls, {count: most})
        cycles = sum(call.unit_cycles * symbolic.nominal(call.work) for call in calls)
        with out.units((*outer, symbolic.ceil_div(height, most)), cycles) as (*index, band):
            rows = symbolic.minimum(height - band * most, most)
            for size, value in zip((*matrix, first, count), (*index, band * most, rows)):
                if any(size in _sizes_of(call) for call in calls):
                    out.names[size] = out.assign("const int64_t", out.dim(value), "n")
            for call in calls:
                _invoke(out, call, places)
        products = [stage.claimed[0] for stage in chain if stage.claimed]
        flops = sum(self._work.kernels[product].flops for product in products)
        summary = f"{symbolic.show_shape(chain[0].tensor.shape)} to {chain[-1].tensor!r}"
        call = self._call(out, products[-1].origin, "attention", summary, flops)
        return dataclasses.replace(call, scratch=Buffer("scratch", UINT8, (threads, room)))

    def _size(self, name: str, low: int, limit: Dim) -> Size:
        nominal = symbolic.nominal(limit) * low
        return self._facts.scope.size(name, "", early=False, low=low, limit=limit, nominal=nominal)

    def _window(self, tensor: Tensor, first: Dim, rows: int) -> View:
        """The view of a whole tensor through room for one band, whose rows start at vectors."""
        pitch = symbolic.ceil_div(tensor.shape[-1], self._target.lanes) * self._target.lanes
        buffer = Buffer(tensor.name, tensor.dtype, (rows, pitch))
        return View(buffer, -first * pitch, (*[0] * (tensor.rank - 2), pitch, 1))


def _sizes_of(call: Call) -> set[Atom]:
    return set().union(*map(symbolic.leaves, (*call.sizes, call.work)))


def _laid_out(calls: Sequence[Call], largest: dict[Atom, Dim]) -> tuple[dict[Buffer, Dim], Dim]:
    """Where in a thread's scratch each buffer goes that the calls hand on, and the size of it all.

    The calls' own scratch comes first.
    """
    places: dict[Buffer, Dim] = {}
    end: Dim = max(call.scratch.nominal_bytes if call.scratch else 0 for call in calls)
    for position, call in enumerate(calls[:-1]):
        (buffer,) = call.written
        alive = {places.get(b) for later in calls[position:] for b in later.buffers}
        like = (b for b in places if (b.shape, b.dtype) == (buffer.shape, buffer.dtype))
        if free := [places[b] for b in like if places[b] not in alive]:
            places[buffer] = free[0]
        else:
            count = symbolic.substitute(symbolic.product(buffer.shape), largest)
            places[buffer] = end
            end += symbolic.ceil_div(count * buffer.dtype.itemsize, ALIGNMENT) * ALIGNMENT
    return places, end


def _invoke(out: Function, call: Call, places: dict[Buffer, Dim]) -> None:
    """Do all of another step's work, as a part of this one."""
    name = f"part_{digest(call.body)}"
    out.share(name, lambda: f"KERNEL void {name}({PARAMETERS}) {call.body}")
    pointers = (
        f"scratch + ({out.dim(places[buffer])})"
        if buffer in places
        else f"(void *){out.base(buffer, buffer in call.written)}"
        for buffer in call.buffers
    )
    sizes = f"(const int64_t[]){{{', '.join(map(out.dim, call.sizes))}}}" if call.sizes else "NULL"
    out.line(f"{name}((void *const[]){{{', '.join(pointers)}}},")
    out.line(f"        {sizes}, 0, {out.dim(call.work)}, scratch);")
