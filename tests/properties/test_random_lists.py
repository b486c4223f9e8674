"""A few of the programs that tests/random_lists.py runs by the thousand."""

import pytest
import random_lists


@pytest.mark.parametrize("seed", range(14))
def test_programs_that_keep_lists_agree_with_onnxruntime_in_one_build(seed):
    assert random_lists.fault(random_lists.Program(seed)) is None
