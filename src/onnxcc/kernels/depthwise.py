"""Depthwise convolution, with a vector of channels and a run of pixels in registers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxcc import symbolic
from onnxcc.dtypes import Array
from onnxcc.emit import Function, View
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
        room = min(
            max(target.registers - conv.x.kernel - 2, 4), 10 if target.registers <= 16 else 14
        )
        width = typical(conv.x.count)
        self._run = (
            -(-width // -(-width // room))
            if isinstance(conv.x.count, int) or width > 3 * room
            else min(room, 8)
        )

    def emit(self, out: Function, views: Sequence[View], output: Output) -> None:
        conv, run, lanes, (view,) = self._conv, self._run, self._target.lanes, views
        x, y, channels = conv.x, conv.y, round_up(conv.groups, lanes)
        taps, strides = y.kernel * x.kernel, conv.strides(view)

        def pack() -> Array:
            """For each vector of channels, its bias and then its taps."""
            weights = conv.weights(output.scaled).reshape(conv.groups, taps)
            bias = np.zeros(conv.groups, weights.dtype) if output.bias is None else output.bias
            rows = padded(np.column_stack([bias, weights]), 0, lanes)
            return rows.reshape(-1, lanes, taps + 1).transpose(0, 2, 1)

        weights, tile = (
            weights_buffer(channels * (taps + 1), pack),
            out.scratch("tile", run * channels),
        )
        name = f"depthwise_{run}k{x.kernel}s{x.stride}d{x.dilation}"
        out.share(name, lambda: _source(name, x, run, lanes))
        span = (run - 1) * x.stride + x.span
        cycles = typical(x.count) * channels / lanes * (taps / 2 + 3)
        with out.units((conv.batch, y.count), cycles) as (image, line):
            top = out.let(y.source(line), "y")
            first_tap = out.let(symbolic.clamp(symbolic.ceil_div(-top, y.dilation), 0, y.kernel))
            end_tap = out.let(
                symbolic.clamp(symbolic.ceil_div(y.size - top, y.dilation), 0, y.kernel)
            )
            with out.count(symbolic.ceil_div(x.count, run), "run") as block:
                left = out.let(x.source(block * run), "x")
                arguments = (
                    view.address(conv.index(image, 0, top, left)),
                    strides.y * y.dilation,
                    strides.x,
                    first_tap,
                    end_tap,
                    symbolic.maximum(-left, 0),
                    symbolic.minimum(x.size - left, span),
                    channels,
                    (taps + 1) * lanes,
                )
                listed = ", ".join(map(out.dim, arguments))
                out.line(
                    f"{name}({out.base(view.buffer)}, {listed}, {out.base(weights)}, {tile.name});"
                )
                count = (
                    run
                    if x.count % run == 0
                    else out.let(symbolic.clamp(x.count - block * run, 1, run))
                )
                output.finish(
                    out,
                    (count, conv.groups),
                    lambda i: (
                        tile[i[0] * channels + i[1]],
                        conv.index(image, i[1], line, block * run + i[0]),
                    ),
                )


def _source(name: str, x: Axis, run: int, lanes: int) -> str:
    """Filter rows `first..last` and input columns `left..right` exist; the rest is padding."""
    uses: dict[int, list[tuple[int, int]]] = {}
    for pixel in range(run):
        for tap in range(x.kernel):
            uses.setdefault(pixel * x.stride + tap * x.dilation, []).append((pixel, tap))
    span = max(uses) + 1

    def variant(guarded: bool) -> str:
        steps = []
        for column, pairs in sorted(uses.items()):
            sums = " ".join(f"s{pixel} += v * w{tap};" for pixel, tap in pairs)
            test = f"if (left <= {column} && {column} < right) " * guarded
            steps.append(f"{test}{{ const vf v = vload(map + (at + {column} * x_step)); {sums} }}")
        newline = "\n" + " " * 16
        return f"""\
        for (int64_t c = 0; c < channels; c += {lanes}, weights += w_step) {{
            vf s0 = vload(weights){"".join(f", s{pixel} = s0" for pixel in range(1, run))};
            NO_UNROLL
            for (int64_t row = first; row < last; row++) {{
                const float *w = weights + {lanes} + row * {x.kernel * lanes};
                const int64_t at = corner + row * y_step + c;
                const vf {", ".join(f"w{tap} = vload(w + {tap * lanes})" for tap in range(x.kernel))};
                {newline.join(steps)}
            }}
            {" ".join(f"vstore(tile + {pixel} * channels + c, s{pixel});" for pixel in range(run))}
        }}"""

    return f"""\
KERNEL void {name}(const float *map, int64_t corner, int64_t y_step, int64_t x_step,
        int64_t first, int64_t last, int64_t left, int64_t right, int64_t channels, int64_t w_step,
        const float *weights, float *tile) {{
    if (left == 0 && right == {span}) {{
{variant(False)}
    }} else {{
{variant(True)}
    }}
}}
"""
