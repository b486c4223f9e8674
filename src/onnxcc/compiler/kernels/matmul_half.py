"""A product of two computed tensors in float16, as in attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from onnxcc.base.dtypes import FLOAT16, FLOAT32
from onnxcc.compiler.ir.buffers import View
from onnxcc.compiler.ir.loop_transforms import counters, loops_over
from onnxcc.compiler.ir.step_builder import StepBuilder
from onnxcc.compiler.kernels.gemm import Weights
from onnxcc.compiler.kernels.half import COLUMN_SUM
from onnxcc.compiler.kernels.kernel import Operand, Workspace
from onnxcc.compiler.kernels.matmul import RuntimeMatMul
from onnxcc.compiler.kernels.problems import Footprint, typical
from onnxcc.loops import Index, Scalar, Shape, Tensor, fold, where
from onnxcc.symbolic import Dim

_SCALING = 1.2  # cycles for each element of the right operand
_SMALLEST = 2.0**-120  # a scale, whose inverse is finite


@dataclass(frozen=True)
class HalfRuntimeMatMul(RuntimeMatMul):
    """Its third operand has what each column was divided by, so that no sum overflows."""

    @cached_property
    def cost(self) -> float:
        return self.cycles + _SCALING * typical(*self._packed_shape)

    @property
    def _scales_shape(self) -> Shape:
        return (*self._packed_shape[:-3], self.panels.count * self.panels.width)

    @property
    def operands(self) -> Sequence[Operand]:
        shape = self._scales_shape
        return [*super().operands, Operand(shape, tuple(range(len(shape))))]

    def inputs(self, first: Tensor, second: Tensor) -> list[Tensor]:
        def scale(i: Index) -> Scalar:
            total = fold("add", [self.problem.depth], lambda k: abs(second[(*i[:-1], *k, i[-1])]))
            return where(i[-1] < self.panels.columns, total * (1 / COLUMN_SUM) + _SMALLEST, 1)

        scales = Tensor(self._scales_shape, FLOAT32, scale)
        inverses = scales.map(lambda x: 1 / x)
        inverses.must_store = True  # or each element would cost a division

        def element(i: Index) -> Scalar:
            return self._element(second, i) * inverses[(*i[:-3], self._column(i))]

        return [first, Tensor(self._packed_shape, FLOAT16, element), scales]

    def footprints(self, index: Index) -> list[Footprint]:
        along = counters(columns := self._scales_shape[-1:])
        scales = Footprint((*index[: self.problem.batched], *along), loops_over(along, columns))
        return [*super().footprints(index), scales]

    def _weights(
        self,
        out: StepBuilder,
        views: Sequence[View],
        workspace: Workspace,
        batch: Index,
        column: Dim,
    ) -> Weights:
        scales = out.pointer(views[2].buffer, views[2].address((*batch, column)))
        return super()._weights(out, views, workspace, batch, column)._replace(bias=scales)
