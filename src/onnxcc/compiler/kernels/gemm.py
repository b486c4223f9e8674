"""The GEMM driver: multiplies a block of rows by each panel, and runs the epilogue on the sums."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from onnxcc import symbolic
from onnxcc.base.dtypes import FLOAT32
from onnxcc.compiler.ir.buffers import Buffer
from onnxcc.compiler.ir.builder import Builder, Library
from onnxcc.compiler.ir.step_builder import StepBuilder
from onnxcc.compiler.ir.syntax import NULL, Expression, Function, call
from onnxcc.compiler.kernels.addressing import Addressing, Rows
from onnxcc.compiler.kernels.kernel import Epilogue, Workspace, round_up, scratch, sums_of
from onnxcc.compiler.kernels.microkernel import PREFETCH_DISTANCE, RegisterEpilogue, gemm
from onnxcc.compiler.kernels.packing import Panel, Panels
from onnxcc.compiler.kernels.partitioning import Block
from onnxcc.compiler.kernels.problems import typical
from onnxcc.loops import Index, Scalar
from onnxcc.symbolic import Dim

_PIECE = 60  # vectors of sums that go through the epilogue together
_MOST_ROWS = 200


def block_rows(panels: Panels, rows: Dim, depth: Dim, grain: int = 0, fresh: int = 0) -> int:
    """How many rows to take through all the panels before moving on.

    Where rows overlap, `fresh` is how many elements each adds to those of its neighbours.
    """
    spec, target = panels.spec, panels.spec.target
    every = max(symbolic.bounds(rows)[1], 1)  # scratch for more than these would lie idle
    if not target.core.cached:
        return int(min(panels.rows, every))
    weight_bytes = typical(depth) * spec.right.itemsize * panels.padded_columns
    small = weight_bytes <= target.blocking_bytes // 4 and not spec.balances
    room = target.core.l1 // 3 if small else target.blocking_bytes // 5
    most = room // (spec.left.itemsize * (fresh or typical(depth)))
    most = max(min(most, _MOST_ROWS), 4 * panels.rows)
    return int(min(round_up(most, grain or panels.rows), every))


class Weights(NamedTuple):
    """Where a panel of `words` lines lies, with its bias."""

    buffer: Buffer
    address: Dim
    words: Dim
    bias: Expression = NULL


@dataclass(frozen=True)
class Gemm:
    """For blocks of at most `most` rows, each of `depth` elements.

    With a `result_stride`, the results of a row lie side by side, and rows lie that far apart. With
    `transposed`, it is rows that lie side by side.
    """

    panels: Panels
    epilogue: Epilogue
    most: int
    depth: Dim
    result_stride: Dim | None
    addressing: Addressing | None = None  # None for rows at a stride, which may need staging
    transposed: bool = False

    @property
    def _stages(self) -> bool:
        return self.addressing is None and self.panels.spec.stages(self.depth)

    @cached_property
    def _addressing(self) -> Addressing:
        staged = self.panels.spec.staged_addressing
        return self.addressing or (staged if self._stages else Addressing())

    @cached_property
    def _in_registers(self) -> RegisterEpilogue | None:
        """The epilogue, if it is so simple that the micro-kernel can store the results itself."""
        simple = RegisterEpilogue(self.epilogue.dtype, self.epilogue.store.value)
        plain = self.result_stride is not None and not self._addressing.whole_tiles
        return simple if plain and simple.fits() else None

    @cached_property
    def _piece(self) -> int:
        """Rows whose results can drain to memory while the next are multiplied."""
        panels = self.panels
        if self.transposed:
            return min(round_up(3 * panels.rows, panels.lanes), self.most)
        return min(panels.rows * -(-_PIECE // (panels.rows * panels.vectors)), self.most)

    def workspace(self) -> dict[str, Buffer]:
        panels, spec = self.panels, self.panels.spec

        def height(vectors: int) -> int:
            whole = spec.rows(vectors, panels.tallest) if self._addressing.whole_tiles else 1
            return round_up(self._piece, panels.lanes if self.transposed else whole)

        found = spec.staging_area(self.most, typical(self.depth)) if self._stages else {}
        grain = panels.width if panels.uniform else panels.lanes
        if not (
            self._in_registers and isinstance(panels.columns, int) and not panels.columns % grain
        ):
            size = panels.lanes * max(n * height(n) for n in range(1, panels.vectors + 1))
            for name in ("tile", "transposed")[: 1 + self.transposed]:
                found |= scratch(name, size, self.epilogue.dtype)
        return found

    def build(
        self,
        out: StepBuilder,
        workspace: Workspace,
        block: Block,
        rows: Rows,
        weights: Callable[[Dim], Weights],
        index: Callable[[Dim, Dim], Index],
        balance: Expression = NULL,
        prefetch_rows: Callable[[Dim, Dim], None] = lambda first, count: None,
    ) -> None:
        """`weights` takes a panel's first column, and `index` a row of the block and a column."""
        if self._stages:
            rows = self.panels.spec.stage(out, rows, self.most, workspace["staged"], balance)
        pace = self.panels.pace(out, rows.count)
        for place, panel in block.each_panel(out, self.panels):
            last, width = symbolic.equal(place + 1, block.run), panel.vectors * self.panels.lanes
            product = _PanelProduct(self, out, rows, last, panel, weights(panel.start), pace)
            if self._in_registers and self.result_stride is not None and panel.columns == width:
                buffer, address, _ = self.epilogue.at(
                    sums_of(self.epilogue.dtype), index(0, panel.start)
                )
                results = out.pointer(buffer, address), self.result_stride
                product.multiply(0, rows.count, self._in_registers, *results)
                continue
            with out.pieces(rows.count, self._piece) as (first, count):
                prefetch_rows(first, count)
                product.through_tile(workspace, first, count, index)


