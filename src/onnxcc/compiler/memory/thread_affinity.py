"""A second, roomier way to place the buffers, for runs on several threads.

Threads share a buffer from front to back. In the tight plan, one thread's part of a buffer often
lies where another thread wrote before, and each cache line has to be taken from that core. Here,
buffers that take turns in a stretch of the arena are centred in it, so each half stays with its
threads. Between the core complexes of a server, that saves up to a sixth of a run.
"""

from bisect import bisect_left, insort
from collections.abc import Mapping

from onnxcc.compiler.memory.liveness import Key, Lifetime
from onnxcc.compiler.memory.offsets import Spans

_MOST = 64  # stretches; a model that needs more keeps to the tight plan


def stretches(spans: Spans[Key], sizes: Mapping[Key, int]) -> dict[Key, int]:
    """A number for each buffer, which no other has while it lives. Empty if that takes too many."""
    numbers: dict[Key, int] = {}
    taken: list[list[Lifetime]] = [[] for _ in range(_MOST)]
    for key in sorted(spans, key=lambda key: -sizes[key]):
        number = next((k for k, lives in enumerate(taken) if _fits(spans[key], lives)), None)
        if number is None:
            return {}
        numbers[key] = number
        insort(taken[number], spans[key])
    return numbers


def _fits(span: Lifetime, lives: list[Lifetime]) -> bool:
    at = bisect_left(lives, span)
    neighbours = lives[max(at - 1, 0) : at + 1]
    return all(other.last < span.first or other.first > span.last for other in neighbours)
