"""The arena really shrinks. Nothing here is compiled to machine code."""

import pytest
from random_networks import Network, scheduled, separable

from onnxcc import symbolic
from onnxcc.compiler.ir.buffers import Space
from onnxcc.compiler.schedule import Call, walk


def arena(model, optimize, target="x86-64-avx2", **sizes):
    """In bytes, with the named sizes given and the others at their reference values."""
    _, placement = scheduled(model, optimize, target)
    assert not placement.slots

    def bytes_of(buffer):
        count = symbolic.product(buffer.shape)
        given = symbolic.evaluate(count, lambda size: sizes.get(size.name, size.nominal))
        return int(given) * buffer.dtype.itemsize

    return placement.height({buffer: bytes_of(buffer) for buffer in placement.spans})


def calls(model, optimize):
    return [step for step in walk(scheduled(model, optimize)[0].steps) if isinstance(step, Call)]


@pytest.mark.parametrize("target", ["scalar", "aarch64-linux", "x86-64-avx2", "x86-64-avx512"])
def test_no_feature_map_exists_whole(target):
    model, feature_map = separable(Network([1, 3, 96, 32])), 32 * 96 * 32 * 4
    assert arena(model, "speed", target) > feature_map
    assert arena(model, "memory", target) < feature_map / 5


def test_the_arena_grows_with_neither_height_nor_batch():
    model = separable(Network(["n", 3, "h", 32]))
    small = arena(model, "memory", n=1, h=16)
    assert arena(model, "memory", n=1, h=4000) == small
    assert arena(model, "memory", n=9, h=16) <= small + 8 * 32 * 4  # the running totals


def test_splits_and_residuals_stream():
    network = Network([1, 3, 200, 40], seed=1)
    both = network.conv(network.conv("x", 16, 3), 32)
    parts = [network.sliced(both, 1, 0, 16), network.sliced(both, 1, 16, 32)]
    inner = network.conv(network.conv(parts[-1], 16, 3), 16, 3)
    merged = network.conv(network.joined(*parts, network.node("Add", parts[-1], inner)), 16)
    model = network.model(network.node("MaxPool", merged, kernel_shape=[2, 2], strides=[2, 2]))
    assert arena(model, "memory") < arena(model, "speed") / 10


def test_an_input_is_rearranged_band_by_band():
    network = Network([1, 32, 128, 32])
    model = network.model(network.conv("x", 32, 3))
    assert arena(model, "memory") < 32 * 128 * 32 * 4 / 5


def test_branches_are_finished_one_at_a_time():
    network = Network([1, 3, 32, 32])
    maps = [network.conv("x", 64, 3) for _ in range(4)]
    # Each map is read twice, the second time only after all of it is known, so none can stream.
    peaks = [network.node("GlobalMaxPool", x) for x in maps]
    scaled = [network.node("Mul", x, peak) for x, peak in zip(maps, peaks)]
    model = network.model(*(network.node("GlobalAveragePool", x) for x in scaled))
    assert arena(model, "memory") < 1.2 * 64 * 32 * 32 * 4


def test_a_layer_overwrites_what_it_is_the_last_to_read():
    network = Network([1, 3, 32, 32])
    x = network.conv("x", 64, 3)
    for _ in range(3):
        x = network.node("Tanh", network.node("Mul", x, network.node("GlobalMaxPool", x)))
    model, feature_map = network.model(network.node("GlobalMaxPool", x)), 64 * 32 * 32 * 4
    assert arena(model, "memory") < 1.2 * feature_map


def test_a_total_of_totals_streams():
    network = Network([1, 3, 128, 32])
    pooled = network.node("GlobalAveragePool", network.conv("x", 32, 3))
    model = network.model(network.node("ReduceMax", pooled, axes=[1]))
    assert arena(model, "memory") < 32 * 128 * 32 * 4 / 5


def test_weights_keep_their_size_and_kernels_do_the_work():
    network = Network([1, 64, 64, 64])
    model = network.model(network.conv(network.conv("x", 64, 3), 64, 3))
    steps = calls(model, "memory")
    weights = {b for call in steps for b in call.buffers if b.space is Space.WEIGHTS}
    assert sum(buffer.nominal_bytes for buffer in weights) == 2 * (64 * 64 * 9 + 64) * 4
    assert [call.kind for call in steps if call.flops != 0] == ["im2col", "im2col"]


def _padded_pool(network, x):
    return network.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_LOWER")


def _interpolation(network, x):
    return network.node("Resize", x, "", network.constant([1, 1, 2, 2], "float32"), mode="linear")


def _mirror(network, x):
    return network.node("Pad", x, network.constant([0, 0, 2, 2] * 2), mode="reflect")


def _transposed(network, x):
    return network.node("ConvTranspose", x, network.normal(16, 16, 2, 2), strides=[2, 2])


@pytest.mark.parametrize(
    ("layer", "height"),
    [(_padded_pool, "h"), (_transposed, "h"), (_interpolation, 400), (_mirror, 400)],
)
def test_rows_follow_from_any_definition(layer, height):
    network = Network([1, 3, height, 20])
    model = network.model(network.conv(layer(network, network.conv("x", 16, 3)), 16, 3))
    assert arena(model, "memory", h=400) < arena(model, "speed", h=400) / 5
