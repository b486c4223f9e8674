"""A batch gives the same results when it goes through layers one image at a time."""

import math

import fuzz
import numpy as np
import pytest
from random_networks import random_network
from text_models import floats, parse, run

import onnxcc
from onnxcc.compiler.passes import batches


@pytest.fixture
def loops(monkeypatch, tmp_path):
    """Loop wherever that is allowed, whatever it costs, and list the loops."""
    made, loop = [], batches._loop
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name, value in (("_CALL", -(2**40)), ("_GROWTH", math.inf)):
        monkeypatch.setattr(batches, name, value)
    monkeypatch.setattr(batches, "_loop", lambda *given: made.append(loop(*given)) or made[-1])
    return made


def assert_agrees(model, shapes):
    compiled = onnxcc.compile(model, threads=2)
    for shape in shapes:
        x = floats(*shape)
        for got, expected in zip(compiled.run({"x": x}).values(), run(model, x=x), strict=True):
            np.testing.assert_allclose(got, expected, 1e-4, 1e-4, strict=True)


@pytest.mark.parametrize("first", [300, 325])
def test_random_graphs(first, loops):
    assert fuzz.faults([fuzz.graph_of(seed) for seed in range(first, first + fuzz.PACK)]) == {}
    assert loops


@pytest.mark.parametrize("seed", range(3))
def test_random_networks(seed, loops):
    assert_agrees(random_network(seed, ["n", 3, "h", "w"]), [(3, 3, 21, 19), (1, 3, 6, 9)])
    assert loops


def test_images_that_meet_each_other(loops):
    text = """g (float[n, 6, 6] x) => (a, b, c, d, e, f) {
        r = Tanh(x)
        m = ReduceMean <axes = [0]> (r)
        a = Sub(r, m)
        b = Softmax <axis = 0> (r)
        back = Slice(r, minus, far, zero, minus)
        c = Mul(r, back)
        size = Shape(x)
        count = Gather(size, zero)
        real = Cast <to = 1> (count)
        d = Div(r, real)
        pairs = Reshape(r, twos)
        e = Exp(pairs)
        scores = MatMul(r, x)
        weights = Softmax(scores)
        f = MatMul(weights, r)
    }"""
    model = parse(text, minus=[-1], far=[-99], zero=[0], twos=[-1, 2, 36])
    assert_agrees(model, [(2, 6, 6), (6, 6, 6)])
    assert loops


def test_the_arena_does_not_grow_with_the_batch():
    text = """g (float[n, 3, 128, 128] x) => (y) {
        a = Conv(x, first)
        b = Conv(a, second)
        y = GlobalAveragePool(b)
    }"""
    model = parse(text, first=floats(32, 3, 3, 3), second=floats(32, 32, 1, 1))
    one, many = (onnxcc.inspect(model, {"x": floats(n, 3, 128, 128)}) for n in (1, 8))
    assert many.memory.arena == one.memory.arena
    assert sum(layer.flops for layer in many.schedule) == 8 * sum(k.flops for k in one.schedule)
