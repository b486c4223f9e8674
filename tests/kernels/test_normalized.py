"""16-bit integers in the place of floats, on x86."""

import numpy as np
import pytest
from layers import Layers, errors

HALF = {"target": "x86-64-avx2", "precision": "half"}


def product(net, x, weights):
    return net.output(net.node("MatMul", net.input(x), weights))


@pytest.mark.parametrize("target", ["x86-64", "x86-64-avx2", "x86-64-avx512+vnni"])
def test_every_kernel_is_near_its_definition(target, tmp_path):
    net, options = Layers(), {"target": target, "precision": "half"}
    for rows, depth, columns in [(1, 7, 3), (13, 65, 137), (23, 1001, 144)]:
        product(net, net.normal(rows, depth), net.normal(depth, columns))
    for channels, size, filters, kernel in [(67, 9, 183, 1), (65, 18, 144, 3), (48, 3, 256, 3)]:
        x = net.input(net.normal(1, channels, size, size + 1))
        weights, pads = net.normal(filters, channels, kernel, kernel), [kernel // 2] * 4
        net.output(net.node("Relu", net.node("Conv", x, weights, net.normal(filters), pads=pads)))
    algorithms = {name.split()[0] for name in net.kernels(**options) if name.endswith("int16")}
    assert algorithms >= {"matmul", "pointwise", "winograd"}
    assert 1e-5 < max(errors(net.run(tmp_path, **options), net.plainly()).values()) < 5e-3


def test_no_sum_overflows_and_any_scale_keeps_its_digits(tmp_path):
    net = Layers()
    weights = net.normal(300, 128)
    weights[:, 5], weights[1:, 6] = 0, 1e-9
    for scale in (1e-28, 1e-20, 1, 1e19, 1e30):
        product(net, weights.T[7:27] * np.float32(scale), weights)  # each row parallel to a column
    product(net, np.eye(300, dtype=np.float32)[:20], weights)
    assert net.kernels(**HALF) == {"matmul int16"}
    assert max(errors(net.run(tmp_path, **HALF), net.plainly()).values()) < 2e-4


def test_zeros_nan_and_infinity_stay_in_their_rows(tmp_path):
    net = Layers()
    x = net.normal(10, 128)
    x[2, 5], x[7, 9], x[4] = np.nan, np.inf, 0
    name = product(net, x, net.normal(128, 128))
    assert net.kernels(**HALF) == {"matmul int16"}
    actual, expected = net.run(tmp_path, **HALF)[name], net.plainly()[name]
    finite = np.isfinite(expected)
    assert (np.isfinite(actual) == finite).all()
    assert not actual[4].any()
    assert errors({name: actual[finite]}, {name: expected[finite]})[name] < 5e-4


def test_clamped_maps_and_computed_factors_stay_in_float32(tmp_path):
    """Arm has these in float16, for which x86 has no arithmetic."""
    net = Layers()
    y = net.input(net.normal(1, 64, 9, 8))
    for shape, groups in [((128, 64, 1, 1), 1), ((128, 1, 3, 3), 128), ((64, 128, 1, 1), 1)]:
        y = net.node("Conv", y, net.normal(*shape) / 8, group=groups)
        y = net.node("Clip", y, np.float32(0), np.float32(6))
    net.output(y)
    product(net, net.normal(100, 64), net.input(net.normal(64, 100)))
    assert net.kernels(**HALF) - {"loops"} == {"pointwise int16", "depthwise", "matmul"}
    assert max(errors(net.run(tmp_path, **HALF), net.plainly()).values()) < 1e-3
