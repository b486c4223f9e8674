"""Quantized files from training, and outputs with several scales, stay in integers."""

import ml_dtypes
import numpy as np
import pytest
from text_models import floats, parse, run

import onnxcc


@pytest.mark.parametrize("zero", [np.int16(-300), np.uint16(40000), np.array(3, ml_dtypes.uint4)])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [("Conv <pads = [1, 1, 1, 1]>", (8, 80, 3, 3)), ("MatMul", (6, 9))],
)
def test_activations_of_other_widths_are_multiplied_as_bytes(layer, shape, zero):
    text = f"""g (float[1, 80, 5, 6] x) => (float[] y) {{
        q = QuantizeLinear(x, step, zero)
        real = DequantizeLinear(q, step, zero)
        w = DequantizeLinear(codes, small)
        y = {layer} (real, w)
    }}"""
    # The convolution's sums pass 32 bits.
    codes = np.random.default_rng(0).integers(120, 128, shape, np.int8)
    model = parse(
        text,
        21,
        step=np.float32(1e-4 if zero.itemsize == 2 else 1.3),
        small=np.float32(0.01),
        zero=zero,
        codes=codes,
    )
    x = floats(1, 80, 5, 6) - 3.5
    compiled = onnxcc.compile(model)
    (expected,), actual = run(model, x=x), compiled.run({"x": x})["y"]
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())
    assert (
        sum(step.kernel.endswith(("int8", "int16")) for step in compiled.manifest.layers)
        == zero.itemsize
    )


@pytest.mark.parametrize("second", [0.5, 0.3])
def test_a_concat_that_keeps_its_parts_scales_is_a_copy(tmp_path, second):
    text = """g (int8[1, 2, 5] a, int8[1, 3, 5] b) => (int8[1, 5, 5] y) {
        boxes = DequantizeLinear(a, large)
        scores = DequantizeLinear(b, small)
        joined = Concat <axis = 1> (boxes, scores)
        turned = Transpose <perm = [0, 2, 1]> (joined)
        y = QuantizeLinear <axis = 2> (turned, scales, zeros)
    }"""
    scales, zeros = np.float32([4, 4, second, second, second]), np.zeros(5, np.int8)
    model = parse(text, large=np.float32(4), small=np.float32(0.5), scales=scales, zeros=zeros)
    feed = {name: np.int8(floats(1, n, 5) * 30) for name, n in (("a", 2), ("b", 3))}
    np.testing.assert_array_equal(onnxcc.compile(model).run(feed)["y"], run(model, **feed)[0])
    onnxcc.export(model, tmp_path, name="net", check=False, target="scalar")
    assert ("rintf" in (tmp_path / "net.c").read_text()) == (second != 0.5)
