"""Offset assignment: decides which buffers lie on which. It sees only sizes and lifetimes.

Buffers are taken in turn, those that are alive when memory is fullest first and among them the
longest-lived, and each drops into the lowest gap that holds it. While the result is above the lower
bound, those that stuck out go first and it is tried again. That soon goes round in circles, so
every few attempts start afresh, from an order by size and length of life, shaken by a fixed seed.
Symbolic sizes give several cases, which propose orders in turn. Last, if the stack is still too
tall in one, buffers of its tallest pile are moved about.
"""

import heapq
import itertools
import math
import random
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter

import numpy as np

from onnxcc.compiler.memory.liveness import Key, Lifetime, live_bytes

Spans = Mapping[Key, Lifetime]

_ATTEMPTS = 300  # reorderings tried while the arena is above its lower bound
_MOVES = 100  # of single buffers, while it is still above that bound
_NEAR = 1.01
_AFRESH = 4  # attempts from one fresh start to the next
_EFFORT = 500_000  # pairs of live buffers that all the attempts together may look at
_BRIEF = 32  # steps; where too many are alive together, longer lives are dealt with apart


def colour(spans: Spans[Key]) -> dict[Key, int]:
    """Interval colouring: the fewest numbers that differ among all that are alive together."""
    numbers: dict[Key, int] = {}
    busy: list[tuple[int, int]] = []  # until when, and which
    for key in sorted(spans, key=spans.__getitem__):
        free = busy and busy[0][0] < spans[key].first
        numbers[key] = heapq.heappop(busy)[1] if free else len(busy)
        heapq.heappush(busy, (spans[key].last, numbers[key]))
    return numbers


def _neighbours(spans: Spans[Key]) -> dict[Key, list[Key]]:
    neighbours: dict[Key, list[Key]] = {}
    alive: list[Key] = []
    for key in sorted(spans, key=spans.__getitem__):
        neighbours[key] = [other for other in alive if spans[other].last >= spans[key].first]
        for other in neighbours[key]:
            neighbours[other].append(key)
        alive = [*neighbours[key], key]
    return neighbours


def _drop(
    order: list[Key], sizes: Mapping[Key, int], neighbours: Mapping[Key, list[Key]]
) -> dict[Key, int]:
    taken: dict[Key, tuple[int, int]] = {}
    for key in order:
        at, size = 0, sizes[key]
        for start, end in sorted(filter(None, map(taken.get, neighbours[key]))):
            if start >= at + size:
                break
            at = end if end > at else at
        taken[key] = at, at + size
    return {key: start for key, (start, _) in taken.items()}


def _orders(spans: Spans[Key], sizes: Mapping[Key, int]) -> Iterator[list[Key]]:
    """Without end, ways to stack the buffers from the bottom up that may suit these sizes."""
    neighbours, loads = _neighbours(spans), np.array(live_bytes(spans, sizes), float)
    chance = random.Random(0)

    def urgency(key: Key) -> tuple[float, int]:
        first, last = spans[key]
        return -loads[first : last + 1].max(), first - last

    def shaken(key: Key) -> float:
        life: float = (spans[key].last - spans[key].first + 1) ** chance.random()
        return -sizes[key] * life * (1 + chance.random())

    order, bound = sorted(spans, key=urgency), loads.max()
    for attempt in itertools.count(1):
        offsets = _drop(order, sizes, neighbours)
        yield sorted(offsets, key=offsets.__getitem__)
        within = {key: offsets[key] + sizes[key] <= bound for key in order}
        order.sort(key=within.__getitem__ if attempt % _AFRESH else shaken)


def starts_of(below: Mapping[Key, list[Key]], sizes: Mapping[Key, int]) -> dict[Key, int]:
    """Each buffer starts where the highest of those below it ends."""
    found: dict[Key, int] = {}
    for key, others in below.items():
        found[key] = max([found[other] + sizes[other] for other in others]) if others else 0
    return found


