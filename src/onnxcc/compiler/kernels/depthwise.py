"""Depthwise convolution, with a vector of channels and a run of pixels in registers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxcc import symbolic
from onnxcc.base.dtypes import FLOAT32, Array, DType
from onnxcc.compiler.ir.buffers import View
from onnxcc.compiler.ir.builder import Builder, Library
from onnxcc.compiler.ir.step_builder import StepBuilder
from onnxcc.compiler.ir.syntax import INDEX, Function, call, pointer_type
from onnxcc.compiler.kernels.kernel import (
    Epilogue,
    Kernel,
    Operand,
    Workspace,
    packed,
    padded,
    round_up,
    scratch,
)
from onnxcc.compiler.kernels.problems import Conv2d, typical
from onnxcc.loops import Index, Scalar
from onnxcc.targets import Target

_SHORT_RUN = 8  # pixels, for a narrow map whose width is not known


@dataclass(frozen=True)
class Depthwise(Kernel):
    """Takes `run` pixels of a line at a time. Integers are summed as floats."""

    problem: Conv2d
    target: Target
    run: int

    @staticmethod
    def candidates(conv: Conv2d, target: Target) -> list[Depthwise]:
        """With the fewest runs that fit the registers, and with one more."""
        registers, width = target.isa.registers, typical(conv.x.count)
        spare, most = registers - conv.x.kernel - 2, 10 if registers <= 16 else 14
        room = min(spare, most) if spare >= 4 else most  # a wide filter stays in memory anyway
        if not isinstance(conv.x.count, int) and width <= 3 * room:
            return [Depthwise(conv, target, min(room, _SHORT_RUN))]
        runs = (-(-width // (-(-width // room) + more)) for more in (0, 1))
        return [Depthwise(conv, target, run) for run in dict.fromkeys(runs)]

    @property
    def name(self) -> str:
        return "depthwise"

    @property
    def tile(self) -> str:
        return f"{self.run}x{self.target.lanes}"

    @property
    def _channels(self) -> int:
        return round_up(self.problem.groups, self.target.lanes)

    @property
    def cycles(self) -> float:
        conv = self.problem
        runs = typical(conv.batch, conv.y.count) * -(-typical(conv.x.count) // self.run)
        each = (self.run + 1) * (conv.taps / self.target.core.multiplies_per_cycle + 3)
        return runs * self._channels / self.target.lanes * each

    @property
    def weight_bytes(self) -> int:
        return 4 * self._channels * (self.problem.taps + 1)

    @property
    def operands(self) -> Sequence[Operand]:
        conv = self.problem
        return [Operand(conv.input_shape, conv.order, overreads=conv.groups != self._channels)]

    @property
    def _pitch(self) -> int:
        """Padded where the pixels would share cache sets."""
        return self._channels + 16 * (self._channels % 128 == 0 and self.target.lanes > 1)

    def workspace(self, epilogue: Epilogue) -> Workspace:
        conv, lanes = self.problem, self.target.lanes

        def pack() -> Iterator[Array]:
            """For each vector of channels, its bias and then its taps."""
            weights = conv.weights.reshape(conv.groups, conv.taps)
            weights = weights if epilogue.scale is None else weights * epilogue.scale[:, None]
            bias = np.zeros(conv.groups) if epilogue.bias is None else epilogue.bias
            rows = padded(np.column_stack([bias, weights]), 0, lanes)
            yield rows.reshape(-1, lanes, conv.taps + 1).transpose(0, 2, 1)

        return packed("weights", self.weight_bytes // 4, pack) | scratch(
            "tile", self.run * self._pitch
        )

    def build(
        self, out: StepBuilder, views: Sequence[View], epilogue: Epilogue, workspace: Workspace
    ) -> None:
        conv, run, tile, (view,) = self.problem, self.run, workspace["tile"], views
        x, y, strides = conv.x, conv.y, conv.strides(view)
        shape = (run, x.kernel, x.stride, x.dilation)
        function = out.library.function(_depthwise, conv.source, bool(conv.zero), *shape)
        with out.units((conv.batch, y.count), self.cycles / typical(conv.batch, y.count)) as unit:
            image, line = unit
            top = out.let(y.source(line), "y")
            edges = (symbolic.ceil_div(edge - top, y.dilation) for edge in (0, y.size))
            taps = [out.let(symbolic.clamp(edge, 0, y.kernel), "tap") for edge in edges]
            with out.count(symbolic.ceil_div(x.count, run), "run") as piece:
                left = out.let(x.source(piece * run), "x")
                sizes = (
                    view.address(conv.index(image, 0, top, left)),
                    *(strides.y * y.dilation, strides.x, *taps),
                    symbolic.maximum(-left, 0),
                    symbolic.minimum(x.size - left, (run - 1) * x.stride + x.span),
                    *(self._channels, self._pitch, (conv.taps + 1) * self.target.lanes, conv.zero),
                )
                pointers = map(out.base, (view.buffer, workspace["weights"], tile))
                out.call(function, *pointers, *map(out.dim, sizes))
                rest = symbolic.clamp(x.count - piece * run, 1, run)

                def element(i: Index) -> tuple[Scalar, Index]:
                    index = conv.index(image, i[1], line, piece * run + i[0])
                    return tile[i[0] * self._pitch + i[1]], index

                count = run if x.count % run == 0 else out.let(rest)
                epilogue.build(out, (count, conv.groups), element)


def _depthwise(
    library: Library, dtype: DType, offset: bool, run: int, taps: int, stride: int, dilation: int
) -> Function:
    """Filter rows `first..last` and input columns `left..right` exist; the rest is padding."""
    out, lanes = Builder(library), library.target.lanes
    source = out.parameter(pointer_type(dtype), "map")
    weights, tile = out.parameter("const float *", "weights"), out.parameter("float *", "tile")
    corner, y_step, x_step, first, last = out.indices("corner", "y_step", "x_step", "first", "last")
    left, right, channels, pitch = out.indices("left", "right", "channels", "pitch")
    weight_step, zero = out.indices("weight_step", "zero")
    centre = out.declare("float", "centre", zero.cast("int").cast("float"))
    uses: dict[int, list[tuple[int, int]]] = {}  # the pixels and taps that read each column
    for pixel in range(run):
        for tap in range(taps):
            uses.setdefault(pixel * stride + tap * dilation, []).append((pixel, tap))

    def build(guarded: bool) -> None:
        with out.range("c", 0, channels, lanes) as c:
            sums = [out.declare("vf", "sum", call("vload", weights)) for _ in range(run)]
            with out.range("row", first, last) as row:
                line = out.declare(weights.kind, "line", weights + lanes + row * (taps * lanes))
                at = out.declare(INDEX, "at", corner + row * y_step + c)
                w = [out.declare("vf", "w", call("vload", line + k * lanes)) for k in range(taps)]
                for column, readers in sorted(uses.items()):
                    with (
                        out.when((left <= column).both(right > column)) if guarded else out.block()
                    ):
                        load = "vload" if dtype == FLOAT32 else f"vload_{dtype}"
                        value = call(load, source + (at + column * x_step))
                        value = out.declare("vf", "v", value - centre if offset else value)
                        for pixel, tap in readers:
                            out.add(sums[pixel], value * w[tap])
            for pixel, total in enumerate(sums):
                out.call("vstore", tile + pixel * pitch + c, total)
            out.add(weights, weight_step)

    with out.when(left.eq(0).both(right.eq(max(uses) + 1))):
        build(guarded=False)
    with out.otherwise():
        build(guarded=True)
    return out.function(f"depthwise_{dtype}_{run}x{lanes}_k{taps}s{stride}d{dilation}")
