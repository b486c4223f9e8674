"""Loop nests: an expression stored at every index, vectorised along the axis that pays best."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from onnxcc import symbolic
from onnxcc.base.dtypes import FLOAT16, INT8, UINT8
from onnxcc.compiler.ir import loop_costs
from onnxcc.compiler.ir.buffers import Buffer, Space, Store, View
from onnxcc.compiler.ir.loop_transforms import (
    ArrangeReductions,
    Loop,
    arrange,
    counters,
    loops_over,
    typical_stride,
)
from onnxcc.compiler.ir.step_builder import StepBuilder
from onnxcc.compiler.ir.syntax import Expression, call, string
from onnxcc.compiler.ir.vector_forms import stride_along, vector_type
from onnxcc.compiler.ir.vectors import Lanes
from onnxcc.loops import Scalar
from onnxcc.loops.rewrite import nodes
from onnxcc.symbolic import Atom, Dim
from onnxcc.targets import Target

_UNIT_CYCLES = 2000  # a unit of work is at least this long, so that finding its indices is free
_TILE = 64  # a loop that transposes goes this far along its vectors before it moves across


class _Plan(NamedTuple):
    cycles: float
    outer: list[Loop]  # may be shared among threads
    rows: list[Loop]  # those along which a reduction's result is reused
    along: Loop | None


def build_nest(out: StepBuilder, loops: Sequence[Loop], store: Store, whole: bool = False) -> None:
    """Build the loops. If they are the `whole` step, they define its units of work."""
    if any(loop.extent == 0 for loop in loops):
        return
    buffer = store.buffer
    value = ArrangeReductions()(store.value)
    loops, (place, value) = arrange(loops, (buffer[store.address], value))
    store = Store(buffer, place.dims[0], value)
    vectorisable = out.target.lanes > 1 and vector_type(value.dtype) is not None
    choices = [None, *(reversed(loops) if vectorisable else ())]
    plan = min(
        (_plan(loops, store, along, out.target.lanes) for along in choices),
        key=lambda p: p.cycles,
    )
    order = plan.outer + plan.rows
    if not whole:
        with out.unless_empty([loop.extent for loop in loops]), out.inner_loops():
            _build(out, order, {}, store, plan.along, None)
        return
    chunks = _chunks(plan, store, out.target.lanes)
    counts = [symbolic.ceil_div(loop.extent, chunk) for loop, chunk in chunks.items()]
    units = math.prod(max(symbolic.nominal(count), 1) for count in counts)
    with (
        out.unless_empty([loop.extent for loop in loops]),
        out.units(counts, plan.cycles / units) as unit,
        out.inner_loops(),
    ):
        ranges = {}
        for (loop, chunk), position in zip(chunks.items(), unit):
            if chunk == 1:
                out.bind(loop.variable, out.dim(position))
                order.remove(loop)
            else:
                ranges[loop.variable] = _chunk_range(out, loop, position * chunk, chunk)
        _build(out, order, ranges, store, plan.along, None)


def _chunk_range(out: StepBuilder, loop: Loop, start: Dim, chunk: int) -> tuple[Dim, Dim]:
    if loop.extent % chunk == 0:
        return start, chunk
    grain = math.gcd(chunk, out.target.lanes) if loop.extent % out.target.lanes == 0 else 1
    return start, grain * out.let(symbolic.clamp((loop.extent - start) // grain, 0, chunk // grain))


def _plan(loops: Sequence[Loop], store: Store, along: Loop | None, width: int) -> _Plan:
    totals = [node for node in nodes(store.value) if node.op == "reduce"]
    inner = {v for node in totals for v in node.detail.variables}
    totals = [node for node in totals if node.leaves.isdisjoint(inner)]
    ordered = sorted(loops, key=lambda loop: loop is along)
    outer = [loop for loop in ordered if all(loop.variable in node.leaves for node in totals)]
    rows = [loop for loop in ordered if loop not in outer]
    runs: dict[Atom, float] = {}
    count = 1.0
    for loop in outer + rows:
        count = runs[loop.variable] = count * loop_costs.trips(loop, width if loop is along else 1)
    total = loop_costs.cycles(store.value, runs, along and along.variable, width)
    scattered = along and stride_along(store.address, along.variable) != 1
    overhead = 3 * sum(list(runs.values())[:-1])
    return _Plan(total + overhead + count * (1.5 * width if scattered else 1), outer, rows, along)


def _chunks(plan: _Plan, store: Store, width: int) -> dict[Loop, int]:
    """The loops that are cut into units of work, each with the length of its pieces."""
    addresses = [
        store.address,
        *(n.dims[0] for n in nodes(store.value) if n.op == "read"),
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
        cycles /= loop_costs.trips(loop)
        grain = 4 * width if loop is along else 1
        chunks[loop] = grain * math.ceil(_UNIT_CYCLES / max(cycles, 1e-3) / grain)
        if across:
            chunks[loop] = _TILE if loop is along else 1
        elif chunks[loop] > 1:
            if isinstance(loop.extent, int) and chunks[loop] >= loop.extent:
                del chunks[loop]
            break
    return chunks


def _build(
    out: StepBuilder,
    order: Sequence[Loop],
    ranges: dict[Atom, tuple[Dim, Dim]],
    store: Store,
    along: Loop | None,
    lanes: Lanes | None,
) -> None:
    if not order:
        if lanes:
            out.store_vectors(*store, lanes)
        else:
            out.store(*store)
        return
    out.hoist(store.value, lanes)
    out.hoist_index(store.address, lanes)
    loop, *inner = order
    start, length = ranges.get(loop.variable, (0, loop.extent))
    if loop is not along:
        with out.loop(loop.variable, start, length, unroll=None if along is None else False):
            _build(out, inner, ranges, store, along, lanes)
        return
    if not inner and (done := _whole_bytes(out, loop.variable, start, length, store)) != 0:
        start, length = start + done, length - done
    reduces = any(n.op == "reduce" and loop.variable in n.leaves for n in nodes(store.value))
    copies = loop_costs.unroll_factor(store.value, Loop(loop.variable, length), out.target, reduces)
    for swept in out.sweep(loop.variable, start, length, copies):
        _build(out, inner, ranges, store, along, swept)


def _whole_bytes(out: StepBuilder, variable: Atom, start: Dim, length: Dim, store: Store) -> Dim:
    """Copy or look up narrow elements a full vector at a time, and return how many are done."""
    buffer, address, value = store
    if buffer.dtype not in (INT8, UINT8, FLOAT16) or stride_along(address, variable) != 1:
        return 0
    size = out.target.isa.vector_bytes
    width = size // buffer.dtype.itemsize

    def suits(node: Scalar) -> bool:
        if node.dtype.itemsize != buffer.dtype.itemsize:
            return False
        match node.op:
            case "read":
                return node.dtype == node.detail.dtype and stride_along(node.dims[0], variable) == 1
            case "lookup":
                return out.target.isa.has_helper("vtranslate") and suits(node.args[0])
            case "guard":  # as around a map that is being padded
                return variable not in symbolic.leaves(node.dims[0]) and all(map(suits, node.args))
        return node.op == "const"

    def vector(node: Scalar) -> Expression:
        match node.op:
            case "read":
                return call("viload", out.pointer(node.detail, node.dims[0]))
            case "lookup":
                return call("vtranslate", string(node.detail), vector(node.args[0]))
            case "guard":
                return out.dim(node.dims[0]).ne(0).choose(*map(vector, node.args))
        return call("visplat", int(np.full(4, node.detail, node.dtype).view(np.int32)[0]))

    if not suits(value) or (done := length - length % width) == 0:
        return 0
    with out.loop(variable, start, done, width, unroll=False):
        result = out.declare("vi", "v", vector(value))
        out.call("memcpy", out.pointer(buffer, address), result.address(), size)
    return done


def fill(
    out: StepBuilder, extents: Sequence[Dim], target: View, element: Callable[..., Scalar]
) -> None:
    """Store `element(*index)` in a view, for every index below `extents`."""
    index = counters(extents)
    store = Store(target.buffer, target.address(index), element(*index))
    build_nest(out, loops_over(index, extents), store)


def is_worth_prefetching(buffer: Buffer, target: Target) -> bool:
    cold = buffer.nominal_bytes >= target.core.l2 // 2
    own = buffer.space in (Space.SCRATCH, Space.WEIGHTS)
    return cold and not own and target.lanes > 1 and not target.saves_memory


def prefetch(out: StepBuilder, loops: Sequence[Loop], read: Scalar, write: bool = False) -> None:
    """Fetch what a read covers in a nest, if it runs along one loop and moves with all."""
    buffer, (address,) = read.detail, read.dims
    strides = [stride_along(address, loop.variable) for loop in loops]
    plain = 1 in strides and 0 not in strides and None not in strides and not read.children
    if not plain or not is_worth_prefetching(buffer, out.target):
        return
    with ExitStack() as nest:
        for loop, stride in sorted(zip(loops, strides), key=lambda pair: pair[1] == 1):
            step = out.target.core.line // buffer.dtype.itemsize if stride == 1 else 1
            nest.enter_context(out.loop(loop.variable, 0, loop.extent, step, unroll=False))
        out.call("prefetch_write" if write else "prefetch", out.raw_address(buffer, address))
