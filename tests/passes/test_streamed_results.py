"""Models give the same results whether they are streamed or not."""

import random

import numpy as np
import pytest
from layers import Layers, errors
from random_networks import Network, QuantizedNetwork, random_network
from text_models import floats, parse, run

import onnxcc
from onnxcc.compiler.passes.streaming import regions, search

# The declared shape of the input, and the shapes that are fed.
SHAPES = [
    ([1, 3, 37, 23], [(1, 3, 37, 23)]),
    (["n", 6, 29, 10], [(1, 6, 29, 10), (3, 6, 29, 10)]),
    (["n", 3, "h", "w"], [(1, 3, 41, 19), (2, 3, 6, 9), (1, 3, 1, 1)]),
    ([2, 9, "h", 7], [(2, 9, 32, 7), (2, 9, 3, 7)]),
]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def stream_at_random(monkeypatch, seed):
    """Have the planner take long regions whatever they cost, since any that it offers must work."""
    chance, taken = random.Random(seed), []

    def any_way(table, budget):
        way, end = [], len(table)
        while end:
            way.append(max(table[end - 1], key=lambda c: search._length(c) * chance.random()))
            end -= search._length(way[-1])
        taken.extend(choice for choice in way if isinstance(choice, regions.Region))
        return tuple(reversed(way))

    for name in ("_CALL", "_PER_WEIGHT", "_PER_MOVED_BYTE"):
        monkeypatch.setattr(regions, name, 0)
    monkeypatch.setattr(search, "_quickest", any_way)
    return taken


def assert_close(got, expected):
    for one, other in zip(got.values(), expected, strict=True):
        assert one.shape == other.shape
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=2e-5 * np.abs(other).max(initial=0))


def assert_unchanged(model, shapes, **options):
    streamed = onnxcc.compile(model, optimize="memory", **options)
    whole = onnxcc.compile(model, optimize="speed", **options)
    for seed, shape in enumerate(shapes):
        feed = {"x": floats(*shape, seed=seed)}
        assert_close(streamed.run(feed), list(whole.run(feed).values()))


@pytest.mark.parametrize("seed", range(4))
def test_random_networks_as_planned(seed):
    declared, shapes = SHAPES[seed % len(SHAPES)]
    assert_unchanged(random_network(seed, declared), shapes, threads=2)


@pytest.mark.parametrize("seed", range(100, 112))
def test_random_networks_in_any_regions(seed, monkeypatch):
    taken = stream_at_random(monkeypatch, seed)
    declared, shapes = SHAPES[seed % len(SHAPES)]
    model = random_network(seed, declared)
    streamed = onnxcc.compile(model, optimize="memory", target="scalar" if seed % 3 else "host")
    assert taken
    for shape in shapes:
        x = floats(*shape)
        assert_close(streamed.run({"x": x}), run(model, x=x))


@pytest.mark.parametrize("seed", range(200, 206))
def test_quantized_networks_in_any_regions(seed, monkeypatch):
    taken = stream_at_random(monkeypatch, seed)
    declared, shapes = SHAPES[seed % len(SHAPES)]
    model = random_network(seed, declared, kind=QuantizedNetwork)
    assert_unchanged(model, shapes, target="scalar" if seed % 2 else "host")
    assert taken


def test_a_padded_total_is_not_read_past_its_input(monkeypatch):
    stream_at_random(monkeypatch, 0)
    network = Network([1, 4, 30, 6])
    pooled = network.node("GlobalMaxPool", network.conv("x", 8, 3))
    padded = network.node("Pad", pooled, network.constant([0, 50, 0, 0, 0, 50, 0, 0]))
    assert_unchanged(network.model(padded), [network.shape])


def test_products_over_a_sequence():
    model = parse(
        """g (float[n, s, 16] x) => (float[n, s, 16] y) {
            wide = MatMul(x, up)
            active = Relu(wide)
            narrow = MatMul(active, down)
            y = Add(x, narrow)
        }""",
        up=floats(16, 96),
        down=floats(96, 16, seed=1),
    )
    assert_unchanged(model, [(1, 77, 16), (3, 5, 16), (2, 0, 16), (0, 4, 16)])


def test_layers_inside_a_loop_leave_what_they_capture_alone():
    model = parse(
        """g (float[1, 8, 40, 12] x) => (float[1, 8, 40, 12] y) {
            captured = Conv<pads = [1, 1, 1, 1]>(x, first)
            y = Loop(trips, , x) <body = step (int64 i, bool go, float[1, 8, 40, 12] state)
                    => (bool again, float[1, 8, 40, 12] next) {
                again = Identity(go)
                wide = Conv<pads = [1, 1, 1, 1]>(state, up)
                active = Tanh(wide)
                narrow = Conv<pads = [1, 1, 1, 1]>(active, down)
                sum = Add(narrow, captured)
                next = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(sum)
            }>
        }""",
        trips=np.int64(3),
        first=floats(8, 8, 3, 3) / 8,
        up=floats(64, 8, 3, 3, seed=1) / 8,
        down=floats(8, 64, 3, 3, seed=2) / 24,
    )
    assert_unchanged(model, [(1, 8, 40, 12)])


def test_layers_are_streamed_for_speed_where_memory_is_slow(tmp_path):
    net = Layers()
    y = net.input(net.normal(1, 8, 101, 96), free=(0, 2))
    for shape, attributes in [
        ((96, 8, 1, 1), {}),
        ((96, 1, 3, 3), {"group": 96, "pads": [1, 1, 1, 1], "strides": [2, 2]}),
        ((8, 96, 1, 1), {}),
    ]:
        y = net.node("Relu", net.node("Conv", y, net.normal(*shape), **attributes))
    net.output(y)
    assert "slide" in net.kernels(target="cortex-a53") - net.kernels(target="x86-64-avx2")
    assert max(errors(net.run(tmp_path, "cortex-a53"), net.plainly()).values()) < 1e-5
