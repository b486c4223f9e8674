"""The vector forms of functions and lookups, against float64 and NumPy."""

import math

import numpy as np
import pytest
from layers import Layers

WIDTHS = ["x86-64-avx512", "x86-64-avx2", "x86-64", "aarch64-linux", "armv7-linux"]

# Each with its largest error, relative to the result.
FUNCTIONS = {
    "Exp": (np.exp, 3e-7),
    "Log": (np.log, 4e-7),
    "Tanh": (np.tanh, 6e-7),
    "Erf": (np.vectorize(math.erf), 2e-6),
    "Elu": (lambda x: np.where(x < 0, np.expm1(x), x), 6e-7),
    "Mish": (lambda x: x * np.tanh(np.logaddexp(x, 0)), 1e-6),
    "Sin": (np.sin, 3e-7),
    "Cos": (np.cos, 3e-7),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 6e-6),
}


@pytest.mark.parametrize("target", WIDTHS)
def test_functions_are_accurate_over_the_whole_range(target, tmp_path):
    sizes = np.concatenate([np.logspace(-30, 38, 2000), np.linspace(0, 100, 20001)])
    x = np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan]]).astype("f")
    net = Layers()
    given = net.input(x)
    names = {op: net.output(net.node(op, given)) for op in FUNCTIONS}
    results = net.run(tmp_path, target)
    for op, (function, tolerance) in FUNCTIONS.items():
        floor = 1e-9 if op in ("Sin", "Cos") else 2e-38  # beside their many roots
        with np.errstate(all="ignore"):
            expected = function(x.astype(float)).astype("f")
        np.testing.assert_allclose(results[names[op]], expected, tolerance, floor, err_msg=op)


@pytest.mark.parametrize("target", WIDTHS)
def test_indices_from_data_may_be_near_far_or_in_any_order(target, tmp_path):
    net = Layers()
    steps = (net.random.integers(0, most, 100).cumsum() for most in (2, 4, 9))
    indices = np.concatenate([*steps, np.arange(99, -1, -1), net.random.integers(0, 20, 101)])
    x = net.normal(3, indices.max() + 1)
    name = net.output(net.node("Gather", net.input(x), indices.astype(np.int32), axis=1))
    wide = net.normal(1, 2, 5, 83)
    scales = [np.float32([1, 1, 1, scale]) for scale in (0.3, 0.5, 2.7)]
    resized = [
        net.output(net.node("Resize", net.input(wide), "", s, mode="linear")) for s in scales
    ]
    results = net.run(tmp_path, target)
    np.testing.assert_array_equal(results[name], x[:, indices])
    for name, scale in zip(resized, scales):
        places = (np.arange(results[name].shape[-1]) + 0.5) / scale[-1] - 0.5
        expected = [np.interp(places, np.arange(83), row) for row in wide.reshape(-1, 83)]
        np.testing.assert_allclose(results[name].reshape(10, -1), expected, atol=5e-5)


@pytest.mark.parametrize("target", WIDTHS)
def test_powers_have_the_library_s_special_cases(target, tmp_path):
    odd = [0, -0.0, 1, -1, -2, 0.5, -0.5, 3, -3, 1e-30, 1e30, np.inf, -np.inf, np.nan]
    net = Layers()
    usual = np.abs(net.normal(2, 400) * 3) * (net.normal(400) > -1)
    x, y = np.hstack([np.repeat(np.reshape(np.meshgrid(odd, odd), (2, -1)), 16, 1), usual]).astype(
        "f"
    )
    name = net.output(net.node("Pow", net.input(x), net.input(y)))
    with np.errstate(all="ignore"):
        expected = np.power(x.astype(float), y).astype("f")
    np.testing.assert_allclose(net.run(tmp_path, target)[name], expected, 4e-6)
