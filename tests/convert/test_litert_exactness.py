"""A .tflite file is right on all inputs, stops on bad ones, or is refused."""

import numpy as np
import pytest
from converted import Lite, checked
from text_models import floats, parse

import onnxcc


def integers(low, high, *shape, dtype=np.int32):
    return np.random.default_rng(len(shape)).integers(low, high, shape).astype(dtype)


@pytest.mark.parametrize("count", [1, 3, 100, 400])  # Short lists are checked in another way.
@pytest.mark.parametrize(
    "body",
    [
        "y = Gather(table, i)",
        "y = GatherElements(table, i)",
        "rows = Unsqueeze(i, one)  y = GatherND(table, rows)",
        'u = Cast <to = 1> (i)  y = ScatterElements <reduction = "add"> (table, i, u)',
    ],
)
def test_a_bad_index_stops_the_run(body, count):
    net = parse(f"g (int64[{count}] i) => (float[] y) {{ {body} }}", 18, table=floats(400), one=[1])
    indices = integers(-400, 400, count, dtype=np.int64)
    lite = checked(net, {"i": indices})
    assert sum(lite.operators.values()) < 60
    for good in (399, -400):
        lite.assert_right(i=np.append(indices[1:], good))
    for bad in (400, -401, 2**32 + 1, -(2**63)):
        with pytest.raises(RuntimeError, match="GATHER"):
            lite.run(i=np.append(indices[1:], bad))


def test_an_index_is_checked_only_in_the_branch_that_is_taken():
    text = """g (bool wanted, int64[2] i) => (float[] y) {
        y = If(wanted) <then_branch = a () => (float[] u) { u = Gather(table, i) },
            else_branch = b () => (float[] v) { v = Cast <to = 1> (i) }>
    }"""
    lite = checked(parse(text, table=floats(5)), {"wanted": np.array(False), "i": np.array([1, 9])})
    with pytest.raises(RuntimeError, match="GATHER"):
        lite.run(wanted=np.array(True), i=np.array([1, 9]))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("largest", [100, 5000, 2**30])
def test_integer_products_are_exact(dtype, largest):
    x = integers(-(2**31), 2**31, 3, 40, dtype=dtype)
    w = integers(-largest, largest, 40, 5, dtype=dtype)
    kind = np.dtype(dtype).name
    for weights, feed, inputs in (({"w": w}, {}, ""), ({}, {"w": w}, f", {kind}[40, 5] w")):
        net = parse(
            f"g ({kind}[3, 40] x{inputs}) => ({kind}[] y) {{ y = MatMul(x, w) }}", **weights
        )
        (y,) = Lite(net, {"x": x, **feed}).run(x=x, **feed)
        np.testing.assert_array_equal(y, x @ w)


@pytest.mark.parametrize(
    ("op", "shape", "filters"),
    [("MatMulInteger", (2, 3000), (3000, 4)), ("ConvInteger", (1, 300, 4, 4), (2, 300, 3, 3))],
)
def test_long_sums_of_bytes_are_exact(op, shape, filters):
    x, w = (integers(200, 256, *each, dtype=np.uint8) for each in (shape, filters))
    net = parse(f"g (uint8{list(shape)} x) => (int32[] y) {{ y = {op}(x, w) }}", w=w)
    assert "SUM" not in checked(net, {"x": x}).operators


def test_a_range_of_large_integers():
    text = "g (int64 n) => (int64[] y) { r = Range(zero, n, one)  y = Mul(r, step) }"
    checked(parse(text, zero=0, one=1, step=3 * 10**9), {"n": np.array(5)}, capacity=8)


@pytest.mark.parametrize("file", ["m.tflite", "m.xml"])
def test_float64_arithmetic_is_refused_and_a_cast_from_it_is_not(file, tmp_path):
    net = parse("g (double[2] a, double[2] b) => (double[] y) { [gap] y = Sub(a, b) }")
    with pytest.raises(onnxcc.UnsupportedError, match='Sub "gap" computes in float64'):
        onnxcc.export(net, tmp_path / file)
    net = parse("g (double[2] a) => (float[] y) { b = Cast <to = 1> (a)  y = Relu(b) }")
    assert onnxcc.export(net, tmp_path / file, check=False).operators


def test_integers_by_way_of_float64_are_refused():
    net = parse("g (int32[4] x) => (int32[] y) { y = ReduceL2(x) }")
    with pytest.raises(onnxcc.UnsupportedError, match="by way of float64"):
        Lite(net, {"x": integers(0, 9, 4)})


def test_a_sequence_whose_length_a_branch_decides():
    text = """g (float[4] x) => (float[] y) {
        top = ReduceMax <keepdims = 0> (x)
        high = Greater(top, zero)
        start = SequenceConstruct(x)
        parts = If(high) <then_branch = a () => (seq(float[4]) u) { u = SequenceInsert(start, x) },
            else_branch = b () => (seq(float[4]) v) { v = SequenceConstruct(x) }>
        y = ConcatFromSequence <axis = 0> (parts)
    }"""
    lite = checked(parse(text, zero=np.float32(0)), {"x": abs(floats(4))})
    lite.assert_right(x=-abs(floats(4)))


def test_a_rank_that_depends_on_the_data_is_refused():
    body = "high = Greater(x, zero)  kept = Compress(x, high)  y = Squeeze(kept)"
    net = parse(f"g (float[4] x) => (float[] y) {{ {body} }}", zero=np.float32(0))
    with pytest.raises(onnxcc.UnsupportedError, match="depends on the data"):
        Lite(net, {"x": floats(4)})


@pytest.mark.parametrize(("groups", "filters"), [(2, 6), (4, 4)])
def test_a_grouped_convolution_in_three_axes(groups, filters):
    text = f"""g (float[2, 4, 5, 6, 7] x) => (float[] y) {{
        y = Conv <group = {groups}, pads = [1, 0, 1, 0, 1, 1], strides = [1, 2, 1]> (x, w, b)
    }}"""
    net = parse(text, w=floats(filters, 4 // groups, 3, 3, 3), b=floats(filters))
    assert checked(net).operators["CONV_3D"] == groups
