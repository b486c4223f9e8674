"""Strings as labels. Generated code sees each as a number: its position in the model's vocabulary.

So strings can be moved, compared and looked up, but not read or changed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcc.base.dtypes import INT64, Array
from onnxcc.base.errors import UnsupportedError
from onnxcc.frontend.ops.registry import Definition
from onnxcc.loops import Tensor
from onnxcc.loops.scope import current_scope

DOMAIN = "ai.onnx.ml"  # whose definitions take `Strings` themselves
REFUSAL = (
    "works on strings or maps, which onnxcc does not support except as labels; "
    "cut it from the graph with --input or --output"
)
_MOVING = frozenset((
    "Compress", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity",
    "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where",
))  # fmt: skip
_DESCRIBING = frozenset(("Equal", "Shape", "Size"))
_STRING = 8  # in TensorProto.DataType


@dataclass(frozen=True)
class Strings:
    """A tensor of strings."""

    codes: Tensor


@dataclass(frozen=True)
class Maps:
    """ZipMap's result: for each row of `values`, a map from `keys` to its elements."""

    values: Tensor
    keys: list[int] | list[str]


def is_text(array: Array) -> bool:
    return array.dtype.kind in "OSU"


def decoded(text: str | bytes) -> str:
    return text if isinstance(text, str) else text.decode(errors="surrogateescape")


def coded(array: Array) -> Array:
    """Numbers as they are, and strings as their codes. New strings join the vocabulary."""
    if not is_text(array):
        return array
    vocabulary = current_scope().vocabulary
    codes = [vocabulary.setdefault(decoded(text), len(vocabulary)) for text in array.flat]
    return np.array(codes, INT64).reshape(array.shape)


def constant(array: Array) -> Tensor | Strings:
    tensor = Tensor.constant(coded(array))
    return Strings(tensor) if is_text(array) else tensor


def call(
    definition: Definition, inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int
) -> list[Any]:
    """Call a definition with inputs among which may be strings or maps."""
    name = definition.name
    if definition.domain == DOMAIN or not any(isinstance(x, Strings | Maps) for x in inputs):
        return definition.call(inputs, attributes, outputs)
    if name == "Identity" or (name == "Cast" and attributes.get("to") == _STRING):
        return list(inputs)
    if name not in _MOVING | _DESCRIBING or any(isinstance(each, Maps) for each in inputs):
        raise UnsupportedError(REFUSAL)
    codes = [each.codes if isinstance(each, Strings) else each for each in inputs]
    results = definition.call(codes, attributes, outputs)
    return list(map(Strings, results)) if name in _MOVING else results
