"""`verify` on models with random operators."""

import numpy as np
import pytest
from text_models import floats, parse

import onnxcc
from onnxcc.custom import Operators

pytest.importorskip("onnxruntime")

NOISY = parse("g (float[2, n] x) => (y) { r = RandomNormalLike(x)  s = Add(x, r)  y = Relu(s) }", 9)
FEED = {"x": floats(2, 40)}


def test_every_random_operator_passes():
    model = parse(
        """g (float[2, n] x) => (a, b, c, d, e, f, g, h) <bool training = {1}> {
        g, h = Dropout(x, "", training)
        a = RandomUniform<shape=[9], low=2.0, high=3.0>()
        b = RandomNormal<shape=[3, 2], dtype=11>()
        c = RandomUniformLike(x)  d = RandomNormalLike<seed=1.0>(b)
        e = Bernoulli(c)  f = Multinomial<sample_size=9>(x) }""",
        15,
    )
    assert onnxcc.verify(model, FEED)


def test_a_loop_that_waits_for_a_rare_draw_ends():
    model = parse(
        """g (bool c) => (y) {
        y = Loop(, c) <body = b(int64 i, bool p) => (bool again, float u) {
            u = RandomUniform<shape: ints = []>()  rare = Constant<value = float {0.01}>()
            again = Greater(u, rare) }> }""".replace("(, c)", '("", c)')
    )
    assert onnxcc.verify(model, {"c": np.array(True)})


def test_a_fault_behind_a_random_operator_is_found():
    wrong = Operators()
    wrong.op("Relu")(lambda x: x.map(abs))
    assert onnxcc.verify(NOISY, FEED, seed=1, exported=True)
    assert onnxcc.verify(NOISY, FEED, plugin=wrong).first.tensor.name == "y"
