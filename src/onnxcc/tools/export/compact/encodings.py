"""Finds the narrowest form that holds some weights exactly."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnxcc.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT16, Array

_SAMPLE = 8  # rows on which a scale is tried first


class Encoding(NamedTuple):
    """Each weight is `(stored + offset) * step`, with the offset and the step of its column."""

    stored: Array
    steps: Array | None = None
    offsets: Array | None = None

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for array in self if array is not None)


def encode(values: Array, scales: Sequence[Array]) -> Encoding:
    """`values` are [groups, rows, columns]. `scales` are those that the model dequantizes by."""
    with np.errstate(all="ignore"):
        types = (INT8, INT16, FLOAT16, BFLOAT16)
        narrow = next(
            (t for t in types if _holds(values[:, :_SAMPLE], t) and _holds(values, t)), None
        )
        plain = Encoding(values.astype(narrow or FLOAT32))
        for steps in _candidate_steps(values, scales) if narrow != INT8 else ():
            if _quantized(values[:_SAMPLE, :_SAMPLE], steps[:_SAMPLE]) and (
                found := _quantized(values, steps)
            ):
                return min(plain, found, key=lambda encoding: encoding.bytes)
    return plain


def _holds(values: Array, dtype: np.dtype) -> bool:
    return np.array_equal(values.astype(dtype).astype(values.dtype), values)


def _candidate_steps(values: Array, scales: Sequence[Array]) -> Iterator[Array]:
    groups, _, columns = values.shape
    for scale in scales:
        repeats, rest = divmod(groups * columns, scale.size)
        for spread in (np.repeat, np.tile)[: 0 if rest else 1 if 1 in (repeats, scale.size) else 2]:
            yield spread(scale, repeats).reshape(groups, 1, columns)
    yield np.abs(values).max(1, keepdims=True).astype(FLOAT32) / np.float32(127)


def _quantized(values: Array, steps: Array) -> Encoding | None:
    levels = np.rint(values / np.where(steps == 0, 1, steps)).astype(FLOAT32)
    low, high = levels.min(1, keepdims=True), levels.max(1, keepdims=True)
    if not ((high - low < 256).all() and np.array_equal(levels * steps, values)):
        return None
    offsets = np.maximum(high - 127, 0) + np.minimum(low + 128, 0)
    return Encoding((levels - offsets).astype(INT8), steps, offsets if offsets.any() else None)
