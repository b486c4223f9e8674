"""Small forms of graphs on which the compiler once went wrong."""

import math
from fractions import Fraction

import numpy as np
import pytest
from text_models import floats, parse, run

import onnxcc

# fmt: off
CASES = {
    "a later node proves an axis of a convolution to be 1": (
        """g (float[n,1,w] x, float[1,m] b) => (y) {
            c = Conv<strides=[2], pads=[1,1]>(x, filters)  y = MatMul(c, b) }""",
        {"filters": floats(20, 1, 3)}, {"x": floats(2, 1, 2), "b": floats(1, 7)},
    ),
    "only a check in a branch fixes the depth of a product and of convolutions": (
        """g (float[1,c,h,w] x, bool taken) => (y) {
            y = If<then_branch = a () => (p) {
                    m = MatMul(x, matrix)  o = Conv(x, point)  f = Conv<pads=[1,1,1,1]>(x, filters)
                    d = Conv<group=20, pads=[1,1,1,1]>(x, own)  p = Concat<axis=1>(m, o, f, d) },
                else_branch = b () => (q) { q = Neg(x) }>(taken) }""",
        {"matrix": floats(6, 6), "point": floats(9, 20, 1, 1), "own": floats(20, 1, 3, 3),
         "filters": floats(16, 20, 3, 3) / 9},
        {"x": floats(1, 20, 5, 6), "taken": np.array(True)},
    ),
    "formulas of two sizes are equated before the sizes, and the other way round": (
        """g (float[1,1,h,w] a, float[1,1,h,w] b) => (y, z) {
            p = Conv(a, filters)  q = Conv(b, filters)
            y = Concat<axis=1>(q, p)  z = Concat<axis=1>(a, b) }""",
        {"filters": floats(2, 1, 3, 3)}, {"a": floats(1, 1, 5, 6), "b": floats(1, 1, 5, 6, seed=1)},
    ),
    **{
        f"pooling windows overhang a map of {sizes}": (
            f"""g (float[1,2,{sizes}] x) => (a, b, c, d) {{
                a = AveragePool<kernel_shape=[7,7], strides=[7,7]>(x)
                b = MaxPool<kernel_shape=[7,2], strides=[2,2]>(x)
                c = LpPool<kernel_shape=[2,7], strides=[2,3]>(x)
                d = AveragePool<kernel_shape=[7,7], strides=[7,7], count_include_pad=1>(x) }}""",
            {}, {"x": floats(1, 2, 6, 5)},
        )
        for sizes in ("6,5", "h,w")
    },
    "an axis is named twice, and Hardmax gets an empty axis": (
        """g (float[2,1] x, float[2,n] empty) => (a, b, c) {
            a = ReduceSum(x, axes)  b = Squeeze(x, axes)  c = Hardmax(empty) }""",
        {"axes": np.int64([1, -1])}, {"x": floats(2, 1), "empty": floats(2, 0)},
    ),
    "the frames of a transform have a window and a free length": (
        """g (float[1,16,2] x, float[n] window) => (y) {
            length = Size(window)  y = STFT(x, step, window, length) }""",
        {"step": np.int64(4)}, {"x": floats(1, 16, 2), "window": floats(8)},
    ),
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnxruntime(name):
    text, weights, feed = CASES[name]
    model = parse(text, 18, **weights)
    for actual, expected in zip(
        onnxcc.compile(model).run(feed).values(), run(model, **feed), strict=True
    ):
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-5, strict=True)


def test_a_window_must_overhang_by_less_than_its_stride():
    model = parse("g (float[1,1,n] x) => (y) { y = MaxPool<kernel_shape=[4], strides=[2]>(x) }")
    pool = onnxcc.compile(model).run
    assert pool({"x": [[[1, 3, 2]]]})["y"].tolist() == [[[3]]]
    assert pool({"x": [[[1, 3, 2, 0, 5, 4]]]})["y"].tolist() == [[[3, 5]]]
    with pytest.raises(onnxcc.InputError, match="has a window of 4"):
        pool({"x": [[[1, 3]]]})


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_the_mean_of_integers_whose_sum_overflows(dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = [[most] * 3, [least] * 3, [most, most, least], [most, least, least], [most - 1, 1, 1]]
    rows += [[6, -1, 0], [-6, 1, 0], [-2, -2, 3]] if least else []
    model = parse(f"g ({dtype}[m,n] x) => (y) {{ y = ReduceMean<axes=[1], keepdims=0>(x) }}")
    means = onnxcc.compile(model).run({"x": np.array(rows, dtype)})["y"]
    assert means.tolist() == [math.trunc(Fraction(sum(row), 3)) for row in rows]


def test_results_that_fit_where_a_step_towards_them_does_not():
    text = """g (float16[1] x, int64 limit) => (mean, range) {
        mean = Mean(x, x, x)  range = Range(zero, limit, step) }"""
    model = onnxcc.compile(parse(text, zero=np.int64(0), step=np.int64(2**62)))
    results = model.run({"x": np.float16([49152]), "limit": np.int64(2**63 - 1)})
    assert [each.tolist() for each in results.values()] == [[49152], [0, 2**62]]


def test_an_attention_mask_of_free_length_is_broadcast_when_that_is_one():
    text = "g (float[1,1,3,4] x, float[3,n] mask) => (y) { y = Attention(x, x, x, mask) }"
    model, x = parse(text, 23), floats(1, 1, 3, 4)
    (unmasked,) = run(model, x=x, mask=np.zeros((3, 3), np.float32))
    actual = onnxcc.compile(model).run({"x": x, "mask": floats(3, 1)})["y"]
    np.testing.assert_allclose(actual, unmasked, atol=1e-5)


def test_fixed_sizes_that_do_not_broadcast():
    with pytest.raises(onnxcc.ModelError, match="cannot broadcast a size of 2 against 3"):
        onnxcc.compile(parse("g (float[2] a, float[3] b) => (y) { y = Add(a, b) }"))


def test_a_bounded_size_must_still_broadcast():
    model = parse("g (float[n] a, float[3] b) => (y) { y = Add(a, b) }")
    add = onnxcc.compile(model, input="a[1..3],b").run
    assert add({"a": [1], "b": [1, 2, 3]})["y"].tolist() == [2, 3, 4]
    with pytest.raises(onnxcc.InputError, match="cannot broadcast"):
        add({"a": [1, 2], "b": [1, 2, 3]})
