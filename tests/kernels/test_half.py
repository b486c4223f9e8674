"""Float16 arithmetic on Arm, under QEMU."""

import numpy as np
import pytest
from layers import Layers, errors

HALF = {"target": "cortex-a76", "precision": "half"}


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
    ]:
        x = net.input(net.normal(1, channels, size, size + 1))
        weights = net.normal(filters, channels, kernel, kernel)
        geometry = {"pads": [kernel // 2] * 4, "strides": [stride] * 2}
        net.output(net.node("Relu", net.node("Conv", x, weights, net.normal(filters), **geometry)))
    algorithms = {name.split()[0] for name in net.kernels(**HALF) if name.endswith("float16")}
    assert algorithms == {"matmul", "pointwise", "im2col", "winograd"}
    assert 1e-4 < max(errors(net.run(tmp_path, **HALF), net.plainly()).values()) < 2e-2


def test_values_beyond_the_range_of_float16_keep_their_digits(tmp_path):
    net = Layers()
    for scale in (1e-20, 1e-6, 600, 1e5, 1e30):
        product(net, np.abs(net.normal(9, 300)) * np.float32(scale), 32)
        weights = np.abs(net.normal(300, 32)) * np.float32(min(scale, 1e9))
        net.output(net.node("MatMul", net.input(np.abs(net.normal(9, 300)) * 500), weights))
    assert "matmul float16" in net.kernels(**HALF)
    assert max(errors(net.run(tmp_path, **HALF), net.plainly()).values()) < 4e-3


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


def test_hand_made_weights_stay_in_float32():
    net = Layers()
    steps = np.tile(np.arange(64, dtype=np.float32)[:, None], 32)
    net.output(net.node("MatMul", net.input(net.normal(50, 64)), steps))
    assert net.kernels(**HALF) == {"matmul"}


@pytest.mark.parametrize(
    ("dtype", "options", "kernel"),
    [
        (np.float16, {"target": "cortex-a76"}, "matmul float16"),
        (np.float16, {"target": "cortex-a76", "precision": "f32"}, "matmul"),
        (np.float16, {"target": "cortex-a72"}, "matmul"),
        (np.float32, {"target": "cortex-a76"}, "matmul"),
        (np.float32, {"target": "cortex-a72", "precision": "half"}, "matmul"),
    ],
)
def test_where_it_is_used(dtype, options, kernel):
    net = Layers()
    x, weights = net.normal(50, 64).astype(dtype), net.normal(64, 32).astype(dtype)
    net.output(net.node("MatMul", net.input(x), weights))
    assert net.kernels(**options) - {"loops"} == {kernel}
