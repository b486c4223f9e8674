"""Seeded random convolutions and products, large enough to reach the kernels' blocks and tiles."""

import os

import numpy as np
import pytest
import text_models
from layers import Layers, errors
from toolchains import needs

import onnxcc

SEEDS = range(int(os.environ.get("KERNEL_SEEDS", "1")))


def add_layer(net, quantized):
    def pick(*choices):
        return int(net.random.choice(choices))

    groups = pick(1, 1, 1, 1, 2, 3, 24)
    channels, filters = (pick(1, 3, 8, 16, 23, 32, 50, 64, 97, 144) for _ in "cf")
    channels, filters = (1, 1) if groups > 3 else (channels, filters)
    kernel = [pick(1, 1, 2, 3, 3, 3, 5)] * 2 if pick(0, 1, 1) else [pick(1, 3, 7), pick(1, 2, 3)]
    strides, dilations = [pick(1, 1, 1, 2, 2, 3)] * 2, [pick(1, 1, 1, 1, 2)] * 2
    pads = [pick(0, k // 2, k // 2, k - 1) for k in kernel * 2]
    sizes = [(k - 1) * dilations[0] + pick(1, 2, 7, 12, 25, 38) for k in kernel]
    free = [axis for axis in (0, 2, 3) if pick(0, 1)]
    x = net.input(net.normal(pick(1, 1, 3), groups * channels, *sizes), free)
    weights = net.normal(groups * filters, channels, *kernel)
    weights /= np.sqrt(weights[0].size)
    if quantized:
        grid = np.float32(1 / 32), net.random.integers(100, 150, dtype=np.uint8)
        x = net.node("DequantizeLinear", net.node("QuantizeLinear", x, *grid), *grid)
        step = np.abs(weights).max() / np.float32(127)
        weights = net.node("DequantizeLinear", np.rint(weights / step).astype(np.int8), step)
    attributes = {"group": groups, "strides": strides, "dilations": dilations, "pads": pads}
    y = net.node("Conv", x, weights, net.normal(groups * filters), **attributes)
    y = net.node("LeakyRelu", y) if pick(0, 1) else y
    if pick(0, 1):
        y = net.node("Transpose", y, perm=[0, 2, 3, 1])
        y = (
            net.node("MatMul", y, net.normal(groups * filters, pick(1, 40, 96)))
            if pick(0, 1)
            else y
        )
    net.output(y)


def network(seed):
    net = Layers(seed)
    for k in range(12):
        add_layer(net, quantized=k % 4 == 3)
    names = [output.name for output in net.outputs]
    return net, dict(zip(names, text_models.session(net.model()).run(names, net.feed)))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_layers_agree_with_onnxruntime_on_any_threads(seed, tmp_path):
    net, expected = network(seed)
    target = ("host", "host", "x86-64-avx2")[seed % 3]
    alone = net.run(tmp_path, target, threads=1)
    assert {name: e for name, e in errors(alone, expected).items() if not e < 5e-5} == {}
    np.testing.assert_equal(net.run(tmp_path, target, threads=5), alone)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_quantized_layers_without_vectors(seed, tmp_path):
    net = Layers(2000 + seed)
    for _ in range(8):
        add_layer(net, quantized=True)
    names = [output.name for output in net.outputs]
    expected = dict(zip(names, text_models.session(net.model()).run(names, net.feed)))
    assert max(errors(net.run(tmp_path, "scalar", threads=3), expected).values()) < 5e-5


@needs("make", "gcc")
@pytest.mark.parametrize("seed", SEEDS[::5])
def test_random_layers_stay_inside_their_memory(seed, tmp_path):
    net, expected = network(1000 + seed)
    project = onnxcc.export(net.model(), tmp_path, check=False)
    sanitize = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    project.make("CC=gcc", f"CFLAGS=-O0 {sanitize}", f"LDFLAGS={sanitize}")
    assert max(errors(project.run(net.feed), expected).values()) < 5e-5
