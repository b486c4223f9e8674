"""Quantized operators lose their floats on small cores, and stay within a step of onnxruntime."""

from functools import cache

import numpy as np
import onnx
import pytest
import text_models
from layers import Layers
from random_networks import scheduled
from toolchains import CORTEX, needs, output_of

import onnxcc
from onnxcc.base.dtypes import FLOATS
from onnxcc.loops.rewrite import nodes

F = np.float32
ZERO, OTHER_ZERO = np.int8(-7), np.int8(11)
PADDED = {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "strides": [2, 2]}


class Quantized(Layers):
    def real(self, *shape, scale=0.031, zero=ZERO):
        kind = np.iinfo(zero.dtype)
        steps = self.random.integers(kind.min, kind.max + 1, shape or (1, 6, 9, 10), zero.dtype)
        return self.node("DequantizeLinear", self.input(steps), F(scale), zero)

    def filters(self, *shape):
        steps = self.random.integers(-127, 128, shape, np.int8)
        return self.node("DequantizeLinear", steps, F(0.002))

    def steps(self, name, scale=0.043, zero=OTHER_ZERO):
        return self.node("QuantizeLinear", name, F(scale), zero)

    def of(self, op, *others, **attributes):
        return self.node(op, self.real(), *others, **attributes)


def residual(n):
    def convolved():
        return n.node("Conv", n.real(), n.filters(6, 6, 3, 3), n.normal(6), pads=[1] * 4)

    return n.node("Relu", n.node("Add", convolved(), convolved()))


def probabilities(n, *shape, axis=-1):
    return n.steps(n.node("Softmax", n.real(*shape, scale=0.3), axis=axis), 1 / 256, np.int8(-128))


def one_dimensional(n):
    return n.node("Conv", n.real(2, 9, 40), n.filters(5, 9, 3), dilations=[4], pads=[8, 0])


LAYERS = {
    "add": lambda n: n.steps(n.of("Add", n.real(scale=0.017, zero=np.uint8(130)))),
    "add_constants": lambda n: n.steps(n.of("Sub", n.normal(6, 1, 1))),
    "add_int16": lambda n: n.steps(
        n.of("Add", n.real(scale=1e-4, zero=np.int16(0))), 2.13e-4, np.int16(0)
    ),
    "multiply": lambda n: n.steps(n.of("Mul", n.real(1, 6, 1, 1, scale=0.007))),
    "divide": lambda n: n.steps(n.of("Div", n.real(1, 6, 9, 1, zero=np.int8(3)))),
    "maximum": lambda n: n.steps(n.of("Max", n.real(scale=0.02))),
    "concat": lambda n: n.steps(n.of("Concat", n.real(scale=0.02), axis=1)),
    "pad": lambda n: n.steps(n.of("Pad", np.int64([0, 0, 1, 2] * 2), F(0.5))),
    "batch_norm": lambda n: n.steps(
        n.of("BatchNormalization", n.normal(6), n.normal(6), n.normal(6), n.normal(6) ** 2 + 1)
    ),
    "prelu": lambda n: n.steps(n.of("PRelu", n.normal(6, 1, 1))),
    "sigmoid": lambda n: n.steps(n.of("Sigmoid"), 1 / 256, np.int8(-128)),
    "hard_swish": lambda n: n.steps(n.of("HardSwish")),
    "max_pool": lambda n: n.steps(n.of("MaxPool", **PADDED), 0.031, np.int8(-7)),
    "average_pool": lambda n: n.steps(n.of("AveragePool", **PADDED), 0.0171),
    "wide_pool": lambda n: n.steps(n.of("AveragePool", kernel_shape=[5, 5]), 0.0071),
    "global_pool": lambda n: n.steps(n.node("GlobalAveragePool", n.real(1, 99, 7, 7)), 0.0071),
    "resize": lambda n: n.steps(n.of("Resize", "", F([1, 1, 2, 1.5]), mode="linear")),
    "softmax": lambda n: probabilities(n, 40, 12),
    "long_softmax": lambda n: probabilities(n, 9, 1000),
    "channel_softmax": lambda n: probabilities(n, 1, 5, 8, 8, axis=1),
    "log_softmax": lambda n: n.steps(n.node("LogSoftmax", n.real(40, 12)), 1 / 16, np.int8(127)),
    "layer_norm": lambda n: n.steps(
        n.node("LayerNormalization", n.real(9, 64), n.normal(64), n.normal(64))
    ),
    "instance_norm": lambda n: n.steps(n.of("InstanceNormalization", n.normal(6), n.normal(6))),
    "product_of_two": lambda n: n.steps(n.of("MatMul", n.real(1, 6, 10, 7)), 0.37),
    "transposed": lambda n: n.steps(n.of("ConvTranspose", n.filters(6, 4, 3, 3), strides=[2, 2])),
    "volume": lambda n: n.steps(n.node("Conv", n.real(1, 2, 5, 5, 5), n.filters(4, 2, 2, 2, 2))),
    "one_dimensional": lambda n: n.steps(one_dimensional(n)),
    "unrounded_residual": lambda n: n.steps(residual(n)),
    "threshold": lambda n: n.steps(n.node("Where", n.of("Greater", F(0.5)), n.real(), F(1))),
    "argmax": lambda n: n.of("ArgMax", axis=1),
}


