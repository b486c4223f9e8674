"""Buffers that are alive together never overlap, at any sizes, and the arena is near its bound."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_networks import random_network, scheduled

from onnxcc.compiler.memory import offsets
from onnxcc.compiler.memory.liveness import Lifetime, lifetimes, live_bytes
from onnxcc.compiler.memory.placement import Placement
from onnxcc.compiler.memory.thread_affinity import stretches
from onnxcc.compiler.schedule import Repeat, walk

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
lives = st.builds(lambda at, n: Lifetime(at, at + n), st.integers(0, 30), st.integers(0, 45))
counts = st.sampled_from([0, 1, 64, 65, 4096]) | st.integers(0, 10**6)


def together(spans):
    for one, other in itertools.combinations(spans, 2):
        if spans[one].first <= spans[other].last and spans[other].first <= spans[one].last:
            yield one, other


def assert_apart(placement, sizes):
    at = placement.offsets(sizes)
    assert at.keys() == sizes.keys()
    assert all(offset % 64 == 0 for offset in at.values())
    assert all(at[key] + size <= placement.height(sizes) for key, size in sizes.items())
    for one, other in together(placement.spans):
        assert at[one] + sizes[one] <= at[other] or at[other] + sizes[other] <= at[one]


@pytest.mark.parametrize("crowded", [False, True])
@seeded
@given(st.lists(st.tuples(lives, counts, counts), max_size=24))
def test_no_overlap_at_the_planned_sizes_or_at_any_others(crowded, buffers):
    spans, planned, others = ({k: b[field] for k, b in enumerate(buffers)} for field in range(3))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(offsets, "_EFFORT", -(10**9) if crowded else 2000)
        placement = Placement(spans, offsets.stack(spans, planned, others), {})
    for sizes in (planned, others):
        assert_apart(placement, sizes)
        assert placement.lower_bound(sizes) <= placement.height(sizes)


@seeded
@given(st.lists(lives, max_size=24))
def test_slots_are_shared_by_turns_and_none_is_spare(found):
    spans = dict(enumerate(found))
    slots = offsets.colour(spans)
    assert all(slots[one] != slots[other] for one, other in together(spans))
    assert len(set(slots.values())) == max(live_bytes(spans, dict.fromkeys(spans, 1)))


@seeded
@given(st.lists(st.tuples(lives, counts), max_size=24))
def test_stretches_are_shared_by_turns(buffers):
    spans, sizes = ({k: b[field] for k, b in enumerate(buffers)} for field in range(2))
    numbers = stretches(spans, sizes)
    assert numbers.keys() == spans.keys()
    assert all(numbers[one] != numbers[other] for one, other in together(spans))


def test_too_many_stretches_leave_the_tight_plan():
    assert not stretches(dict.fromkeys(range(300), Lifetime(0, 1)), dict.fromkeys(range(300), 64))


@pytest.mark.parametrize("optimize", ["speed", "memory"])
@pytest.mark.parametrize("seed", range(8))
def test_networks_are_within_a_twentieth_of_their_bound(seed, optimize):
    _, placement = scheduled(random_network(seed, [1, 3, "h", 24], blocks=8), optimize)
    sizes = {buffer: buffer.nominal_bytes for buffer in placement.spans}
    assert_apart(placement, sizes)
    assert placement.height(sizes) <= 1.05 * placement.lower_bound(sizes)


def test_what_a_loop_shares_with_the_outside_lives_through_all_of_it():
    schedule, _ = scheduled(random_network(0, [1, 3, 200, 24]), "memory")
    spans, steps = lifetimes(schedule), list(walk(schedule.steps))
    shared = []
    for start, loop in enumerate(steps):
        if isinstance(loop, Repeat):
            inside = list(walk(loop.body))
            outside = {b for step in steps if step not in inside for b in schedule.buffers(step)}
            used = {b for step in inside for b in schedule.buffers(step)} & outside & spans.keys()
            shared += [(spans[buffer], start, start + len(inside)) for buffer in used]
    assert shared
    assert all(span.first <= start and end <= span.last for span, start, end in shared)


def test_a_stack_is_chosen_that_suits_other_sizes_too():
    spans = dict(enumerate(Lifetime(*span) for span in [(2, 3), (0, 1), (1, 2), (2, 2)]))
    planned, other = dict(enumerate([64, 64, 192, 128])), dict(enumerate([64, 512, 512, 512]))
    placement = Placement(spans, offsets.stack(spans, planned, other), {})
    assert [placement.height(sizes) for sizes in (planned, other)] == [384, 1088]
