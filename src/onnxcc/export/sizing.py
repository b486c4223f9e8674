"""The most memory that a project can need, or the options that would bound it."""

from __future__ import annotations

from typing import NamedTuple

from onnxcc import limits, symbolic
from onnxcc.codegen.tables import Tables
from onnxcc.errors import quote
from onnxcc.infer import Facts
from onnxcc.loops.scope import Define, Size
from onnxcc.lower.program import buffers_of
from onnxcc.memory.capacities import counts, sizes_behind
from onnxcc.memory.ceilings import most_arena_bytes
from onnxcc.symbolic import Dim, Symbol


class Ceiling(NamedTuple):
    """The largest arena that a plan can ask for, or else the options that would bound it."""

    arena_bytes: int | None
    remedy: str = ""


def _is_free(size: Symbol) -> bool:
    return size.high >= limits.MAX_SIZE


def ceiling(facts: Facts, tables: Tables, threads: int) -> Ceiling:
    program, placement = tables.program, tables.placement
    most = sum(most_arena_bytes(placement, tables.slack, {program.threads: threads}))
    dims = [dim for buffer in placement.spans for dim in buffer.shape]
    free = set(filter(_is_free, sizes_behind(dims))) - placement.capacities.keys()
    if most < limits.MAX_SIZE or (not free and most < limits.MAX_TENSOR_BYTES):
        return Ceiling(most)
    return Ceiling(None, _remedy(facts, tables, free))


def _remedy(facts: Facts, tables: Tables, free: set[Size]) -> str:
    program, entries = tables.program, {}
    for item in reversed(program.early):
        if isinstance(item, Define) and item.size in free:
            free |= set(filter(_is_free, sizes_behind(leaf.expr for leaf in item.value.leaves)))
            entries |= {buffer.name: "->VALUE" for buffer in buffers_of(item)}
    for name, shape in facts.declared.items():
        if free & sizes_behind(shape):
            axes = (
                "MIN..MAX" if any(map(_is_free, sizes_behind([dim]))) else _written(dim)
                for dim in shape
            )
            entries[name] = f"[{','.join(axes)}]{entries.get(name, '')}"
    if entries:
        listed = ",".join(name + entries[name] for name in facts.inputs if name in entries)
        return f"bound or freeze the inputs with --input {quote(listed)}"
    if late := [
        s for s in counts(program, tables.placement.slots) if s not in tables.placement.capacities
    ]:
        named = [size for size in late if size in free] or late
        return f"bound the sizes that hang on data with --capacity {','.join(f'{s.name}=MAX' for s in named)}"
    return "give smaller sizes with --input"


def _written(dim: Dim) -> str:
    low, high = symbolic.bounds(dim)
    return str(low) if low == high else f"{low}..{high}"
