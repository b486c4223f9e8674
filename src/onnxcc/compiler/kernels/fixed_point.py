"""Requantizing in vector registers: integer sums become bytes by a fixed-point multiplier.

The bias and the output's zero point are where the sums start, so all that is left is a rounding
multiplication, narrowing with saturation, and a clamp.
"""

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from onnxcc.base.dtypes import INT32, Array, DType
from onnxcc.compiler.ir.builder import Builder
from onnxcc.compiler.ir.syntax import Expression, call

_ONE = 2**31


class FixedPoint(NamedTuple):
    """Each channel's byte is `(sum + offset) * multiplier / 2**31`, rounded and clamped."""

    offsets: Array
    multipliers: Array
    low: int
    high: int

    @staticmethod
    def of(scale: Array, bias: Array, low: int, high: int) -> FixedPoint | None:
        """For `sum * scale + bias`. None if 32 bits cannot hold that to a tenth of a step."""
        scale = scale.astype(np.float64)
        if not (
            (abs(scale) > 2**-20) & (abs(scale) < 0.2) & (abs(bias) < 2**29 * abs(scale))
        ).all():
            return None
        offsets, multipliers = (np.rint(x).astype(INT32) for x in (bias / scale, scale * _ONE))
        return FixedPoint(offsets, multipliers, low, high)

    def limits(self) -> Array:
        """Two words, which hold `low` and `high` in every byte."""
        return np.repeat([self.low, self.high], 4).astype(np.uint8).view(INT32)


def store_bytes(
    out: Builder, place: Expression, sums: Sequence[Expression], lines: Expression, dtype: DType
) -> None:
    """`lines` has the multipliers for these vectors of sums, and then the limits."""
    lanes = out.target.lanes
    limits = [_once(out, "vword", lines, len(sums) * lanes + k) for k in range(2)]
    scaled = (
        out.declare("vi", "scaled", call("vrescale", each, _once(out, "viload", lines, k * lanes)))
        for k, each in enumerate(sums)
    )
    for k, some in enumerate(batched(scaled, 4, strict=False)):
        packed = call(f"vpack_{dtype}", *(some * 4)[:4], *limits)
        out.call("vstore_bytes", place + 4 * lanes * k, packed, len(some) * lanes)


def _once(out: Builder, load: str, lines: Expression, at: int) -> Expression:
    if (lines, at) not in out.known:
        out.known[lines, at] = out.declare("vi", "factor", call(load, lines + at))
    found: Expression = out.known[lines, at]
    return found
