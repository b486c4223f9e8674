"""Fast arithmetic changes no answer that is exact in plain float32, and a tensor has one value."""

from functools import cache

import numpy as np
import pytest
import text_models
from layers import TARGETS, Layers
from text_models import floats, parse, run
from toolchains import needs

import onnxcc

PAIRED = TARGETS[0]
SAME = {"pads": [1, 1, 1, 1]}


def expected_of(net):
    names = [output.name for output in net.outputs]
    return dict(zip(names, text_models.session(net.model()).run(names, net.feed)))


@cache
def exact_results():
    net, zero = Layers(), np.float32(0)
    mask = net.input((net.random.random((1, 16, 31, 29)) > 0.99).astype("f"))
    pixels = net.input(net.random.integers(0, 256, (1, 16, 31, 29)).astype("f"))
    ones, each = np.ones((16, 16, 3, 3), "f"), np.eye(16, dtype="f")[..., None, None]
    positive = np.abs(net.normal(16, 16, 3, 3)) + np.float32(0.1)
    for weights in (ones, ones * each, positive * each, ones / 9):
        net.output(net.node("Greater", net.node("Conv", mask, weights, **SAME), zero))
    net.output(net.node("Conv", pixels, np.rint(net.normal(32, 16, 3, 3) * 9), **SAME))
    # With trained weights, only a window of zeros has an exact sum.
    holes = net.normal(1, 16, 31, 29)
    holes[..., 4:17, 9:20] = 0
    holes, trained = net.input(holes), net.normal(16, 16, 3, 3)
    deep = net.node("Conv", net.node("Relu", net.node("Conv", holes, trained, **SAME)), trained)
    net.output(net.node("Equal", deep, zero))
    biased = net.node("Conv", holes, trained, np.full(16, 3, "f"), **SAME)
    net.output(net.node("Equal", biased, np.float32(3)))
    flat = net.input(np.arange(256, dtype="f").repeat(49).reshape(256, 1, 7, 7))
    mean = net.node("Div", net.node("Conv", flat, np.ones((1, 1, 7, 7), "f")), np.float32(49))
    net.output(net.node("Floor", mean))
    counts = net.input(np.arange(49 * 40, step=49, dtype="i4").astype("u1").reshape(40, 1))
    sums = net.node("Cast", net.node("MatMulInteger", counts, np.full((1, 16), 49, "i1")), to=1)
    net.output(net.node("Cast", net.node("Div", sums, np.float32(49)), to=6))
    base, exponent = (net.input(x.astype("f")) for x in np.mgrid[1:20, :5])
    net.output(net.node("Floor", net.node("Pow", base, exponent)))
    return net, expected_of(net)


@pytest.mark.parametrize("target", ["host", PAIRED, "scalar", "aarch64-linux"])
def test_exact_results_stay_exact(target, tmp_path):
    net, expected = exact_results()
    np.testing.assert_equal(net.run(tmp_path, target), expected)


def test_trained_layers_keep_their_fast_kernels():
    net = Layers()
    x = net.input(net.normal(1, 32, 30, 30))
    y = net.node("LeakyRelu", net.node("Conv", x, net.normal(32, 32, 3, 3), **SAME))
    net.output(net.node("Greater", net.node("Conv", y, net.normal(32, 32, 3, 3)), np.float32(0)))
    assert {name.split()[0] for name in net.kernels()} == {"loops", "winograd"}


@pytest.mark.parametrize("target", ["host", PAIRED, "scalar"])
def test_an_outlier_stays_inside_its_receptive_field(target, tmp_path):
    net, fields = Layers(), {}
    for outlier, stride in ((1e3, 1), (65535, 1), (-1e20, 1), (65535, 2), (3e38, 2)):
        x = net.normal(1, 24, 40, 40)
        places = [(0, 0), (11, 12), (23, 17), (25, 19), (39, 33)]
        marks = np.zeros((42, 42), bool)
        for y, column in places:
            x[0, y % 24, y, column], marks[y : y + 3, column : column + 3] = outlier, True
        weights = net.normal(32, 24, 3, 3) / 15
        conv = net.node("Conv", net.input(x), weights, net.normal(32), strides=[stride] * 2, **SAME)
        fields[net.output(conv)] = marks[1:-1:stride, 1:-1:stride]
    assert any(name.startswith("winograd") for name in net.kernels(target=target))
    actual = net.run(tmp_path, target)
    for name, expected in net.plainly().items():
        error = np.abs(actual[name] - expected) / np.abs(expected).max(1)  # of each pixel's size
        assert error[..., ~fields[name]].max() < 2e-4, name


