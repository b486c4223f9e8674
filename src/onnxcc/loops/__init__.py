"""The language in which operators are defined: lazy tensors whose elements are expressions."""

from onnxcc.loops.control import branch, repeat
from onnxcc.loops.indexing import (
    broadcast_index,
    broadcast_shapes,
    checked_indices,
    elementwise,
    flatten_index,
    normalize_axis,
    replace,
    require_broadcastable,
    unflatten_index,
)
from onnxcc.loops.routine import Local, Routine
from onnxcc.loops.scalar import Operand, Scalar, apply, bitcast, cast, const, fold, where
from onnxcc.loops.scope import choose, holds, require, require_equal
from onnxcc.loops.sizes import to_size
from onnxcc.loops.structures import Concatenation, Convolution, Product, Window
from onnxcc.loops.tensor import Index, NeedsValue, Shape, Tensor

__all__ = [
    "Concatenation",
    "Convolution",
    "Index",
    "Local",
    "NeedsValue",
    "Operand",
    "Product",
    "Routine",
    "Scalar",
    "Shape",
    "Tensor",
    "Window",
    "apply",
    "bitcast",
    "branch",
    "broadcast_index",
    "broadcast_shapes",
    "cast",
    "checked_indices",
    "choose",
    "const",
    "elementwise",
    "flatten_index",
    "fold",
    "holds",
    "normalize_axis",
    "repeat",
    "replace",
    "require",
    "require_broadcastable",
    "require_equal",
    "to_size",
    "unflatten_index",
    "where",
]
