"""Dropout and BatchNormalization in training mode, which some models keep at inference."""

import numpy as np
import pytest
from text_models import floats, parse, run

import onnxcc


def test_dropout_follows_its_inputs():
    text = """g (float[n] x, float ratio, bool training) => (float[n] y, bool[n] mask) {
        y, mask = Dropout(x, ratio, training) }"""
    model, x = onnxcc.compile(parse(text), seed=1), floats(10_000)
    y, mask = model.run({"x": x, "ratio": 0.75, "training": True}).values()
    assert 0.23 < mask.mean() < 0.27
    np.testing.assert_array_equal(y, x * mask * 4)
    assert (model.run({"x": x, "ratio": 0.75, "training": True})["mask"] != mask).any()
    for ratio, training in (0.75, False), (0.0, True):
        y, mask = model.run({"x": x, "ratio": ratio, "training": training}).values()
        assert mask.all() and (y == x).all()


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (15, "y, m, v = BatchNormalization<training_mode=1, momentum=0.75>"),
        (9, "y, m, v, saved_mean, saved_variance = BatchNormalization"),
    ],
)
def test_batch_normalization_uses_the_batch(opset, node):
    weights = {name: np.abs(floats(3, seed=k)) for k, name in enumerate("sbuw")}
    results = ", ".join(f"float[] {name}" for name in node.partition(" =")[0].split(", "))
    model = parse(
        f"g (float[n, 3, h] x) => ({results}) {{ {node}(x, s, b, u, w) }}", opset, **weights
    )
    x = floats(2, 3, 19) + 5
    for actual, expected in zip(onnxcc.compile(model).run({"x": x}).values(), run(model, x=x)):
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-5, strict=True)
