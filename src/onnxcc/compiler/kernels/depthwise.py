"""Depthwise convolution, with a vector of channels and a run of pixels in registers."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from onnxcc import symbolic
from onnxcc.base.dtypes import FLOAT32, Array, DType
from onnxcc.compiler.ir.buffers import View
from onnxcc.compiler.ir.builder import Builder, Library
from onnxcc.compiler.ir.step_builder import StepBuilder
from onnxcc.compiler.ir.syntax import INDEX, Expression, Function, Variable, call, pointer_type
from onnxcc.compiler.kernels.kernel import (
    Epilogue,
    Kernel,
    Operand,
    Workspace,
    packed,
    padded,
    round_up,
    scratch,
    sums_of,
)
from onnxcc.compiler.kernels.microkernel import RegisterEpilogue, store_function
from onnxcc.compiler.kernels.problems import Conv2d, typical
from onnxcc.loops import Index, Scalar
from onnxcc.targets import Target

_SHORT_RUN = 8  # pixels, for a narrow map whose width is not known
_LOAD_LEAD = 2  # input columns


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
        return f"{self.run}x{self._width}"

    @property
    def _width(self) -> int:
        """The channels that are taken together."""
        return self.target.lanes

    @property
    def _channels(self) -> int:
        return round_up(self.problem.groups, self._width)

    @property
    def _words(self) -> int:
        """Of packed weights, for each channel."""
        return self.problem.taps + 1

    @property
    def _pixel_cycles(self) -> float:
        """For one vector of channels."""
        return self.problem.taps / self.target.core.multiplies_per_cycle + 3

    @property
    def cycles(self) -> float:
        conv = self.problem
        runs = typical(conv.batch, conv.y.count) * -(-typical(conv.x.count) // self.run)
        return runs * self._channels / self.target.lanes * (self.run + 1) * self._pixel_cycles

    @property
    def weight_bytes(self) -> int:
        return 4 * self._channels // self._width * self._weight_step

    @property
    def _weight_step(self) -> int:
        """The words of packed weights for the channels that are taken together."""
        return self._words * self._width

    @property
    def operands(self) -> Sequence[Operand]:
        conv = self.problem
        return [Operand(conv.input_shape, conv.order, overreads=conv.groups != self._channels)]

    @property
    def _pitch(self) -> int:
        """Padded where the pixels would share cache sets."""
        return self._channels + 16 * (self._channels % 128 == 0 and self.target.lanes > 1)

    def _sums(self, epilogue: Epilogue) -> DType:
        """The type in which results leave the registers."""
        return FLOAT32

    def filters(self, scale: Array | None, bias: Array | None) -> Array:
        """For each channel, its bias and then its taps."""
        conv = self.problem
        weights = conv.weights.reshape(conv.groups, conv.taps)
        weights = weights if scale is None else weights * scale[:, None]
        return np.column_stack([np.zeros(conv.groups) if bias is None else bias, weights])

    def _pack(self, epilogue: Epilogue) -> Iterator[Array]:
        """For each vector of channels, its bias and then its taps."""
        conv, lanes = self.problem, self.target.lanes
        rows = padded(self.filters(epilogue.scale, epilogue.bias), 0, lanes)
        yield rows.reshape(-1, lanes, conv.taps + 1).transpose(0, 2, 1)

    def _function(self, library: Library, run: Run, epilogue: RegisterEpilogue) -> Function:
        conv = self.problem
        return library.function(_depthwise, conv.source, bool(conv.zero), run, epilogue)

    def workspace(self, epilogue: Epilogue) -> Workspace:
        found = packed("weights", self.weight_bytes // 4, lambda: self._pack(epilogue))
        tile = scratch("tile", self.run * self._pitch, self._sums(epilogue))
        return found if self._in_registers(epilogue) else found | tile

    def _in_registers(self, epilogue: Epilogue) -> RegisterEpilogue | None:
        """The epilogue, if it is so simple that results can go straight to their place."""
        conv, simple = self.problem, RegisterEpilogue(epilogue.dtype, epilogue.store.value)
        whole = conv.groups == self._channels and conv.x.count % self.run == 0
        plain = whole and epilogue.strides[1] == 1 and epilogue.dtype == self._sums(epilogue)
        return simple if plain and simple.fits() else None

    @property
    def _certain(self) -> range:
        """The input columns of a run that are never padding, as far as is known."""
        x, last = self.problem.x, (symbolic.ceil_div(self.problem.x.count, self.run) - 1) * self.run
        first, end = symbolic.bounds(x.before)[1], symbolic.bounds(x.size - x.source(last))[0]
        reach = (self.run - 1) * x.stride + x.span
        return range(int(min(max(first, 0), reach)), int(min(max(end, 0), reach)))

    def build(
        self, out: StepBuilder, views: Sequence[View], epilogue: Epilogue, workspace: Workspace
    ) -> None:
        conv, run, (view,) = self.problem, self.run, views
        x, y, strides, direct = conv.x, conv.y, conv.strides(view), self._in_registers(epilogue)
        shape = Run(run, x.kernel, x.stride, x.dilation, self._certain)
        finish = direct or RegisterEpilogue.identity(self._sums(epilogue))
        function = self._function(out.library, shape, finish)
        with out.units((conv.batch, y.count), self.cycles / typical(conv.batch, y.count)) as unit:
            image, line = unit
            top = out.let(y.source(line), "y")
            edges = (symbolic.ceil_div(edge - top, y.dilation) for edge in (0, y.size))
            taps = [out.let(symbolic.clamp(edge, 0, y.kernel), "tap") for edge in edges]
            with out.count(symbolic.ceil_div(x.count, run), "run") as piece:
                left = out.let(x.source(piece * run), "x")
                if direct:
                    corner = conv.index(image, 0, line, piece * run)
                    buffer, address, _ = epilogue.at(sums_of(epilogue.dtype), corner)
                    results, pitch = out.pointer(buffer, address), epilogue.strides[-1]
                else:
                    results, pitch = out.base(tile := workspace["tile"]), self._pitch
                sizes = (
                    view.address(conv.index(image, 0, top, left)),
                    *(strides.y * y.dilation, strides.x, *taps),
                    symbolic.maximum(-left, 0),
                    symbolic.minimum(x.size - left, (run - 1) * x.stride + x.span),
                    *(self._channels, pitch, self._weight_step, conv.zero),
                )
                pointers = map(out.base, (view.buffer, workspace["weights"]))
                out.call(function, *pointers, results, *map(out.dim, sizes))
                if direct:
                    return
                rest = symbolic.clamp(x.count - piece * run, 1, run)

                def element(i: Index) -> tuple[Scalar, Index]:
                    index = conv.index(image, i[1], line, piece * run + i[0])
                    return tile[i[0] * self._pitch + i[1]], index

                count = run if x.count % run == 0 else out.let(rest)
                epilogue.build(out, (count, conv.groups), element)


class Run(NamedTuple):
    """The pixels of a line that one call computes, and the filter along that line."""

    pixels: int
    taps: int
    stride: int
    dilation: int
    certain: range  # the input columns that need no test

    @property
    def name(self) -> str:
        return f"k{self.taps}s{self.stride}d{self.dilation}"

    def uses(self) -> dict[int, list[tuple[int, int]]]:
        """The pixels and taps that read each input column, from left to right."""
        found: dict[int, list[tuple[int, int]]] = {}
        for pixel, tap in product(range(self.pixels), range(self.taps)):
            found.setdefault(pixel * self.stride + tap * self.dilation, []).append((pixel, tap))
        return dict(sorted(found.items()))


class Parameters(NamedTuple):
    """Filter rows `first..last` and input columns `left..right` exist; the rest is padding."""

    source: Variable
    weights: Variable
    results: Variable
    corner: Variable
    y_step: Variable
    x_step: Variable
    first: Variable
    last: Variable
    left: Variable
    right: Variable
    channels: Variable
    pitch: Variable
    weight_step: Variable
    zero: Variable


def parameters(out: Builder, dtype: DType, epilogue: RegisterEpilogue) -> Parameters:
    return Parameters(
        out.parameter(pointer_type(dtype), "map"),
        out.parameter("const float *", "weights"),
        out.parameter(pointer_type(epilogue.value.dtype, writable=True), "results"),
        *out.indices(*Parameters._fields[3:]),
    )


class Arithmetic(NamedTuple):
    """How a vector of `width` channels is loaded, added to sums with its weight, and stored."""

    width: int
    load: Callable[[Expression], Expression]
    multiply_add: Callable[[Expression, Expression, Expression], Expression]
    store: Callable[[Expression, Expression], None]


def _depthwise(
    library: Library, dtype: DType, offset: bool, run: Run, epilogue: RegisterEpilogue
) -> Function:
    out, lanes = Builder(library), library.target.lanes
    given, store = parameters(out, dtype, epilogue), library.function(store_function, epilogue)
    centre = out.declare("float", "centre", given.zero.cast("int").cast("float"))

    def load(place: Expression) -> Expression:
        value = call("vload" if dtype == FLOAT32 else f"vload_{dtype}", place)
        return value - centre if offset else value

    arithmetic = Arithmetic(lanes, load, lambda sums, x, w: sums + x * w, partial(out.call, store))
    sweep(out, given, run, arithmetic, dtype, epilogue.value.dtype)
    return out.function(f"depthwise_{dtype}_{run.pixels}x{lanes}_{run.name}", crowded=True)


def sweep(
    out: Builder, given: Parameters, run: Run, arithmetic: Arithmetic, dtype: DType, result: DType
) -> None:
    """The loops over the channels of a run and over the rows of their filters."""
    lanes, taps, uses = out.target.lanes, run.taps, run.uses()
    source, weights, results, corner, y_step, x_step, *others = given
    first, last, left, right, channels, pitch, weight_step, _ = others
    columns, size = list(uses), result.itemsize  # places count in bytes, as addressing modes do
    # On an in-order core, a multiply-add comes well after its load and after its sum's last one.
    room = out.target.isa.registers - run.pixels - 2 * taps - _LOAD_LEAD
    staggered = out.target.core.in_order and room >= 0

    def add(terms: Iterable[tuple[Variable, Variable, Variable]]) -> None:
        for total, value, weight in terms:
            out.assign(total, arithmetic.multiply_add(total, value, weight))

    def build(certain: Container[int]) -> None:
        with out.range("c", 0, channels, arithmetic.width) as c:
            sums = [out.declare("vf", "sum", call("vload", weights)) for _ in range(run.pixels)]
            with out.range("row", first, last) as row:
                line = out.declare(weights.kind, "line", weights + lanes + row * (taps * lanes))
                at = out.declare(INDEX, "at", (corner + row * y_step + c) * dtype.itemsize)
                w = [out.declare("vf", "w", call("vload", line + k * lanes)) for k in range(taps)]
                waiting: dict[int, list[tuple[Variable, Variable, Variable]]] = {}
                for k, (column, following) in enumerate(pairwise([*columns, columns[-1]])):
                    inside = (left <= column).both(right > column)
                    loaded = arithmetic.load((source.cast("const char *") + at).cast(source.kind))
                    if staggered:
                        zeros = call("vsplat", 0)
                        loaded = loaded if column in certain else inside.choose(loaded, zeros)
                        value = out.declare("vf", "v", loaded)
                        for pixel, tap in uses[column]:
                            term = sums[pixel], value, w[tap]
                            waiting.setdefault(k + _LOAD_LEAD + tap, []).append(term)
                        add(waiting.pop(k, ()))
                    else:
                        with out.block() if column in certain else out.when(inside):
                            value = out.declare("vf", "v", loaded)
                            add((sums[pixel], value, w[tap]) for pixel, tap in uses[column])
                    step = (following - column) * dtype.itemsize * x_step
                    out.assign(at, call("held_index", at + step))
                add(term for k in sorted(waiting) for term in waiting[k])
            at = out.declare(INDEX, "at", c * size)
            for total in sums:
                arithmetic.store((results.cast("char *") + at).cast(results.kind), total)
                out.assign(at, call("held_index", at + pitch * size))
            out.add(weights, weight_step)

    if sum(column not in run.certain for column in columns) <= max(taps - 1, 2):
        build(run.certain)
    else:
        with out.when(left.eq(0).both(right.eq(columns[-1] + 1))):
            build(columns)
        with out.otherwise():
            build(run.certain)
