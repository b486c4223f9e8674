"""Registration in the domain ai.onnx.ml, and how its operators take inputs and attributes."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from onnxcc.base.dtypes import FLOAT32, INT64, Array, DType
from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops.arguments import expect_rank
from onnxcc.frontend.ops.movement import reshape_to
from onnxcc.frontend.ops.registry import op
from onnxcc.frontend.ops.strings import DOMAIN
from onnxcc.loops import Tensor

ml_op = partial(op, domain=DOMAIN)

# The suffixes that tell the alternative forms of an attribute apart, with their types.
_FORMS: dict[str, DType | None] = {
    **dict.fromkeys(("_int64s", "_ints", "_int64"), INT64),
    **dict.fromkeys(("", "_floats", "_float"), FLOAT32),
    **dict.fromkeys(("_strings", "_string"), np.dtype(object)),
    **dict.fromkeys(("_tensor", "_as_tensor"), None),
}


def optional(attributes: Mapping[str, Any], name: str) -> Array | None:
    """An attribute as a vector, in whichever form the node has it: `keys_floats` for "keys"."""
    for suffix, dtype in _FORMS.items():
        if name + suffix in attributes:
            values = np.asarray(attributes[name + suffix], dtype).ravel()
            if values.size:
                return values
    return None


def required(attributes: Mapping[str, Any], name: str) -> Array:
    if (values := optional(attributes, name)) is None:
        raise ModelError(f'lacks its attribute "{name}"')
    return values


def samples(x: Tensor, dtype: DType = FLOAT32) -> Tensor:
    """The input as a matrix with a row for each sample. A vector is one sample."""
    expect_rank(x, "an input", 1, 2)
    return (x if x.rank == 2 else reshape_to(x, (1, *x.shape))).cast(dtype)


def matrix(values: Any, name: str, rows: int) -> Array:
    """A list attribute that holds a matrix row by row."""
    if rows < 1 or len(values) % rows or not len(values):
        raise ModelError(f"has {len(values)} {name}, which do not make {rows} rows")
    return np.asarray(values, FLOAT32).reshape(rows, -1)