def _tallest_pile(below: Mapping[Key, list[Key]], sizes: Mapping[Key, int]) -> list[Key]:
    ends = {key: at + sizes[key] for key, at in starts_of(below, sizes).items()}
    pile, choices = [], list(ends)
    while choices:
        pile.append(max(choices, key=ends.__getitem__))
        choices = below[pile[-1]]
    return pile


def _packed(spans: Spans[Key], cases: Sequence[Mapping[Key, int]], attempts: int) -> list[Key]:
    """The buffers from the bottom up. The case of sizes that fits worst counts most."""
    bounds, chance = [max(1, *live_bytes(spans, sizes)) for sizes in cases], random.Random(0)

    score = math.inf, math.inf

    def judged(order: list[Key]) -> tuple[tuple[float, float], list[Key], list[Key]]:
        """How far above the bounds an order is, with the pile that is most to blame."""
        below, piles, excess = _resting(order, spans), [], []
        for sizes, bound in zip(cases, bounds):
            piles.append(_tallest_pile(below, sizes))
            excess.append(max(sum(map(sizes.__getitem__, piles[-1])) / bound - _NEAR, 0))
            if excess[-1] > score[0]:  # it has lost to the best so far
                break
        return (max(excess), sum(excess)), order, piles[excess.index(max(excess))]

    in_turn = zip(*(_orders(spans, sizes) for sizes in cases))
    orders = map(judged, itertools.chain.from_iterable(in_turn))
    score, order, pile = next(orders)
    for _ in range(attempts):
        if score[0]:
            score, order, pile = min((score, order, pile), next(orders), key=itemgetter(0))
    for _ in range(min(attempts, _MOVES)):
        if score[1]:
            key, other = chance.sample(pile, 2)
            moved = [each for each in order if each != key]
            moved.insert(moved.index(other) + chance.randrange(2), key)
            # A move that changes nothing is kept, since it often takes two to gain.
            score, order, pile = min(judged(moved), (score, order, pile), key=itemgetter(0))
    return order


def _shelved(spans: Spans[Key], sizes: Mapping[Key, int]) -> list[Key]:
    """Likewise, in linear time however many are alive: buffers of a size take turns on shelves."""
    by_size: dict[int, dict[Key, Lifetime]] = {}
    for key, span in spans.items():
        by_size.setdefault(sizes[key], {})[key] = span
    shelves = (colour(group) for group in by_size.values())
    return [key for shelf in shelves for key in sorted(shelf, key=shelf.__getitem__)]


def _resting(order: Iterable[Key], spans: Spans[Key]) -> dict[Key, list[Key]]:
    """What each buffer lands on, if they are dropped in this order onto a line of time."""
    starts, tops = [0], list[Key | None]([None])  # from each start on, which is uppermost
    below: dict[Key, list[Key]] = {}
    for key in order:
        first, end = spans[key].first, spans[key].last + 1
        under = tops[bisect_right(starts, first) - 1 : bisect_left(starts, end)]
        below[key] = [other for other in dict.fromkeys(under) if other is not None]
        covered = slice(bisect_left(starts, first), bisect_right(starts, end))
        starts[covered], tops[covered] = (first, end), (key, tops[covered.stop - 1])
    return below


def stack(
    spans: Spans[Key], sizes: Mapping[Key, int], *other_sizes: Mapping[Key, int]
) -> dict[Key, list[Key]]:
    """For each buffer those that it lies on, which come before it.

    The stack is to be low at `sizes` and at all the `other_sizes`.
    """
    alive = live_bytes(spans, dict.fromkeys(spans, 1))
    pairs = sum(alive[span.first] for span in spans.values())
    crowded = pairs > _EFFORT + _BRIEF * len(spans)
    lasting = {k: span for k, span in spans.items() if crowded and span.last - span.first > _BRIEF}
    others = {key: span for key, span in spans.items() if key not in lasting}
    attempts = min(_ATTEMPTS, _EFFORT // max(pairs, 1))
    packed = _packed(others, [sizes, *other_sizes], attempts)
    return _resting([*_shelved(lasting, sizes), *packed], spans)
