"""What the cost models of convolutions share: the time to fetch weights, and the sizes to try."""

from collections.abc import Callable
from statistics import geometric_mean

from onnxcc.compiler.kernels.problems import Conv2d
from onnxcc.targets import Core

_UNHIDDEN = 0.3  # the share of the shorter of fetching and multiplying that does not overlap
_SCALES = (0.35, 0.6, 1)  # of the reference size, at all of which one build should be quick


def with_weight_traffic(core: Core, cached: bool, cycles: float, size: int, passes: int) -> float:
    """The time of work that reads `size` bytes of weights `passes` times, prefetching them."""

    def one_pass(in_l3: bool) -> float:
        fetching = size / (core.l3_bandwidth if in_l3 else core.memory_bandwidth)
        return max(cycles / passes, fetching) + _UNHIDDEN * min(cycles / passes, fetching)

    again = cycles / passes if size <= core.l2 // 2 else one_pass(size < core.l3 // 2)
    return one_pass(cached) + (passes - 1) * again


def over_sizes(conv: Conv2d, cycles: Callable[[float], float]) -> float:
    """The mean of `cycles`, which takes the scale of the sides that are not fixed."""
    fixed = isinstance(conv.y.count, int) and isinstance(conv.x.count, int)
    return cycles(1) if fixed else geometric_mean(map(cycles, _SCALES))
