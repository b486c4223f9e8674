"""Each float32 kernel against its plain definition, at every vector width."""

from functools import cache

import numpy as np
import pytest
from layers import TARGETS, Layers, errors

import onnxcc

PAIRED = TARGETS[0]

# Batch, channels, height, width, filters, kernel, and attributes.
CONVOLUTIONS = [
    (1, 67, 13, 11, 71, (1, 1), {}),
    (2, 131, 9, 17, 97, (1, 1), {}),
    (2, 16, 19, 23, 3, (1, 1), {}),
    (1, 96, 11, 13, 128, (1, 1), {"strides": [2, 2]}),
    (1, 3, 37, 41, 19, (3, 3), {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
    (2, 3, 29, 31, 64, (7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
    (1, 37, 23, 29, 41, (3, 3), {"pads": [1, 1, 1, 1]}),
    (1, 160, 20, 19, 144, (3, 3), {"pads": [1, 0, 1, 2]}),
    (2, 43, 47, 41, 64, (3, 3), {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
    (1, 32, 41, 43, 32, (3, 3), {"dilations": [2, 3], "pads": [2, 3, 2, 3]}),
    (1, 64, 31, 29, 96, (3, 3), {"group": 2, "pads": [1, 1, 1, 1]}),
    (1, 32, 31, 37, 32, (5, 5), {"strides": [2, 2], "pads": [2, 2, 2, 2]}),
    (1, 32, 19, 37, 48, (1, 7), {"pads": [0, 3, 0, 3]}),
    (1, 24, 13, 17, 24, (2, 2), {"pads": [0, 0, 1, 1]}),
    (1, 12, 7, 5, 18, (3, 3), {"group": 3, "strides": [3, 1], "pads": [2, 2, 2, 2]}),
    (1, 40, 11, 13, 30, (3, 3), {"group": 10, "pads": [1, 1, 1, 1]}),
    (1, 19, 11, 13, 38, (3, 3), {"group": 19, "strides": [2, 2]}),
    (1, 16, 2, 90, 16, (1, 41), {"group": 16, "pads": [0, 20, 0, 20]}),
    (2, 37, 13, 17, 37, (3, 3), {"group": 37, "pads": [1, 1, 1, 1]}),
    (1, 32, 19, 23, 32, (5, 5), {"group": 32, "strides": [2, 2], "dilations": [2, 2]}),
    (2, 72, 3, 2, 88, (3, 3), {"pads": [1, 1, 1, 1]}),
    (1, 96, 7, 5, 64, (3, 3), {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
    (1, 8, 13, 17, 8, (3, 3), {"group": 8, "pads": [1, 1, 1, 1]}),
    (1, 21, 9, 14, 19, (3, 3), {"dilations": [9, 13], "pads": [9, 13, 9, 13]}),
    (2, 20, 2, 1, 17, (3, 5), {"strides": [2, 2], "pads": [1, 2, 1, 2]}),
    (2, 17, 13, 21, 3, (7, 9), {"strides": [2, 1], "dilations": [1, 2], "pads": [3, 8, 2, 5]}),
    (1, 300, 11, 9, 20, (3, 3), {"strides": [3, 3], "pads": [1, 1, 1, 1]}),
]
PRODUCTS = [
    ((1, 257), 131),
    ((3, 37, 101), 67),
    ((61, 98), 160),
    ((5, 3), 2),
    ((2, 19, 2311), 37),
    ((17, 40_009), 5),
]


@cache
def network(symbolic):
    net = Layers()
    for k, (batch, channels, *size, filters, kernel, attributes) in enumerate(CONVOLUTIONS):
        x = net.input(net.normal(batch, channels, *size), free=(0, 2, 3) * symbolic)
        weights = net.normal(filters, channels // attributes.get("group", 1), *kernel)
        y = net.node(
            "Conv",
            x,
            weights / np.sqrt(weights[0].size, dtype="f"),
            net.normal(filters),
            **attributes,
        )
        if k % 2:  # an epilogue with a second operand, and a reader that wants the channels last
            y = net.node("Mul", net.node("Sigmoid", y), y)
            y = net.node("Transpose", y, perm=[0, 2, 3, 1])
        net.output(net.node("Relu", y))
    for shape, columns in PRODUCTS:
        x = net.input(net.normal(*shape), free=(0,) * symbolic)
        net.output(net.node("MatMul", x, net.normal(shape[-1], columns)))
    left, right = (net.input(net.normal(3, 29, 29), free=(1, 2) * symbolic) for _ in "ab")
    net.output(net.node("MatMul", left, right))
    x = net.input(net.normal(1, 24, 9, 11), free=(2, 3) * symbolic)
    net.output(net.node("ConvTranspose", x, net.normal(24, 20, 4, 4), strides=[2, 2], pads=[1] * 4))
    x = net.input(net.normal(2, 40, 101), free=(2,) * symbolic)
    net.output(net.node("Conv", x, net.normal(48, 40, 3), pads=[1, 1]))
    x = net.input(net.normal(2, 12, 7, 9, 11), free=(0, 2) * symbolic)
    net.output(
        net.node("Conv", x, net.normal(20, 6, 3, 3, 2), group=2, strides=[2, 1, 1], pads=[1] * 6)
    )
    x = net.input(net.normal(2, 10, 9, 11), free=(2,) * symbolic)
    net.output(
        net.node("Conv", x, net.input(net.normal(21, 10, 3, 2)), dilations=[2, 1], pads=[1] * 4)
    )
    return net, net.plainly()


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    "target", [PAIRED, "x86-64-avx2", "scalar", "cortex-a53", "cortex-a76", "armv7-linux"]
)
def test_kernels_agree_with_the_definitions(target, symbolic, tmp_path):
    net, expected = network(symbolic)
    found = errors(net.run(tmp_path, target), expected)
    assert {name: error for name, error in found.items() if not error < 5e-5} == {}


@pytest.mark.parametrize("options", [{"target": "x86-64"}, {"optimize": "memory"}])
def test_other_builds_agree_too(options, tmp_path):
    net, expected = network(False)
    assert max(errors(net.run(tmp_path, **options), expected).values()) < 5e-5


def test_the_network_reaches_every_kernel():
    kernels = set().union(*(network(s)[0].kernels(target=PAIRED) for s in (False, True)))
    kinds = {(name.split()[0], name.endswith("paired")) for name in kernels}
    plain = ("pointwise", "matmul", "winograd", "indirect", "stem", "depthwise")
    assert kinds >= {(name, False) for name in plain}
    assert kinds >= {(name, True) for name in ("pointwise", "matmul", "winograd", "im2col")}


def test_taps_that_meet_only_padding_take_no_room():
    def weight_bytes(side):
        net = Layers()
        x, weights = net.input(net.normal(1, 64, side, side)), net.normal(64, 64, 3, 3)
        net.output(net.node("Conv", x, weights, dilations=[12, 12], pads=[12] * 4))
        return onnxcc.inspect(net.model()).memory.weights

    assert 8 * weight_bytes(12) < weight_bytes(13)


def test_results_do_not_depend_on_the_threads(tmp_path):
    net, _ = network(True)
    alone = net.run(tmp_path, threads=1)
    for threads in (2, 3, 7):
        np.testing.assert_equal(net.run(tmp_path, threads=threads), alone)


@pytest.mark.parametrize("target", [PAIRED, "x86-64-avx2"])
def test_nan_and_infinity_reach_only_the_outputs_that_read_them(target, tmp_path):
    net = Layers()
    for channels, kernel, stride in ((32, 3, 1), (160, 3, 1), (48, 3, 2), (128, 1, 1)):
        x = net.normal(1, channels, 31, 29)
        x[0, 3, 0, 0], x[0, 5, 11, 17], x[0, -1, 30, 6] = np.inf, np.nan, -np.inf
        weights = net.normal(96, channels, kernel, kernel)
        attributes = {"strides": [stride] * 2, "pads": [kernel // 2] * 4}
        net.output(net.node("Conv", net.input(x), weights, net.normal(96), **attributes))
    actual = net.run(tmp_path, target)
    for name, expected in net.plainly().items():
        assert 0 < np.isinf(expected).sum() < expected.size / 10
        np.testing.assert_allclose(actual[name], expected, atol=5e-3)


def test_paired_products_keep_their_digits_at_any_scale(tmp_path):
    net, depth = Layers(), 200
    rows = 10.0 ** np.linspace(-36, 30, 40)[:, None] * (np.arange(40) % 7 > 0)[:, None]
    columns, channels = 10.0 ** np.linspace(-3, 3, 96), 10.0 ** np.linspace(-3, 3, depth)
    x = ((net.normal(40, depth) + 5) * rows * channels).astype("f")
    weights = (net.normal(depth, 96) * columns / channels[:, None]).astype("f")
    weights[:, 7] = 0
    name = net.output(net.node("MatMul", net.input(x), weights))
    assert "matmul paired" in net.kernels(target=PAIRED)
    error = np.abs(net.run(tmp_path, PAIRED)[name] - x.astype(float) @ weights)
    assert (error <= 1e-6 * (np.abs(x).astype(float) @ np.abs(weights)) + 1e-44).all()


def test_a_selection_matrix_selects_exactly(tmp_path):
    net = Layers()
    x = net.normal(40, 128) * np.float32(10) ** (np.arange(128) % 12).astype("f")
    name = net.output(net.node("MatMul", net.input(x), np.eye(128, dtype="f")[::-1]))
    np.testing.assert_array_equal(net.run(tmp_path, PAIRED)[name], x[:, ::-1])


def test_bfloat16_is_used_when_asked_for(tmp_path):
    (net, expected), target = network(True), "x86-64-avx512+bf16"
    kernels = net.kernels(target=target, precision="bf16")
    assert {"pointwise bfloat16", "indirect bfloat16"} <= kernels
    assert not any("bfloat16" in name for name in net.kernels(target=target))
    assert max(errors(net.run(tmp_path, target, precision="bf16"), expected).values()) < 1e-2


def test_bfloat16_is_refused_where_there_is_none():
    with pytest.raises(onnxcc.Error, match="needs a processor with bfloat16"):
        onnxcc.compile(network(False)[0].model(), target="scalar", precision="bf16")


def test_a_long_chain_that_doubles_itself_compiles(tmp_path):
    net = Layers()
    name = net.input(np.float32([3]))
    for _ in range(100):
        name = net.node("Add", name, name)
    net.output(name)
    assert net.run(tmp_path)[name] == 3 * 2.0**100


@pytest.mark.parametrize("target", ["host", "x86-64-avx512", "aarch64-linux"])
def test_float64_and_computed_grouped_weights_have_kernels(target, tmp_path):
    net = Layers()
    x, y, z = (net.normal(*s).astype(np.float64) for s in ((2, 23, 37), (37, 29), (2, 37, 5)))
    wide = [net.output(net.node("MatMul", net.input(x, free=(1,)), w)) for w in (y, net.input(z))]
    given = net.input(net.normal(2, 6, 7, 9), free=(2, 3)), net.input(net.normal(18, 3, 3, 3))
    net.output(net.node("Conv", *given, group=2, pads=[1, 0, 1, 2]))
    assert net.kernels(target=target) == {"loops", "matmul", "matmul float64"}
    found = errors(net.run(tmp_path, target), net.plainly())
    assert max(found.values()) < 1e-5
    assert max(found[name] for name in wide) < 1e-14
