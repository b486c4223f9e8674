"""The arithmetic of calibration, against plain NumPy."""

import numpy as np
import pytest
from text_models import floats, parse, prepare, run

from onnxcc.tools.quantize.equalization import Equalizer, aligned
from onnxcc.tools.quantize.gptq import round_layer
from onnxcc.tools.quantize.layers import find_layers
from onnxcc.tools.quantize.ranges import Grid, choose_grid
from onnxcc.tools.quantize.recipe import Recipe
from onnxcc.tools.quantize.statistics import PatchStatistics, TensorStatistics


@pytest.mark.parametrize("ends", [(-1, 1), (0, 6), (-1e-4, 9), (-9, 1e-4), (2, 3), (-3, -2)])
def test_a_grid_reaches_both_ends_and_zero(ends):
    grid, values = Grid.covering(*ends), np.array([*ends, 0])
    assert np.abs(grid.rounded(values) - values).max() <= grid.scale / 2
    assert grid.rounded(values)[2] == 0 and grid.scale < np.ptp(values) / 252


def test_the_methods_clip_as_they_should():
    values = np.random.default_rng(0).laplace(size=1 << 20)
    grids = {
        name: choose_grid(values, np.ones(len(values)), Recipe(ranges=name, percentile=99))
        for name in ("minmax", "percentile", "mse")
    }
    errors = {name: np.abs(grid.rounded(values) - values) for name, grid in grids.items()}
    assert errors["minmax"].max() <= grids["minmax"].scale / 2
    assert (errors["percentile"] > grids["percentile"].scale).mean() == pytest.approx(0.02, 0.1)
    assert (errors["mse"] ** 2).mean() < 0.8 * (errors["minmax"] ** 2).mean()


def test_a_large_bias_on_tiny_weights_does_not_overflow():
    rounded = round_layer(floats(1, 3, 8) * 1e-12, np.array([[5.0, -70.0, 0.0]]), 0.01)
    np.testing.assert_allclose(rounded.bias * rounded.scales * 0.01, [5, -70, 0], rtol=1e-5)


def test_a_flat_area_is_put_on_the_grid():
    pixels, grid = floats(400, 3), Grid(0.03, 128)
    pixels[:300] = [0.5, -1.234, 2.0]
    equalizer = aligned(Equalizer(np.ones(3), np.zeros(3)), grid, [pixels])
    flat = equalizer(pixels[0])
    np.testing.assert_allclose(grid.rounded(flat), flat, rtol=1e-6)


def test_ranges_and_inner_ranges_are_by_channel():
    seen, samples = TensorStatistics(1, 5), floats(5, 2, 3, 7)
    for sample in samples:
        seen.add(sample)
    lows, highs = np.sort(samples.min((1, 3)), 0), np.sort(samples.max((1, 3)), 0)
    np.testing.assert_array_equal(seen.extremes(), [[lows[0], highs[-1]], [lows[1], highs[-2]]])


def test_near_copies_of_a_sample_do_not_vouch_for_each_other():
    seen = TensorStatistics(1, 24)
    for scene in range(6):
        for _ in range(4):
            seen.add(np.full((1, 1, 3), scene, "f"))
    ranges, inner_ranges = seen.extremes()
    assert (ranges[1], inner_ranges[1]) == (5, 4)


def test_patches_predict_the_mean_and_variance_of_a_convolution():
    model = parse(
        """g (float[2, 4, 9, 8] x) => (float[2, 6, h, w] y) {
            y = Conv<group = 2, strides = [2, 1], dilations = [1, 2], pads = [1, 0, 2, 3]>(x, w)
        }""",
        w=floats(6, 2, 3, 2),
    )
    (layer,), x = find_layers(prepare(model).model.graph), floats(2, 4, 9, 8, seed=1) + 3
    seen, (y,) = PatchStatistics(layer, 1), run(model, x=x)
    seen.add(x)
    rows = layer.weights.reshape(2, 3, -1)
    np.testing.assert_allclose((rows @ seen.mean[..., None]).ravel(), y.mean((0, 2, 3)), rtol=1e-4)
    variances = ((rows @ seen.covariance()) * rows).sum(2).ravel()
    np.testing.assert_allclose(variances, y.var((0, 2, 3)), rtol=1e-4)
