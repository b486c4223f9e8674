"""Matrix products by 2-, 4-, 8- and 16-bit weights, which stay as small as the file has them.

A few rows wait for memory, so they decode the weights in registers. Many rows share one panel that
is expanded into scratch. Which of the two it is, each run decides for itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from onnxcc import symbolic
from onnxcc.compiler.ir.buffers import Buffer, Space, View
from onnxcc.compiler.ir.builder import Builder, Library
from onnxcc.compiler.ir.nests import fill
from onnxcc.compiler.ir.step_builder import StepBuilder
from onnxcc.compiler.ir.syntax import Function, pointer_type
from onnxcc.compiler.kernels.addressing import Rows
from onnxcc.compiler.kernels.byte_rows import ByteRows, round_row
from onnxcc.compiler.kernels.encodings import Encoding, encoding_of, packed_panels
from onnxcc.compiler.kernels.kernel import Epilogue, Kernel, Workspace, scratch
from onnxcc.compiler.kernels.packing import Panels
from onnxcc.compiler.kernels.problems import MatMul, typical
from onnxcc.compiler.kernels.stored_weights import StoredWeights
from onnxcc.compiler.kernels.tiled import Operands, Piece, TiledMatMul, sum_floats
from onnxcc.loops import Index, Scalar, where
from onnxcc.symbolic import Dim

_FEW = 3  # rows


@dataclass(frozen=True)
class CompactMatMul(TiledMatMul):
    """In float32, with the very values that dequantizing the weights would give."""

    encoding: Encoding
    stored: StoredWeights = field(compare=False, repr=False)

    @property
    def name(self) -> str:
        return f"matmul {self.encoding.name} weights"

    @cached_property
    def _depth(self) -> int:
        return self.encoding.padded_depth(self.stored.depth)

    @cached_property
    def _panel_size(self) -> int:
        return self.encoding.lines(self.stored.depth) * self.encoding.width

    @property
    def weight_bytes(self) -> int:
        return typical(self.panels.count) * self._panel_size * self.encoding.element.itemsize

    @property
    def _expands(self) -> bool:
        return self._most > _FEW and not self.panels.spec.target.saves_memory

    def workspace(self, epilogue: Epilogue) -> Workspace:
        shape = (self.panels.count * self._panel_size,)
        content = partial(packed_panels, self.encoding, self.stored)
        weights = Buffer("weights", self.encoding.element, shape, Space.WEIGHTS, content=content)
        found = {**super().workspace(epilogue), "weights": weights}
        if self._depth != self.stored.depth:
            found |= scratch("padded", self._most * self._depth)
        if self._expands:
            found |= scratch("expanded", self._depth * self.panels.width)
        return found

    def _staged(self, out: StepBuilder, workspace: Workspace, rows: Rows) -> Rows:
        def element(row: Dim, k: Dim) -> Scalar:
            return where(k < rows.depth, rows.buffer[rows.offset + row * rows.stride + k], 0)

        if (area := workspace.get("padded")) is None:
            return rows
        fill(out, (rows.count, self._depth), View(area, 0, (self._depth, 1)), element)
        return Rows(area, 0, rows.count, self._depth, self._depth)

    def _address(self, column: Dim) -> Dim:
        return column * self.encoding.lines(self.stored.depth)

    def _multiplier(
        self,
        out: StepBuilder,
        views: Sequence[View],
        workspace: Workspace,
        rows: Rows,
        place: Index,
    ) -> Callable[[Piece], None]:
        weights, address = workspace["weights"], self._address(place[-1])
        panel, many = out.pointer(weights, address), out.dim(rows.count) > _FEW

        def decoding(piece: Piece) -> None:
            function = out.library.function(_decoding, self.encoding)
            out.call(function, *Operands.given(out, rows, piece), panel)

        if not self._expands:
            return decoding
        expanded = out.base(workspace["expanded"])
        with out.when(many):
            function = out.library.function(_expand, self.encoding)
            out.call(function, out.dim(self._depth), panel, expanded)

        def either(piece: Piece) -> None:
            with out.when(many):
                # The tiles share out the prefetching of the next panel.
                each = self._panel_size * weights.dtype.itemsize // self._depth + 1
                tiles = symbolic.maximum(rows.count // self.panels.rows, 1)
                pace = out.let(symbolic.ceil_div(each, tiles), "pace")
                done = out.dim(piece.first // self.panels.rows * self._depth * pace)
                ahead = out.raw_address(weights, address + self._panel_size)
                self._by_float_panel(
                    out, rows, piece, expanded, ahead + done.cast("uintptr_t"), pace
                )
            with out.otherwise():
                decoding(piece)

        return either


def _expand(library: Library, encoding: Encoding) -> Function:
    out = Builder(library)
    (depth,) = out.indices("depth")
    panel = out.parameter(pointer_type(encoding.element), "panel")
    floats = out.parameter("float *", "floats")
    for k, vectors in encoding.decode(out, panel, depth):
        for number, vector in enumerate(vectors):
            out.call("vstore", floats + k * encoding.width + number * out.target.lanes, vector)
    return out.function(f"expand_{encoding.name}")


def _decoding(library: Library, encoding: Encoding) -> Function:
    out = Builder(library)
    given = Operands.declare(out)
    panel = out.parameter(pointer_type(encoding.element), "panel")
    for rows, corner in given.tiles(out, _FEW, encoding.width):
        sum_floats(out, rows, encoding.decode(out, panel, given.depth), encoding.width, corner)
    return out.function(f"gemm_{encoding.name}_{_FEW}x{encoding.width}", crowded=True)


@dataclass(frozen=True)
class ByteRowMatMul(CompactMatMul):
    """In integers, with the rows rounded to 8 bits."""

    form: ByteRows

    @property
    def name(self) -> str:
        return f"matmul {self.encoding.name} by int8"

    @property
    def tile(self) -> str:
        return f"{self._tile_rows}x{self.panels.width}"

    @property
    def _tile_rows(self) -> int:
        return self.form.tallest(self.panels.spec.target)

    @property
    def _rows_that_fit(self) -> int:
        return self.panels.spec.target.blocking_bytes // 2 // (4 * self.form.words(self._depth))

    @property
    def _expands(self) -> bool:
        return False

    def workspace(self, epilogue: Epilogue) -> Workspace:
        staged = scratch("staged", self._most * self.form.words(self._depth))
        return {**super().workspace(epilogue), **staged}

    def _staged(self, out: StepBuilder, workspace: Workspace, rows: Rows) -> Rows:
        rows, area = super()._staged(out, workspace, rows), workspace["staged"]
        pitch, function = self.form.words(self._depth), out.library.function(round_row, self.form)
        with out.count(rows.count, "row") as row:
            source = out.pointer(rows.buffer, rows.offset + row * rows.stride)
            out.call(function, out.dim(self._depth), source, out.pointer(area, row * pitch))
        return Rows(area, 0, rows.count, pitch, self._depth)

    def _multiplier(
        self,
        out: StepBuilder,
        views: Sequence[View],
        workspace: Workspace,
        rows: Rows,
        place: Index,
    ) -> Callable[[Piece], None]:
        function = out.library.function(_by_bytes, self.form)
        panel = out.pointer(workspace["weights"], self._address(place[-1]))
        return lambda piece: out.call(function, *Operands.given(out, rows, piece), panel)


def _by_bytes(library: Library, form: ByteRows) -> Function:
    out, most, width = Builder(library), form.tallest(library.target), form.blocks.width
    given, panel = Operands.declare(out), out.parameter("const float *", "panel")
    for rows, corner in given.tiles(out, most, width):
        form.accumulate(out, rows, panel, given.depth, corner)
    return out.function(f"gemm_{form.blocks.name}_int8_{most}x{width}", crowded=True)


def compact_kernels(
    problem: MatMul, choices: Sequence[Panels], stored: StoredWeights
) -> list[Kernel]:
    """Where rows may be bytes, they are, with the panels that suit the registers best."""
    first, encoding = choices[0], encoding_of(stored, choices[0].width)
    if stored.byte_rows and (form := ByteRows.on(first.spec.target, encoding)):
        return [ByteRowMatMul(problem, first, encoding, stored, form)]
    return [CompactMatMul(problem, p, encoding_of(stored, p.width), stored) for p in choices]