class _PanelProduct(NamedTuple):
    gemm: Gemm
    out: StepBuilder
    rows: Rows
    last_panel: Dim
    panel: Panel
    weights: Weights
    pace: Dim

    def multiply(
        self, first: Dim, count: Dim, epilogue: RegisterEpilogue, results: Expression, stride: Dim
    ) -> None:
        """Call the micro-kernel. The weights that follow the panel are prefetched meanwhile."""
        out, panels, (buffer, address, words, bias) = self.out, self.gemm.panels, self.weights
        distance = symbolic.maximum(
            self.panel.vectors * panels.lanes * words, PREFETCH_DISTANCE // 4
        )
        panel = out.pointer(buffer, address)
        done = out.dim(first // panels.rows * words * self.pace).cast("uintptr_t")
        panel = out.pointer(buffer, address)
        out.call(
            out.library.function(
                gemm, panels.spec, self.gemm._addressing, self.panel.vectors, epilogue
            ),
            *map(out.dim, (count, self.rows.depth)),
            *self.rows.arguments(out, first, self.last_panel),
            *(panel if buffer.dtype == FLOAT32 else panel.cast("const float *"), bias),
            *(out.raw_address(buffer, address + distance) + done, out.dim(self.pace)),
            *(results, out.dim(stride)),
        )

    def through_tile(
        self, workspace: Workspace, first: Dim, count: Dim, index: Callable[[Dim, Dim], Index]
    ) -> None:
        """Multiply some rows into scratch, and run the epilogue from there."""
        out, epilogue, lanes = self.out, self.gemm.epilogue, self.gemm.panels.lanes
        extents, width = (count, self.panel.columns), self.panel.vectors * lanes
        sums, strides = workspace["tile"], (width, 1)

        def place(i: Index) -> Index:
            return index(first + i[0], self.panel.start + i[1])

        def element(i: Index) -> tuple[Scalar, Index]:
            return sums[i[0] * strides[0] + i[1] * strides[1]], place(i)

        epilogue.prefetch(out, extents, place)
        self.multiply(first, count, RegisterEpilogue.identity(sums.dtype), out.base(sums), width)
        if self.gemm.transposed:
            source = out.base(sums), width
            sums, strides = workspace["transposed"], (1, round_up(self.gemm._piece, lanes))
            target = out.base(sums), out.dim(strides[1])
            out.call(out.library.function(_transpose), *map(out.dim, extents), *source, *target)
        epilogue.build(out, extents, element)


def _transpose(library: Library) -> Function:
    """For 32-bit elements, with room for whole vectors in both directions.

    Interleaving the first half of some rows with the second, log2(lanes) times, transposes them.
    """
    out, lanes = Builder(library), library.target.lanes
    rows, columns = out.indices("rows", "columns")
    source, (source_stride,) = out.parameter("const void *", "source"), out.indices("source_stride")
    target, (target_stride,) = out.parameter("void *", "target"), out.indices("target_stride")
    half = lanes // 2

    def interleaved(lines: list[Expression], k: int) -> Expression:
        picks = (k % 2 * half + n // 2 + n % 2 * lanes for n in range(lanes))
        return out.declare("vf", "x", call("SHUFFLE", lines[k // 2], lines[k // 2 + half], *picks))

    with out.range("row", 0, rows, lanes) as row, out.range("column", 0, columns, lanes) as column:
        places = (source.cast("const float *") + (row + k) * source_stride for k in range(lanes))
        lines: list[Expression] = [
            out.declare("vf", "x", call("vload", p + column)) for p in places
        ]
        for _ in range(lanes.bit_length() - 1):
            lines = [interleaved(lines, k) for k in range(lanes)]
        for k, line in enumerate(lines):
            out.call("vstore", target.cast("float *") + (column + k) * target_stride + row, line)
    return out.function("transpose")
