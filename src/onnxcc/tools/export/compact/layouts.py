"""Finds which weight each element of a packed buffer holds, by packing numbered weights."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxcc.base.dtypes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INTEGERS,
    Array,
    DType,
)
from onnxcc.compiler.kernels import Epilogue, Kernel

# What a packed element may be, in the order to try, and how many different digits each can hold.
_RADICES = {INT32: 2**24, INT16: 2**14, INT8: 127, FLOAT32: 2**23, FLOAT16: 2**10, BFLOAT16: 2**7}


class Layout(NamedTuple):
    """Element `targets[k]` of the buffer is element `sources[k]` of the kernel's weights."""

    dtype: DType
    targets: Array
    sources: Array


def find_layout(
    kernel: Kernel, epilogue: Epilogue, name: str, shape: tuple[int, ...], dtype: DType
) -> Layout | None:
    """For the entry `name` of a workspace, which is made from weights of a shape and a type.

    What the kernel computes from many weights, such as a sum, can pass for one of them here. So the
    caller compares the outcome with the real buffer.
    """
    count, plain = int(np.prod(shape)), replace(epilogue, scale=_like(epilogue.scale, 1))

    def packed(values: Array) -> Array:
        pieces = kernel.arranged(name, values.astype(dtype).reshape(shape), plain)
        return np.concatenate([np.ascontiguousarray(p).reshape(-1).view(np.uint8) for p in pieces])

    ones = packed(np.ones(count, dtype))
    for element, radix in _RADICES.items():
        # A float carries its digit in its fraction, which scaling by a power of two leaves alone.
        unit = 1 if element in INTEGERS or dtype in INTEGERS else 1 / radix
        with np.errstate(all="ignore"):
            targets = np.flatnonzero(_unscaled(ones.view(element), unit) == 1)
            if 2 * len(targets) <= count:
                continue
            sources, place = np.zeros(len(targets), np.int64), 1
            while place < count:  # one digit of each weight's number at a time
                marked = packed(1 + np.arange(count) // place % radix * unit).view(element)
                sources += ((_unscaled(marked[targets], unit) - 1) / unit).astype(np.int64) * place
                place *= radix
        valid = (sources >= 0) & (sources < count)
        return Layout(element, targets[valid], sources[valid])
    return None


def _unscaled(elements: Array, unit: float) -> Array:
    values = elements.astype(FLOAT32)
    return values if unit == 1 else 2 * np.frexp(values)[0]


def _like(array: Array | None, value: float) -> Array | None:
    return None if array is None else np.full_like(array, value)
