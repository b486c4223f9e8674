"""Integer kernels against ONNX's definitions, as onnxruntime computes them node by node."""

from functools import cache

import numpy as np
import pytest
import text_models
from layers import TARGETS, Layers

ZERO = np.uint8(99)

# Channels, height, width, filters, kernel, and attributes.
CONVOLUTIONS = [
    (64, 7, 11, 48, 1, {}),
    (67, 13, 5, 35, 1, {}),
    (32, 9, 9, 16, 1, {"strides": [2, 2]}),
    (3, 23, 37, 19, 3, {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
    (16, 11, 13, 64, 3, {"pads": [1, 0, 1, 2]}),
    (18, 11, 7, 20, 3, {"group": 2, "dilations": [2, 1], "pads": [2, 1, 2, 1]}),
    (37, 9, 17, 37, 3, {"group": 37, "pads": [1, 1, 1, 1]}),
    (24, 9, 12, 24, 5, {"group": 24, "strides": [2, 2], "pads": [2, 2, 2, 2]}),
    (16, 6, 8, 16, 3, {"group": 16, "dilations": [2, 2], "pads": [2, 2, 2, 2]}),
    (16, 5, 7, 16, 3, {"group": 16, "pads": [1, 1, 1, 1]}),
]


def steps(net, dtype, *shape):
    """Half are at the ends of the range, where a sum of two products would saturate 16 bits."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return net.random.integers(low - 128, high + 128, shape).clip(low, high).astype(dtype)


def geometry(net, case, dtype, weight_type):
    channels, *size, filters, kernel, attributes = case
    x = net.input(steps(net, dtype, 2, channels, *size), free=(0, 2, 3) * (channels % 2))
    depth = channels // attributes.get("group", 1)
    weights = steps(net, weight_type, filters, depth, kernel, kernel)
    symmetric = weight_type == np.int8 and channels == 16  # which some targets multiply quicker
    return x, np.maximum(weights, -127) if symmetric else weights, attributes


@cache
def exact_sums():
    net, expected = Layers(), {}

    def by_floats(op, x, w, zeros, **attributes):
        plain = Layers()
        centred = plain.input(x.astype("f") - zeros[0]), w.astype("f") - zeros[1]
        name = plain.output(plain.node(op, *centred, **attributes))
        return text_models.session(plain.model()).run([name], plain.feed)[0].astype(np.int32)

    for k, case in enumerate(CONVOLUTIONS):
        dtype, weight_type = (np.uint8, np.int8)[k % 2], (np.int8, np.int8, np.uint8)[k % 3]
        x, w, attributes = geometry(net, case, dtype, weight_type)
        zeros = dtype(101), weight_type(0 if k % 3 == 0 else 90)
        given = net.input(np.array(zeros[0])) if k in (1, 4) else zeros[0]
        name = net.output(net.node("ConvInteger", x, w, given, zeros[1], **attributes))
        expected[name] = by_floats("Conv", net.feed[x], w, zeros, **attributes)
    for dtype in (np.uint8, np.int8):
        x, w = net.input(steps(net, dtype, 3, 13, 71), free=(1,)), steps(net, dtype, 71, 53)
        zeros = np.array(77, dtype), steps(net, dtype, 53)
        name = net.output(net.node("MatMulInteger", x, w, net.input(zeros[0]), zeros[1]))
        expected[name] = by_floats("MatMul", net.feed[x], w, zeros)
    return net, expected


@cache
def quantized_layers():
    net = Layers()

    def real(name, scale=0.02, zero=ZERO):
        return net.node("DequantizeLinear", name, np.float32(scale), zero)

    def quantized(name, scale=0.02, zero=ZERO):
        return net.node("QuantizeLinear", name, np.float32(scale), zero)

    def weights(w, axis):
        scales = net.random.uniform(0.5, 1, w.shape[axis]) / 128 / np.sqrt(w.size / w.shape[axis])
        return net.node("DequantizeLinear", w, scales.astype("f"), axis=axis)

    for k, case in enumerate(CONVOLUTIONS):
        zero = (np.uint8(99), np.int8(-128))[k % 2]
        x, w, attributes = geometry(net, case, zero.dtype, np.int8)
        y = net.node("Conv", real(x, zero=zero), weights(w, 0), net.normal(len(w)), **attributes)
        if k % 3 == 1:
            y = net.node("Clip", y, np.float32(-0.3), np.float32(2))
        elif k % 3 == 2:
            y = net.node("Mul", y, net.node("Sigmoid", y))
        y = quantized(y, zero=zero)
        if k > 6:  # through a table, which moves no byte by more than its input moves
            y = quantized(net.node("Tanh", real(y, 0.004, zero)), 0.004, zero)
        net.output(net.node("Transpose", y, perm=[0, 2, 3, 1]))
    a, b = (net.input(steps(net, np.uint8, 1, 32, 10, 12)) for _ in "ab")
    y = net.node("Conv", real(a), weights(steps(net, np.int8, 32, 32, 1, 1), 0))
    y = net.node("Relu", net.node("Add", y, real(b, 0.011)))
    net.output(quantized(net.node("Concat", y, real(a), real(b, 0.013), axis=1)))
    net.output(
        quantized(net.node("MaxPool", real(a), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4))
    )
    gate = real(quantized(net.node("Sigmoid", real(b)), 1 / 255, np.uint8(0)), 1 / 255, np.uint8(0))
    net.output(quantized(net.node("Mul", real(b), gate)))
    flat = net.node("Flatten", real(a), axis=2)
    net.output(
        quantized(net.node("Gemm", flat, weights(steps(net, np.int8, 21, 120), 0), transB=1))
    )
    names = [output.name for output in net.outputs]
    return net, dict(zip(names, text_models.session(net.model()).run(names, net.feed)))


BUILDS = [{"target": target} for target in TARGETS] + [{"optimize": "memory"}]


@pytest.mark.parametrize("options", BUILDS, ids=lambda options: str(*options.values()))
def test_sums_are_exact(options, tmp_path):
    net, expected = exact_sums()
    np.testing.assert_equal(net.run(tmp_path, **options), expected)


@pytest.mark.parametrize("options", BUILDS, ids=lambda options: str(*options.values()))
def test_quantized_layers_are_within_one_step(options, tmp_path):
    net, expected = quantized_layers()
    for name, result in net.run(tmp_path, **options).items():
        distance = np.abs(result.astype(int) - expected[name])
        assert len(np.unique(result)) > 30, name
        assert distance.max() <= 1, name
        assert distance.mean() < 0.01, name


@pytest.mark.parametrize("network", [exact_sums, quantized_layers])
def test_products_are_made_of_bytes(network):
    kernels = network()[0].kernels(target=TARGETS[0]) - {"loops", "depthwise"}
    assert kernels >= {"pointwise uint8", "indirect uint8", "matmul uint8"}
    assert all(name.endswith("uint8") for name in kernels)


def test_quantizing_on_arm_rounds_each_near_tie_as_a_division_would(tmp_path):
    net, expected = Layers(), {}
    for scale in np.float32([1 / 255, 0.0422835, 3, 2 - 2**-23, 7e-9]):
        ties = np.float32(np.arange(-140, 140) + 0.5) * scale
        near = (ties.view(np.int32)[:, None] + np.arange(-2, 3, dtype=np.int32)).view(np.float32)
        x = np.float32([-np.inf, np.inf, 0, 1e25, *near.ravel()])
        name = net.output(net.node("QuantizeLinear", net.input(x), scale, np.int8(3)))
        expected[name] = np.clip(np.rint(x / scale) + 3, -128, 127).tolist()
    assert {k: y.tolist() for k, y in net.run(tmp_path, "cortex-a72").items()} == expected
    assert "vunscale(" in (tmp_path / "c/model.c").read_text()
