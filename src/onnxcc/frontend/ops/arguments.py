"""Checks and conversions that the definitions apply to their arguments."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxcc.base.dtypes import SUPPORTED, DType
from onnxcc.base.errors import ModelError, UnsupportedError, quote
from onnxcc.loops import Tensor, normalize_axis, require_equal
from onnxcc.symbolic import Dim


def dtype_of(code: int) -> DType:
    """The element type for a `TensorProto.DataType`."""
    try:
        kind = ir.DataType(code)
        dtype = kind.numpy()
    except ValueError, TypeError:
        raise ModelError(f"names the unknown element type {code}") from None
    if dtype not in SUPPORTED:
        raise UnsupportedError(f"uses the type {kind.name.lower()}, which onnxcc does not support")
    return dtype


def one_of(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        listed = ", ".join(map(str, choices))
        raise ModelError(f"has {name} {quote(value)}, which is none of {listed}")


def distinct_axes(axes: Sequence[int] | Tensor, rank: int) -> list[int]:
    """Axes counted from the front, in the order given."""
    listed = axes.constant_ints() if isinstance(axes, Tensor) else axes
    normal = [normalize_axis(axis, rank) for axis in listed]
    if len(set(normal)) < len(normal):
        raise ModelError(f"names an axis twice in {list(listed)}")
    return normal


def axis_set(axes: Tensor, rank: int) -> list[int]:
    """Axes counted from the front, for operators to which neither order nor repeats matter."""
    return sorted({normalize_axis(axis, rank) for axis in axes.constant_ints()})


def expect_rank(tensor: Tensor, name: str, least: int, most: int | None = None) -> None:
    """Require a rank of exactly `least`, or from there to `most`."""
    if not least <= tensor.rank <= (most or least):
        wanted = (
            f"{least} or more" if most and most > 8 else f"{least} to {most}" if most else least
        )
        raise ModelError(f"needs {name} of rank {wanted} and gets rank {tensor.rank}")


def expect_length(values: Sequence[object], name: str, length: int) -> None:
    if len(values) != length:
        raise ModelError(f"needs {length} {name} and gets {len(values)}")


def expect_shape(tensor: Tensor, name: str, shape: Sequence[Dim]) -> None:
    expect_rank(tensor, name, len(shape))
    for axis, (have, want) in enumerate(zip(tensor.shape, shape)):
        require_equal(have, want, f"gets {name} of size {{}} on axis {axis} and needs {{}}")


def constant_size(size: Dim) -> int:
    """A size as an int. Raises `NeedsValue` if it is not known when compiling."""
    return size if isinstance(size, int) else Tensor.of([size]).constant_ints()[0]
