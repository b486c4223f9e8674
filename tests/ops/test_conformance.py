"""ONNX's node tests: each passes, or is listed in one of the two files beside this one.

Tests of one opset are compiled together, since most of the time of a small build is overhead.
"""

import fnmatch
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import pytest
from mutants import node_tests
from onnx import numpy_helper
from onnx.backend.test.runner import Runner

import onnxcc
from onnxcc import backend
from onnxcc.base import sources
from onnxcc.base.options import Options
from onnxcc.compiler import pipeline
from onnxcc.frontend.infer import Specialize

SHARDS = 8
_PACK = 60


def _listed(name):
    lines = Path(__file__).with_name(name).read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


REFUSED, DIFFERENT = _listed("refused.txt"), _listed("different.txt")


def _matches(case, patterns):
    return any(fnmatch.fnmatchcase(case.name, pattern) for pattern in patterns)


def _array(x):
    if isinstance(x, list | None):  # a sequence, or an empty optional value
        return x and _arrays(x)
    return numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def _arrays(values):
    return list(map(_array, values))


def _compare(expected, actual, case):
    """ONNX's own comparison cannot take a scalar in a sequence, and skips a sequence's length."""
    for wanted, got in zip(expected, actual, strict=True):
        if isinstance(wanted, list):
            assert isinstance(got, list)
            _compare(wanted, got, case)
        else:
            Runner.assert_similar_outputs([wanted], [got], case.rtol, case.atol)


def _member(case):
    """The case's model under names of its own, with the inputs that name axes frozen."""
    model = onnx.compose.add_prefix(case.model, f"{case.name}/", rename_functions=False)
    feed = dict(zip((value.name for value in model.graph.input), _arrays(case.data_sets[0][0])))
    while True:
        error = pipeline.trace(pipeline.prepare(sources.resolve(model), Options()), Options()).error
        if not isinstance(error, Specialize) or "rank" in error.needs.values():
            return model, feed
        model.graph.initializer.extend(numpy_helper.from_array(feed.pop(n), n) for n in error.needs)


def _failures(pack):
    model, feed = onnx.ModelProto(), {}
    for case in pack:
        member, own = _member(case)
        model.MergeFrom(member)
        feed |= own
    results = iter(backend.prepare(model, threads=1).run(feed))
    for case in pack:
        expected = _arrays(case.data_sets[0][1])
        actual = [next(results) for _ in expected]
        try:
            _compare(expected, actual, case)
        except AssertionError as error:
            yield f"{case.name}: {error}"


@pytest.mark.parametrize("shard", range(SHARDS))
def test_node_tests_pass(shard):
    groups = defaultdict(list)
    for case in node_tests():
        if not _matches(case, REFUSED + DIFFERENT):
            groups[str(case.model.opset_import)].append(case)
    packs = [group[k : k + _PACK] for group in groups.values() for k in range(0, len(group), _PACK)]
    assert not [failure for pack in packs[shard::SHARDS] for failure in _failures(pack)]


@pytest.mark.parametrize("pattern", DIFFERENT)
def test_each_test_listed_as_different_runs_and_differs(pattern):
    """These are strict expected failures: one that comes to pass must leave the list."""
    groups = defaultdict(list)
    for case in (case for case in node_tests() if _matches(case, [pattern])):
        groups[str(case.model.opset_import)].append(case)
    for pack in groups.values():
        failed = [failure.partition(":")[0] for failure in _failures(pack)]
        assert failed == [case.name for case in pack]


@pytest.mark.parametrize("pattern", REFUSED)
def test_refusals_name_their_cause(pattern):
    for case in (case for case in node_tests() if _matches(case, [pattern])):
        with pytest.raises(onnxcc.Error, match=r"not support|not a tensor|training|images"):
            backend.prepare(case.model).run(_arrays(case.data_sets[0][0]))


def test_the_lists_name_only_tests_that_exist():
    assert [p for p in REFUSED + DIFFERENT if not any(_matches(c, [p]) for c in node_tests())] == []


def test_an_input_that_names_axes_gets_a_build_for_each_value():
    node, x = onnx.helper.make_node("ReduceSum", ["x", "axes"], ["y"]), np.float32([[1, 2], [3, 4]])
    assert backend.run_node(node, [x, np.array([0])])["y"].tolist() == [[4, 6]]
    assert backend.run_node(node, [x, np.array([1])])[0].tolist() == [[3], [7]]