@pytest.mark.parametrize("zeros", [np.s_[5, 7], np.s_[5], np.s_[5:7, :40]])
def test_a_large_input_does_not_leak_through_a_zero_weight(zeros, tmp_path):
    net = Layers()
    x, weights = net.normal(40, 128), net.normal(128, 128)
    weights[zeros] = 0
    large = (weights == 0).any(1)
    x[:, large] = 10.0 ** np.linspace(2, 30, 40)[:, None]
    name, deaf = net.output(net.node("MatMul", net.input(x), weights)), ~weights[large].any(0)
    expected = x[:, ~large].astype(float) @ weights[~large]
    assert np.abs(net.run(tmp_path, PAIRED)[name] - expected)[:, deaf].max() < 1e-3


@cache
def shared_products():
    net = Layers()
    for dtype in (np.float32, np.float16, np.float64):
        x, k = net.input(net.normal(60, 37).astype(dtype)), dtype(0.37)
        product = net.node("Mul", x, k)
        for h in (product, net.node("LeakyRelu", x), net.node("Add", net.node("Mul", x, x), k)):
            least = net.node("ReduceMin", h, np.array([1]))
            net.output(net.node("ReduceMin", net.node("Sub", h, least), np.array([1])))
            differs = net.node("Cast", net.node("Not", net.node("Equal", h, least)), to=1)
            net.output(net.node("ReduceMin", differs, np.array([1])))
        net.output(
            net.node("Sub", net.node("Mul", x, k), net.input(net.feed[x] * k))
            if dtype != np.float16
            else net.node("Sub", product, product)
        )
    return net


@pytest.mark.parametrize("target", ["host", "scalar", "aarch64-linux"])
def test_every_reader_of_a_tensor_sees_one_value(target, tmp_path):
    assert [name for name, y in shared_products().run(tmp_path, target).items() if y.any()] == []


@needs("make", "gcc")
def test_gcc_keeps_one_value_too(tmp_path):
    net = shared_products()
    project = onnxcc.export(net.model(), tmp_path, check=False)
    project.make("CC=gcc")
    assert [name for name, y in project.run(net.feed).items() if y.any()] == []


def test_softmax_of_a_huge_product_is_finite():
    model = parse("g (float[n, t] x) => (y) { h = Mul(x, c)  y = Softmax(h) }", c=np.float32(1e10))
    x = floats(300, 20)
    np.testing.assert_array_equal(onnxcc.compile(model).run({"x": x})["y"], run(model, x=x)[0])


def test_float16_is_rounded_as_it_would_be_when_stored():
    model = parse("g (float[n] x) => (y) { h = Cast<to = 10>(x)  y = Cast<to = 1>(h) }")
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype("f")
    with np.errstate(all="ignore"):
        x = np.concatenate(
            [every * np.float32(1 + k * 2.0**-12) for k in range(5)] + [every * 0.75]
        )
        expected = x.astype(np.float16).astype("f")
    np.testing.assert_array_equal(onnxcc.compile(model).run({"x": x})["y"], expected)


def test_simplify_folds_no_division_into_exact_weights():
    text = "g (float[1, 1, 7, 7] x) => (y) { s = Conv(x, w)  q = Div(s, k)  y = Floor(q) }"
    model = parse(text, w=np.ones((1, 1, 7, 7), "f"), k=np.float32(49))
    assert onnxcc.simplify(model).after["Div"] == 1
