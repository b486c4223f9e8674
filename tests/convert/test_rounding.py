"""Arithmetic that is exact in float32 stays exact in an export, wherever the model can tell."""

import numpy as np
import pytest
from converted import Lite
from text_models import floats, parse

import onnxcc
from onnxcc.tools.verify import peers

WHOLE = np.arange(1, 129, dtype=np.float32).reshape(1, 2, 64, 1)
WEIGHTS = {
    "k": np.float32(41),  # 41 * float32(1 / 41) is below 1
    "by_channel": np.float32([41, 41]).reshape(2, 1, 1),
    "eye": np.eye(2, dtype=np.float32).reshape(2, 2, 1, 1),
    "whole": WHOLE,
    "zero": np.float32(0),
    "pads": [0, 0, 0, 0, 0, 0, 0, 40],
}
# Each gives `q`, which is WHOLE when `x` is 41 times that.
QUOTIENTS = [
    "q = Div(x, k)",
    "b = Div(x, whole)  q = Div(x, b)",
    "a = Conv(x, eye)  q = Div(a, by_channel)",
    "a = Div(x, k)  q = Conv(a, eye)",
    "a = HardSwish(x)  b = Mul(a, k)  c = Div(b, k)  q = Div(c, k)",
    "a = Pad(x, pads)  q = ReduceMean <axes = [3]> (a)",
    "a = Pad(x, pads)  q = AveragePool <kernel_shape = [1, 41]> (a)",
    f"z = Mul(x, zero)  q = Mean(x{', z' * 40})",
]


def exported(file, body, folder, opset=14):
    net = parse(f"g (float[1, 2, 64, 1] x) => (float[] y) {{ {body} }}", opset, **WEIGHTS)
    feed = {"x": 41 * WHOLE}
    if file == "m.tflite":
        return Lite(net, feed).run(**feed)[0]
    onnxcc.export(net, folder / file, check=False)
    return peers.load_openvino(folder / file, 1, feed)(feed)["y"]


@pytest.mark.parametrize("file", ["m.tflite", "m.xml"])
@pytest.mark.parametrize("quotient", QUOTIENTS, ids=range(len(QUOTIENTS)))
def test_an_exact_quotient_is_floored_to_itself(file, quotient, tmp_path):
    np.testing.assert_array_equal(exported(file, f"{quotient}  y = Floor(q)", tmp_path), WHOLE)


@pytest.mark.parametrize("file", ["m.tflite", "m.xml"])
@pytest.mark.parametrize(
    ("reader", "opset", "expected"),
    [
        ("i = Cast <to = 6> (q)  y = Cast <to = 1> (i)", 8, WHOLE),
        ("d = Sub(q, whole)  y = Sign(d)", 9, 0),
        ("d = Less(q, whole)  y = Cast <to = 1> (d)", 14, 0),
    ],
)
def test_other_operators_that_can_tell(file, reader, opset, expected, tmp_path):
    result = exported(file, f"{QUOTIENTS[2]}  {reader}", tmp_path, opset)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("between", ["Sigmoid(q)", "Conv(q, trained)"])
def test_a_division_is_still_folded_where_later_nodes_round_anyway(between):
    body = f"{QUOTIENTS[2]}  r = {between}  y = Floor(r)"
    text = f"g (float[1, 2, 64, 1] x) => (float[] y) {{ {body} }}"
    net = parse(text, trained=floats(2, 2, 1, 1), **WEIGHTS)
    assert "DIV" not in Lite(net, {"x": WHOLE}).operators


@pytest.mark.parametrize(("op", "function"), [("Log", np.log), ("Log1p", np.log1p)])
def test_logarithms_of_special_values_in_litert(op, function):
    x = np.float32([-0.0, 0, 1, -1, -2, -np.inf, np.inf, np.nan, 1e38])
    net = parse(f"g (float[9] x) => (float[] y) {{ y = {op}(x) }}", 29)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(Lite(net, {"x": x}).run(x=x)[0], function(x), rtol=1e-6)
