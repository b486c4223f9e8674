"""Direct convolution: three ways to present what a block of outputs reads as the rows of a GEMM."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import ClassVar

from onnxcc import symbolic
from onnxcc.base.dtypes import INT32, INT64, Array, DType
from onnxcc.compiler.ir.buffers import Buffer, View
from onnxcc.compiler.ir.builder import Builder, Library
from onnxcc.compiler.ir.loop_transforms import counters, loops_over
from onnxcc.compiler.ir.nests import fill, prefetch
from onnxcc.compiler.ir.step_builder import StepBuilder
from onnxcc.compiler.ir.syntax import INDEX, NULL, Expression, Function, call, listed, pointer_type
from onnxcc.compiler.kernels.addressing import Addressing, Indirect, Overlapping, Rows
from onnxcc.compiler.kernels.bandwidth import over_sizes, with_weight_traffic
from onnxcc.compiler.kernels.gemm import Gemm, Weights, block_rows
from onnxcc.compiler.kernels.half import ScaledStrips
from onnxcc.compiler.kernels.kernel import (
    Epilogue,
    Kernel,
    Operand,
    Workspace,
    is_merged,
    merged_stride,
    padded,
    round_up,
    scratch,
)
from onnxcc.compiler.kernels.packing import PackedWeights, Panels
from onnxcc.compiler.kernels.partitioning import Block, blocks
from onnxcc.compiler.kernels.problems import Conv2d, Footprint, typical
from onnxcc.loops import Index, Scalar, Shape, Tensor, Window, const, unflatten_index, where
from onnxcc.symbolic import Dim, Symbol

FEW_CHANNELS = 4  # up to which the input is taken in whatever layout it has


@dataclass(frozen=True)
class _Direct(Kernel):
    problem: Conv2d
    panels: Panels

    algorithm: ClassVar[str]

    @property
    def name(self) -> str:
        return self.panels.spec.labelled(self.algorithm)

    @property
    def requantizes(self) -> bool:
        return self.panels.spec.sums == INT32

    @property
    def tile(self) -> str:
        return self.panels.tile

    @cached_property
    def cost(self) -> float:
        conv, core = self.problem, self.panels.spec.target.core
        free = sum(not isinstance(axis.count, int) for axis in (conv.y, conv.x))

        def at(scale: float) -> float:
            cycles = self.cycles * scale**free
            return with_weight_traffic(core, conv.cached, cycles, conv.weights.nbytes, 1)

        return over_sizes(conv, at)

    @property
    def weight_bytes(self) -> int:
        return 4 * self.problem.groups * self._packed.group_words

    @property
    def _depth(self) -> int:
        return self.problem.channels * self.problem.taps

    @property
    def _gemm_cycles(self) -> float:
        return self.problem.groups * self.panels.cycles(typical(self.problem.pixels), self._depth)

    @cached_property
    def _packed(self) -> PackedWeights:
        return PackedWeights(self.panels, self.problem.groups, (self._depth,))

    @property
    def _addressing(self) -> Addressing | None:
        return None

    @property
    @abstractmethod
    def _most(self) -> int:
        """Rows in a block."""

    @abstractmethod
    def _scratch(self) -> dict[str, Buffer]: ...

    def _weights(self) -> Array:
        """As [groups, ..., filters], in the order of a row."""
        return self.problem.weights

    def _gemm(self, epilogue: Epilogue) -> Gemm:
        conv, strides = self.problem, epilogue.strides
        shape, axes = conv.index(conv.batch, 0, conv.y.count, conv.x.count), conv.order[:-1]
        plain = strides[1] == 1 and is_merged(strides, shape, axes)
        stride = merged_stride(strides, shape, axes) if plain else None
        return Gemm(self.panels, epilogue, self._most, self._depth, stride, self._addressing)

    def workspace(self, epilogue: Epilogue) -> Workspace:
        weights = self._packed.buffers(self._weights(), epilogue, self.problem.zero)
        return self._scratch() | self._gemm(epilogue).workspace() | weights

    def _multiply(
        self,
        out: StepBuilder,
        epilogue: Epilogue,
        workspace: Workspace,
        block: Block,
        rows: Rows,
        pixel: Callable[[Dim], Index],
        prefetch_rows: Callable[[Dim, Dim], None] = lambda first, count: None,
    ) -> None:
        """The block's first index is its group. `pixel` gives a row's image, line and column."""
        packed, group = self._packed, block.outer[0]

        def weights(column: Dim) -> Weights:
            bias = packed.bias(out, workspace, group, column)
            return Weights(workspace["weights"], packed.address(group, column), packed.words, bias)

        def index(row: Dim, column: Dim) -> Index:
            image, y, x = pixel(row)
            return self.problem.index(image, group * self.problem.filters + column, y, x)

        balance = packed.balance(out, workspace, group)
        self._gemm(epilogue).build(
            out, workspace, block, rows, weights, index, balance, prefetch_rows
        )

    @contextmanager
    def _blocks(self, out: StepBuilder) -> Iterator[tuple[Block, Callable[[Dim], Index]]]:
        """Pixels of one group. Groups share cache lines, so each row of a map goes through all."""
        conv, panels = self.problem, self.panels
        shape = (conv.batch, conv.y.count, conv.x.count)
        lines, width = conv.batch * conv.y.count, conv.x.count
        if conv.groups == 1 or typical(width) < panels.rows:
            lines, width = 1, conv.pixels
        with blocks(out, [lines, conv.groups], width, panels, self._most, self.cycles) as block:
            line, group = block.outer
            first = out.let(line * width + block.first)
            block = block._replace(outer=(group,), first=first)
            yield block, lambda row: unflatten_index(first + row, shape)


@dataclass(frozen=True)
class Im2col(_Direct):
    """Copies each output pixel's patch into a row, a block at a time. It needs the least memory."""

    algorithm = "im2col"

    @cached_property
    def cycles(self) -> float:
        conv = self.problem
        copies = conv.taps * (6 + 1.5 * conv.channels / self.panels.lanes)
        each = copies + 10 + self.panels.spec.stage_cycles(self._depth)
        return self._gemm_cycles + typical(conv.groups, conv.pixels) * each

    @property
    def operands(self) -> Sequence[Operand]:
        conv = self.problem
        return [Operand(conv.input_shape, conv.order if conv.channels > FEW_CHANNELS else None)]

    @cached_property
    def _most(self) -> int:
        return block_rows(self.panels, self.problem.pixels, self._depth)

    @property
    def _pitch(self) -> int:
        """An odd number of cache lines spreads the rows over all the sets of a cache."""
        core = self.panels.spec.target.core
        line = core.line // self.problem.source.itemsize
        return round_up(self._depth, line) | line if core.cached else self._depth

    def _scratch(self) -> dict[str, Buffer]:
        return scratch("patches", self._most * self._pitch, self.problem.source)

    def build(
        self, out: StepBuilder, views: Sequence[View], epilogue: Epilogue, workspace: Workspace
    ) -> None:
        patches = workspace["patches"]
        with self._blocks(out) as (block, pixel):
            with out.count(block.rows, "row") as row:
                place = (*block.outer, *map(out.let, pixel(row)))
                self._gather(out, views[0], place, View(patches, row * self._pitch, (1,)))
            rows = Rows(patches, 0, block.rows, self._pitch, self._depth)
            self._multiply(out, epilogue, workspace, block, rows, pixel)

    def _gather(self, out: StepBuilder, view: View, place: Index, row: View) -> None:
        conv, (group, image, y, x) = self.problem, place
        with out.count(conv.y.kernel, "ky") as ky, out.count(conv.x.kernel, "kx") as kx:
            source = out.let(conv.y.source(y, ky), "y"), out.let(conv.x.source(x, kx), "x")
            tap = row.shifted(0, (ky * conv.x.kernel + kx) * conv.channels)

            def element(channel: Dim) -> Scalar:
                return view[conv.index(image, group * conv.channels + channel, *source)]

            with out.when(out.dim(conv.inside(*source)).ne(0)):
                fill(out, [conv.channels], tap, element)
            with out.otherwise():
                fill(out, [conv.channels], tap, lambda _: const(conv.zero, conv.source))


