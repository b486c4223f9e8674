"""Times repeated calls of a function."""

import time
from collections.abc import Callable


def repeated(call: Callable[[], object], seconds: float) -> list[float]:
    """The times of calls that take about `seconds` in all, after one that warms the caches."""
    call()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        call()
        times.append(time.perf_counter() - start)
    return times
