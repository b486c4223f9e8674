"""A few of the damaged files that tests/mutants.py makes by the thousand."""

from collections import Counter

import mutants


def test_damaged_models_are_refused_or_run():
    outcomes = Counter(mutants.outcome(seed, running=seed < 60) for seed in range(600))
    assert outcomes.keys() == {"refused", "compiled"}
