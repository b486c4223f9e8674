"""The self-test passes what a near tie can change, and no more."""

import subprocess

import numpy as np
import pytest
from text_models import floats, parse
from toolchains import STRICT

import onnxcc

RANKING = """g (float[60] x) => (float[40, 4] y) { v, i = TopK(x, k) y = Gather(table, i) }"""
MASK = "g (float[8000] x) => (bool[8000] y) { y = Greater(x, one) }"
CONSTANTS = {"k": np.int64([40]), "table": floats(60, 4), "one": np.float32(1)}


def passes(text, x, change, folder):
    """With the vector's expected output changed."""
    model = parse(text, **CONSTANTS)
    project, vector = onnxcc.export(model, folder, {"x": x}), folder / "test_vector.bin"
    y = onnxcc.compile(model).run({"x": x})["y"]
    vector.write_bytes(vector.read_bytes()[: -y.nbytes] + change(y).tobytes())
    project.make(STRICT, "selftest")
    return subprocess.run(folder / "selftest", capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("spacing", "change", "right"),
    [
        (1e-6, lambda y: y[::-1], True),
        (1e-6, lambda y: np.concatenate([y[2:], floats(2, 4, seed=1)]), True),
        (1e-6, lambda y: y * np.float32(1.02), False),
        (1e-6, lambda y: y[[0] * 40], False),
        (1e-2, lambda y: y[::-1], False),  # no tie
    ],
)
def test_a_list(spacing, change, right, tmp_path):
    x = np.float32(1 + spacing * np.arange(60))
    assert passes(RANKING, x, change, tmp_path) == right


@pytest.mark.parametrize(("flipped", "right"), [(20, True), (200, False)])
def test_a_map(flipped, right, tmp_path):
    x = np.concatenate([np.ones(20, np.float32), floats(7980)])
    assert passes(MASK, x, lambda y: y ^ (np.arange(8000) < flipped), tmp_path) == right
