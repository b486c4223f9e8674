"""The integer kernels as candidates: their costs, their memory, and the steps that call them."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from onnxcc import symbolic
from onnxcc.base.dtypes import INT8, INT32, Array, DType, storage_type
from onnxcc.compiler.ir.buffers import Buffer, Space, View
from onnxcc.compiler.ir.step_builder import StepBuilder, Work
from onnxcc.compiler.ir.syntax import Expression
from onnxcc.compiler.kernels.integer import depthwise
from onnxcc.compiler.kernels.integer.bands import FEW_CHANNELS, Band, copy, signed_zero
from onnxcc.compiler.kernels.integer.products import Layout, matmul
from onnxcc.compiler.kernels.integer.scaling import Scaling
from onnxcc.compiler.kernels.kernel import (
    Epilogue,
    Kernel,
    Operand,
    Workspace,
    is_merged,
    merged_stride,
    round_up,
    scratch,
    sums_of,
)
from onnxcc.compiler.kernels.problems import Conv2d, MatMul, typical
from onnxcc.loops import Index, unflatten_index
from onnxcc.symbolic import Dim
from onnxcc.targets.integer_units import DepthwiseTile, IntegerUnit, ProductTile

_SCRATCH_BYTES = 2304  # of a convolution, unless its shortest run of pixels needs more
_SHORTEST_RUN = 3  # pixels; with fewer, most of a depthwise band would be copied over and over
_PER_SUM = 16  # instructions that finishing a sum takes, in multiply-adds
_PER_STAGED = 2  # and staging a byte

type Place = Callable[[Dim, Dim], Index]  # in the result, of a row and a column of a call


def _weights(
    name: str, dtype: DType, count: int, content: Callable[[], Array]
) -> dict[str, Buffer]:
    return {name: Buffer(name, dtype, (count,), Space.WEIGHTS, content=lambda: [content()])}


def _matrix(problem: MatMul | Conv2d) -> Array:
    """The weights as [term, channel of the result], with the terms in the order of a band."""
    assert problem.weights is not None
    if isinstance(problem, MatMul):
        return problem.weights
    return problem.weights.transpose(2, 1, 3, 0, 4).reshape(-1, problem.groups * problem.filters)


def _exact(problem: MatMul | Conv2d) -> Scaling:
    zero = signed_zero(problem.source, problem.zero)
    return Scaling.exact(-zero * _matrix(problem).sum(0, np.int64))


@dataclass(frozen=True)
class IntegerKernel(Kernel):
    """Its results are exact sums, until `requantizing` makes them bytes."""

    scaling: Scaling

    folds = False

    def requantizing(
        self, dtype: DType, scale: Array, bias: Array, zero: int, limits: tuple[int, int]
    ) -> Self | None:
        """The kernel whose results are `round(sum * scale + bias) + zero`, if there is one."""
        largest = 128 * np.abs(_matrix(self.problem)).sum(0, np.int64)
        found = Scaling.rounding(
            dtype, scale, bias + scale * self.scaling.table, zero, limits, largest
        )
        return replace(self, scaling=found) if found else None

    @property
    def largest_sum(self) -> int:
        """A bound on the magnitude of its exact sums."""
        return 255 * int(np.abs(_matrix(self.problem)).sum(0, np.int64).max())

    @property
    def _table(self) -> dict[str, Buffer]:
        return _weights("table", INT32, self.scaling.table.size, lambda: self.scaling.table)

    def _is_direct(self, epilogue: Epilogue) -> bool:
        """Whether results go straight to their places, and not through a tile and the epilogue."""
        channel = self.problem.order[-1]
        adjacent = epilogue.strides[channel] == 1 or epilogue.index[channel] == 0
        return adjacent and epilogue.store.value is sums_of(self.scaling.dtype)

    @contextmanager
    def _target(
        self, out: StepBuilder, epilogue: Epilogue, tile: Buffer | None,
        extents: tuple[Dim, Dim], place: Place, stride: Dim,
    ) -> Iterator[tuple[Expression, Expression]]:  # fmt: skip
        """Where a call is to put some rows by some columns, and the distance between the rows.

        That is the `tile`, on which the epilogue then runs, or without one their own places.
        """
        if tile is None:
            buffer, address, _ = epilogue.at(sums_of(epilogue.dtype), place(0, 0))
            yield out.pointer(buffer, address), out.dim(stride)
            return
        yield out.base(tile), out.dim(extents[1])
        epilogue.build(out, extents, lambda i: (tile[i[0] * extents[1] + i[1]], place(*i)))


@dataclass(frozen=True)
class _Product:
    """Rows of some depth by the weights of each of some groups."""

    tile: ProductTile
    depth: int
    columns: int
    groups: int = 1

    @property
    def padded_depth(self) -> int:
        return round_up(self.depth, self.tile.depth)

    @property
    def group_bytes(self) -> int:
        return self.padded_depth * round_up(self.columns, self.tile.columns)

    def instructions(self, rows: int) -> float:
        tile = self.tile
        whole, rest = divmod(rows, tile.rows)
        # A shorter tile unpacks as many weights for fewer sums.
        last = (min(h for h in tile.heights if h >= rest) + tile.rows) / 2 if rest else 0
        staged = rows * _PER_STAGED * self.depth * (tile.rows > 1)
        terms = (whole * tile.rows + last) * self.group_bytes + rows * _PER_SUM * self.columns
        return self.groups * (terms + staged) * tile.instructions

    def workspace(self, matrix: Array) -> dict[str, Buffer]:
        tile, layout = self.tile, Layout.of(self.tile)

        def pack() -> Array:
            return np.stack([layout.pack(part) for part in np.split(matrix, self.groups, 1)])

        found = _weights("weights", INT8, self.groups * self.group_bytes, pack)
        if tile.rows > 1:
            words = self.padded_depth // tile.depth * layout.step_bytes // 4
            last_row = min(round_up(self.columns, tile.columns), tile.pitch)
            found |= scratch("staged", words, INT32)
            found |= scratch("sums", (tile.rows - 1) * tile.pitch + last_row, INT32)
        return found

    def call(
        self, out: StepBuilder, workspace: Workspace, scaling: Scaling, dtype: DType,
        operands: Sequence[Expression], group: Dim, first: Dim, columns: Dim,
    ) -> None:  # fmt: skip
        """`operands` are the target and its pitch, the source and its stride, and the rows."""
        weights = group * self.group_bytes + first * self.padded_depth
        out.call(
            out.library.function(matmul, self.tile, dtype, scaling),
            *(*operands, out.dim(self.depth), out.pointer(workspace["weights"], weights)),
            *(
                out.base(workspace["table"]),
                out.dim(group * self.columns + first),
                out.dim(columns),
            ),
            *(out.base(workspace[name]) for name in ("staged", "sums") if name in workspace),
        )


def _label(tile: ProductTile) -> str:
    return f"{tile.rows}x{tile.columns}"


@dataclass(frozen=True)
class IntegerMatMul(IntegerKernel):
    problem: MatMul
    form: ProductTile

    @property
    def name(self) -> str:
        return f"{self.problem.algorithm} {self.problem.source}"

    @property
    def tile(self) -> str:
        return _label(self.form)

    @property
    def _product(self) -> _Product:
        return _Product(self.form, *_matrix(self.problem).shape)

    @property
    def cycles(self) -> float:
        return self._product.instructions(typical(self.problem.rows))

    @property
    def weight_bytes(self) -> int:
        return self._product.group_bytes

    @property
    def operands(self) -> Sequence[Operand]:
        return [Operand(self.problem.left, self.problem.order, self.problem.order[:-1])]

    def _is_direct(self, epilogue: Epilogue) -> bool:
        rows = self.problem.order[:-1]
        return super()._is_direct(epilogue) and is_merged(epilogue.strides, self.problem.left, rows)

    def workspace(self, epilogue: Epilogue) -> Workspace:
        product = self._product
        found = product.workspace(_matrix(self.problem)) | self._table
        if self.form.rows > 1 and not self._is_direct(epilogue):
            found |= scratch("tile", self.form.rows * product.columns, self.scaling.dtype)
        if self.form.rows == 1 and product.padded_depth != product.depth:
            found |= scratch("row", product.padded_depth, INT8)  # with room for its last step
        return found

    def build(
        self, out: StepBuilder, views: Sequence[View], epilogue: Epilogue, workspace: Workspace
    ) -> None:
        problem, product, (view,) = self.problem, self._product, views
        axes, direct, tile = problem.order[:-1], self._is_direct(epilogue), workspace.get("tile")
        stride, pitch = (
            merged_stride(s, problem.left, axes) for s in (view.strides, epilogue.strides)
        )
        widest = product.columns
        if not direct and tile is None:  # a few results of one row fit on the stack
            widest = min(widest, self.form.pitch)
            tile = Buffer("tile", self.scaling.dtype, (widest,), Space.SCRATCH)
            out.known[tile] = out.array(storage_type(tile.dtype), "tile", widest)
        with self._rows(out, at_once=direct and "row" not in workspace) as (top, rows):
            source, dtype = out.pointer(view.buffer, view.offset + top * stride), problem.source
            if row := workspace.get("row"):
                out.call(
                    out.library.function(copy, dtype), out.base(row), source, out.dim(product.depth)
                )
                source, dtype = out.base(row), INT8
            with out.pieces(product.columns, widest) as (first, columns):

                def place(row: Dim, column: Dim) -> Index:
                    along = unflatten_index(top + row, [problem.left[axis] for axis in axes])
                    ordered = (*along, first + column)
                    return tuple(ordered[problem.order.index(k)] for k in range(len(ordered)))

                with self._target(out, epilogue, tile, (rows, columns), place, pitch) as target:
                    operands = (*target, source, out.dim(stride), out.dim(rows))
                    product.call(out, workspace, self.scaling, dtype, operands, 0, first, columns)

    @contextmanager
    def _rows(self, out: StepBuilder, at_once: bool) -> Iterator[tuple[Dim, Dim]]:
        """The first and the number of the rows of each unit of work, or of them all at once."""
        rows, height = self.problem.rows, self.form.rows
        tiles = symbolic.ceil_div(rows, height)
        if at_once and out.threads == 1:
            out.work = Work(1, self.cycles)
            yield 0, rows
            return
        with out.units([tiles], self.cycles / typical(tiles)) as (unit,):
            rest = symbolic.clamp(rows - unit * height, 1, height)
            yield unit * height, height if rows % height == 0 else out.let(rest, "rows")


@dataclass(frozen=True)
class _Windowed(IntegerKernel):
    """Takes each line of the result in runs of pixels, whose input it gathers into a band."""

    problem: Conv2d

    @property
    @abstractmethod
    def _shape(self) -> tuple[int, int, int]:
        """How many groups are taken in turn, and the channels that each reads and gives."""

    @property
    @abstractmethod
    def _grain(self) -> tuple[int, int]:
        """The pixels of a tile, and how many bytes it may read beyond its window."""

    @abstractmethod
    def _workspace(self) -> dict[str, Buffer]: ...

    @abstractmethod
    def _call(
        self, out: StepBuilder, workspace: Workspace, operands: Sequence[Expression], group: Dim
    ) -> None: ...

    @property
    def _band(self) -> Band:
        return Band(self.problem, self._shape[1])

    @property
    def operands(self) -> Sequence[Operand]:
        conv = self.problem
        any_order = conv.groups * conv.channels < FEW_CHANNELS
        return [Operand(conv.input_shape, None if any_order else conv.order)]

    def _run(self, epilogue: Epilogue) -> int:
        """The pixels of a run, such that a line falls into nearly equal ones."""
        band, grain, width = self._band, self._grain[0], typical(self.problem.x.count)
        results = 0 if self._is_direct(epilogue) else self._shape[2] * self.scaling.dtype.itemsize
        own = sum(b.nominal_bytes for b in self._workspace().values() if b.space is Space.SCRATCH)
        # Beside a small map's windows, which are a few lines each, a band would count for much.
        line = typical(self.problem.x.size) * self._shape[1]
        budget = min(_SCRATCH_BYTES - own, max(4 * line, _SCRATCH_BYTES // 2))
        room = (budget - band.size(0)) // (band.pixel_step + results)
        most = max(room // grain * grain, round_up(_SHORTEST_RUN, grain))
        if not isinstance(self.problem.x.count, int):
            return most
        return min(round_up(-(-width // -(-width // most)), grain), width)

    def workspace(self, epilogue: Epilogue) -> Workspace:
        run = self._run(epilogue)
        found = self._workspace() | self._table
        found |= scratch("band", self._band.size(run) + self._grain[1], INT8)
        if not self._is_direct(epilogue):
            found |= scratch("tile", run * self._shape[2], self.scaling.dtype)
        return found

    def build(
        self, out: StepBuilder, views: Sequence[View], epilogue: Epilogue, workspace: Workspace
    ) -> None:
        conv, band, (groups, channels, filters) = self.problem, self._band, self._shape
        lines, run, tile = (conv.batch, conv.y.count), self._run(epilogue), workspace.get("tile")
        with (
            out.units(lines, self.cycles / typical(*lines)) as (image, line),
            out.count(groups, "group") as group,
            out.loop(start := symbolic.Symbol("pixel", 0, conv.x.count - 1), 0, conv.x.count, run),
        ):
            # Written so that lines of one run and of several have the same code.
            most, rest = out.dim(run), out.dim(conv.x.count - start.expr)
            pixels = out.bounded((rest < most).choose(rest, most), "pixels", 1, max(run, 2), run)
            gathered = out.base(workspace["band"])
            band.gather(
                out, gathered, views[0], (image, group * channels, line, start.expr), pixels
            )

            def place(pixel: Dim, channel: Dim) -> Index:
                return conv.index(image, group * filters + channel, line, start.expr + pixel)

            pitch = epilogue.strides[-1]
            with self._target(out, epilogue, tile, (pixels, filters), place, pitch) as target:
                operands = (*target, gathered, out.dim(band.pixel_step), out.dim(pixels))
                self._call(out, workspace, operands, group)


@dataclass(frozen=True)
class IntegerConvolution(_Windowed):
    """A matrix product whose rows are the windows in a band."""

    form: ProductTile

    @property
    def name(self) -> str:
        return f"im2col {self.problem.source}"

    @property
    def tile(self) -> str:
        return _label(self.form)

    @property
    def _product(self) -> _Product:
        conv = self.problem
        return _Product(self.form, conv.taps * conv.channels, conv.filters, conv.groups)

    @property
    def cycles(self) -> float:
        conv = self.problem
        return typical(conv.batch, conv.y.count) * self._product.instructions(typical(conv.x.count))

    @property
    def weight_bytes(self) -> int:
        return self.problem.groups * self._product.group_bytes

    @property
    def _shape(self) -> tuple[int, int, int]:
        return self.problem.groups, self.problem.channels, self.problem.filters

    @property
    def _grain(self) -> tuple[int, int]:
        return self.form.rows, self._product.padded_depth - self._product.depth

    def _workspace(self) -> dict[str, Buffer]:
        return self._product.workspace(_matrix(self.problem))

    def _call(
        self, out: StepBuilder, workspace: Workspace, operands: Sequence[Expression], group: Dim
    ) -> None:
        product = self._product
        product.call(out, workspace, self.scaling, INT8, operands, group, 0, product.columns)


@dataclass(frozen=True)
class IntegerDepthwise(_Windowed):
    form: DepthwiseTile

    @property
    def name(self) -> str:
        return "depthwise"

    @property
    def tile(self) -> str:
        return f"1x{self.form.lanes}"

    @property
    def _channels(self) -> int:
        return round_up(self.problem.groups, self.form.lanes)

    @property
    def cycles(self) -> float:
        conv = self.problem
        return typical(conv.pixels) * self._channels * conv.taps * self.form.instructions

    @property
    def weight_bytes(self) -> int:
        return self._channels * self.problem.taps * self.form.weight_bytes

    @property
    def _shape(self) -> tuple[int, int, int]:
        return 1, self.problem.groups, self.problem.groups

    @property
    def _grain(self) -> tuple[int, int]:
        return 1, self._channels - self.problem.groups

    def _workspace(self) -> dict[str, Buffer]:
        dtype, count = np.dtype(f"i{self.form.weight_bytes}"), self._channels * self.problem.taps
        return _weights(
            "weights", dtype, count, lambda: depthwise.pack(self.form, _matrix(self.problem))
        )

    def _call(
        self, out: StepBuilder, workspace: Workspace, operands: Sequence[Expression], group: Dim
    ) -> None:
        function = out.library.function(
            depthwise.depthwise, self.form, self.problem.taps, self.scaling
        )
        pointers = (out.base(workspace[name]) for name in ("weights", "table"))
        out.call(function, *operands, out.dim(self.problem.groups), *pointers)


def _tiles(problem: MatMul | Conv2d, unit: IntegerUnit, groups: int = 1) -> list[ProductTile]:
    matrix = _matrix(problem)
    if matrix.min() < -128 or matrix.max() > 127 or 256 * np.abs(matrix).sum(0).max() >= 2**31:
        return []
    parts = np.split(matrix, groups, 1)
    return [tile for tile in unit.products if all(map(Layout.of(tile).takes, parts))]


def for_matmul(problem: MatMul, unit: IntegerUnit) -> list[Kernel]:
    scaling = _exact(problem)
    return [IntegerMatMul(problem, scaling, tile) for tile in _tiles(problem, unit)]


def for_convolution(conv: Conv2d, unit: IntegerUnit) -> list[Kernel]:
    scaling = _exact(conv)
    if conv.filters == conv.channels == 1:
        largest = int(np.abs(conv.weights).max())
        fitting = (tile for tile in unit.depthwise if largest < 2 ** (8 * tile.weight_bytes - 1))
        return [IntegerDepthwise(conv, scaling, tile) for tile in fitting]
    return [IntegerConvolution(conv, scaling, tile) for tile in _tiles(conv, unit, conv.groups)]