def _reach(axis: Window) -> Dim:
    """How much of an axis the windows cover, with its padding."""
    return symbolic.maximum(axis.count - 1, 0) * axis.stride + axis.span


@dataclass(frozen=True)
class _IndirectRows(Rows):
    """Runs at `offsets` from each entry of `starts`. They count in `dtype` from `origin`."""

    origin: Dim
    dtype: DType
    starts: Buffer
    offsets: tuple[Dim, ...]

    def arguments(self, out: StepBuilder, first: Dim, last_panel: Dim = 0) -> list[Expression]:
        origin = out.pointer(self.buffer, self.origin).cast("const void *")
        pointer = origin.cast(pointer_type(self.dtype)) + out.dim(self.offset)
        offsets = listed(f"const {INDEX}[]", *map(out.dim, self.offsets))
        return [pointer, out.pointer(self.starts, first), out.dim(len(self.offsets)), offsets]


@dataclass(frozen=True)
class IndirectConvolution(_Direct):
    """Reads each output pixel's window in place, from a map that has its padding.

    That map is a tensor of its own, so a conversion or a quantization fuses into the copy.
    """

    algorithm = "indirect"

    @property
    def _channels(self) -> int:
        return round_up(self.problem.channels, self.panels.spec.group)

    @property
    def _depth(self) -> int:
        return self._channels * self.problem.taps

    @cached_property
    def _in_place(self) -> bool:
        axes = (self.problem.y, self.problem.x)
        inside = all(a.before == 0 and symbolic.proved(_reach(a) <= a.size) for a in axes)
        return inside and not self.panels.spec.stages(self.problem.channels)

    @property
    def _by_word(self) -> bool:
        """Whether the map is made of whole words, a vector of pixels at a time from planes."""
        spec = self.panels.spec
        return spec.sums == INT32 and self.problem.groups * self._channels * spec.left.itemsize == 4

    @cached_property
    def _map_shape(self) -> Shape:
        conv = self.problem
        channels = 1 if self._by_word else conv.groups * self._channels
        padded_shape = conv.index(conv.batch, channels, _reach(conv.y), _reach(conv.x))
        return conv.input_shape if self._in_place else padded_shape

    @cached_property
    def cycles(self) -> float:
        conv = self.problem
        area = 0 if self._in_place else typical(conv.batch, _reach(conv.y), _reach(conv.x))
        copies = area * (3 + conv.groups * conv.channels / self.panels.lanes)
        taps = typical(conv.groups, conv.pixels) * (2 + conv.y.kernel / 2)
        return self._gemm_cycles + copies + taps

    @property
    def operands(self) -> Sequence[Operand]:
        return [Operand(self._map_shape, self.problem.order)]

    @property
    def divisible_axes(self) -> Sequence[int]:
        return (0,)

    def footprints(self, index: Index) -> list[Footprint]:
        along = counters(self._map_shape[1:])
        return [Footprint((index[0], *along), loops_over(along, self._map_shape[1:]))]

    def inputs(self, first: Tensor, second: Tensor) -> list[Tensor]:
        conv, spec = self.problem, self.panels.spec

        def value(i: Index, place: Dim) -> Scalar:
            group, channel = unflatten_index(place, (conv.groups, self._channels))
            y, x = (j - axis.before for j, axis in zip((0, *i[2:])[-2:], (conv.y, conv.x)))
            exists = symbolic.all_of(conv.inside(y, x), channel < conv.channels)
            element = first[conv.index(i[0], group * conv.channels + channel, y, x)]
            return spec.operand(where(exists, element, conv.zero))

        def word(i: Index) -> Scalar:
            bits = 8 * spec.left.itemsize
            parts = (
                (value(i, k).cast(INT32) & ((1 << bits) - 1)) * (1 << bits * k)
                for k in range(spec.group)
            )
            return reduce(lambda low, high: low | high, parts)

        if self._in_place:
            return [first]
        if self._by_word:
            return [Tensor(self._map_shape, INT32, word)]
        return [Tensor(self._map_shape, spec.left, lambda i: value(i, i[1]))]

    def _weights(self) -> Array:
        return padded(self.problem.weights, -2, self.panels.spec.group)

    @property
    def _addressing(self) -> Addressing:
        return Indirect()

    @cached_property
    def _most(self) -> int:
        conv = self.problem
        fresh = self._channels * min(conv.y.kernel, conv.y.stride + 1) * conv.x.stride
        return block_rows(self.panels, conv.pixels, self._depth, fresh=fresh)

    def _scratch(self) -> dict[str, Buffer]:
        return scratch("starts", self._most, INT64)

    def build(
        self, out: StepBuilder, views: Sequence[View], epilogue: Epilogue, workspace: Workspace
    ) -> None:
        conv, left, starts, (view,) = (
            self.problem,
            self.panels.spec.left,
            workspace["starts"],
            views,
        )
        ratio = view.buffer.dtype.itemsize // left.itemsize
        batch, _, y, x = (stride * ratio for stride in conv.strides(view))
        joined = conv.x.kernel if x * conv.x.dilation == self._channels else 1
        offsets = tuple(
            ky * conv.y.dilation * y + kx * conv.x.dilation * x
            for ky in range(conv.y.kernel)
            for kx in range(0, conv.x.kernel, joined)
        )
        geometry = (conv.y.count, conv.x.count, batch, y * conv.y.stride, x * conv.x.stride)
        with self._blocks(out) as (block, pixel):
            sizes = map(out.dim, (block.first, block.rows, *geometry))
            out.call(out.library.function(_locate_windows), out.base(starts), *sizes)
            runs = (block.outer[0] * self._channels, block.rows, 0, joined * self._channels)
            rows = _IndirectRows(view.buffer, *runs, view.offset, left, starts, offsets)
            self._multiply(out, epilogue, workspace, block, rows, pixel)


