"""The driver of products whose right operand is not in packed float32 panels."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnxcc import symbolic
from onnxcc.base.dtypes import FLOAT32
from onnxcc.compiler.ir.buffers import View
from onnxcc.compiler.ir.builder import Builder
from onnxcc.compiler.ir.step_builder import StepBuilder
from onnxcc.compiler.ir.syntax import INDEX, NULL, Block, Expression, Variable, call, expression
from onnxcc.compiler.kernels.addressing import Addressing, Rows
from onnxcc.compiler.kernels.kernel import Epilogue, Workspace, merged_stride, scratch
from onnxcc.compiler.kernels.matmul import PackedMatMul
from onnxcc.compiler.kernels.microkernel import RegisterEpilogue, gemm, next_share
from onnxcc.compiler.kernels.partitioning import blocks
from onnxcc.compiler.kernels.problems import typical
from onnxcc.loops import Index, Scalar, unflatten_index
from onnxcc.symbolic import Dim

_MOST_ROWS = 256
_TILES = 8  # that go through the epilogue together


class Piece(NamedTuple):
    """Some rows of a block, whose sums with one panel go to `results`."""

    first: Dim
    rows: Dim
    results: Expression


@dataclass(frozen=True)
class TiledMatMul(PackedMatMul):
    """Takes each block of rows through the panels, which are all of one width."""

    folds = False

    @property
    def _tile_rows(self) -> int:
        return self.panels.rows

    @property
    def _rows_that_fit(self) -> int:
        """Rows of floats are multiplied slowly enough to come from beyond the nearest caches."""
        return self.panels.spec.target.blocking_bytes // typical(self.problem.depth)

    @property
    def _most(self) -> int:
        """The rows of a block, which share the work of preparing each panel."""
        target, tile = self.panels.spec.target, self._tile_rows
        most = min(max(self._rows_that_fit, _TILES * tile), _MOST_ROWS)
        every = max(symbolic.bounds(self.problem.rows)[1], 1)
        return int(min(tile if target.saves_memory else most, every))

    @property
    def _piece(self) -> int:
        return min(_TILES * self._tile_rows, self._most)

    def workspace(self, epilogue: Epilogue) -> Workspace:
        return scratch("tile", self._piece * self.panels.width)

    def _staged(self, out: StepBuilder, workspace: Workspace, rows: Rows) -> Rows:
        """A block of rows, in the form in which they are multiplied."""
        return rows

    @abstractmethod
    def _multiplier(
        self,
        out: StepBuilder,
        views: Sequence[View],
        workspace: Workspace,
        rows: Rows,
        place: Index,
    ) -> Callable[[Piece], None]:
        """Prepare a panel, whose `place` is its batch and first column, and say how to use it."""

    def build(
        self, out: StepBuilder, views: Sequence[View], epilogue: Epilogue, workspace: Workspace
    ) -> None:
        problem, left, sums = self.problem, views[0], workspace["tile"]
        outer, inner = problem.left[: problem.batched], problem.left[problem.batched : -1]
        stride = merged_stride(left.strides, problem.left, problem.order[problem.batched : -1])
        fetching = self.weight_bytes / out.target.core.peak_bandwidth * typical(*outer)
        cycles, width = max(self.cycles, fetching), self.panels.width
        with blocks(out, outer, problem.rows, self.panels, self._most, cycles, 1) as block:
            offset = left.address(block.outer) + block.first * stride
            rows = Rows(left.buffer, offset, block.rows, stride, problem.depth)
            rows = self._staged(out, workspace, rows)
            with out.count(block.run, "panel") as position:
                start = out.let((block.position + position) * width)
                rest = symbolic.clamp(problem.columns - start, 1, width)
                columns = width if problem.columns % width == 0 else out.let(rest)
                multiply = self._multiplier(out, views, workspace, rows, (*block.outer, start))
                with out.pieces(block.rows, self._piece) as (first, count):

                    def place(i: Index) -> Index:
                        row = unflatten_index(block.first + first + i[0], inner)
                        return (*block.outer, *row, start + i[1])

                    def element(i: Index) -> tuple[Scalar, Index]:
                        return sums[i[0] * width + i[1]], place(i)

                    epilogue.prefetch(out, (count, columns), place)
                    multiply(Piece(first, count, out.base(sums)))
                    epilogue.build(out, (count, columns), element)

    def _by_float_panel(
        self,
        out: StepBuilder,
        rows: Rows,
        piece: Piece,
        panel: Expression,
        ahead: Expression,
        pace: Dim,
    ) -> None:
        """The usual micro-kernel, which prefetches `pace` bytes from `ahead` at each step."""
        plain = RegisterEpilogue.identity(FLOAT32)
        out.call(
            out.library.function(gemm, self.panels.spec, Addressing(), self.panels.vectors, plain),
            *map(out.dim, (piece.rows, rows.depth)),
            *rows.arguments(out, piece.first),
            *(panel, NULL, ahead, out.dim(pace), piece.results, self.panels.width),
        )


class Operands(NamedTuple):
    """The parameters that the micro-kernels of these products start with."""

    rows: Variable
    depth: Variable
    left: Variable
    stride: Variable
    results: Variable

    @staticmethod
    def declare(out: Builder) -> Operands:
        rows, depth = out.indices("rows", "depth")
        left, (stride,) = out.parameter("const float *", "left"), out.indices("row_stride")
        return Operands(rows, depth, left, stride, out.parameter("float *", "results"))

    @staticmethod
    def given(out: StepBuilder, rows: Rows, piece: Piece) -> list[Expression]:
        sizes = map(out.dim, (piece.rows, rows.depth))
        return [*sizes, *rows.arguments(out, piece.first), piece.results]

    def tiles(
        self, out: Builder, most: int, width: int
    ) -> Iterator[tuple[list[Variable], Variable]]:
        """Yield for each height that a tile may have, with its rows and the place of its sums."""
        height = out.declare(INDEX, "height", most)
        with out.range("row", 0, self.rows, height) as row:
            corner = out.declare("float *", "corner", self.results + row * width)
            out.assign(height, next_share(out.declare(INDEX, "rest", self.rows - row), most))
            with out.inside(Block("switch", height)):
                for count in range(most, 0, -1):
                    with out.inside(Block("case", expression(count))):
                        starts = (self.left + (row + r) * self.stride for r in range(count))
                        yield [out.declare(self.left.kind, "a", a) for a in starts], corner
                        out.jump("break")


def sum_floats(
    out: Builder,
    rows: list[Variable],
    steps: Iterator[tuple[Expression, list[Expression]]],
    width: int,
    corner: Expression,
) -> None:
    """One tile, given the loops along the depth with each step's vectors of the right operand."""
    places = range(0, width, out.target.lanes)
    sums = [[out.declare("vf", "sum", call("vsplat", 0)) for _ in places] for _ in rows]
    for k, vectors in steps:
        for row, totals in zip(rows, sums):
            for total, vector in zip(totals, vectors):
                out.add(total, vector * row[k])
    for r, totals in enumerate(sums):
        for at, total in zip(places, totals):
            out.call("vstore", corner + (r * width + at), total)
