"""The integer kernels of cores without float vectors: in QEMU, and in their C form under UBSan."""

from collections import Counter, defaultdict
from functools import cache

import numpy as np
import pytest
import text_models
from layers import Layers
from toolchains import CORTEX, STRICT, needs, output_of, run_on_board

import onnxcc
from onnxcc.compiler import passes
from onnxcc.targets import TARGETS

CORES = ["cortex-m0", "cortex-m4", "cortex-m55"]  # one for each kind of integer unit
SANITIZED = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
TIED = (0, 3, 7)  # the layers whose scales are powers of two
PADS = {"pads": [1, 1, 1, 1]}

# Channels, height, width, filters, kernel, and attributes. Together they leave each number of rows
# for a last tile, and no depth or count of columns is a whole number of steps, panels or calls.
CONVOLUTIONS = [
    (19, 3, 3, 71, (1, 1), {}),
    (16, 2, 7, 13, (1, 1), {}),
    (9, 5, 9, 7, (1, 1), {"strides": [2, 2]}),
    (3, 7, 21, 9, (3, 3), {"strides": [2, 2], **PADS}),
    (33, 4, 23, 6, (3, 3), {"pads": [1, 0, 4, 5]}),
    (18, 7, 8, 10, (2, 3), {"group": 2, "dilations": [2, 3], "pads": [2, 1, 2, 1]}),
    (2, 5, 17, 3, (1, 2), {"strides": [1, 3]}),
    (69, 4, 15, 69, (3, 3), {"group": 69, **PADS}),
    (
        5,
        6,
        9,
        5,
        (2, 5),
        {"group": 5, "strides": [2, 2], "dilations": [1, 2], "pads": [0, 3, 1, 4]},
    ),
]


