"""The plan function: checks the inputs' sizes, and works out every offset in the arena."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable

from onnxcc import limits
from onnxcc.codegen.support import TOO_LARGE
from onnxcc.codegen.tables import Driver, Tables
from onnxcc.emit import Buffer
from onnxcc.errors import quote
from onnxcc.loops.scope import is_early
from onnxcc.memory.ceilings import at_worst
from onnxcc.symbolic import Expr

_CHUNK = 200  # statements in one C function; the time to compile one grows faster than its length


def _table(name: str, values: Iterable[int]) -> str:
    listed = ", ".join(map(str, values)) or "0"
    return f"static const int32_t {name}[] = {{\n{textwrap.indent(textwrap.fill(listed, 96), '    ')}\n}};\n"


def early_checks(tables: Tables) -> tuple[str, list[str]]:
    """Functions that define and check the early sizes, and their names."""
    early, text, names = tables.program.early, "", []
    for start in range(0, len(early), _CHUNK):
        out = Driver(tables)
        for item in early[start : start + _CHUNK]:
            out.settle(item)
        names.append(f"check_sizes_{len(names)}")
        text += (
            f"static {tables.name}_status {names[-1]}(int64_t *size, const {tables.name}_tensor *inputs, "
            f"{tables.name}_fault *fault) {{\n    (void)inputs, (void)fault;\n"
            + "\n".join(out.lines)
            + f"\n    return {out.status('OK')};\n}}\n\n"
        )
    return text, names


def _read_inputs(out: Driver) -> None:
    for buffer in out.tables.program.inputs:
        for axis, dim in enumerate(buffer.shape):
            given = f"inputs[{buffer.position}].shape[{axis}]"
            if isinstance(dim, Expr):
                out.line(f"{out.dim(dim)} = {given};")
                wrong, wanted = f"{given} < 0 || {given} > {limits.MAX_SIZE}", "a size"
            else:
                wrong, wanted = f"{given} != {dim}", str(dim)
            message = f"input {quote(buffer.name)} needs {wanted} on axis {axis} and has {{}}"
            out.line(f"if ({wrong}) {out.fail('BAD_INPUT', message, f'1, &{given}')}")


def _stack(out: Driver, kinds: dict[object, int], shapes: list[Buffer]) -> str:
    """Emit the loop that stacks the buffers, and return the tables that it reads."""
    tables = out.tables
    below = tables.placement.below
    out.line(f"int64_t bytes[{max(len(shapes), 1)}], top = 0;")
    for k, buffer in enumerate(shapes):
        out.line(f"bytes[{k}] = {out.bytes_of(buffer)};")
    with out.block(f"for (int k = 0; k < {len(shapes)}; k++)"):
        out.line(f"if (bytes[k] > TOO_LARGE) {out.fail('TOO_LARGE', TOO_LARGE)}")
    with out.block(f"for (int b = 0, next = 0; b < {len(below)}; b++)"):
        out.line("int64_t at = 0;")
        with out.block("for (; buffers_below[next] >= 0; next++)"):
            out.line("const int32_t other = buffers_below[next];")
            out.line("at = max64(at, plan->offset[other] + bytes[buffer_size[other]]);")
        out.line("next++;")
        out.line("plan->offset[b] = at;")
        out.line("top = max64(top, at + bytes[buffer_size[b]]);")
    lists = (k for others in below.values() for k in (*map(tables.offsets.__getitem__, others), -1))
    return (
        "/* For each buffer of the arena: which size it has, and the live buffers under it, up to a -1. */\n"
        + _table("buffer_size", (kinds[b.dtype.itemsize, b.shape] for b in below))
        + _table("buffers_below", lists)
    )


def _allow_for_data(out: Driver) -> None:
    """Add room for each slot's largest buffer, with every late size at its bound."""
    placement = out.tables.placement
    for buffers in placement.sharing():
        out.line("top = 0;")
        worst = (out.bytes_of(at_worst(buffer, placement.capacities)) for buffer in buffers)
        for count in dict.fromkeys(worst):
            out.line(f"top = max64(top, {count});")
        out.line("plan->arena_bytes += top;")
    if placement.slots:
        out.line(f"plan->arena_bytes += {out.tables.slack};")


def plan_function(tables: Tables, checks: list[str]) -> str:
    out, name, program = Driver(tables), tables.name, tables.program
    out.line("int64_t *const size = plan->size;")
    out.line("(void)inputs;")
    out.line("memset(plan, 0, sizeof *plan);")
    out.line(f"size[0] = max64(1, min64(threads, {program.threads.high}));")
    _read_inputs(out)
    for function in checks:
        out.line(f"if ({function}(size, inputs, fault)) return {out.status('BAD_INPUT')};")
    for position, buffer in enumerate(program.outputs):
        for axis, dim in enumerate(buffer.shape):
            out.line(
                f"outputs[{position}].shape[{axis}] = {out.dim(dim) if is_early(dim) else -1};"
            )
    if not any(buffer.shape for buffer in program.outputs):
        out.line("(void)outputs;")
    planned = [
        *tables.placement.below,
        *(b for b in program.outputs if b not in tables.placement.slots),
    ]
    shapes = {(buffer.dtype.itemsize, buffer.shape): buffer for buffer in planned}
    constants = _stack(out, {key: k for k, key in enumerate(shapes)}, list(shapes.values()))
    out.line(f"plan->arena_bytes = plan->least_arena_bytes = top + {tables.slack};")
    _allow_for_data(out)
    body = "\n".join(out.lines)
    return f"""{constants}
{name}_status {name}_make_plan({name}_plan *plan, int threads, const {name}_tensor *inputs,
        {name}_tensor *outputs, {name}_fault *fault) {{
{body}
    return {out.status("OK")};
}}
"""
