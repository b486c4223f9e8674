"""What becomes of a row of sums: bytes by a fixed-point multiplication, or exact integers.

The kernels multiply signed bytes and ignore the input's zero point. Its share of each sum is a
constant, which is added here.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from onnxcc.base.dtypes import INT32, UINT8, Array, DType, integer_range, storage_type
from onnxcc.compiler.ir.builder import Builder, Library
from onnxcc.compiler.ir.syntax import OFFSET, Expression, Function, call, pointer_type
from onnxcc.targets.integer_units import Rounding

_SETTINGS = ("factor", "shift", "low", "high")  # the first words of a requantizing table
_TIE_BITS = 16
_FEWEST_BITS, _MOST_BITS = 8, 22  # of the fraction of a step


@dataclass(frozen=True)
class Scaling:
    """`table` has a constant for each channel or, if `dtype` is a byte, the settings and then a
    multiplier and an offset for each:

        clamp((multiply_high(sum * factor, multiplier) + offset) >> shift, low, high)
    """

    dtype: DType
    rule: Rounding | None
    table: Array = field(compare=False, repr=False)

    @staticmethod
    def exact(constants: Array) -> Scaling:
        return Scaling(INT32, None, constants)

    @staticmethod
    def rounding(
        dtype: DType, scale: Array, bias: Array, zero: int, limits: tuple[int, int], largest: Array
    ) -> Scaling | None:
        """For `round(sum * scale + bias) + zero`, where no sum is larger than `largest`.

        None if 32 bits cannot hold both the largest value and enough of a fraction.
        """
        if not (np.isfinite(scale).all() and np.isfinite(bias).all()):
            return None
        reach, most = np.abs(scale) * largest, max(int(largest.max()), 1)
        # A channel whose bias alone saturates it needs no more than that.
        offset = np.clip(bias + zero + 0.5, limits[0] - reach - 1, limits[1] + reach + 1)
        widest = max(np.abs(scale).max() * most, (reach + np.abs(offset)).max(), 1)
        shift = min(math.floor(math.log2((2**29 - 2**20) / widest)), _MOST_BITS)
        factor = 1 << max(31 - most.bit_length(), 0)
        if shift < _FEWEST_BITS:
            return None
        pairs = np.rint(np.column_stack([scale * 2**32 / factor, offset]) * 2**shift)
        # Helium reads the pairs of four channels at a time, from any channel on.
        table = np.concatenate([[factor, shift, *limits], pairs.ravel(), np.zeros(6)])
        # With scales such as powers of two the arithmetic is exact, and halves are common.
        exact = not (np.concatenate([scale, bias]) * 2 ** min(shift, _TIE_BITS) % 1).any()
        rule = Rounding(dtype == UINT8, limits == integer_range(dtype), zero % 2 if exact else None)
        return Scaling(dtype, rule, table.astype(INT32))


class Finisher:
    """Builds the calls that finish rows of sums, in a function that has the `table`."""

    def __init__(self, out: Builder, scaling: Scaling, table: Expression) -> None:
        self._out, self._table, self._settings = out, table, list[Expression]()
        if scaling.rule is None:
            self._function, self._words = out.library.function(_add_constants), 1
            return
        self._function = out.library.function(_requantize, scaling.dtype, scaling.rule)
        self._settings = [out.declare("int32_t", n, table[k]) for k, n in enumerate(_SETTINGS)]
        self._table, self._words = table + len(_SETTINGS), 2

    def row(
        self, target: Expression, sums: Expression, first: Expression | int, count: Expression
    ) -> None:
        """For `count` channels from the `first`."""
        constants = self._table + first * self._words
        self._out.call(self._function, target, sums, constants, count, *self._settings)


def _add_constants(library: Library) -> Function:
    out = Builder(library)
    target, sums = out.parameter("int32_t *", "target"), out.parameter("const int32_t *", "sums")
    constants, count = out.parameter("const int32_t *", "constants"), out.parameter(OFFSET, "count")
    with out.range("c", 0, count, kind=OFFSET) as c:
        out.assign(target[c], sums[c] + constants[c])
    return out.function("add_constants", inline=True)


def _requantize(library: Library, dtype: DType, rule: Rounding) -> Function:
    out, unit = Builder(library), library.target.isa.integer_unit
    assert unit is not None
    target = out.parameter(pointer_type(dtype, writable=True), "target")
    sums, pairs = (out.parameter("const int32_t *", name) for name in ("sums", "pairs"))
    count = out.parameter(OFFSET, "count")
    factor, shift, low, high = (out.parameter("int32_t", name) for name in _SETTINGS)
    with out.range("c", 0, count, kind=OFFSET) as c:
        scaled = call("multiply_high", sums[c] * factor, pairs[2 * c]) + pairs[2 * c + 1]
        if rule.ties is not None:  # one less matters only to a half that has just been rounded up
            scaled = out.declare("int32_t", "scaled", scaled)
            scaled -= ((scaled >> shift) + rule.ties) & 1
        value: Expression = out.declare("int32_t", "value", scaled >> shift)
        if rule.saturates:
            value = call(f"saturate_{dtype}", value)
        else:
            value = (value < low).choose(low, (value > high).choose(high, value))
        out.assign(target[c], value.cast(storage_type(dtype)))
    function = out.function(f"requantize_{dtype}", inline=True)
    function.intrinsic = unit.requantize(rule)
    return function
