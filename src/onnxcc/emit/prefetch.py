"""Loops that ask for memory before it is needed."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from onnxcc.emit.axes import Loop
from onnxcc.emit.buffers import Space
from onnxcc.emit.function import Function
from onnxcc.emit.vectors import stride_along
from onnxcc.loops import Scalar
from onnxcc.loops.rewrite import children

_LINE = 64  # bytes


def prefetch(out: Function, loops: Sequence[Loop], read: Scalar, write: bool = False) -> None:
    """Fetch what a read covers in a nest, if it runs along one loop and moves with all."""
    buffer, (address,) = read.detail, read.dims
    strides = [stride_along(address, loop.variable) for loop in loops]
    plain = 1 in strides and 0 not in strides and None not in strides and not children(read)
    if not plain or buffer.space in (Space.LOCAL, Space.WEIGHTS):
        return
    if out.target.lanes == 1 or out.target.lean or buffer.nominal_bytes < out.target.l2 // 2:
        return
    with ExitStack() as nest:
        for loop, stride in sorted(zip(loops, strides), key=lambda pair: pair[1] == 1):
            step = _LINE // buffer.dtype.itemsize if stride == 1 else 1
            extent = out.let(loop.extent)
            out.line("NO_UNROLL")
            nest.enter_context(out.loop(loop.variable, 0, extent, step))
        offset = out.dim(address * buffer.dtype.itemsize)
        place = f"(uintptr_t){out.base(buffer)} + (uintptr_t)({offset})"
        out.line(f"{'CLAIM' if write else 'PREFETCH'}({place});")
