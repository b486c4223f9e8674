"""Matrix products, and the convolutions that are one: those with a kernel of a single element."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxcc import symbolic
from onnxcc.base.dtypes import Array
from onnxcc.emit import Function, View
from onnxcc.kernels.arithmetic import Arithmetic
from onnxcc.kernels.interface import Operand, Output, is_merged, labelled, merged_stride, typical
from onnxcc.kernels.multiplier import Multiplier, block_rows
from onnxcc.kernels.panels import Panels, Weights
from onnxcc.kernels.rows import Rows
from onnxcc.kernels.sharing import blocks
from onnxcc.loops import Index, Scalar, Tensor, unflatten_index, where
from onnxcc.symbolic import Dim
from onnxcc.target import Target

_LONG = 4  # vectors of rows, from which it pays to store them side by side
_FETCHED = 24  # bytes of weights in a cycle, which is what a product of few rows waits for
_ROWS = 24  # for which the panels of a computed matrix are chosen


class _Product:
    """Rows of `left`, laid out in `order`, by panels. Its first `batched` axes have their own."""

    def __init__(
        self,
        arithmetic: Arithmetic,
        result: Tensor,
        left: Tensor,
        order: tuple[int, ...],
        batched: int,
    ) -> None:
        self._left, self._batched, self.order = left, batched, order
        self._depth, columns = left.shape[order[-1]], result.shape[order[-1]]
        rows, depth = typical(*(left.shape[a] for a in order[batched:-1])), typical(self._depth)
        self._panels = Panels.best(arithmetic, columns, rows, depth)
        self.operands = [Operand(left, order, order[batched:-1])]
        self.flops = 2 * result.size * self._depth
        self.cycles = self._panels.cycles(rows, depth) + rows * arithmetic.stage_cycles(depth)

    def _adjacent(self, output: Output) -> tuple[int, ...]:
        """The last axes of the rows, if they and not the columns lie side by side in the output."""
        shape, lanes = self._left.shape, self._panels.lanes
        if output.strides[self.order[-1]] == 1 and self._panels.columns != 1:
            return ()
        for first in range(self._batched, len(shape) - 1):
            axes = self.order[first:-1]
            dense = merged_stride(output.strides, shape, axes) == 1
            if dense and is_merged(output.strides, shape, axes):
                return axes if typical(*(shape[a] for a in axes)) >= _LONG * lanes > _LONG else ()
        return ()

    def _loops(
        self,
        out: Function,
        left: View,
        output: Output,
        weights: Callable[[Index, Dim], tuple[str, str]],
        words: Dim,
        balance: str = "NULL",
    ) -> None:
        panels, shape = self._panels, [self._left.shape[axis] for axis in self.order]
        adjacent = self._adjacent(output)
        merged = adjacent or self.order[self._batched : -1]
        outer, inner = shape[: -1 - len(merged)], shape[-1 - len(merged) : -1]
        total = symbolic.product(inner)
        step = panels.lanes * bool(adjacent)
        most = block_rows(panels, total, self._depth, step)
        stride = merged_stride(left.strides, self._left.shape, merged)
        fetching = typical(words) * 4 * panels.padded_columns / _FETCHED
        cycles = max(self.cycles, fetching) * typical(*shape[: self._batched])

        def ordered(place: Index) -> Index:
            return tuple(place[self.order.index(axis)] for axis in range(len(place)))

        with blocks(out, outer, total, panels, most, cycles, step) as block:
            start = left.address(ordered((*block.outer, *[0] * (len(inner) + 1))))
            offset = start + block.first * stride
            rows = Rows(left.buffer, offset, block.count, most, stride, self._depth)
            multiplier = Multiplier(out, panels, output, rows, bool(adjacent))
            for panel in multiplier.panels(block, balance):

                def index(row: Dim, column: Dim, start: Dim = panel.start) -> Index:
                    pixel = unflatten_index(block.first + row, inner)
                    return ordered((*block.outer, *pixel, start + column))

                pointers = weights(block.outer[: self._batched], panel.start)
                multiplier.multiply(panel, *pointers, words, index)


class PackedProduct(_Product):
    """By constant weights, given as [depth, columns], which are packed while compiling."""

    folds = True

    def __init__(
        self,
        name: str,
        arithmetic: Arithmetic,
        result: Tensor,
        left: Tensor,
        order: tuple[int, ...],
        weights: Array,
    ) -> None:
        super().__init__(arithmetic, result, left, order, 0)
        self.name, self._weights = labelled(name, arithmetic.name), weights

    def emit(self, out: Function, views: Sequence[View], output: Output) -> None:
        depths = [typical(self._depth)]
        weights = Weights(self._panels, output, 1, depths, lambda: self._weights[None])

        def panel(_: Index, start: Dim) -> tuple[str, str]:
            return weights.panel(out, 0, start), weights.bias(out, 0, start)

        self._loops(out, views[0], output, panel, weights.words, weights.balance(out, 0))


class RuntimeProduct(_Product):
    """By a tensor that is computed, and packed by a generic loop into which its own work fuses."""

    name = "matmul"
    folds = False

    def __init__(self, target: Target, result: Tensor, left: Tensor, right: Tensor) -> None:
        arithmetic, columns = Arithmetic(target), right.shape[-1]
        super().__init__(arithmetic, result, left, tuple(range(left.rank)), right.rank - 2)
        # A tensor has no ragged edge, so the last panel is padded to the width of the others.
        # Their width does not hang on the rows, so a band of those can use the same ones.
        panels = Panels.best(arithmetic, columns, _ROWS, typical(self._depth), uniform=True)
        self._panels = panels

        def element(i: Index) -> Scalar:
            column = i[-3] * panels.width + i[-1]
            return where(column < columns, right[(*i[:-3], i[-2], column)], 0)

        shape = (*right.shape[:-2], panels.count, right.shape[-2], panels.width)
        packed, axes = Tensor(shape, right.dtype, element), tuple(range(len(shape)))
        self.operands.append(Operand(packed, axes, axes[-2:]))

    def emit(self, out: Function, views: Sequence[View], output: Output) -> None:
        left, packed = views

        def panel(batch: Index, start: Dim) -> tuple[str, str]:
            place = packed.address((*batch, start // self._panels.width))
            return out.pointer(packed.buffer, place), "NULL"

        self._loops(out, left, output, panel, self._depth)
