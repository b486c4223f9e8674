"""Which constants a converted model stores as float16."""

from __future__ import annotations

import numpy as np

from onnxcc.base.dtypes import FLOAT16, FLOAT32, Array

_FEWEST_ELEMENTS = 64  # smaller constants are not worth an operator to widen them


def halved(array: Array) -> Array | None:
    """The array as float16 if that loses nothing, as for the weights that were rounded to it."""
    if array.dtype != FLOAT32 or array.size < _FEWEST_ELEMENTS:
        return None
    with np.errstate(over="ignore"):
        half = array.astype(FLOAT16)
    return half if np.array_equal(half, array) else None
