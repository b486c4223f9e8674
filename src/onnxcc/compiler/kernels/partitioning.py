"""Partitions a matrix product among threads, and each thread's part into blocks of rows.

A unit of work is a few rows by one panel. Threads divide the rows, so that each goes on with what
it wrote in the layer before: another core's results arrive several times slower than its own. Only
where that leaves too few rows to pay for reading all the weights do they divide the panels.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from onnxcc import symbolic
from onnxcc.compiler.ir.builder import Builder, Library
from onnxcc.compiler.ir.step_builder import StepBuilder, Work
from onnxcc.compiler.ir.syntax import INDEX, Function, call
from onnxcc.compiler.kernels.microkernel import next_share
from onnxcc.compiler.kernels.packing import Panel, Panels
from onnxcc.compiler.kernels.problems import typical
from onnxcc.loops import Index, unflatten_index
from onnxcc.symbolic import Dim

# The entries of a cursor: the next unit and the last, the block, and the steps of rows after it.
_UNIT, _END, _MATRIX, _PANEL, _PANELS, _STEP, _STEPS, _LEFT = range(8)


class Block(NamedTuple):
    """`rows` rows from `first` in the matrix `outer`, by `run` panels from `position`."""

    outer: Index
    first: Dim
    rows: Dim
    position: Dim
    run: Dim

    def each_panel(self, out: StepBuilder, panels: Panels) -> Iterator[tuple[Dim, Panel]]:
        """Yield inside a loop over the run, with the place in it."""
        with out.count(self.run, "panel") as place:
            for panel in panels.select(out, self.position + place):
                yield place, panel


def _next_block(library: Library) -> Function:
    """Moves a cursor on, and returns whether there is another block.

    The units of a matrix form a grid of `steps` by `panels`, whose lines are its steps or, with
    `by_panel`, its panels. A range of units is taken in the largest rectangles that it holds.
    """
    out = Builder(library)
    cursor = out.parameter(f"{INDEX} *", "cursor")
    steps, panels, by_panel, most = out.indices("steps", "panels", "by_panel", "most")
    with out.when(cursor[_LEFT].eq(0)):
        rest = out.declare(INDEX, "rest", cursor[_END] - cursor[_UNIT])
        with out.when(rest <= 0):
            out.jump("return", 0)
        lines = out.declare(INDEX, "lines", by_panel.choose(panels, steps))
        length = out.declare(INDEX, "length", by_panel.choose(steps, panels))
        line = out.declare(INDEX, "line", cursor[_UNIT] / length % lines)
        place = out.declare(INDEX, "place", cursor[_UNIT] % length)
        wide = out.declare(INDEX, "wide", call("min64", length - place, rest))
        whole = call("min64", lines - line, rest / length)
        tall = out.declare(INDEX, "tall", wide.eq(length).choose(whole, 1))
        out.assign(cursor[_MATRIX], cursor[_UNIT] / length / lines)
        out.add(cursor[_UNIT], tall * wide)
        for entry, one, other in (
            (_PANEL, line, place),
            (_PANELS, tall, wide),
            (_STEP, place, line),
            (_LEFT, wide, tall),
        ):
            out.assign(cursor[entry], by_panel.choose(one, other))
    with out.otherwise():
        out.add(cursor[_STEP], cursor[_STEPS])
    out.assign(cursor[_STEPS], next_share(cursor[_LEFT], most))
    out.assign(cursor[_LEFT], cursor[_LEFT] - cursor[_STEPS])
    out.jump("return", 1)
    return out.function("next_block", "int")


@contextmanager
def blocks(
    out: StepBuilder,
    outer: Sequence[Dim],
    rows: Dim,
    panels: Panels,
    most: int,
    cycles: float,
    step: int = 0,
) -> Iterator[Block]:
    """Blocks have at most `most` rows, and start at a multiple of `step`. `cycles` is for all."""
    step = min(step or (panels.rows if panels.rows % 2 else panels.rows // 2), most)
    steps, count, columns = symbolic.ceil_div(rows, step), panels.count, typical(panels.columns)
    enough = 24 * columns // (columns + 64)  # rows for one thread, between 5 and 24
    by_panel = symbolic.product((*outer, rows)) < enough * out.threads if count != 1 else 0
    out.work = Work(
        units=symbolic.product((*outer, steps, count)),
        cycles=cycles / typical(*outer, steps, count),
        grain=symbolic.maximum(symbolic.select(by_panel, steps, count), 1),
    )
    cursor = out.array(INDEX, "cursor", _LEFT + 1)
    for entry, value in ((_UNIT, out.begin), (_END, out.end), (_LEFT, 0)):
        out.assign(cursor[entry], value)
    whole = -(-most // step) if symbolic.bounds(rows)[1] <= most else most // step
    grid = map(out.argument, (steps, count, by_panel, whole))
    with out.repeat_while(call(out.library.function(_next_block), cursor, *grid)):
        matrix = out.bounded(cursor[_MATRIX], "matrix", 0, symbolic.product(outer) - 1)
        index = tuple(out.let(i) for i in unflatten_index(matrix, outer)) if outer else ()
        # Even a single panel gets a loop, so that the code is that of wider layers.
        position = out.bounded(cursor[_PANEL], "position", 0, symbolic.maximum(count, 2) - 1)
        run = out.bounded(cursor[_PANELS], "run", 1, symbolic.maximum(count, 2))
        first = out.bounded(cursor[_STEP] * out.dim(step), "first", 0, rows - 1)
        length = call("min64", cursor[_STEPS] * out.dim(step), out.dim(rows - first))
        yield Block(index, first, out.bounded(length, "rows", 1, most, most), position, run)
