"""Generic loops: stores an expression at every index, vectorised along the axis that pays best."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from onnxcc import symbolic
from onnxcc.emit import estimates
from onnxcc.emit.axes import ArrangeReductions, Loop, arrange, typical_stride
from onnxcc.emit.buffers import Buffer
from onnxcc.emit.function import Function
from onnxcc.emit.vectors import Lanes, stride_along, vector_type
from onnxcc.loops import Scalar
from onnxcc.loops.rewrite import nodes
from onnxcc.symbolic import Atom, Dim

_UNIT_CYCLES = 2000  # a unit of work is at least this long, so that finding its indices is free
_TILE = 64  # a loop that transposes goes this far along its vectors before it moves across


class Assignment(NamedTuple):
    buffer: Buffer
    address: Dim
    value: Scalar


class _Plan(NamedTuple):
    cycles: float
    outer: list[Loop]  # may be shared among threads
    rows: list[Loop]  # those along which a reduction's result is reused
    along: Loop | None


def emit_nest(
    out: Function, loops: Sequence[Loop], assignment: Assignment, whole: bool = False
) -> None:
    """Write the loops. If they are the `whole` function, they define its units of work."""
    if any(loop.extent == 0 for loop in loops):
        return
    buffer = assignment.buffer
    value = ArrangeReductions()(assignment.value)
    loops, (place, value) = arrange(loops, (buffer[assignment.address], value))
    assignment = Assignment(buffer, place.dims[0], value)
    vectorisable = out.target.lanes > 1 and vector_type(value.dtype) is not None
    choices = [None, *(reversed(loops) if vectorisable else ())]
    plan = min(
        (_plan(loops, assignment, along, out.target.lanes) for along in choices),
        key=lambda p: p.cycles,
    )
    order = plan.outer + plan.rows
    if not whole:
        with out.unless_empty([loop.extent for loop in loops]):
            _emit(out, order, {}, assignment, plan.along, None)
        return
    chunks = _chunks(plan, assignment, out.target.lanes)
    counts = [symbolic.ceil_div(loop.extent, chunk) for loop, chunk in chunks.items()]
    units = math.prod(max(symbolic.nominal(count), 1) for count in counts)
    with (
        out.unless_empty([loop.extent for loop in loops]),
        out.units(counts, plan.cycles / units) as unit,
    ):
        ranges = {}
        for (loop, chunk), position in zip(chunks.items(), unit):
            if chunk == 1:
                out.names[loop.variable] = out.dim(position) if position != 0 else "(int64_t)0"
                order.remove(loop)
            else:
                ranges[loop.variable] = _chunk_range(out, loop, position * chunk, chunk)
        _emit(out, order, ranges, assignment, plan.along, None)


def _chunk_range(out: Function, loop: Loop, start: Dim, chunk: int) -> tuple[Dim, Dim]:
    if loop.extent % chunk == 0:
        return start, chunk
    grain = math.gcd(chunk, out.target.lanes) if loop.extent % out.target.lanes == 0 else 1
    return start, grain * out.let(symbolic.clamp((loop.extent - start) // grain, 0, chunk // grain))


def _plan(loops: Sequence[Loop], assignment: Assignment, along: Loop | None, width: int) -> _Plan:
    totals = [node for node in nodes(assignment.value) if node.op == "reduce"]
    inner = {v for node in totals for v in node.detail.variables}
    totals = [node for node in totals if node.leaves.isdisjoint(inner)]
    ordered = sorted(loops, key=lambda loop: loop is along)
    outer = [loop for loop in ordered if all(loop.variable in node.leaves for node in totals)]
    rows = [loop for loop in ordered if loop not in outer]
    runs: dict[Atom, float] = {}
    count = 1.0
    for loop in outer + rows:
        count = runs[loop.variable] = count * estimates.trips(loop, width if loop is along else 1)
    total = estimates.cycles(assignment.value, runs, along and along.variable, width)
    scattered = along and stride_along(assignment.address, along.variable) != 1
    overhead = 3 * sum(list(runs.values())[:-1])
    return _Plan(total + overhead + count * (1.5 * width if scattered else 1), outer, rows, along)


def _chunks(plan: _Plan, assignment: Assignment, width: int) -> dict[Loop, int]:
    """The loops that are cut into units of work, each with the length of its pieces."""
    addresses = [
        assignment.address,
        *(n.dims[0] for n in nodes(assignment.value) if n.op == "read"),
    ]
    along, chunks, cycles = plan.along, dict[Loop, int](), plan.cycles
    across = [
        loop
        for loop in plan.outer
        for address in addresses
        if along in plan.outer
        and along
        and 0 < typical_stride(address, loop) < width <= typical_stride(address, along)
    ]
    for loop in plan.outer:
        if loop in across:
            continue
        cycles /= estimates.trips(loop)
        grain = 4 * width if loop is along else 1
        chunks[loop] = grain * math.ceil(_UNIT_CYCLES / max(cycles, 1e-3) / grain)
        if across:
            chunks[loop] = _TILE if loop is along else 1
        elif chunks[loop] > 1:
            if isinstance(loop.extent, int) and chunks[loop] >= loop.extent:
                del chunks[loop]
            break
    return chunks


def _emit(
    out: Function,
    order: Sequence[Loop],
    ranges: dict[Atom, tuple[Dim, Dim]],
    assignment: Assignment,
    along: Loop | None,
    lanes: Lanes | None,
) -> None:
    if not order:
        if lanes:
            out.vectors.store(*assignment, lanes)
        else:
            out.store(*assignment)
        return
    out.hoist(assignment.value, lanes)
    out.hoist_index(assignment.address, lanes)
    loop, *inner = order
    start, length = ranges.get(loop.variable, (0, loop.extent))
    if loop is not along:
        with out.loop(loop.variable, start, start + length):
            _emit(out, inner, ranges, assignment, along, lanes)
        return
    reduces = any(n.op == "reduce" and loop.variable in n.leaves for n in nodes(assignment.value))
    copies = estimates.copies_for(
        assignment.value, Loop(loop.variable, length), out.target.lanes, reduces
    )
    for swept in out.vectors.sweep(loop.variable, start, length, copies):
        _emit(out, inner, ranges, assignment, along, swept)
