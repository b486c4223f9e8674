"""Loops that ask for memory before it is needed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack

from onnxcc import symbolic
from onnxcc.emit.axes import Loop
from onnxcc.emit.buffers import Space
from onnxcc.emit.function import Function
from onnxcc.emit.vectors import stride_along
from onnxcc.loops import Scalar
from onnxcc.loops.rewrite import children

_LINE = 64  # bytes


def prefetch(out: Function, loops: Sequence[Loop], reads: Iterable[Scalar]) -> None:
    """Fetch what some reads cover in a nest, for those that run along one loop and use all."""
    if out.target.lanes == 1:
        return
    for read in reads:
        buffer, (address,) = read.detail, read.dims
        strides = [stride_along(address, loop.variable) for loop in loops]
        plain = 1 in strides and 0 not in strides and None not in strides and not children(read)
        if not plain or buffer.space in (Space.LOCAL, Space.WEIGHTS):
            continue
        if (
            not symbolic.nominal(symbolic.product(buffer.shape)) * buffer.dtype.itemsize
            > out.target.l2 // 4
        ):
            continue
        with ExitStack() as nest:
            for loop, stride in sorted(zip(loops, strides), key=lambda pair: pair[1] == 1):
                step = _LINE // buffer.dtype.itemsize if stride == 1 else 1
                nest.enter_context(out.loop(loop.variable, 0, loop.extent, step))
            offset = out.dim(address * buffer.dtype.itemsize)
            out.line(f"PREFETCH((uintptr_t){out.base(buffer)} + (uintptr_t)({offset}));")
