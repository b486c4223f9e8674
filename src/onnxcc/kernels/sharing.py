"""Shares a matrix product among threads, and takes each thread's part a block of rows at a time.

A unit of work is a few rows by one panel. Threads divide the rows, so that each goes on with what
it wrote in the layer before: another core's results arrive several times slower than its own. Only
where that leaves too few rows to pay for reading all the weights do they divide the panels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from onnxcc import symbolic
from onnxcc.emit import Function
from onnxcc.kernels.interface import typical
from onnxcc.kernels.panels import Panel, Panels
from onnxcc.loops import Index, unflatten_index
from onnxcc.symbolic import Dim

_RECTANGLE = """\
typedef struct { int64_t outer, start[2], count[2]; } rectangle;

/* The largest at `unit`, in matrices of `major` lines of `minor` units that follow each other. */
HELPER rectangle rectangle_at(int64_t unit, int64_t end, int64_t major, int64_t minor) {
    rectangle r = {unit / minor / major, {unit / minor % major, unit % minor}, {1, 0}};
    r.count[1] = min64(minor - r.start[1], end - unit);
    if (r.count[1] == minor) r.count[0] = min64(major - r.start[0], (end - unit) / minor);
    return r;
}
"""


@dataclass(frozen=True)
class Block:
    """`count` rows from `first` in the matrix `outer`, by `run` panels from `position`."""

    outer: Index
    first: Dim
    count: Dim
    position: Dim
    run: Dim

    def each_panel(self, out: Function, panels: Panels) -> Iterator[tuple[Dim, Panel]]:
        """Yield inside a loop over the run, with the place in it."""
        with out.count(self.run, "panel") as p:
            for panel in panels.select(out, self.position + p):
                yield p, panel


def half_tile(panels: Panels) -> int:
    return panels.rows if panels.rows % 2 else panels.rows // 2


@contextmanager
def blocks(
    out: Function,
    outer: Sequence[Dim],
    rows: Dim,
    panels: Panels,
    most: int,
    cycles: float,
    step: int = 0,
) -> Iterator[Block]:
    """Blocks have at most `most` rows, and start at a multiple of `step`. `cycles` is for all."""
    step = min(step or half_tile(panels), most)
    steps, count, columns = symbolic.ceil_div(rows, step), panels.count, typical(panels.columns)
    enough = 24 * columns // (columns + 64)  # rows for one thread, between 5 and 24
    turned = symbolic.product((*outer, rows)) < enough * out.threads if count != 1 else 0
    out.work = symbolic.product((*outer, steps, count))
    out.grain = symbolic.maximum(symbolic.select(turned, steps, count), 1)
    out.unit_cycles = cycles / typical(*outer, steps, count)
    out.share("rectangle_at", lambda: _RECTANGLE)
    way = out.assign("const int", f"({out.dim(turned)}) != 0", "turned")
    major, minor = (
        f"{way} ? {out.dim(a)} : {out.dim(b)}" for a, b in ((count, steps), (steps, count))
    )
    with out.block("for (rectangle r; begin < end; begin += r.count[0] * r.count[1])"):
        out.line(f"r = rectangle_at(begin, end, {major}, {minor});")
        matrix = out.variable("r.outer", "matrix", 0, symbolic.product(outer) - 1)
        index = tuple(out.let(i) for i in unflatten_index(matrix, outer)) if outer else ()
        position = out.variable(f"r.start[!{way}]", "position", 0, count - 1)
        run = out.variable(f"r.count[!{way}]", "run", 1, count)
        loop = f"at = r.start[{way}], left = r.count[{way}], n; left > 0; at += n, left -= n"
        with out.block(f"for (int64_t {loop})"):
            whole = -(-most // step) if symbolic.bounds(rows)[1] <= most else most // step
            out.line(f"n = left >= {2 * whole} ? {whole} : left > {whole} ? (left + 1) / 2 : left;")
            first = out.variable(f"at * {step}", "first", 0, rows - 1)
            rest = out.dim(rows - first)
            length = out.variable(f"min64(n * {step}, {rest})", "rows", 1, most, most)
            yield Block(index, first, length, position, run)
