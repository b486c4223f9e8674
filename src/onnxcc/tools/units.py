"""Quantities as people read them."""

from __future__ import annotations

from collections.abc import Sequence


def _scaled(value: float, units: Sequence[str]) -> str:
    """To three digits, in the unit that suits. Each unit is a thousand of the one before."""
    power = 0
    while value >= 999.5 * 1000**power and power < len(units) - 1:
        power += 1
    return f"{value / 1000**power:.3g} {units[power]}".rstrip()


def byte_size(count: int) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB"))


def byte_count(count: int) -> str:
    """To the byte as well, for what must fit a device."""
    return byte_size(count) + f" ({count:,} bytes)" * (count >= 1000)


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "µs", "ms", "s"))


def operations(flops: float) -> str:
    return _scaled(flops, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
