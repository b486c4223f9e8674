"""Depthwise convolution of a map that is stored in float16."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxcc.base.dtypes import FLOAT16, FLOAT32, Array, DType
from onnxcc.compiler.ir.builder import Builder, Library
from onnxcc.compiler.ir.syntax import Expression, Function, call
from onnxcc.compiler.kernels.depthwise import Arithmetic, Depthwise, Run, parameters, sweep
from onnxcc.compiler.kernels.half import Limits, clamped
from onnxcc.compiler.kernels.kernel import Epilogue, padded
from onnxcc.compiler.kernels.microkernel import RegisterEpilogue, store_function


@dataclass(frozen=True)
class HalfDepthwise(Depthwise):
    """Nothing is scaled, so its sums must be known to fit."""

    limits: Limits | None = None  # to which results are clamped, if they stay in float16

    @property
    def name(self) -> str:
        return "depthwise float16"

    @property
    def _width(self) -> int:
        return 2 * self.target.lanes

    @property
    def _weight_step(self) -> int:
        return self._words * self.target.lanes

    @property
    def _pixel_cycles(self) -> float:
        return super()._pixel_cycles / 2

    def _sums(self, epilogue: Epilogue) -> DType:
        return epilogue.dtype

    def _pack(self, epilogue: Epilogue) -> Iterator[Array]:
        rows = padded(self.filters(epilogue.scale, epilogue.bias), 0, self._width)
        lines = rows.reshape(-1, self._width, self._words).transpose(0, 2, 1)
        yield np.ascontiguousarray(lines, FLOAT16).view(FLOAT32)

    def _function(self, library: Library, run: Run, epilogue: RegisterEpilogue) -> Function:
        return library.function(_depthwise, run, epilogue, self.limits)


def _depthwise(
    library: Library, run: Run, epilogue: RegisterEpilogue, limits: Limits | None
) -> Function:
    out, lanes = Builder(library), library.target.lanes

    def store(place: Expression, sums: Expression) -> None:
        if limits:
            out.call("vstore", place.cast("float *"), clamped(sums, limits))
            return
        for k, half in enumerate(("vwiden_low", "vwiden_high")):
            function = library.function(store_function, epilogue)
            out.call(function, place + k * lanes, call(half, sums))

    arithmetic = Arithmetic(
        2 * lanes,
        lambda place: call("vload", place.cast("const float *")),
        lambda sums, x, weight: call("vfma_float16", sums, x, weight),
        store,
    )
    sweep(out, parameters(out, FLOAT16, epilogue), run, arithmetic, FLOAT16, epilogue.value.dtype)
    return out.function(f"depthwise_float16_{run.pixels}x{2 * lanes}_{run.name}", crowded=True)
