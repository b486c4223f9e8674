"""The left operand of a micro-kernel: where its rows lie, and the loops that walk along them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import ClassVar, NamedTuple

from onnxcc.compiler.ir.buffers import Buffer
from onnxcc.compiler.ir.builder import Builder
from onnxcc.compiler.ir.step_builder import StepBuilder
from onnxcc.compiler.ir.syntax import INDEX, Expression, Operand, Variable
from onnxcc.symbolic import Dim


class Tile(NamedTuple):
    """What a micro-kernel has in scope for the tile of `height` rows from `row`."""

    height: int
    vectors: int
    row: Variable
    depth: Variable
    left: Variable
    layout: Sequence[Variable]  # the `parameters` of its addressing
    panel: Variable
    bias: Variable
    ahead: Variable  # the address of the weights to prefetch, which advances by `pace` each step
    pace: Variable


class Word(NamedTuple):
    """A word of a row: the one at `start`, or one `lane` of the vector that starts there."""

    start: Expression
    lane: int | None = None


@dataclass(frozen=True)
class Addressing:
    """Rows that lie at a stride."""

    suffix: ClassVar[str] = ""  # of the micro-kernel's name
    parameters: ClassVar[tuple[tuple[str, str], ...]] = ((INDEX, "row_stride"),)
    tallest: ClassVar[int] = 8  # rows in a tile, each of which has its address in a register
    whole_tiles: ClassVar[bool] = False  # if so, rows and sums need room for the excess
    prefetches: ClassVar[bool] = True

    def sweep(self, out: Builder, tile: Tile, group: int, run: int) -> Iterator[list[Word]]:
        """Yield for the steps along the depth, inside their loops, with each row's word.

        A word has `group` elements. Where it can, a loop takes `run` of them from each row.
        """
        (stride,) = tile.layout
        rows = _row_pointers(out, tile, lambda row: row * stride)
        yield from _along(out, rows, 0, tile.depth, group, run)


def _along(
    out: Builder, rows: Sequence[Variable], first: Operand, depth: Variable, group: int, run: int
) -> Iterator[list[Word]]:
    if run > 1:
        end = out.declare(INDEX, "end", first + (depth & -(group * run)))
        with out.range("k", first, end, group * run) as k:
            starts = [row + k for row in rows]
            for lane in range(run):
                yield [Word(start, lane) for start in starts]
    with out.range("k", end if run > 1 else first, first + depth, group) as k:
        yield [Word(row + k) for row in rows]


def _row_pointers(
    out: Builder, tile: Tile, offset: Callable[[Expression], Expression]
) -> list[Variable]:
    starts = (tile.left + offset(tile.row + r) for r in range(tile.height))
    return [out.declare(tile.left.kind, "a", start) for start in starts]


@dataclass(frozen=True)
class Indirect(Addressing):
    """Rows that begin at the entries of a table, each a run of `depth` at some offsets."""

    suffix = "_indirect"
    parameters = (("const int64_t *", "starts"), (INDEX, "runs"), (f"const {INDEX} *", "offsets"))

    def sweep(self, out: Builder, tile: Tile, group: int, run: int) -> Iterator[list[Word]]:
        starts, runs, offsets = tile.layout
        rows = _row_pointers(out, tile, lambda row: starts[row])
        with out.range("run", 0, runs) as number:
            first = out.declare(INDEX, "first", offsets[number])
            yield from _along(out, rows, first, tile.depth, group, run)


@dataclass(frozen=True)
class Overlapping(Addressing):
    """Rows `stride` apart. Each is `runs` runs, `pitch` apart, of the elements at `taps`."""

    stride: int
    runs: int
    pitch: int
    taps: tuple[int, ...]

    suffix = "_strips"
    tallest = 16
    whole_tiles = True
    prefetches = False

    def sweep(self, out: Builder, tile: Tile, group: int, run: int) -> Iterator[list[Word]]:
        strip = out.declare(tile.left.kind, "strip", tile.left + tile.row * tile.layout[0])
        with out.range("run", 0, self.runs):
            starts = cache(lambda offset: strip + offset)
            for tap in self.taps:
                places = (divmod(r * self.stride + tap, run) for r in range(tile.height))
                yield [Word(starts(k * run), lane if run > 1 else None) for k, lane in places]
            out.add(strip, self.pitch)


@dataclass(frozen=True)
class Rows:
    """A block of `count` rows of `depth` elements, in a step that calls micro-kernels."""

    buffer: Buffer
    offset: Dim
    count: Dim
    stride: Dim
    depth: Dim

    def arguments(self, out: StepBuilder, first: Dim, last_panel: Dim = 0) -> list[Expression]:
        """For the rows from `first` on: a pointer, and the parameters of their addressing.

        `last_panel` says whether these rows are being multiplied for the last time.
        """
        return [out.pointer(self.buffer, self.offset + first * self.stride), out.dim(self.stride)]
