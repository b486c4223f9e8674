"""Sizes equated in any order get one expression, which has the value of each."""

import itertools
import random

import pytest

from onnxcc import symbolic
from onnxcc.loops.scope import Scope, require_equal

_FORMS = (
    lambda a, b: a,
    lambda a, b: a - 2,
    lambda a, b: a + 1,
    lambda a, b: a + b,
    lambda a, b: 2 * a - b,
    lambda a, b: (a + 1) // 2,
    lambda a, b: 2 * (a // 2),
    lambda a, b: a * b,
    lambda a, b: symbolic.maximum(a, b) - 2,
)
_BROADCASTS = (symbolic.broadcast, lambda a, b: symbolic.broadcast(a, b) + 1)


def free_sizes(scope, count):
    return [scope.size("n", "", plan_time=True, low=0, limit=999, nominal=8) for _ in range(count)]


@pytest.mark.parametrize("first", [0, 300])
def test_any_order_of_equalities_keeps_values(first):
    for seed in range(first, first + 300):
        generator = random.Random(seed)
        with Scope().active() as scope:
            values = {size: generator.choice([4, 4, 4, 6]) for size in free_sizes(scope, 5)}
            groups = {}
            for _ in range(25):
                a, b = generator.sample([*values], 2)
                forms = _FORMS + _BROADCASTS * (values[a] == values[b])
                dim = generator.choice(forms)(a.expr, b.expr)
                groups.setdefault(int(symbolic.evaluate(dim, values.get)), []).append(dim)
            for _ in range(12):
                group = generator.choice([*groups.values()])
                require_equal(*generator.choices(group, k=2), "{} and {}")
            for value, group in groups.items():
                for dim in map(scope.canonical, group):
                    assert symbolic.evaluate(dim, values.get) == value, seed
                    assert scope.canonical(dim) == dim, seed


@pytest.mark.parametrize("seed", range(20))
def test_a_chain_of_equalities_leaves_one_size(seed):
    generator = random.Random(seed)
    with Scope().active() as scope:
        sizes = [size.expr for size in free_sizes(scope, 5)]
        generator.shuffle(sizes)
        pairs = [(a + k, b + k) for k, (a, b) in enumerate(itertools.pairwise(sizes))]
        pairs += [(a // 2, b // 2) for a, b in zip(sizes, sizes[2:])]
        for pair in generator.sample(pairs, len(pairs)):
            require_equal(*generator.sample(pair, 2), "{} and {}")
        for form in _FORMS + _BROADCASTS:
            assert len({scope.canonical(form(size, sizes[0])) for size in sizes}) == 1
