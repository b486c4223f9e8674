"""Compares a tensor with its expected value, within a tolerance."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcc.base.arrays import kind_of
from onnxcc.base.dtypes import Array
from onnxcc.base.labels import without_maps

_ROUNDINGS = 8  # the least tolerance for float16 and bfloat16, in units in the last place


@dataclass(frozen=True)
class Comparison:
    """The result of comparing one tensor.

    `error` is relative to the tensor's scale, and infinite if the types, shapes or integers differ.
    `tied` means that the values differ only because of a near tie in a selection or a rounding.
    """

    name: str
    error: float
    agrees: bool
    detail: str = ""
    tied: bool = False


def tensors_in(value: Any) -> list[Array]:
    """The arrays of an output, which may be a sequence or an empty optional value."""
    return value if isinstance(value, list) else [] if value is None else [value]


def compare_values(
    name: str, actual: Any, expected: Any, tolerance: float, by_norm: bool = False
) -> Comparison:
    """Compare outputs of any kind. Sequences are judged by the worst of their tensors."""
    measure = compare_by_norm if by_norm else compare
    actual, expected = without_maps(actual), without_maps(expected)

    def kind(value: Any) -> str:
        if isinstance(value, list):
            return f"a sequence of {len(value)}"
        return "missing" if value is None else "a tensor"

    if kind(actual) != kind(expected):
        return Comparison(
            name, math.inf, False, f"is {kind(actual)}, and should be {kind(expected)}"
        )
    pairs = zip(tensors_in(actual), tensors_in(expected))
    found = (measure(name, *pair, tolerance) for pair in pairs)
    return max(
        found, key=lambda each: (not each.agrees, each.error), default=Comparison(name, 0.0, True)
    )


def compare(name: str, actual: Array | None, expected: Array, tolerance: float) -> Comparison:
    """Floats may differ by `tolerance` times their scale. Other types must be equal."""
    if actual is None:
        return Comparison(name, math.inf, False, "is missing")
    actual, expected = without_maps(actual), without_maps(expected)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        ours, theirs = (f"{x.dtype}{list(x.shape)}" for x in (actual, expected))
        return Comparison(name, math.inf, False, f"is {ours}, and should be {theirs}")
    if not actual.size:
        return Comparison(name, 0.0, True)
    if kind_of(actual.dtype) == "float":
        errors = _relative_errors(actual.astype(np.float64), expected.astype(np.float64))
        tolerance = tolerance_for(actual.dtype, tolerance)
    else:
        errors, tolerance = np.where(actual == expected, 0, np.inf), 0
    worst = np.unravel_index(errors.argmax(), errors.shape)
    if errors[worst] <= tolerance:
        return Comparison(name, float(errors[worst]), True)
    detail = (
        f"differs in {np.count_nonzero(errors > tolerance):,} of {errors.size:,} elements: "
        f"at {list(map(int, worst))} it is {actual[worst]!s}, and should be {expected[worst]!s}"
    )
    return Comparison(name, float(errors[worst]), False, detail)


def compare_by_norm(
    name: str, actual: Array | None, expected: Array, tolerance: float
) -> Comparison:
    """Compare floats and 8-bit integers by relative L2 error, which allows quantization noise."""
    actual, expected = without_maps(actual), without_maps(expected)
    measurable = kind_of(expected.dtype) == "float" or expected.dtype in (np.int8, np.uint8)
    measurable = measurable and bool(np.isfinite(expected).all())
    alike = actual is not None and (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual is None or not (measurable and alike):
        return compare(name, actual, expected, tolerance)
    exact = expected.astype(np.float64)
    error = float(np.linalg.norm(actual - exact) / (np.linalg.norm(exact) or 1))
    error = math.inf if math.isnan(error) else error
    return Comparison(name, error, error <= tolerance, f"is off by {error:.2g} of its norm")


def tolerance_for(dtype: np.dtype, tolerance: float) -> float:
    """The tolerance, raised to the precision of the type if that is float16 or bfloat16."""
    if dtype.itemsize >= 4:
        return tolerance
    one = np.ones((), dtype)
    return max(tolerance, _ROUNDINGS * float(np.nextafter(one, one + one) - one))


def _relative_errors(actual: Array, expected: Array) -> Array:
    magnitude = np.where(np.isfinite(expected), np.abs(expected), 0)
    scale = magnitude.max() or 1.0
    if expected.ndim > 2:  # Per channel, or a detector's boxes would hide errors in its scores.
        channels = magnitude.max((0, *range(2, expected.ndim)), keepdims=True)
        scale = np.maximum(channels, min(scale, 1.0))
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.abs(actual - expected) / scale
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.asarray(np.where(same, 0, np.where(np.isnan(errors), np.inf, errors)))