def extreme(net, dtype, *shape, lowest=None):
    """Half are at the ends of the range, where the narrow fields of packed sums are fullest."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return net.random.integers(low - 128, high + 128, shape).clip(lowest or low, high).astype(dtype)


def with_reference(net):
    names = [output.name for output in net.outputs]
    return net, dict(zip(names, text_models.session(net.model()).run(names, net.feed)))


@cache
def exact_sums():
    """Each layer three times, for as many candidates. The reference has the same sums as floats."""
    net, plain = Layers(), Layers()

    def layer(op, x, w, zero, **attributes):
        for _ in range(3):
            net.output(net.node(f"{op}Integer", net.input(x), w, zero, **attributes))
            centred = plain.input(x.astype("f") - zero)
            plain.output(plain.node(op, centred, w.astype("f"), **attributes))

    for k, (channels, *size, filters, kernel, attributes) in enumerate(CONVOLUTIONS):
        x = extreme(net, (np.int8, np.uint8)[k % 2], 1 + k % 2, channels, *size)
        shape = filters, channels // attributes.get("group", 1), *kernel
        layer(
            "Conv", x, extreme(net, np.int8, *shape, lowest=-127), x.dtype.type(101), **attributes
        )
    for dtype, depth in ((np.int8, 48), (np.uint8, 32), (np.uint8, 21)):
        weights = extreme(net, np.int8, depth, 53, lowest=-127)
        layer("MatMul", extreme(net, dtype, 1, depth), weights, dtype(7))
    # Weights of -128, and sums beyond 24 bits, which some tiles must leave to others.
    lowest = np.full((1, 8, 2, 4), -128, np.int8)
    layer("Conv", lowest, lowest[0, :4, :1, :2, None].repeat(8, 0).reshape(8, 8, 1, 1), np.int8(0))
    layer("Conv", lowest, lowest.reshape(8, 1, 2, 4), np.int8(0), group=8)
    layer("MatMul", np.full((1, 640), -128, np.int8), np.full((640, 8), -127, np.int8), np.int8(0))
    expected = with_reference(plain)[1].values()
    return net, {port.name: sums.astype(np.int32) for port, sums in zip(net.outputs, expected)}


@cache
def quantized_layers():
    net = Layers()
    for k, (channels, *size, filters, kernel, attributes) in enumerate(CONVOLUTIONS):
        zero = (np.int8(-9), np.uint8(98))[k % 2]
        x = net.input(extreme(net, zero.dtype, 1, channels, *size))
        w = extreme(net, np.int8, filters, channels // attributes.get("group", 1), *kernel)
        scales = net.random.uniform(0.5, 1, filters) / 128 / np.sqrt(w[0].size)
        real_scale, scale, bias = 0.02, 0.021, net.normal(filters)
        if k in TIED:
            w, scales, bias = w // 64, np.full(filters, 2**-4), np.rint(8 * bias) / 8
            real_scale = scale = 2**-5
        weights = net.node("DequantizeLinear", w, scales.astype("f"), axis=0)
        real = net.node("DequantizeLinear", x, np.float32(real_scale), zero)
        y = net.node("Conv", real, weights, bias, **attributes)
        y = net.node("Clip", y, np.float32(-0.3), np.float32(2)) if k % 3 == 1 else y
        y = net.node("QuantizeLinear", y, np.float32(scale), zero)
        net.output(net.node("Transpose", y, perm=[0, 2, 3, 1]) if k % 4 else y)
    return with_reference(net)


def results(net, target, form, folder):
    project = onnxcc.export(net.model(), folder, target=target, check=False)
    if form == "assembly":
        project.make(STRICT + " -O1")
        return run_on_board(project, net.feed)
    (folder / "board.c").write_text("typedef int nothing;\n")
    linker = f"LINK=gcc {SANITIZED}"
    project.make("CC=gcc", f"MODEL_FLAGS={SANITIZED}", linker, STRICT + " -pedantic")
    return project.run(net.feed, ["env"])


BUILDS = [
    *(pytest.param(core, "assembly", marks=needs(*CORTEX)) for core in CORES),
    *(pytest.param(core, "c", marks=needs("make", "gcc")) for core in [*CORES[1:], "scalar"]),
]


@pytest.mark.parametrize(("target", "form"), BUILDS)
def test_every_candidate_gives_exact_sums(target, form, monkeypatch, tmp_path):
    turns, taken = Counter(), defaultdict(set)

    def in_turn(tensor, kernels):
        turns[key := kernels[0].problem] += 1
        kernel = kernels[turns[key] % len(kernels)]
        taken[type(kernel.form)].add(kernel.form)
        return kernel

    monkeypatch.setattr(passes, "Cheapest", lambda: in_turn)
    net, expected = exact_sums()
    np.testing.assert_equal(results(net, target, form, tmp_path), expected)
    unit = TARGETS[target].isa.integer_unit
    assert set().union(*taken.values()) == {*unit.products, *unit.depthwise}


@needs("arm-none-eabi-gcc")
@pytest.mark.parametrize("target", CORES)
def test_the_assembly_builds_for_a_debugger(target, tmp_path):
    """Without optimisation, one register is the frame pointer and the others are poorly shared."""
    onnxcc.export(quantized_layers()[0].model(), tmp_path, target=target, check=False)
    flags = (*TARGETS[target].isa.flags, "-O0", "-std=c99", "-pedantic", "-Wall", "-Wextra")
    output_of("arm-none-eabi-gcc", *flags, "-Werror", "-c", "model.c", cwd=tmp_path)


@pytest.mark.parametrize(("target", "form"), BUILDS)
def test_requantizing_is_within_one_step_and_alike_on_every_core(target, form, tmp_path):
    net, expected = quantized_layers()
    actual = results(net, target, form, tmp_path)
    for k, (name, result) in enumerate(actual.items()):
        distance = np.abs(result.astype(int) - expected[name])
        assert len(np.unique(result)) > 30, name
        assert distance.max() <= (k not in TIED), name
        assert distance.mean() < 0.005, name
    np.testing.assert_equal(actual, onnxcc.compile(net.model(), target="scalar").run(net.feed))
