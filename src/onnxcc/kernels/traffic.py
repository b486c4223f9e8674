"""What it costs to bring a layer's weights to the core, for the kernels' cost models."""

from __future__ import annotations

from dataclasses import dataclass

from onnxcc.target import Target

# Bytes that one core reads in a cycle.
_FROM_L3 = 16
_FROM_MEMORY = 10
_UNHIDDEN = 0.3  # the share of the shorter of fetching and multiplying that does not overlap


@dataclass(frozen=True)
class Traffic:
    target: Target
    model_bytes: int  # of all the weights, which decides whether they stay cached between runs

    def overlapped(self, cycles: float, weight_bytes: int, passes: int) -> float:
        """The time of work that reads its weights `passes` times while it prefetches them."""
        cached = 4 * self.model_bytes < self.target.l3
        first = weight_bytes / (_FROM_L3 if cached else _FROM_MEMORY)
        again = 0.0
        if weight_bytes > self.target.l2 // 2:
            again = weight_bytes / (
                _FROM_L3 if weight_bytes < self.target.l3 // 2 else _FROM_MEMORY
            )
        each = cycles / passes
        return _together(each, first) + (passes - 1) * _together(each, again)


def _together(work: float, fetching: float) -> float:
    return max(work, fetching) + _UNHIDDEN * min(work, fetching)
