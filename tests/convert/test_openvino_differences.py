"""Forms that OpenVINO reads otherwise than ONNX. The check is off, as it may not see them."""

import numpy as np
import pytest
from converted import assert_close, quantized
from text_models import floats, parse, run

import onnxcc
from onnxcc.tools.verify import peers


def assert_right(net, folder, tolerance=1e-5, target="host", **feed):
    onnxcc.export(net, folder / "m.xml", check=False, target=target)
    actual = peers.load_openvino(folder / "m.xml", 1, feed)(feed)["y"]
    assert_close(actual, run(net, **feed)[0], tolerance)


@pytest.mark.parametrize("opset", [10, 16])
def test_roi_align_without_a_sampling_ratio(opset, tmp_path):
    text = """g (float[1, 3, 10, 12] x, float[4, 4] boxes) => (float[] y) {
        y = RoiAlign <output_height = 2, output_width = 3> (x, boxes, images)
    }"""
    boxes = np.float32([[0, 0, 9, 7], [1, 2, 11, 9], [0, 0, 0, 0], [5, 5, 3, 8]])
    assert_right(parse(text, opset, images=[0] * 4), tmp_path, x=floats(1, 3, 10, 12), boxes=boxes)


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_a_quantized_recurrent_layer(op, gates, tmp_path):
    text = f"g (float[6, 1, 8] x) => (float[] y) {{ all, y = {op} <hidden_size = 8> (x, w, r) }}"
    weights = {name: floats(1, 8 * gates, 8, seed=k) / 4 for k, name in enumerate("wr")}
    feed = {"x": floats(6, 1, 8)}
    net = quantized(parse(text, **weights), feed, op_types_to_quantize=[op])
    assert_right(net, tmp_path, 2 / 255, "x86-64-avx2+vnni", **feed)  # which keeps FakeQuantize


def test_int8_layers_do_not_overflow_on_processors_without_vnni(tmp_path):
    net = parse("g (float[1, 64] x) => (float[] y) { y = MatMul(x, w) }", w=np.sign(floats(64, 64)))
    feed = {"x": np.sign(floats(1, 64, seed=1))}
    assert_right(int8 := quantized(net, feed), tmp_path, 2 / 255, **feed)
    for target, kept in (("x86-64-avx2", False), ("x86-64-avx2+vnni", True)):
        written = onnxcc.export(int8, tmp_path / "m.xml", check=False, target=target)
        assert ("FakeQuantize" in written.operators) == kept
        assert written.files[1].stat().st_size < 1.5 * 64 * 64


def test_top_k_takes_the_first_of_equals(tmp_path):
    net = parse("g (float[4, 40] x) => (int64[] y) { best, y = TopK(x, k) }", k=[9])
    assert_right(net, tmp_path, x=floats(4, 40).round())


def test_suppression_keeps_a_box_at_the_threshold(tmp_path):
    text = """g (float[1, 3, 4] boxes, float[1, 1, 3] scores) => (int64[] y) {
        y = NonMaxSuppression(boxes, scores, most)
    }"""
    boxes = np.float32([[[0, 0, 1, 1], [2, 2, 3, 3], [0, 0, 2, 2]]])
    assert_right(parse(text, most=[3]), tmp_path, boxes=boxes, scores=np.float32([[[3, 2, 1]]]))


@pytest.mark.parametrize(
    ("body", "feature"),
    [
        ("y = LSTM <hidden_size = 4> (x, w, w, , , , , p)", "peepholes"),
        ("y = LSTM <hidden_size = 4, input_forget = 1> (x, w, w)", "input_forget=1"),
        ('y = Resize <mode = "linear", antialias = 1> (x, , , sizes)', "antialias=1"),
        ("i = Cast <to = 6> (x)  m = MatMul(i, i)  y = Cast <to = 1> (m)", "integer operands"),
    ],
)
def test_what_it_computes_otherwise_is_refused(body, feature, tmp_path):
    weights = {"w": floats(1, 16, 4), "p": floats(1, 12), "sizes": [2, 2, 2]}
    net = parse(f"g (float[2, 4, 4] x) => (float[] y) {{ {body} }}", 18, **weights)
    with pytest.raises(onnxcc.UnsupportedError, match=f"has {feature}, which OpenVINO"):
        onnxcc.export(net, tmp_path / "m.xml", check=False)
