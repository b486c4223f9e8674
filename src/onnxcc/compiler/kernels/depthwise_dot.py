"""Depthwise convolution of bytes by the target's dot product.

Up to four rows of an input column are interleaved, so that each channel's bytes form one word. One
instruction then applies a column of the filter, for each pixel that reads that input column.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxcc.base.dtypes import FLOAT32, INT8, INT32, UINT8, Array, DType
from onnxcc.compiler.ir.builder import Builder, Library
from onnxcc.compiler.ir.syntax import INDEX, Expression, Function, call, pointer_type
from onnxcc.compiler.kernels.depthwise import Depthwise, Run, parameters
from onnxcc.compiler.kernels.fixed_point import store_bytes
from onnxcc.compiler.kernels.kernel import Epilogue, padded
from onnxcc.compiler.kernels.microkernel import RegisterEpilogue, store_function
from onnxcc.compiler.kernels.microkernel_spec import MicroKernelSpec

_VECTORS = 2  # of sums for each pixel
_HEADER = 3  # lines before a group's weights: where its sums start, and two that finish them


@dataclass(frozen=True)
class DotDepthwise(Depthwise):
    spec: MicroKernelSpec

    @property
    def name(self) -> str:
        return "depthwise int8"

    @property
    def requantizes(self) -> bool:
        return True

    @property
    def _width(self) -> int:
        return _VECTORS * self.target.lanes

    @property
    def _words(self) -> int:
        return _HEADER + self.problem.x.kernel * -(-self.problem.y.kernel // 4)

    @property
    def _pixel_cycles(self) -> float:
        products = (self._words - _HEADER) * self.spec.multiply.instructions
        return (
            products + 2 * self.problem.x.stride
        ) / self.target.core.multiplies_per_cycle / 2 + 2

    def _sums(self, epilogue: Epilogue) -> DType:
        return epilogue.dtype

    def _pack(self, epilogue: Epilogue) -> Iterator[Array]:
        conv, fixed = self.problem, epilogue.fixed_point
        weights = conv.weights.reshape(conv.groups, conv.y.kernel, conv.x.kernel).T
        weights = padded(padded(weights, 1, 4), 2, self._width)
        start, *taps = self.spec.pack(weights.reshape(-1, self._channels), conv.zero).words
        header = np.zeros((_HEADER, self._channels), INT32)
        header[0] = start.view(INT32)
        if fixed:
            header[0, : conv.groups] += fixed.offsets
            header[1, : conv.groups] = fixed.multipliers
            header[2] = np.resize(fixed.limits(), self._channels)
        else:
            factors = header[1:, : conv.groups].view(FLOAT32)
            factors[0] = 1 if epilogue.scale is None else epilogue.scale
            factors[1] = 0 if epilogue.bias is None else epilogue.bias
        lines = np.vstack([header.view(FLOAT32), np.array(taps).view(FLOAT32)])
        yield lines.reshape(self._words, -1, self._width).transpose(1, 0, 2)

    def _function(self, library: Library, run: Run, epilogue: RegisterEpilogue) -> Function:
        return library.function(_depthwise, self.spec, self.problem.y.kernel, run, epilogue)


def _depthwise(
    library: Library, spec: MicroKernelSpec, height: int, run: Run, epilogue: RegisterEpilogue
) -> Function:
    out, lanes, form = Builder(library), library.target.lanes, spec.multiply
    given, width, words = parameters(out, spec.source, epilogue), _VECTORS * lanes, -(-height // 4)
    weights, uses, size = given.weights, run.uses(), epilogue.value.dtype.itemsize
    blank = out.array(
        pointer_type(spec.source, writable=True).removesuffix(" *"), "blank", 4 * lanes
    )
    out.call("memset", blank, given.zero.cast("int"), 4 * lanes)
    # A row of padding is read from the blank, because its mask cancels the offset.
    inside = [(given.first <= row).both(given.last > row) for row in range(height)]
    masks = [out.declare(INDEX, "mask", -each.cast(INDEX)) for each in inside]
    bases = [
        out.declare(given.source.kind, "row", each.choose(given.source, blank)) for each in inside
    ]
    offsets = [out.declare(INDEX, "offset", row * given.y_step) for row in range(height)]

    def interleaved(rows: Sequence[Expression]) -> list[Expression]:
        """The rows past the filter's have zero weights, so any will do."""
        a, b, c, d = (*rows, *[rows[-1]] * 3)[:4]
        pairs = call("vzip_bytes", a, b), call("vzip_bytes", c, d)
        unit = "halves" if form.pair_order else "pairs"
        found = (call(f"vzip_{unit}_{part}", *pairs) for part in ("low", "high"))
        return [
            out.declare("vi", "x", call("vflip_signs", x) if spec.source == UINT8 else x)
            for x in found
        ]

    def finish(place: Expression, sums: Sequence[Expression]) -> None:
        if epilogue.dtype in (INT8, UINT8):
            store_bytes(out, place, sums, factors, epilogue.dtype)
            return
        for k, total in enumerate(sums):
            if epilogue.dtype == FLOAT32:
                scale, bias = (call("vload", factors + (at + k * lanes)) for at in (0, width))
                total = call("vreal", total) * scale + bias
            out.call(library.function(store_function, epilogue), place + k * lanes, total)

    def vectors(line: int, source: Expression = weights) -> list[Expression]:
        loads = (call("viload", source + (line * width + k * lanes)) for k in range(_VECTORS))
        return [out.declare("vi", "w", load) for load in loads]

    with out.range("c", 0, given.channels, width) as c:
        factors = out.declare(weights.kind, "factors", weights + width)
        taps = [vectors(_HEADER + line) for line in range(run.taps * words)]
        at, to = out.declare(INDEX, "at", given.corner + c), out.declare(INDEX, "to", c * size)
        sums, previous = dict[int, list[Expression]](), 0
        for column, readers in uses.items():
            out.assign(at, call("held_index", at + (column - previous) * given.x_step))
            exists, previous = (given.left <= column).both(given.right > column), column
            places = [base + ((at + k) & mask) for base, k, mask in zip(bases, offsets, masks)]
            places = places if column in run.certain else [exists.choose(p, blank) for p in places]
            rows = [out.declare("vi", "row", call("vload_half", place)) for place in places]
            groups = [interleaved(rows[4 * word : 4 * word + 4]) for word in range(words)]
            for pixel, tap in readers:
                if tap == 0:
                    sums[pixel] = vectors(
                        0, out.declare(weights.kind, "start", call("held_address", weights))
                    )
            terms = (
                term
                for word, group in enumerate(groups)
                for pixel, tap in readers
                for term in zip(sums[pixel], taps[tap * words + word], group)
            )
            spec.multiply_add(out, form.lanewise, terms)
            for pixel, tap in readers:
                if tap == run.taps - 1:
                    finish(
                        (given.results.cast("char *") + to).cast(given.results.kind), sums[pixel]
                    )
                    out.assign(to, call("held_index", to + given.pitch * size))
        out.add(weights, (_HEADER + len(taps)) * width)
    return out.function(f"depthwise_dot_{run.pixels}x{width}_{run.name}", crowded=True)