def _locate_windows(library: Library) -> Function:
    """Fills the indirection table: where the window of each of `count` pixels starts."""
    out = Builder(library)
    starts = out.parameter("int64_t *", "starts")
    first, count, height, width = out.indices("first", "count", "height", "width")
    image_step, y_step, x_step = out.indices("image_step", "y_step", "x_step")
    x, y = out.declare(INDEX, "x", first % width), out.declare(INDEX, "y", first / width % height)
    image = out.declare(INDEX, "image", first / width / height)
    with out.repeat_while(count > 0):  # a line of the map at a time
        length = out.declare(INDEX, "length", call("min64", width - x, count))
        start = out.declare(INDEX, "start", image * image_step + y * y_step + x * x_step)
        with out.range("k", 0, length) as k:
            out.assign(starts[k], start + k * x_step)
        out.add(starts, length)
        out.assign(count, count - length)
        out.assign(x, 0)
        out.add(image, (y + 1).eq(height))
        out.assign(y, (y + 1).eq(height).choose(0, y + 1))
    return out.function("locate_windows")


@dataclass(frozen=True)
class StemConvolution(_Direct):
    """For few channels in any layout, as in a first layer: copies padded strips of input rows.

    The micro-kernel then reads overlapping windows from the strips, so no patch is built.
    """

    algorithm = "stem"

    @property
    def _runs(self) -> int:
        return self.problem.channels * self.problem.y.kernel

    @property
    def _narrows(self) -> bool:
        """Whether the strips are rounded to float16 before they are multiplied."""
        return self.panels.spec.stages(1)

    @cached_property
    def _most(self) -> int:
        x, panels = self.problem.x, self.panels
        room = panels.spec.target.core.l1 // 2 // (4 * self._runs * x.stride)
        pieces = -(-typical(x.count) // max(min(room, 512), panels.rows))
        return round_up(-(-typical(x.count) // pieces), panels.rows)

    @cached_property
    def cycles(self) -> float:
        conv, panels = self.problem, self.panels
        copies = self._runs * (20 + self._most * conv.x.stride / panels.lanes)
        copies += self._runs * panels.spec.stage_cycles(self._most * conv.x.stride)
        strips = typical(conv.groups, conv.batch, conv.y.count) * -(
            -typical(conv.x.count) // self._most
        )
        return strips * (panels.cycles(self._most, self._depth) + copies + 100)

    @property
    def operands(self) -> Sequence[Operand]:
        return [Operand(self.problem.input_shape)]

    def _weights(self) -> Array:
        return self.problem.weights.transpose(0, 3, 1, 2, 4)

    @cached_property
    def _addressing(self) -> Overlapping:
        x = self.problem.x
        pitch = round_up(
            (self._most + Overlapping.tallest) * x.stride + x.span, 32 if self._narrows else 16
        )
        kind = ScaledStrips if self._narrows else Overlapping
        return kind(x.stride, self._runs, pitch, tuple(range(0, x.span, x.dilation)))

    def _scratch(self) -> dict[str, Buffer]:
        spec, pitch = self.panels.spec, self._addressing.pitch
        staged = spec.staging_area(self._runs, pitch) if self._narrows else {}
        return scratch("strips", self._runs * pitch) | staged

    def build(
        self, out: StepBuilder, views: Sequence[View], epilogue: Epilogue, workspace: Workspace
    ) -> None:
        conv, most, strips, (view,) = self.problem, self._most, workspace["strips"], views
        out.call("memset", out.base(strips), 0, strips.nominal_bytes)
        lines = (conv.groups, conv.batch, conv.y.count)
        with blocks(out, lines, conv.x.count, self.panels, most, self.cycles, most) as block:
            group, image, line = block.outer

            def pixel(row: Dim) -> Index:
                return image, line, block.first + row

            def prefetch_next_line(first: Dim, count: Dim) -> None:
                extents = (conv.channels, conv.y.stride, count * conv.x.stride)
                channel, row, column = index = counters(extents)
                y = conv.y.source(line) + conv.y.span + row
                column += (block.first + first) * conv.x.stride
                element = view[conv.index(image, group * conv.channels + channel, y, column)]
                prefetch(out, loops_over(index, extents), element)

            self._gather(out, view, block, strips)
            rows = Rows(strips, 0, self._runs, pitch := self._addressing.pitch, pitch)
            if self._narrows:
                rows = self.panels.spec.stage(out, rows, self._runs, workspace["staged"], NULL)
            rows = replace(rows, count=block.rows, stride=conv.x.stride, depth=self._depth)
            self._multiply(out, epilogue, workspace, block, rows, pixel, prefetch_next_line)

    def _gather(self, out: StepBuilder, view: View, block: Block, strips: Buffer) -> None:
        conv, (group, image, line), pitch = self.problem, block.outer, self._addressing.pitch
        x, y = conv.x, conv.y
        left = out.let(x.source(block.first), "x")
        length = out.let((block.rows - 1) * x.stride + x.span)
        with out.count(conv.channels, "c") as channel, out.count(y.kernel, "ky") as ky:
            source, start = out.let(y.source(line, ky), "y"), (channel * y.kernel + ky) * pitch
            inside = symbolic.all_of(source >= 0, source < y.size)
            low = out.let(symbolic.clamp(-left, 0, length))
            high = out.let(symbolic.select(inside, symbolic.clamp(x.size - left, low, length), low))
            for begin, end in ((0, low), (high, length)):
                with out.count(end - begin) as i:
                    out.store(strips, start + begin + i, const(0, strips.dtype))
            run = Symbol("run", 0, pitch, self._most * x.stride)
            out.bind(run, out.dim(high - low))
            plane = group * conv.channels + channel

            def element(i: Dim) -> Scalar:
                return view[conv.index(image, plane, source, left + low + i)]

            fill(out, [run.expr], View(strips, start + low, (1,)), element)
