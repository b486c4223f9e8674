"""Formats byte counts, durations and other quantities for people."""

from collections.abc import Sequence


def _scaled(value: float, units: Sequence[str]) -> str:
    """Format to three significant digits. Each unit is a thousand times the one before."""
    power = 0
    while value >= 999.5 * 1000**power and power < len(units) - 1:
        power += 1
    return f"{value / 1000**power:.3g} {units[power]}".rstrip()


def byte_size(count: int) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB"))


def byte_count(count: int) -> str:
    """Like `byte_size`, followed by the exact count, which matters on a small device."""
    return f"{byte_size(count)} ({count:,} bytes)" if count >= 1000 else byte_size(count)


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "µs", "ms", "s"))


def operations(flops: float) -> str:
    return _scaled(flops, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
