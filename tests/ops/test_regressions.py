"""Small forms of graphs on which the compiler once went wrong."""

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
}
# fmt: on


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnxruntime(name):
    text, weights, feed = CASES[name]
    model = parse(text, 18, **weights)
    for actual, expected in zip(onnxcc.compile(model).run(feed).values(), run(model, **feed)):
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-5, strict=True)


def test_fixed_sizes_that_do_not_broadcast():
    with pytest.raises(onnxcc.ModelError, match="cannot broadcast a size of 2 against 3"):
        onnxcc.compile(parse("g (float[2] a, float[3] b) => (y) { y = Add(a, b) }"))


def test_a_bounded_size_must_still_broadcast():
    model = parse("g (float[n] a, float[3] b) => (y) { y = Add(a, b) }")
    add = onnxcc.compile(model, input="a[1..3],b").run
    assert add({"a": [1], "b": [1, 2, 3]})["y"].tolist() == [2, 3, 4]
    with pytest.raises(onnxcc.InputError, match="cannot broadcast"):
        add({"a": [1, 2], "b": [1, 2, 3]})
