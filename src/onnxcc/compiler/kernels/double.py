"""The micro-kernel for float64, whose vectors hold half as many columns."""

from dataclasses import dataclass

from onnxcc.base.dtypes import FLOAT64, DType
from onnxcc.compiler.kernels.microkernel_spec import MicroKernelSpec
from onnxcc.targets import Multiply

DOUBLE = Multiply("float64", "float64", "$vmultiply_float64({0}, {1}, {2})")


@dataclass(frozen=True)
class DoubleSpec(MicroKernelSpec):
    @property
    def sums(self) -> DType:
        return FLOAT64

    @property
    def lanes(self) -> int:
        return self.target.lanes // 2

    @property
    def group(self) -> int:
        return 1
