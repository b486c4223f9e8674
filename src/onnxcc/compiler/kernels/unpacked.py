"""Products that read a computed right operand where it lies, as attention reads a key-value cache.

Packing it would cost as much as multiplying it by one query.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from onnxcc import symbolic
from onnxcc.base.dtypes import FLOAT32, DType
from onnxcc.compiler.ir.buffers import View
from onnxcc.compiler.ir.builder import Builder, Library
from onnxcc.compiler.ir.loop_transforms import bindings, counters, loops_over
from onnxcc.compiler.ir.step_builder import StepBuilder
from onnxcc.compiler.ir.syntax import Expression, Function, Variable, call, pointer_type
from onnxcc.compiler.ir.vector_forms import HALVES
from onnxcc.compiler.kernels.addressing import Rows
from onnxcc.compiler.kernels.encodings import Steps
from onnxcc.compiler.kernels.kernel import Epilogue, Operand, Workspace, scratch
from onnxcc.compiler.kernels.microkernel_spec import MicroKernelSpec
from onnxcc.compiler.kernels.packing import Panels
from onnxcc.compiler.kernels.problems import Footprint, MatMul, Range, Ranges, typical
from onnxcc.compiler.kernels.tiled import Operands, Piece, TiledMatMul, sum_floats
from onnxcc.loops import Index, Scalar, Shape, Tensor
from onnxcc.loops.rewrite import Rewriter
from onnxcc.loops.structures import Appended, Concatenation
from onnxcc.symbolic import Apply, Dim, Expr

_FEW = 4  # rows, up to which keys are not transposed
_LONGEST = 16  # rearrangements in a row that are looked through


def _element(tensor: Tensor, index: Index) -> Scalar:
    """An element as a load, from the tensor that this one only rearranges or widens."""
    value = tensor[index]
    for _ in range(_LONGEST):
        if value.op != "load" or value.detail.body is None or value.detail.structure:
            break
        inner = value.detail.at(value.dims)
        if inner.op == "cast" and inner.dtype == FLOAT32 and inner.args[0].dtype in HALVES:
            inner = inner.args[0]
        if inner.op != "load" or inner.children:
            break
        value = inner
    return value


def _is_cache(tensor: Tensor) -> bool:
    form = tensor.structure
    past = form.parts[0] if isinstance(form, Concatenation) else tensor
    return isinstance(form, Appended) or (past.is_input and past is not tensor)


@dataclass(frozen=True)
class UnpackedMatMul(TiledMatMul):
    """With `transposed`, the operand has its depth side by side, as keys do, and else its columns.

    Along the last batch axis, `sharers` products in a row have the same right operand.
    """

    dtype: DType
    transposed: bool
    sharers: int

    @classmethod
    def of(cls, problem: MatMul, right: Tensor, spec: MicroKernelSpec) -> Self | None:
        """For a cache or a single row, if whole vectors can be read."""
        index, lanes = counters(right.shape), spec.lanes
        element = _element(right, index)
        if lanes == 1 or element.op != "load" or not element.dims or element.detail.is_constant:
            return None
        if problem.columns == 1 or (problem.rows != 1 and not _is_cache(element.detail)):
            return None
        last, head = symbolic.leaves(element.dims[-1]), index[-3] if problem.batched else 0
        transposed = not last.isdisjoint(symbolic.leaves(index[-2]))
        length = problem.depth if transposed else problem.columns
        if not isinstance(length, int) or length % lanes:
            return None
        vectors = next(n for n in spec.widths if transposed or length % (n * lanes) == 0)
        panels = Panels(spec, problem.columns, vectors, uniform=True)
        atoms = (dim.atom for dim in element.dims if isinstance(dim, Expr))
        shares = (a.args for a in atoms if isinstance(a, Apply) and a.op == "div")
        sharers = next((n for i, n in shares if i == head and isinstance(n, int)), 1)
        # The head must matter through that quotient alone.
        first = Rewriter(bindings((head,), (head // sharers * sharers,)))(element)
        return cls(problem, panels, element.dtype, transposed, sharers if first is element else 1)

    @property
    def name(self) -> str:
        return "matmul in place"

    @property
    def weight_bytes(self) -> int:
        return typical(self.problem.depth, self.problem.columns) * self.dtype.itemsize

    def _shared(self, batch: Index, divide: Callable[[Dim], Dim]) -> Index:
        return (*batch[:-1], *map(divide, batch[-1:]))

    def _batch(self, place: Index) -> Index:
        """The right operand's matrix for a place in the result."""
        return self._shared(place[: self.problem.batched], lambda head: head // self.sharers)

    @property
    def _shape(self) -> Shape:
        heads = self.problem.left[: self.problem.batched]
        batch = self._shared(heads, lambda count: symbolic.ceil_div(count, self.sharers))
        return (*batch, self.problem.depth, self.problem.columns)

    @property
    def operands(self) -> Sequence[Operand]:
        *batch, depth, columns = range(self.problem.batched + 2)
        order = (*batch, columns, depth) if self.transposed else (*batch, depth, columns)
        return [*super().operands, Operand(self._shape, order)]

    def inputs(self, first: Tensor, second: Tensor) -> list[Tensor]:
        def element(i: Index) -> Scalar:
            return _element(second, (*self._shared(i[:-2], lambda n: n * self.sharers), *i[-2:]))

        return [first, Tensor(self._shape, self.dtype, element)]

    @property
    def divisible_axes(self) -> Sequence[int]:
        """Heads that share can be taken one at a time, as attention does, but not by any range."""
        shared = self.problem.batched - 1 if self.sharers > 1 else None
        return [axis for axis in super().divisible_axes if axis != shared]

    def narrowed(self, ranges: Ranges) -> tuple[Self, list[Ranges]]:
        kernel, read = super().narrowed(ranges)
        batch = {axis: each for axis, each in ranges.items() if axis < self.problem.batched}
        if self.sharers > 1 and (heads := batch.get(self.problem.batched - 1)):
            assert heads.length == 1
            batch[self.problem.batched - 1] = Range(heads.start // self.sharers, 1)
        return kernel, [*read, batch]

    def footprints(self, index: Index) -> list[Footprint]:
        along = counters(matrix := self._shape[-2:])
        whole = Footprint((*self._batch(index), *along), loops_over(along, matrix))
        return [*super().footprints(index), whole]

    @property
    def _transposes(self) -> bool:
        return self.transposed and self._most > _FEW

    def workspace(self, epilogue: Epilogue) -> Workspace:
        size = typical(self.problem.depth) * self.panels.width
        return {
            **super().workspace(epilogue),
            **(scratch("keys", size) if self._transposes else {}),
        }

    def _multiplier(
        self,
        out: StepBuilder,
        views: Sequence[View],
        workspace: Workspace,
        rows: Rows,
        place: Index,
    ) -> Callable[[Piece], None]:
        right, width, library = views[1], self.panels.width, out.library
        start = out.pointer(right.buffer, right.address((*self._batch(place), 0, place[-1])))
        stride = right.strides[-1 if self.transposed else -2]
        lines = start, out.dim(stride), out.dim(self.problem.columns - place[-1])
        many, make = out.dim(rows.count) > _FEW, _dots if self.transposed else _strided

        def direct(piece: Piece) -> None:
            tall = () if self.transposed else (min(self.panels.rows, self._most),)
            function = library.function(make, self.dtype, width, *tall)
            out.call(function, *Operands.given(out, rows, piece), *lines)

        if not self._transposes:
            return direct
        keys = out.base(workspace["keys"])
        with out.when(many):
            function = library.function(_transpose, self.dtype, width)
            out.call(function, out.dim(rows.depth), keys, *lines)

        def either(piece: Piece) -> None:
            with out.when(many):
                self._by_float_panel(out, rows, piece, keys, keys.cast("uintptr_t"), 0)
            with out.otherwise():
                direct(piece)

        return either


class _Lines(NamedTuple):
    """The parameters for the right operand: its lines, and how many columns are left in it."""

    dtype: DType
    start: Variable
    stride: Variable
    columns: Variable

    @staticmethod
    def declare(out: Builder, dtype: DType) -> _Lines:
        start = out.parameter(pointer_type(dtype), "right")
        return _Lines(dtype, start, *out.indices("stride", "columns"))

    def load(self, place: Expression) -> Expression:
        return call("vload" if self.dtype == FLOAT32 else f"vload_{self.dtype}", place)

    def groups(self, out: Builder, width: int) -> Iterator[tuple[Expression, list[Variable]]]:
        """Yield for each vector's worth of keys. Those past the last are the last again."""
        with out.range("column", 0, width, out.target.lanes) as column:
            places = (call("min64", column + n, self.columns - 1) for n in range(out.target.lanes))
            yield (
                column,
                [
                    out.declare(self.start.kind, "key", self.start + at * self.stride)
                    for at in places
                ],
            )


def _strided(library: Library, dtype: DType, width: int, tallest: int) -> Function:
    out = Builder(library)
    given, lines = Operands.declare(out), _Lines.declare(out, dtype)

    def steps() -> Steps:
        with out.range("k", 0, given.depth) as k:
            line = out.declare(lines.start.kind, "line", lines.start + k * lines.stride)
            places = range(0, width, out.target.lanes)
            yield k, [out.declare("vf", "w", lines.load(line + at)) for at in places]

    for rows, corner in given.tiles(out, tallest, width):
        sum_floats(out, rows, steps(), width, corner)
    return out.function(f"gemm_strided_{tallest}x{width}", crowded=True)


def _alternate(out: Builder, vectors: Sequence[Expression], first: int) -> list[Expression]:
    """Every other lane of each pair of vectors."""
    picks = range(first, 2 * out.target.lanes, 2)
    pairs = zip(vectors[::2], vectors[1::2])
    return [out.declare("vf", "x", call("SHUFFLE", *pair, *picks)) for pair in pairs]


def _dots(library: Library, dtype: DType, width: int) -> Function:
    """Each key's sum takes a vector, and those are then added up into one lane each."""
    out = Builder(library)
    given, lines = Operands.declare(out), _Lines.declare(out, dtype)
    for column, keys in lines.groups(out, width):
        with out.range("row", 0, given.rows) as row:
            sums: list[Expression] = [out.declare("vf", "sum", call("vsplat", 0)) for _ in keys]
            with out.range("k", 0, given.depth, out.target.lanes) as k:
                query = out.declare("vf", "x", call("vload", given.left + row * given.stride + k))
                for total, key in zip(sums, keys):
                    out.add(total, query * lines.load(key + k))
            while len(sums) > 1:
                sums = [a + b for a, b in zip(_alternate(out, sums, 0), _alternate(out, sums, 1))]
            out.call("vstore", given.results + row * width + column, sums[0])
    return out.function(f"dots_{width}")


def _transpose(library: Library, dtype: DType, width: int) -> Function:
    """Makes a panel. Parting the even lanes from the odd ones, log2(lanes) times, transposes."""
    out, lanes = Builder(library), library.target.lanes
    (depth,), panel = out.indices("depth"), out.parameter("float *", "panel")
    lines = _Lines.declare(out, dtype)
    for column, keys in lines.groups(out, width):
        with out.range("k", 0, depth, lanes) as k:
            square: list[Expression] = [out.declare("vf", "x", lines.load(p + k)) for p in keys]
            for _ in range(lanes.bit_length() - 1):
                square = _alternate(out, square, 0) + _alternate(out, square, 1)
            for n, vector in enumerate(square):
                out.call("vstore", panel + (k + n) * width + column, vector)
    return out.function("transpose_keys")
