"""Matrix products, and the convolutions that are one: those with a kernel of a single element."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxcc import symbolic
from onnxcc.dtypes import Array
from onnxcc.emit import Function, View
from onnxcc.kernels.gemm import Panels
from onnxcc.kernels.interface import Operand, Output, merged_stride, typical, weights_buffer
from onnxcc.kernels.rows import Multiplier, Rows, block_rows
from onnxcc.loops import Index, Scalar, Tensor, unflatten_index, where
from onnxcc.symbolic import Dim
from onnxcc.target import Target


class _Product:
    """Rows of `left`, which is laid out in `order`, by panels. Its first `batched` axes have their own."""

    def __init__(
        self, target: Target, result: Tensor, left: Tensor, order: tuple[int, ...], batched: int
    ) -> None:
        self._target, self._left, self._batched = target, left, batched
        self.order = order
        self._merged = order[batched:-1]
        self._rows = symbolic.product(left.shape[axis] for axis in self._merged)
        self._depth, columns = left.shape[order[-1]], result.shape[order[-1]]
        self._panels = Panels.best(target, columns, typical(self._rows))
        self.operands = [Operand(left, order, self._merged)]
        self.flops = 2 * result.size * self._depth

    def _loops(
        self,
        out: Function,
        left: View,
        output: Output,
        weights: Callable[[Index, Dim], tuple[str, str]],
    ) -> None:
        panels, shape = self._panels, [self._left.shape[axis] for axis in self.order]
        most = block_rows(self._target, panels, self._rows, self._depth)
        stride = merged_stride(left, self._left.shape, self._merged)
        extents = (*shape[: self._batched], symbolic.ceil_div(self._rows, most), panels.count)
        cycles = (
            panels.cycles(min(most, typical(self._rows)))
            * typical(self._depth)
            / typical(panels.count)
        )
        multiplier = Multiplier(out, panels, output, most)
        with out.units(extents, cycles, grain=panels.count) as (*batch, block, position):
            first = out.let(block * most, "row")
            count = out.let(symbolic.clamp(self._rows - first, 1, most), "rows")
            pointer = out.pointer(left.buffer, left.address(batch) + first * stride)
            rows = Rows(pointer, count, most, stride, self._depth)
            for panel in panels.select(out, position):

                def index(row: Dim, column: Dim, start: Dim = panel.start) -> Index:
                    place = (
                        *batch,
                        *unflatten_index(first + row, shape[self._batched : -1]),
                        start + column,
                    )
                    return tuple(place[self.order.index(axis)] for axis in range(len(place)))

                multiplier.multiply(rows, panel, *weights(tuple(batch), panel.start), index)


class PackedProduct(_Product):
    """By constant weights, given as [columns, depth], which are packed while compiling."""

    folds = True

    def __init__(
        self,
        name: str,
        target: Target,
        result: Tensor,
        left: Tensor,
        order: tuple[int, ...],
        weights: Callable[[], Array],
    ) -> None:
        super().__init__(target, result, left, order, 0)
        self.name, self._weights = name, weights

    def emit(self, out: Function, views: Sequence[View], output: Output) -> None:
        panels, depth = self._panels, typical(self._depth)
        packed = weights_buffer(
            panels.padded_columns * depth, lambda: panels.pack(output.scaled(self._weights())[None])
        )
        bias = panels.bias(output.bias, 1)
        self._loops(
            out,
            views[0],
            output,
            lambda _, start: (
                out.pointer(packed, start * depth),
                out.pointer(bias, start) if bias else "NULL",
            ),
        )


class RuntimeProduct(_Product):
    """By a tensor that is computed, and packed by a generic loop into which its own work fuses."""

    name = "matmul"
    folds = False

    def __init__(self, target: Target, result: Tensor, left: Tensor, right: Tensor) -> None:
        super().__init__(target, result, left, tuple(range(left.rank)), right.rank - 2)
        columns = right.shape[-1]
        # A tensor has no ragged edge, so the last panel is padded to the width of the others.
        self._panels = panels = Panels(target, columns, self._panels.vectors, uniform=True)

        def element(i: Index) -> Scalar:
            column = i[-3] * panels.width + i[-1]
            return where(column < columns, right[(*i[:-3], i[-2], column)], 0)

        packed = Tensor(
            (*right.shape[:-2], panels.count, right.shape[-2], panels.width), right.dtype, element
        )
        self.operands.append(
            Operand(packed, tuple(range(packed.rank)), (packed.rank - 2, packed.rank - 1))
        )

    def emit(self, out: Function, views: Sequence[View], output: Output) -> None:
        left, packed = views

        def panel(batch: Index, start: Dim) -> tuple[str, str]:
            return out.pointer(
                packed.buffer, packed.address((*batch, start // self._panels.width))
            ), "NULL"

        self._loops(out, left, output, panel)
