"""Verify finds the first tensor that differs. Faults are planted by plug-ins."""

import numpy as np
import pytest
from text_models import floats, parse

import onnxcc
from onnxcc.base.sources import resolve
from onnxcc.custom import Operators, standard
from onnxcc.tools.verify.checker import Checker
from onnxcc.tools.verify.compare import Comparison, compare
from onnxcc.tools.verify.peers import load_reference
from onnxcc.tools.verify.probe import Probe
from onnxcc.tools.verify.verification import first_divergence

CHAIN = parse(
    """g (float[1, 4, 6, 6] x) => (float[] y) {
        [first] a = Conv(x, w)
        [gate] b = Sigmoid(a)
        [product] c = Mul(a, b)
        [second] d = Conv(c, w)
        [end] y = Tanh(d)
    }""",
    w=floats(4, 4, 1, 1) / 2,
)


def test_a_right_model_agrees():
    result = onnxcc.verify(CHAIN, *({"x": floats(1, 4, 6, 6, seed=k)} for k in range(3)))
    assert result and result.samples == 3 and result.first is None


def test_a_fault_inside_a_fused_step_is_named():
    operators = Operators()
    operators.op("Sigmoid")(lambda x: standard("HardSigmoid", x))
    steps = onnxcc.inspect(CHAIN, plugin=operators).schedule
    assert "gate" not in [layer.name for layer in steps]
    result = onnxcc.verify(CHAIN, plugin=operators)
    assert not result
    assert (result.first.tensor.name, result.first.node) == ("b", 'Sigmoid "gate"')
    assert not result.first.fused


def test_a_fault_that_only_fusion_shows_is_found_by_bisection(tmp_path):
    source, options = resolve(CHAIN), onnxcc.Options()

    def reference(copy):
        return load_reference(copy.path)

    def build(copy):
        """An engine that gets c and all after it wrong, unless b is stored."""

        def run(feed):
            results = reference(copy)(feed)
            return {k: v + (k in "cdy" and "b" not in results) for k, v in results.items()}

        return run

    checker = Checker(Probe(source, options, tmp_path), build, reference, 1e-3)
    first = first_divergence(checker, {"x": floats(1, 4, 6, 6)}, Comparison("y", 1.0, False))
    assert (first.tensor.name, first.fused) == ("c", True)


@pytest.mark.parametrize(
    ("actual", "expected", "agrees"),
    [
        ([100.05, 0.05], [100.0, 0.0], True),
        ([100.2], [100.0], False),
        ([np.nan, np.inf], [np.nan, np.inf], True),
        ([np.nan], [1.0], False),
        ([1.0], [np.inf], False),
        ([100001], [100000], False),
        ([[1.0]], [1.0], False),
        ([[[600.0], [0.6]]], [[[600.0], [0.5]]], False),
    ],
)
def test_what_counts_as_agreeing(actual, expected, agrees):
    assert compare("t", np.array(actual), np.array(expected), 1e-3).agrees == agrees
