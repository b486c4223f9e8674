"""Depthwise convolution, with a vector of channels and a run of pixels in registers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxcc import symbolic
from onnxcc.base.dtypes import FLOAT32, Array, DType
from onnxcc.emit import Function, View
from onnxcc.emit.ctext import block, function, loop, storage_type
from onnxcc.kernels.interface import (
    Operand,
    Output,
    channels_last,
    padded,
    round_up,
    typical,
    weights_buffer,
)
from onnxcc.kernels.planar import Axis, Planar
from onnxcc.target import Target


class Depthwise:
    name = "depthwise"
    folds = True

    def __init__(self, target: Target, conv: Planar) -> None:
        self._target, self._conv = target, conv
        self.order, self.flops = channels_last(conv.result.rank), conv.flops
        self.operands = [
            Operand(conv.form.input, self.order, overreads=conv.groups % target.lanes != 0)
        ]
        spare, most = target.registers - conv.x.kernel - 2, 10 if target.registers <= 16 else 14
        room = min(spare, most) if spare >= 4 else most  # a wide filter stays in memory anyway
        width = typical(conv.x.count)
        even = isinstance(conv.x.count, int) or width > 3 * room
        self._run = -(-width // -(-width // room)) if even else min(room, 8)

    @staticmethod
    def is_exact(conv: Planar) -> bool:
        """Whether integer sums stay within the 24 bits of the floats in which they are made."""
        weights = conv.form.weights.numpy().reshape(conv.groups, -1)
        return conv.result.dtype == FLOAT32 or 255 * int(abs(weights).sum(1).max()) < 2**24

    def emit(self, out: Function, views: Sequence[View], output: Output) -> None:
        conv, run, lanes, (view,) = self._conv, self._run, self._target.lanes, views
        x, y, channels = conv.x, conv.y, round_up(conv.groups, lanes)
        taps, strides = y.kernel * x.kernel, conv.strides(view)

        def pack() -> Array:
            """For each vector of channels, its bias and then its taps."""
            weights = output.scaled(conv.weights()).reshape(conv.groups, taps).astype(FLOAT32)
            bias = np.zeros(conv.groups, weights.dtype) if output.bias is None else output.bias
            rows = padded(np.column_stack([bias, weights]), 0, lanes)
            return rows.reshape(-1, lanes, taps + 1).transpose(0, 2, 1)

        pitch = channels + 16 * (channels % 128 == 0 and lanes > 1)  # or pixels share cache sets
        weights, tile = (
            weights_buffer(channels * (taps + 1), pack),
            out.scratch("tile", run * pitch),
        )
        dtype, zero = view.buffer.dtype, conv.form.zero
        name = f"depthwise_{dtype}{'_offset' * bool(zero)}_{run}k{x.kernel}s{x.stride}d{x.dilation}"
        out.share(name, lambda: _source(name, x, run, lanes, dtype, bool(zero)))
        span = (run - 1) * x.stride + x.span
        cycles = typical(x.count) * channels / lanes * (taps / 2 + 3)
        with out.units((conv.batch, y.count), cycles) as (image, line):
            top = out.let(y.source(line), "y")
            first_tap = out.let(symbolic.clamp(symbolic.ceil_div(-top, y.dilation), 0, y.kernel))
            end_tap = out.let(
                symbolic.clamp(symbolic.ceil_div(y.size - top, y.dilation), 0, y.kernel)
            )
            with out.count(symbolic.ceil_div(x.count, run), "run") as piece:
                left = out.let(x.source(piece * run), "x")
                arguments = (
                    view.address(conv.index(image, 0, top, left)),
                    strides.y * y.dilation,
                    strides.x,
                    first_tap,
                    end_tap,
                    symbolic.maximum(-left, 0),
                    symbolic.minimum(x.size - left, span),
                    channels,
                    pitch,
                    (taps + 1) * lanes,
                    *[zero] * bool(zero),
                )
                listed = ", ".join(map(out.dim, arguments))
                out.line(
                    f"{name}({out.base(view.buffer)}, {listed}, {out.base(weights)}, {tile.name});"
                )
                count = (
                    run
                    if x.count % run == 0
                    else out.let(symbolic.clamp(x.count - piece * run, 1, run))
                )
                output.finish(
                    out,
                    (count, conv.groups),
                    lambda i: (
                        tile[i[0] * pitch + i[1]],
                        conv.index(image, i[1], line, piece * run + i[0]),
                    ),
                )


def _source(name: str, x: Axis, run: int, lanes: int, dtype: DType, offset: bool) -> str:
    """Filter rows `first..last` and input columns `left..right` exist; the rest is padding."""
    uses: dict[int, list[str]] = {}
    for pixel in range(run):
        for tap in range(x.kernel):
            uses.setdefault(pixel * x.stride + tap * x.dilation, []).append(
                f"s{pixel} += v * w{tap};"
            )
    load = "vload" if dtype == FLOAT32 else f"vload_{dtype}"

    def variant(guarded: bool) -> list[str]:
        taps = ", ".join(f"w{tap} = vload(w + {tap * lanes})" for tap in range(x.kernel))
        row = [
            f"const float *w = weights + {lanes} + row * {x.kernel * lanes};",
            "const int64_t at = corner + row * y_step + c;",
            f"const vf {taps};",
        ]
        for column, sums in sorted(uses.items()):
            test = f"if (left <= {column} && {column} < right) " * guarded
            value = f"{load}(map + (at + {column} * x_step)){' - zero' * offset}"
            row.append(f"{test}{{ const vf v = {value}; {' '.join(sums)} }}")
        vector = [
            f"vf s0 = vload(weights){''.join(f', s{pixel} = s0' for pixel in range(1, run))};",
            *loop("int64_t row = first; row < last; row++", row),
            *(f"vstore(tile + {pixel} * pitch + c, s{pixel});" for pixel in range(run)),
        ]
        return loop(f"int64_t c = 0; c < channels; c += {lanes}, weights += w_step", vector)

    return function(
        f"void {name}(const {storage_type(dtype)} *map, int64_t corner,\n"
        "        int64_t y_step, int64_t x_step, int64_t first, int64_t last, int64_t left,\n"
        f"        int64_t right, int64_t channels, int64_t pitch, int64_t w_step,\n"
        f"        {'float zero, ' * offset}const float *weights, float *tile)",
        [
            *block(f"if (left == 0 && right == {max(uses) + 1})", variant(False)),
            *block("else", variant(True)),
        ],
    )
