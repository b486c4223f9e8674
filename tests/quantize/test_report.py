"""The report accounts for every product, also for those that cannot be quantized."""

import numpy as np
import onnx
import pytest
from text_models import floats, parse

import onnxcc

WEIGHTS = {
    "head": floats(8, 8),
    "square": floats(8, 8, seed=1),
    "w": floats(1, 32, 8) / 3,
    "r": floats(1, 32, 8, seed=1) / 3,
    "up": floats(1, 2, 3),
    "three": np.int64(3),
}
HEAD = 12 * 8 * 8
BRANCH = "{0}_branch = {0} () => (float[] {0}_y) {{ {0}_y = {1} }}"
# Each makes z from h, which is [12, 1, 8], with so many multiplications.
OTHERS = {
    "LSTM": ("z = LSTM <hidden_size = 8> (h, w, r)", 12 * 2 * 32 * 8),
    "Einsum": ('z = Einsum <equation = "...k,kn->...n"> (h, square)', HEAD),
    "ConvTranspose": ("z = ConvTranspose(h, up)", 12 * 8 * 2 * 3),
    "MatMul": ("t = Transpose <perm = [0, 2, 1]> (h) z = MatMul(t, h)", 12 * 8 * 8),
    "Loop": (
        """z = Loop (three, , h) <body = b (int64 i, bool go, float[12, 1, 8] s)
            => (bool more, float[12, 1, 8] t) { more = Identity(go) t = MatMul(s, square) }>""",
        3 * HEAD,
    ),
    "Scan": (
        """z = Scan (h) <num_scan_inputs = 1,
            body = b (float[1, 8] row) => (float[1, 8] out) { out = MatMul(row, square) }>""",
        HEAD,
    ),
    "If": (
        f"""least = ReduceMin <keepdims = 0> (x) go = Cast <to = 9> (least)
        z = If (go) <{BRANCH.format("then", "MatMul(h, square)")},
            {BRANCH.format("else", "Neg(h)")}>""",
        HEAD,
    ),
}
DATA = [{"x": floats(12, 1, 8, seed=seed)} for seed in range(3)]


def model_with(nodes):
    return parse(f"g (float[12, 1, 8] x) => (z) {{ h = MatMul(x, head) {nodes} }}", **WEIGHTS)


@pytest.mark.parametrize("name", OTHERS)
def test_all_integer_claims_only_what_it_did(name, tmp_path, caplog):
    nodes, count = OTHERS[name]
    result = onnxcc.quantize(model_with(nodes), tmp_path / "q.onnx", *DATA, all_integer=True)
    head, *others = result.layers
    assert head.kept is None and head.work == pytest.approx(HEAD / (count + HEAD))
    in_int8 = name != "Einsum"
    assert {other.kept is None for other in others} == {in_int8}
    assert result.integer_work == pytest.approx(1 if in_int8 else head.work)
    warnings = [each.getMessage() for each in caplog.records if "not all integer" in each.msg]
    assert [f"1 {name}" in each for each in warnings] == [True] * (not in_int8)


@pytest.mark.parametrize("name", ["LSTM", "MatMul"])
def test_the_command_lists_what_stays_in_float(name, command):
    nodes, count = OTHERS[name]
    onnx.save(model_with(nodes), "m.onnx")
    np.save("x.npy", np.stack([each["x"] for each in DATA]))
    shown = command("quantize", "m.onnx", "x.npy", "-o", "q.onnx", "--min-snr", "0").out
    assert f"1 of 2 layers in int8, which do {HEAD / (count + HEAD):.1%}" in shown
    assert f"1 {name} {count / (count + HEAD):.1%}" in " ".join(shown.split())


def test_no_accuracy_is_claimed_for_outputs_that_are_not_finite(tmp_path):
    model = model_with("size = Abs(h) below = Neg(size) z = Log(below)")
    with pytest.raises(onnxcc.InputError, match="accuracy cannot be judged"):
        onnxcc.quantize(model, tmp_path / "q.onnx", *DATA)
