"""How far one engine's tensor is from another's."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from onnxcc.data.arrays import kind_of
from onnxcc.dtypes import Array

_ROUNDINGS = 8  # units in the last place that a narrow float may be off, whatever the tolerance


@dataclass(frozen=True)
class Comparison:
    """`error` is relative to the tensor's scale, and infinite where no such measure applies."""

    name: str
    error: float
    agrees: bool
    detail: str = ""


def compare(name: str, actual: Array, expected: Array, tolerance: float) -> Comparison:
    """Floats may differ by `tolerance` of their scale. All else must be equal."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        ours, theirs = (f"{x.dtype}{list(x.shape)}" for x in (actual, expected))
        return Comparison(name, math.inf, False, f"is {ours}, and should be {theirs}")
    if not actual.size:
        return Comparison(name, 0.0, True)
    if kind_of(actual.dtype) == "float":
        errors = _relative_errors(actual.astype(np.float64), expected.astype(np.float64))
        if actual.itemsize < 4:
            one = np.ones((), actual.dtype)
            tolerance = max(tolerance, _ROUNDINGS * float(np.nextafter(one, one + one) - one))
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


def _relative_errors(actual: Array, expected: Array) -> Array:
    magnitude = np.where(np.isfinite(expected), np.abs(expected), 0)
    scale = magnitude.max() or 1.0
    if expected.ndim > 2:  # By channel, or a detector's boxes in pixels would drown its scores.
        channels = magnitude.max((0, *range(2, expected.ndim)), keepdims=True)
        scale = np.maximum(channels, min(scale, 1.0))
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.abs(actual - expected) / scale
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.where(same, 0, np.where(np.isnan(errors), np.inf, errors))