def network(*names):
    net = Quantized()
    for name in names:
        net.output(LAYERS[name](net))
    return net


def with_int16(net):
    model = net.model()
    model.opset_import[0].version, model.ir_version = 21, 10
    return model


def floats_in(model):
    steps = filter(None, scheduled(model, "memory", "cortex-m0")[0].stored.values())
    return [node for step in steps for node in nodes(step.value) if node.dtype in FLOATS]


@cache
def outcomes():
    net = network(*LAYERS)
    actual = onnxcc.compile(with_int16(net), target="scalar").run(net.feed)
    expected = text_models.session(with_int16(net)).run(None, net.feed)
    return dict(zip(LAYERS, zip(actual.values(), expected)))


@pytest.mark.parametrize("name", LAYERS)
def test_within_one_step_and_without_floats(name):
    actual, expected = outcomes()[name]
    distance = np.abs(actual.astype(int) - expected)
    assert len(np.unique(expected)) > 5
    assert distance.max() <= (name != "argmax")
    assert distance.mean() < 0.01
    assert not floats_in(with_int16(network(name)))


def test_a_true_tie_goes_to_the_even_side():
    net = Quantized()
    pooled = net.node("AveragePool", net.real(scale=0.25), kernel_shape=[2, 2])
    name = net.output(net.steps(pooled, 0.25))
    (expected,) = text_models.session(net.model()).run(None, net.feed)
    actual = onnxcc.compile(net.model(), target="scalar").run(net.feed)[name]
    np.testing.assert_array_equal(actual, expected)


def test_what_fixed_point_cannot_hold_stays_in_floats():
    net = Quantized()
    huge = net.node("Exp", net.node("Mul", net.real(scale=0.1), net.real(scale=0.04)))
    name = net.output(net.steps(net.node("Div", net.real(), huge)))
    (expected,) = text_models.session(net.model()).run(None, net.feed)
    actual = onnxcc.compile(net.model(), target="scalar").run(net.feed)[name]
    assert np.abs(actual.astype(int) - expected).max() <= 1


def test_a_quantized_recurrent_layer_has_no_floats(tmp_path):
    text = "g (float[5, 1, 6] x) => (float[1, 1, 8] h) { idle, h = GRU<hidden_size = 8>(x, w, r) }"
    weights = {"w": text_models.floats(1, 24, 6) / 3, "r": text_models.floats(1, 24, 8) / 3}
    model, path = text_models.parse(text, **weights), tmp_path / "int8.onnx"
    sample = {"x": text_models.floats(5, 1, 6)}
    onnxcc.quantize(model, path, sample, all_integer=True, integer_io=True)
    assert not floats_in(onnx.load(path))


@needs(*CORTEX)
def test_a_cortex_m0_needs_no_floats_and_no_wide_indices(tmp_path):
    net = network("one_dimensional", "add", "sigmoid", "max_pool", "average_pool", "global_pool")
    project = onnxcc.export(net.model(), tmp_path, target="cortex-m0")
    assert project.make("check").endswith("passed\n")
    called = set(output_of("arm-none-eabi-nm", "-uj", tmp_path / "model.o").split())
    assert called <= {
        "memcpy",
        "memmove",
        "memset",
        "__aeabi_idiv",
        "__aeabi_idivmod",
        "__aeabi_uidiv",
        "__aeabi_uidivmod",
    }
