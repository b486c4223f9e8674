"""Float16 arithmetic on Arm, under QEMU."""

import math

import numpy as np
import onnx
import pytest
from layers import Layers, errors
from toolchains import needs, output_of

import onnxcc

HALF = {"target": "cortex-a76", "precision": "half"}
CLAMPED = ("stem", "pointwise", "depthwise")


def product(net, x, columns):
    return net.output(net.node("MatMul", net.input(x), net.normal(x.shape[-1], columns)))


def test_every_kernel_is_near_its_definition(tmp_path):
    net = Layers()
    for rows, depth, columns in [(1, 7, 3), (13, 65, 37), (23, 1001, 44), (6, 128, 32)]:
        product(net, net.normal(rows, depth), columns)
    for channels, size, filters, kernel, stride in [
        (37, 9, 83, 1, 1),
        (33, 18, 44, 3, 1),
        (32, 16, 32, 3, 1),
        (32, 21, 36, 3, 2),
        (48, 3, 64, 3, 1),
        (3, 45, 32, 3, 2),
        (17, 20, 64, 3, 3),
    ]:
        x = net.input(net.normal(1, channels, size, size + 1))
        weights = net.normal(filters, channels, kernel, kernel)
        geometry = {"pads": [kernel // 2] * 4, "strides": [stride] * 2}
        net.output(net.node("Relu", net.node("Conv", x, weights, net.normal(filters), **geometry)))
    algorithms = {name.split()[0] for name in net.kernels(**HALF) if name.endswith("float16")}
    assert algorithms == {"matmul", "pointwise", "im2col", "winograd", "stem"}
    assert 1e-4 < max(errors(net.run(tmp_path, **HALF), net.plainly()).values()) < 2e-2


def clamped_conv(net, x, channels, filters, kernel=1, gain=1, high=6, **geometry):
    depth = channels // geometry.get("group", 1)
    weights = net.normal(filters, depth, kernel, kernel) * np.float32(gain / kernel / depth**0.5)
    y = net.node("Conv", x, weights, net.normal(filters), pads=[kernel // 2] * 4, **geometry)
    return net.node("Clip", y, np.float32(0), np.float32(high)) if high else y


def test_clamped_tensors_are_stored_in_float16(tmp_path):
    net = Layers()
    for size, wide, kernel, stride, scale in [(28, 64, 3, 1, 1), (23, 43, 5, 2, 1e6)]:
        x = net.input(net.normal(1, 3, size, size) * np.float32(scale), free=[3] * (stride - 1))
        x = clamped_conv(net, x, 3, 32, 3, gain=1 / scale)
        x = clamped_conv(net, x, 32, wide)
        x = clamped_conv(net, x, wide, wide, kernel, group=wide, strides=[stride] * 2)
        x = net.output(clamped_conv(net, x, wide, 24, high=None))
        x = clamped_conv(net, x, 24, wide)
        net.output(clamped_conv(net, x, wide, wide, kernel, high=None, group=wide))
    assert net.kernels(**HALF) - {"loops", "slide"} == {f"{name} float16" for name in CLAMPED}
    assert max(errors(net.run(tmp_path, **HALF), net.plainly()).values()) < 4e-3


@needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
def test_clang_builds_them_for_a_library_that_passes_its_self_test(tmp_path):
    net = Layers()
    x = clamped_conv(net, net.input(net.normal(1, 3, 32, 32)), 3, 32, 3, strides=[2, 2])
    x = clamped_conv(net, x, 32, 32, 3, group=32)
    net.output(clamped_conv(net, clamped_conv(net, x, 32, 32, high=None), 32, 32, 3, high=None))
    assert {"winograd 4x4 float16", "depthwise float16"} < net.kernels(**HALF)
    onnxcc.export(net.model(), tmp_path, library=True, **HALF)
    output_of("aarch64-linux-gnu-gcc", "-static", "selftest.c", "libmodel.a", "-lm", cwd=tmp_path)
    assert output_of("qemu-aarch64", tmp_path / "a.out").endswith("passed\n")


def test_a_float16_model_stores_its_clamped_tensors_in_float16():
    net, half = Layers(), np.float16
    x = net.input(half(net.normal(1, 32, 14, 14)))
    x = net.node("Clip", net.node("Conv", x, half(net.normal(32, 32, 1, 1))), half(0), half(6))
    net.output(net.node("Conv", x, half(net.normal(32, 1, 3, 3)), group=32))
    assert "depthwise float16" in net.kernels(target="cortex-a76")


@pytest.mark.parametrize(("high", "gain"), [(1e5, 1), (1e-6, 1), (None, 1), (6, 1e5), (6, 1e-7)])
def test_maps_that_float16_might_not_hold_stay_in_float32(high, gain):
    net = Layers()
    x = clamped_conv(net, net.input(net.normal(1, 32, 14, 14)), 32, 32, high=high)
    net.output(clamped_conv(net, x, 32, 32, 3, gain, None, group=32))
    assert "depthwise" in net.kernels(**HALF)


def test_products_of_computed_tensors(tmp_path):
    net = Layers()
    for rows, depth, scale in [(70, 64, 1), (53, 37, 1e15), (64, 300, 1e-15)]:
        left, right = (net.normal(2, *shape) for shape in ((rows, depth), (depth, rows)))
        right[:, :, 3] = 0
        factors = (net.input(x * np.float32(scale)) for x in (left, right))
        net.output(net.node("MatMul", *factors))
    assert net.kernels(**HALF) == {"matmul float16", "loops"}
    q, k, v = (net.input(net.normal(2, 90, 32) * np.float32(0.5)) for _ in range(3))
    scores = net.node("MatMul", q, net.node("Transpose", k, perm=[0, 2, 1]))
    attention = net.output(net.node("MatMul", net.node("Softmax", scores), v))
    found = errors(net.run(tmp_path, **HALF), net.plainly())
    assert 1e-4 < found.pop(attention) < 2 * 4e-3  # of two products
    assert max(found.values()) < 4e-3


def test_values_beyond_the_range_of_float16_keep_their_digits(tmp_path):
    net = Layers()
    for scale in (1e-20, 1e-6, 600, 1e5, 1e30):
        product(net, np.abs(net.normal(9, 300)) * np.float32(scale), 32)
        weights = np.abs(net.normal(300, 32)) * np.float32(min(scale, 1e9))
        net.output(net.node("MatMul", net.input(np.abs(net.normal(9, 300)) * 500), weights))
    assert "matmul float16" in net.kernels(**HALF)
    assert max(errors(net.run(tmp_path, **HALF), net.plainly()).values()) < 4e-3


def test_winograd_tiles_beyond_the_range_of_float16_keep_their_digits(tmp_path):
    net = Layers()
    for scale in (1e-20, 1e-4, 1, 255, 1e5, 1e15):
        x = net.input(np.sign(net.normal(1, 32, 16, 16)) * np.float32(scale))
        net.output(net.node("Conv", x, net.normal(32, 32, 3, 3), pads=[1] * 4))
    assert net.kernels(**HALF) == {"winograd 4x4 float16", "loops"}
    assert max(errors(net.run(tmp_path, **HALF), net.plainly()).values()) < 2e-2


def test_logits_are_summed_more_exactly(tmp_path):
    net = Layers()
    x, weights = net.normal(40, 128), net.normal(128, 32) / 8
    plain, logits = (net.node("MatMul", net.input(x), weights) for _ in range(2))
    net.output(plain), net.output(net.node("Softmax", logits))
    first, shares = net.run(tmp_path, **HALF).values()
    gaps = [(y - np.float64(x) @ weights).std(1).mean() for y in (first, np.log(shares))]
    assert gaps[1] < 0.7 * gaps[0]


def test_nan_and_infinity_stay_in_their_rows(tmp_path):
    net = Layers()
    x = net.normal(10, 64) * np.float32(1e6)
    x[2, 5], x[7, 9] = np.nan, np.inf
    name = product(net, x, 32)
    assert net.kernels(**HALF) == {"matmul float16"}
    actual, expected = net.run(tmp_path, **HALF)[name], net.plainly()[name]
    assert (np.isfinite(actual) == np.isfinite(expected)).all()
    finite = np.isfinite(expected)
    assert errors({name: actual[finite]}, {name: expected[finite]})[name] < 4e-3


def test_activations_are_as_exact_as_float16(tmp_path):
    net = Layers()
    x = net.input(np.float32([*np.linspace(-12, 12, 4092), -1e30, 1e30, -np.inf, np.inf]))
    for op in ("Erf", "Sigmoid"):
        net.output(net.node(op, x))
    actual, expected = net.run(tmp_path, **HALF), net.run(tmp_path)
    assert max(errors(actual, expected).values()) < 2**-12


@pytest.mark.parametrize(("precision", "tolerance"), [("f32", 6e-7), ("half", 5e-5)])
def test_gelu_in_each_spelling(tmp_path, precision, tolerance):
    net, number = Layers(), np.float32
    values = number([*np.linspace(-9, 9, 4001), -1e30, 1e30, 1e-20, np.nan])
    x = net.input(values)
    share = net.node("Add", net.node("Erf", net.node("Div", x, number(2**0.5))), number(1))
    net.output(net.node("Mul", net.node("Mul", x, share), number(0.5)))
    share = net.node("Add", number(1), net.node("Erf", net.node("Mul", x, number(0.5**0.5))))
    net.output(net.node("Mul", net.node("Mul", number(0.5), x), share))
    expected = [v * math.erfc(-v / 2**0.5) / 2 for v in values.tolist()]
    for actual in net.run(tmp_path, target="cortex-a76", precision=precision).values():
        np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=tolerance)
    assert "erf(" not in (tmp_path / "c/model.c").read_text().replace("erfcf(", "")


def test_hand_made_weights_stay_in_float32():
    net = Layers()
    steps = np.tile(np.arange(64, dtype=np.float32)[:, None], 32)
    net.output(net.node("MatMul", net.input(net.normal(50, 64)), steps))
    assert net.kernels(**HALF) == {"matmul"}


@pytest.mark.parametrize(
    ("dtype", "options", "kernel"),
    [
        (np.float16, {"target": "cortex-a76"}, "matmul float16"),
        (np.float16, {"target": "cortex-a76", "precision": "f32"}, "matmul float16 weights"),
        (np.float16, {"target": "cortex-a72"}, "matmul float16 weights"),
        (np.float32, {"target": "cortex-a76"}, "matmul"),
        (np.float32, {"target": "cortex-a72", "precision": "half"}, "matmul"),
    ],
)
def test_where_it_is_used(dtype, options, kernel):
    net = Layers()
    x, weights = net.normal(50, 64).astype(dtype), net.normal(64, 32).astype(dtype)
    net.output(net.node("MatMul", net.input(x), weights))
    assert net.kernels(**options) - {"loops"} == {kernel}


def test_float16_tensors_are_converted_exactly(tmp_path):
    net = Layers()
    every = np.arange(2**16 - 3, dtype=np.uint16).view(np.float16)
    wide = net.normal(1003) * np.float32(10) ** np.linspace(-9, 6, 1003, dtype=np.float32)
    for x, kind in ((every, onnx.TensorProto.FLOAT), (wide, onnx.TensorProto.FLOAT16)):
        net.output(net.node("Cast", net.input(x), to=kind))
    widened, narrowed = net.run(tmp_path, "aarch64-linux").values()
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(narrowed, wide.astype(np.float16), strict=True)
    np.testing.assert_array_equal(widened, every.astype(np.float32), strict=True)


def test_free_sizes_in_little_memory(tmp_path):
    net, options = Layers(), HALF | {"optimize": "memory"}
    x = clamped_conv(net, net.input(net.normal(2, 16, 37, 9), free=[0, 2]), 16, 40)
    net.output(clamped_conv(net, clamped_conv(net, x, 40, 40, 3, group=40), 40, 16, high=None))
    q, k = (net.input(net.normal(2, 53, 64), free=[1]) for _ in range(2))
    net.output(net.node("MatMul", q, net.node("Transpose", k, perm=[0, 2, 1])))
    assert {"depthwise float16", "matmul float16"} < net.kernels(**options)
    assert max(errors(net.run(tmp_path, **options), net.plainly()).values()) < 4e-3
