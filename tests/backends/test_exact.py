"""onnxruntime's integer products are exact, also on processors where its own saturate."""

import numpy as np
import onnx
import pytest
from text_models import parse, run

import onnxcc

DEPTH = 64
SUM = 255 * 127 * DEPTH
CONSTANTS = {
    "w": np.full((DEPTH, 16), 127, np.int8),
    "filters": np.full((16, DEPTH, 1, 1), 127, np.int8),
    "one": np.float32(1),
    "step": np.float32(SUM / 200),
    "u0": np.uint8(0),
    "s0": np.int8(0),
    "image": np.int64([1, DEPTH, 2, 2]),
}
# Each gives y from x, which is all 255, with the value that every element must have.
PRODUCTS = {
    "MatMulInteger": ("y = MatMulInteger(x, w)", SUM),
    "computed weights": ("v = Identity(w) y = MatMulInteger(x, v, u0, s0)", SUM),
    "ConvInteger": ("i = Reshape(x, image) y = ConvInteger(i, filters)", SUM),
    "QLinearMatMul": ("y = QLinearMatMul(x, one, u0, w, one, s0, step, u0)", 200),
    "QLinearConv": (
        "i = Reshape(x, image) y = QLinearConv(i, one, u0, filters, one, s0, step, u0)",
        200,
    ),
    "signed QLinearConv": (
        """f = DequantizeLinear(x, one) q = QuantizeLinear(f, one, s0) i = Reshape(q, image)
        y = QLinearConv(i, one, s0, filters, one, s0, step, s0)""",
        100,
    ),
    "signed MatMulInteger": (
        "f = DequantizeLinear(x, one) q = QuantizeLinear(f, one, s0) y = MatMulInteger(q, w)",
        127 * 127 * DEPTH,
    ),
    "QGemm": ("y = com.microsoft.QGemm(x, one, u0, w, one, s0)", SUM),
    "MatMulIntegerToFloat": ("y = com.microsoft.MatMulIntegerToFloat(x, w, one, one)", SUM),
    "DynamicQuantizeMatMul": (
        "f = Cast <to = 1> (x) y = com.microsoft.DynamicQuantizeMatMul(f, w, one)",
        SUM,
    ),
    "in a branch": (
        """c = Cast <to = 9> (one)
        y = If (c) <then_branch = a () => (int32[] p) { p = MatMulInteger(x, w) },
                    else_branch = b () => (int32[] q) { q = MatMulInteger(x, w) }>""",
        SUM,
    ),
    "fused from QDQ": (
        """f = DequantizeLinear(x, one, u0) v = DequantizeLinear(w, one, s0)
        p = MatMul(f, v) y = QuantizeLinear(p, step, u0)""",
        200,
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_reference_and_the_backend_do_not_saturate(name):
    nodes, right = PRODUCTS[name]
    model = parse(f"g (uint8[4, {DEPTH}] x) => (y) {{ {nodes} }}", **CONSTANTS)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    feed = {"x": np.full((4, DEPTH), 255, np.uint8)}
    assert np.unique(run(model, **feed)[0]).tolist() == [right]
    handed_over = onnxcc.compile(model, backends="onnxruntime").run(feed)
    assert np.unique(handed_over["y"]).tolist() == [right]


def test_verify_accepts_exact_products_with_external_weights(tmp_path):
    model = parse(f"g (uint8[4, {DEPTH}] x) => (y) {{ y = MatMulInteger(x, w) }}", **CONSTANTS)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=100)
    assert onnxcc.verify(tmp_path / "m.onnx", {"x": np.full((4, DEPTH), 255, np.uint8)})
