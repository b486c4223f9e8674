"""Real numbers as integer expressions, each with its range and a bound on its error.

Every operation picks its own scale from the ranges, so that nothing overflows, and adds up what
its roundings can lose. The caller decides from that bound whether the result is good enough.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from onnxcc.base.dtypes import DType
from onnxcc.loops import Scalar, apply, const
from onnxcc.loops.primitives import LOG_BITS

_FAR = 256
_NEGLIGIBLE = 1e-12  # the share by which a ratio of two scales may miss an integer


class NotFixed(Exception):
    """An expression has no fixed-point form, or none that is precise enough."""


def _split(value: Scalar) -> tuple[Scalar, Scalar]:
    """As something plus a constant. Constants are gathered, so that they cost one addition."""
    if value.op in ("add", "sub") and value.args[1].op == "const":
        return value.args[0], value.args[1] if value.op == "add" else -value.args[1]
    return value, const(0, value.dtype)


def _sum(a: Scalar, b: Scalar) -> Scalar:
    if b.op == "const":
        rest, constant = _split(a)
        return rest + (constant + b)
    (first, one), (second, other) = _split(a), _split(b)
    return _sum(b, a) if a.op == "const" else (first + second) + (one + other)


@dataclass(frozen=True)
class Fixed:
    """The number `value * unit`, where `value` lies from `low` to `high` and `unit` is positive.

    It differs from the true number x by at most `error + relative * abs(x)`.
    """

    value: Scalar
    unit: float
    low: int
    high: int
    error: float = 0
    relative: float = 0

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    @property
    def largest(self) -> float:
        return self.magnitude * self.unit

    @property
    def worst(self) -> float:
        """The bound on the error, whatever the number."""
        if self.relative >= 0.5:
            raise NotFixed
        return (self.error + self.relative * self.largest) / (1 - self.relative)

    def times(self, factor: float) -> Fixed:
        """By a constant, which costs nothing but its sign."""
        if not 1e-100 < abs(factor) * self.unit < 1e100:
            raise NotFixed
        scaled = replace(self, unit=self.unit * abs(factor), error=self.error * abs(factor))
        if factor > 0:
            return scaled
        return replace(scaled, value=-self.value, low=-self.high, high=-self.low)

    def multiplied(self, factor: int) -> Fixed:
        """The same number, in a unit that is `factor` times smaller."""
        low, high = self.low * factor, self.high * factor
        rest, constant = _split(self.value)
        value = rest * factor + constant * factor
        return replace(self, value=value, unit=self.unit / factor, low=low, high=high)

    def shifted(self, bits: int) -> Fixed:
        """The same number, without its last bits."""
        if bits <= 0:
            return self
        unit, value = self.unit * 2**bits, apply("shr", self.value, bits)
        return Fixed(
            value, unit, self.low >> bits, self.high >> bits, self.error + unit, self.relative
        )

    def within(self, limit: int) -> Fixed:
        """With a magnitude of at most `limit`."""
        return self.shifted((-(-self.magnitude // limit) - 1).bit_length() * (self.magnitude > 0))


@dataclass(frozen=True)
class Arithmetic:
    """In one signed type. Values keep to half of its range, which leaves room for rounding."""

    dtype: DType

    @property
    def limit(self) -> int:
        return 1 << (8 * self.dtype.itemsize - 2)

    def adopt(self, x: Fixed) -> Fixed:
        """A number whose value has any integer type."""
        x = x.within(self.limit)
        return replace(x, value=x.value.cast(self.dtype))

    def constant(self, number: float) -> Fixed:
        if not math.isfinite(number):
            raise NotFixed
        one = int(number != 0)
        return Fixed(const(one, self.dtype), 1, one, one).times(number or 1)

    def finest_unit(self, largest: float) -> float:
        """The smallest power of two in which a number can be counted."""
        return float(2.0 ** math.ceil(math.log2(max(largest, 1e-100) / self.limit)))

    def in_unit(self, x: Fixed, unit: float) -> Fixed:
        """By a shift, a multiplication and a shift, of which the most precise choice is taken."""
        if x.magnitude == 0:
            return replace(x, unit=unit)

        def choices() -> Iterator[tuple[float, int, int, int]]:
            for before in range(x.magnitude.bit_length()):
                ratio, size = x.unit * 2**before / unit, -(-x.magnitude >> before)
                room = math.floor(math.log2(self.limit / (size * ratio)))
                for after in (0, min(max(room, 0), self.limit.bit_length() - 1)):
                    factor = round(ratio * 2**after)
                    missed = abs(factor / 2**after - ratio)
                    lost = size * missed * (missed > _NEGLIGIBLE * ratio)
                    if size * factor <= 1.5 * self.limit:
                        yield lost + ratio * (before > 0) + (after > 0), before, factor, after

        if not (found := min(choices(), default=None)):
            raise NotFixed
        lost, before, factor, after = found
        if factor == 0:
            return Fixed(const(0, self.dtype), unit, 0, 0, x.worst + x.largest)
        result = x.shifted(before).multiplied(factor).shifted(after)
        return replace(result, unit=unit, error=x.error + lost * unit)

    def aligned(self, numbers: Sequence[Fixed], largest: float) -> list[Fixed]:
        """In one unit, in which `largest` fits. That is one of their own if it loses nothing."""
        units = [x.unit for x in numbers if x.magnitude] or [1]
        unit = min(units)
        whole = all(abs(each / unit - round(each / unit)) <= _NEGLIGIBLE for each in units)
        if whole and largest <= self.limit * unit:
            return [self.in_unit(x, unit) for x in numbers]
        # A power of two saves the last multiplication, but a number of many bits is best shifted.
        widest = max(numbers, key=lambda x: x.magnitude).unit
        plain, shifting = (
            [self.in_unit(x, unit) for x in numbers]
            for unit in (self.finest_unit(largest), widest * self.finest_unit(largest / widest))
        )
        return (
            shifting if 64 * sum(x.error for x in shifting) < sum(x.error for x in plain) else plain
        )

    def add(self, x: Fixed, y: Fixed) -> Fixed:
        x, y = sorted(self.aligned((x, y), x.largest + y.largest), key=lambda z: -z.relative)
        error = x.error + y.worst + x.relative * (y.largest + y.worst)
        total = Fixed(
            _sum(x.value, y.value), x.unit, x.low + y.low, x.high + y.high, error, x.relative
        )
        return total.within(self.limit + self.limit // 4)

    def either(self, x: Fixed, y: Fixed, choose: Callable[[Scalar, Scalar], Scalar]) -> Fixed:
        """The one of two numbers that `choose` gives."""
        x, y = self.aligned((x, y), max(x.largest, y.largest))
        low, high = min(x.low, y.low), max(x.high, y.high)
        return Fixed(choose(x.value, y.value), x.unit, low, high, max(x.worst, y.worst))

    def multiply(self, x: Fixed, y: Fixed) -> Fixed:
        square, bits = x is y, [0, 0]
        while (sizes := [-(-z.magnitude >> k) for z, k in zip((x, y), bits)]) and (
            sizes[0] * sizes[1] > self.limit
        ):
            bits[sizes[1] > sizes[0]] += 1
        x, y = x.shifted(bits[0]), y.shifted(bits[1])
        ends = [a * b for a in (x.low, x.high) for b in (y.low, y.high)]
        low = max(min(ends), 0) if square and bits[0] == bits[1] else min(ends)
        error = sum(a.error * (b.largest + b.worst) * (1 + a.relative) for a, b in ((x, y), (y, x)))
        relative = (1 + x.relative) * (1 + y.relative) - 1
        return Fixed(x.value * y.value, x.unit * y.unit, low, max(ends), error, relative)

    def divide(self, x: Fixed, y: Fixed) -> Fixed:
        """By a number that is known to be positive."""
        y = y.within(math.isqrt(self.limit))
        if y.low <= 0:
            raise NotFixed
        if x.magnitude**2 <= self.limit:  # then the quotient's unit can be a power of two
            x = self.in_unit(x, y.unit * self.finest_unit(x.largest / y.unit))
        x = x.multiplied(max(self.limit // max(x.magnitude, 1), 1))
        unit, least = x.unit / y.unit, y.low * y.unit
        ends = [a // b + up for a in (x.low, x.high) for b in (y.low, y.high) for up in (0, 1)]
        relative = x.relative + (y.error / least + y.relative) / (1 - min(y.relative, 0.5))
        value = apply("quotient", x.value, y.value)
        return Fixed(value, unit, min(ends), max(ends), x.error / least + unit, relative)

    def square_root(self, x: Fixed) -> Fixed:
        if x.low < 0:
            raise NotFixed
        x = x.multiplied(max(self.limit // max(x.magnitude, 1), 1))
        unit, least = math.sqrt(x.unit), math.sqrt(x.low * x.unit)
        # |sqrt(a) - sqrt(b)| is at most sqrt(|a - b|), and at most |a - b| / sqrt(a).
        error = min(math.sqrt(x.worst), x.worst / least if least else math.inf)
        return Fixed(
            apply("isqrt", x.value), unit, math.isqrt(x.low), math.isqrt(x.high), error + unit
        )

    def logarithm(self, x: Fixed) -> Fixed:
        """The natural one."""
        if x.low <= 0 or 2 * x.worst >= x.low * x.unit:
            raise NotFixed
        low, high = ((end.bit_length() + k) << LOG_BITS for end, k in ((x.low, -1), (x.high, 0)))
        binary = Fixed(apply("ilog2", x.value), 2.0**-LOG_BITS, low, high, 2.0 ** (1 - LOG_BITS))
        result = self.add(binary.times(math.log(2)), self.constant(math.log(x.unit)))
        return replace(result, error=result.error + 2 * x.worst / (x.low * x.unit))

    def nearest(self, x: Fixed, tolerance: float, reach: float) -> Scalar:
        """The nearest integer, if x is within `tolerance` wherever it is no larger than `reach`."""
        if x.largest > _FAR * (reach + x.error):  # its bits are better spent on what matters
            most = math.ceil(2 * (reach + x.error) / x.unit)
            value = apply("min", apply("max", x.value, -most), most)
            x = replace(x, value=value, low=-most, high=most)
        whole = self.in_unit(x, 1) if x.largest <= self.limit and round(x.unit) else None
        if whole and whole.value.op != "shr" and whole.worst <= tolerance / 16:
            return whole.value
        unit = (
            x.unit if math.log2(x.unit).is_integer() and x.unit < 1 else self.finest_unit(x.largest)
        )
        x = self.in_unit(x, max(unit, 1 / self.limit))
        if x.unit >= 1 or x.error + x.relative * reach > tolerance:
            raise NotFixed
        bits = round(-math.log2(x.unit))
        half = const(1 << (bits - 1), self.dtype)
        if x.worst == 0:  # a tie is then a true one, and goes to the even side as ONNX says
            half += (apply("shr", x.value, bits) & 1) - 1
        return apply("shr", _sum(x.value, half), bits)
