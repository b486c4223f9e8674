"""Matrix products, and the convolutions that are one: pointwise, with a kernel of one element."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from onnxcc import symbolic
from onnxcc.base.dtypes import INT32
from onnxcc.compiler.ir.buffers import View
from onnxcc.compiler.ir.loop_transforms import counters, loops_over
from onnxcc.compiler.ir.step_builder import StepBuilder
from onnxcc.compiler.kernels.addressing import Rows
from onnxcc.compiler.kernels.gemm import Gemm, Weights, block_rows
from onnxcc.compiler.kernels.kernel import (
    Epilogue,
    Kernel,
    Operand,
    Workspace,
    is_merged,
    merged_stride,
)
from onnxcc.compiler.kernels.packing import PackedWeights, Panels
from onnxcc.compiler.kernels.partitioning import blocks
from onnxcc.compiler.kernels.problems import Footprint, MatMul, Ranges, typical
from onnxcc.loops import Index, Scalar, Shape, Tensor, unflatten_index, where
from onnxcc.symbolic import Dim

_LONG = 4  # vectors of rows, from which it pays to store them side by side


@dataclass(frozen=True)
class PackedMatMul(Kernel):
    """By constant weights, which are packed while compiling."""

    problem: MatMul
    panels: Panels

    @property
    def name(self) -> str:
        return self.panels.spec.labelled(self.problem.algorithm)

    @property
    def requantizes(self) -> bool:
        return self.panels.spec.sums == INT32

    @property
    def tile(self) -> str:
        return self.panels.tile

    @cached_property
    def cycles(self) -> float:
        rows, depth = typical(self.problem.rows), typical(self.problem.depth)
        each = self.panels.cycles(rows, depth) + rows * self.panels.spec.stage_cycles(depth)
        return each * typical(*self.problem.left[: self.problem.batched])

    @property
    def weight_bytes(self) -> int:
        return 4 * self._packed.group_words

    @property
    def operands(self) -> Sequence[Operand]:
        order = self.problem.order
        return [Operand(self.problem.left, order, order[self.problem.batched : -1])]

    @cached_property
    def _packed(self) -> PackedWeights:
        return PackedWeights(self.panels, 1, (typical(self.problem.depth),))

    def _gemm(self, epilogue: Epilogue) -> tuple[Gemm, tuple[int, ...]]:
        """The driver, and the axes that form its rows."""
        problem, strides, lanes = self.problem, epilogue.strides, self.panels.lanes
        adjacent = self._adjacent(strides) if epilogue.dtype.itemsize == 4 else ()
        axes = adjacent or problem.order[problem.batched : -1]
        rows = symbolic.product(problem.left[axis] for axis in axes)
        most = block_rows(self.panels, rows, problem.depth, lanes if adjacent else 0)
        plain = strides[problem.order[-1]] == 1 and is_merged(strides, problem.left, axes)
        stride = merged_stride(strides, problem.left, axes) if plain else None
        return Gemm(self.panels, epilogue, most, problem.depth, stride, None, bool(adjacent)), axes

    def _adjacent(self, strides: Sequence[Dim]) -> tuple[int, ...]:
        """The last axes of the rows, if they and not the columns lie side by side in the output."""
        shape, order, lanes = self.problem.left, self.problem.order, self.panels.lanes
        if strides[order[-1]] == 1 and self.panels.columns != 1:
            return ()
        for first in range(self.problem.batched, len(shape) - 1):
            axes = order[first:-1]
            if merged_stride(strides, shape, axes) == 1 and is_merged(strides, shape, axes):
                return axes if typical(*(shape[a] for a in axes)) >= _LONG * lanes > _LONG else ()
        return ()

    def workspace(self, epilogue: Epilogue) -> Workspace:
        found, weights = self._gemm(epilogue)[0].workspace(), self.problem.weights
        if weights is not None:
            found |= self._packed.buffers(weights[None], epilogue, self.problem.zero)
        return found

    def _weights(
        self,
        out: StepBuilder,
        views: Sequence[View],
        workspace: Workspace,
        batch: Index,
        column: Dim,
    ) -> Weights:
        bias = self._packed.bias(out, workspace, 0, column)
        return Weights(
            workspace["weights"], self._packed.address(0, column), self._packed.words, bias
        )

    def build(
        self, out: StepBuilder, views: Sequence[View], epilogue: Epilogue, workspace: Workspace
    ) -> None:
        problem, left, (gemm, axes) = self.problem, views[0], self._gemm(epilogue)
        shape = [problem.left[axis] for axis in problem.order]
        outer, inner = shape[: -1 - len(axes)], shape[-1 - len(axes) : -1]
        stride = merged_stride(left.strides, problem.left, axes)
        # A product of few rows waits for its weights.
        fetching = self.weight_bytes / out.target.core.peak_bandwidth
        cycles = max(self.cycles, fetching * typical(*shape[: problem.batched]))
        step = self.panels.lanes if gemm.transposed else 0
        with blocks(
            out, outer, symbolic.product(inner), self.panels, gemm.most, cycles, step
        ) as block:

            def ordered(*place: Dim) -> Index:
                return tuple(
                    (*block.outer, *place)[problem.order.index(k)] for k in range(len(shape))
                )

            def index(row: Dim, column: Dim) -> Index:
                return ordered(*unflatten_index(block.first + row, inner), column)

            def weights(column: Dim) -> Weights:
                return self._weights(out, views, workspace, block.outer[: problem.batched], column)

            offset = left.address(ordered(*[0] * (len(inner) + 1))) + block.first * stride
            rows = Rows(left.buffer, offset, block.rows, stride, problem.depth)
            gemm.build(
                out, workspace, block, rows, weights, index, self._packed.balance(out, workspace, 0)
            )


@dataclass(frozen=True)
class RuntimeMatMul(PackedMatMul):
    """By a tensor that is computed, and packed by a loop nest into which its own work fuses.

    A tensor has no ragged edge, so the last panel is padded to the width of the others.
    """

    folds = False

    @property
    def _packed_shape(self) -> Shape:
        batch = self.problem.left[: self.problem.batched]
        return (*batch, self.panels.count, self.problem.depth, self.panels.width)

    @property
    def operands(self) -> Sequence[Operand]:
        axes = tuple(range(len(self._packed_shape)))
        return [*super().operands, Operand(self._packed_shape, axes, axes[-2:])]

    def _column(self, packed: Index) -> Dim:
        """Of the right operand, at a place in its packed form."""
        return packed[-3] * self.panels.width + packed[-1]

    def _element(self, second: Tensor, packed: Index) -> Scalar:
        column = self._column(packed)
        return where(column < self.panels.columns, second[(*packed[:-3], packed[-2], column)], 0)

    def inputs(self, first: Tensor, second: Tensor) -> list[Tensor]:
        return [first, Tensor(self._packed_shape, second.dtype, lambda i: self._element(second, i))]

    def narrowed(self, ranges: Ranges) -> tuple[Self, list[Ranges]]:
        kernel, read = super().narrowed(ranges)
        matrices = {k: each for k, each in ranges.items() if k < self.problem.batched}
        return kernel, [*read, *[matrices] * (len(self.operands) - 1)]

    def footprints(self, index: Index) -> list[Footprint]:
        along = counters(matrix := self._packed_shape[-3:])
        whole = Footprint((*index[: self.problem.batched], *along), loops_over(along, matrix))
        return [*super().footprints(index), whole]

    def _weights(
        self,
        out: StepBuilder,
        views: Sequence[View],
        workspace: Workspace,
        batch: Index,
        column: Dim,
    ) -> Weights:
        address = views[1].address((*batch, column // self.panels.width))
        return Weights(views[1].buffer, address, self.problem.depth)
