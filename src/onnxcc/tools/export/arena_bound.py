"""Computes an upper bound on a project's arena, or suggests the options that would bound it."""

import math
from typing import NamedTuple

from onnxcc import symbolic
from onnxcc.base import limits
from onnxcc.base.errors import quote
from onnxcc.compiler.codegen.tables import Tables
from onnxcc.compiler.ir.buffers import Space
from onnxcc.compiler.memory.bounds import Capacities, most_arena_bytes, most_bytes
from onnxcc.compiler.memory.capacities import counts, sizes_behind
from onnxcc.compiler.schedule import buffers_read
from onnxcc.frontend.infer import Facts
from onnxcc.loops.evaluate import evaluate
from onnxcc.loops.rewrite import loads
from onnxcc.loops.scope import Define, Size
from onnxcc.symbolic import Atom, Dim, Symbol

_TRIALS = 1 << 22
_PLAUSIBLE = limits.MAX_SIZE // 8  # bytes: more than any microcontroller has


class ArenaBound(NamedTuple):
    """The largest arena that a plan can ask for, or else the options that would bound it."""

    arena_bytes: int | None
    remedy: str = ""


def _is_free(size: Symbol) -> bool:
    return size.high >= limits.MAX_SIZE


def _computed_ranges(facts: Facts, capacities: Capacities) -> dict[Atom, Dim]:
    """Tighter ranges for sizes such as `floor(0.7 * height)`, found by trying every height."""
    narrowed: dict[Atom, Dim] = {
        size: Symbol("range", size.low, int(min(most, size.high))).expr
        for size, most in capacities.items()
        if size.plan_time
    }
    for item in facts.scope.plan:
        if isinstance(item, Define) and not list(loads(item.value)):
            leaves = [leaf.expr for leaf in item.value.leaves]
            ranges = [symbolic.bounds(symbolic.substitute(leaf, narrowed)) for leaf in leaves]
            extents = [int(high) + 1 for _, high in ranges]
            if all(low >= 0 for low, _ in ranges) and math.prod(extents) <= _TRIALS:
                values = evaluate(item.value, leaves, extents)
                narrowed[item.size] = Symbol("range", int(values.min()), int(values.max())).expr
    return narrowed


def ceiling(facts: Facts, tables: Tables, threads: int) -> ArenaBound:
    placement, narrowed = tables.placement, _computed_ranges(facts, tables.placement.capacities)
    fixed = narrowed | {tables.schedule.threads: threads}
    most = sum(most_arena_bytes(placement, tables.slack, fixed))
    sizes = sizes_behind(dim for buffer in placement.spans for dim in buffer.shape)
    free = {s for s in sizes if _is_free(s) and s not in narrowed and s not in placement.capacities}
    # An unbounded size may still not matter, as in `min(count, 100)`.
    doubtful = free or tables.schedule.target.isa.bare
    if most <= (_PLAUSIBLE if doubtful else limits.MAX_TENSOR_BYTES):
        return ArenaBound(most)
    return ArenaBound(None, _remedy(facts, tables, free))


def port_bytes(facts: Facts, tables: Tables) -> int | None:
    """The most that the inputs and outputs take in the caller's memory, if they have a bound."""
    ports = {*tables.schedule.inputs, *tables.schedule.outputs}
    narrowed = _computed_ranges(facts, tables.placement.capacities)
    total = sum(most_bytes(port, narrowed) for port in ports if port.space is not Space.ARENA)
    return total if total < limits.MAX_SIZE else None


def _remedy(facts: Facts, tables: Tables, free: set[Size]) -> str:
    schedule, placement = tables.schedule, tables.placement
    entries: dict[str, str] = {}
    for item in reversed(schedule.planning):
        if isinstance(item, Define) and item.size in free:
            free |= set(filter(_is_free, sizes_behind(leaf.expr for leaf in item.value.leaves)))
            entries |= {buffer.name: "->VALUE" for buffer in buffers_read(item.value)}
    for name, shape in facts.declared.items():
        if free & sizes_behind(shape):
            axes = (
                "MIN..MAX" if any(map(_is_free, sizes_behind([dim]))) else _written(dim)
                for dim in shape
            )
            entries[name] = f"[{','.join(axes)}]{entries.get(name, '')}"
    if lists := [name for name, each in facts.containers.inputs.items() if each.sequence]:
        return f"export it with tensors in place of the sequence {quote(lists[0])}"
    if entries:
        listed = ",".join(name + entries[name] for name in facts.inputs if name in entries)
        return f"bound or freeze the inputs with --input {quote(listed)}"
    if data_dependent := [
        s for s in counts(schedule, placement.slots) if s not in placement.capacities
    ]:
        listed = ",".join(
            f"{size.name}=MAX"
            for size in [s for s in data_dependent if s in free] or data_dependent
        )
        return f"bound the sizes that depend on data with --capacity {listed}"
    return "give smaller sizes with --input"


def _written(dim: Dim) -> str:
    low, high = symbolic.bounds(dim)
    return str(low) if low == high else f"{low}..{high}"
