"""--all-integer on recurrent layers, control flow, masks, detectors and float16 files."""

import numpy as np
import onnx
import pytest
from quantized_models import batches, chain, measured, snr
from text_models import floats, parse, run

import onnxcc


@pytest.fixture
def out(tmp_path):
    return tmp_path / "int8.onnx"


def graphs(graph):
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            yield from graphs(attribute.g)


def assert_products_read_integers(path):
    """A runtime fuses a product only with the DequantizeLinear nodes of its own graph."""
    for graph in graphs(onnx.load(path).graph):
        makers = {name: node.op_type for node in graph.node for name in node.output}
        for node in graph.node:
            assert node.op_type not in ("LSTM", "GRU", "RNN", "Attention")
            if node.op_type in ("MatMul", "Gemm", "Conv"):
                assert {makers.get(name) for name in node.input} == {"DequantizeLinear"}


def carried_types(path):
    _, *bodies = graphs(onnx.load(path).graph)
    values = (value for body in bodies for value in (*body.input, *body.output))
    return {onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type).kind for x in values}


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_recurrent_layers_become_integer_loops(out, op, gates):
    text = f"""g (float[t, n, 6] x) => (float[t, 2, n, 8] y, float[2, n, 8] h) {{
        y, h = {op} <hidden_size = 8, direction = "bidirectional"> (x, w, r, b)
    }}"""
    w, r, b = (floats(2, *shape) / 3 for shape in ((8 * gates, 6), (8 * gates, 8), (16 * gates,)))
    model = parse(text, w=w, r=r, b=b)
    result = onnxcc.quantize(model, out, *batches(shape=(9, 4, 6)), all_integer=True)
    assert result.integer_work == pytest.approx(1)
    assert measured(model, out, {"x": floats(14, 3, 6)}) > 25
    assert_products_read_integers(out)
    assert "f" not in carried_types(out)


NESTED = """g (float[4, 8] x, bool wide) => (float[4, 8] y, float[3, 4, 8] rows) {
    y, rows = Loop(three, , x) <body = step (int64 k, bool on, float[4, 8] s)
        => (bool go, float[4, 8] next, float[4, 8] row) {
        go = Identity(on)
        next = If(wide) <then_branch = a () => (float[4, 8] u) { p = MatMul(s, w)  u = Tanh(p) },
            else_branch = b () => (float[4, 8] v) {
                [rare] q = MatMul(x, w)
                t = Add(q, s)
                v = Sigmoid(t)
            }>
        row = Mul(next, x)
    }>
}"""


@pytest.mark.parametrize("all_integer", [False, True])
def test_layers_inside_if_and_loop(out, all_integer):
    model = parse(NESTED, w=floats(8, 8) / 3, three=3)
    data = [{"x": floats(4, 8, seed=k), "wide": np.array(k % 2 == 0)} for k in range(10)]
    result = onnxcc.quantize(model, out, *data, all_integer=all_integer, min_snr=10)
    assert [layer.kept for layer in result.layers] == [None, None]
    assert min(measured(model, out, feed) for feed in data[:2]) > 20
    assert_products_read_integers(out)
    assert ("f" in carried_types(out)) != all_integer


def test_ports_that_only_a_loop_touches_have_their_scales(out):
    text = """g (float[5, 8] x) => (float[5, 8] y) {
        y = Scan(x) <num_scan_inputs = 1,
            body = b (float[8] row) => (float[8] z) { z = MatMul(row, w) }>
    }"""
    model, data = parse(text, w=floats(8, 8)), batches(shape=(5, 8))
    scale, zero, _ = onnxcc.quantize(model, out, *data, all_integer=True, integer_io=True).scales[
        "y"
    ]
    (result,) = onnxcc.run(out, data[0])
    assert snr(scale * (result["y"] - zero), run(model, **data[0])[0]) > 30


def test_a_branch_that_the_data_never_takes_stays_in_float(out, caplog):
    model = parse(NESTED, w=floats(8, 8) / 3, three=3)
    data = [{"x": floats(4, 8, seed=k), "wide": np.array(True)} for k in range(5)]
    result = onnxcc.quantize(model, out, *data, all_integer=True)
    assert [layer.name for layer in result.layers if layer.kept] == ["rare"]
    assert "1 MatMul (the data never reaches it)" in caplog.text
    assert measured(model, out, data[0]) > 20


MASKS = {
    "select": "masked = Where(padding, infinity, scores)",
    "scaled afterwards": "m = Where(padding, lowest, scores)  masked = Div(m, four)",
    "product": "f = Cast <to = 1> (padding)  m = Mul(f, lowest)  masked = Add(scores, m)",
    "difference": "f = Cast <to = 1> (padding)  m = Mul(f, large)  masked = Sub(scores, m)",
    "constant": "masked = Add(scores, causal)",
    "input": "masked = Add(scores, bias)",
}


@pytest.mark.parametrize("mask", MASKS)
def test_masked_attention(out, mask):
    model = parse(
        f"""g (float[1, 8, 16] x, bool[1, 1, 8] padding, float[8] bias) => (float[1, 8, 16] y) {{
            q = MatMul(x, wq)
            turned = Transpose <perm = [0, 2, 1]> (x)
            scores = MatMul(q, turned)
            {MASKS[mask]}
            p = Softmax(masked)
            y = MatMul(p, x)
        }}""",
        wq=floats(16, 16) / 12,
        causal=np.triu(np.full((8, 8), -np.inf, "f"), 1),
        **dict(zip(("infinity", "lowest", "large", "four"), np.float32([-np.inf, -3e38, 1e4, 4]))),
    )
    paddings = [np.arange(8) > 2 + k for k in range(6)]
    filler = np.float32(-np.inf if mask == "input" else 0)
    data = [
        {"x": floats(1, 8, 16, seed=k), "padding": x[None, None], "bias": np.where(x, filler, 0)}
        for k, x in enumerate(paddings)
    ]
    assert onnxcc.quantize(model, out, *data, all_integer=True).snr > 25
    assert measured(model, out, data[0]) > 25
    stored = map(onnx.numpy_helper.to_array, onnx.load(out).graph.initializer)
    assert all(np.abs(array).max() < 10 for array in stored if array.dtype == np.float32)


def test_the_attention_operator_is_taken_apart(out):
    text = """g (float[1, 2, 8, 4] x) => (float[1, 2, 8, 4] y) {
        q = MatMul(x, w)
        y = Attention <is_causal = 1> (q, x, x)
    }"""
    model, data = parse(text, 23, w=floats(4, 4) / 2), batches(shape=(1, 2, 8, 4))
    assert onnxcc.quantize(model, out, *data, all_integer=True).snr > 25
    assert_products_read_integers(out)


def detector(tail, outputs):
    return parse(
        f"""g (float[1, 4, 12, 12] x) => ({outputs}) {{
            boxes = Conv(x, w1)
            logits = Conv(x, w2)
            scores = Sigmoid(logits)
            joined = Concat <axis = 1> (boxes, scores)
            flat = Reshape(joined, shape)
            {tail}
        }}""",
        w1=floats(4, 4, 1, 1) * 300,
        w2=floats(6, 4, 1, 1, seed=1),
        shape=[1, 10, 144],
        sizes=[4, 6],
    )


def test_scores_that_are_cut_out_again_keep_their_precision(out):
    tail = "b, s = Split <axis = 1> (flat, sizes)  best = ReduceMax <axes = [1]> (s)"
    model = detector(tail, "float[1, 4, 144] b, float[1, 1, 144] best")
    onnxcc.quantize(model, out, *batches(), all_integer=True)
    assert measured(model, out) > 30


@pytest.mark.parametrize("all_integer", [False, True])
def test_an_integer_output_has_a_scale_for_boxes_and_one_for_scores(out, all_integer):
    model = detector("y = Transpose <perm = [0, 2, 1]> (flat)", "float[1, 144, 10] y")
    result = onnxcc.quantize(model, out, *batches(), all_integer=all_integer, integer_io=True)
    (scale, zero, _), feed = result.scales["x"], batches(1)[0]
    (y,) = run(onnx.load(out), x=(np.rint(feed["x"] / scale) + zero).astype(np.int8))
    scale, zero, axis = result.scales["y"]
    assert (y.dtype, axis, len(set(scale))) == (np.int8, 2, 2)
    real, (exact,) = scale * (y - zero), run(model, **feed)
    assert min(snr(real[..., k], exact[..., k]) for k in (slice(4), slice(4, 10))) > 30
    onnxcc.export(out, out.with_suffix(".tflite"))


def test_a_class_number_stays_whole(out):
    tail = "best = ArgMax <axis = 1> (flat)  y = Cast <to = 1> (best)"
    onnxcc.quantize(detector(tail, "float[1, 1, 144] y"), out, *batches(), all_integer=True)
    assert set(run(onnx.load(out), **batches(1)[0])[0].flat) <= set(range(10))


@pytest.mark.parametrize("options", [{}, {"all_integer": True}])
def test_a_float16_model_keeps_the_types_of_its_ports(out, options):
    text = """g (float16[1, 4, 12, 12] x) => (float16[1, 8, 10, 10] y) {
        c = Conv(x, w)
        wide = Cast <to = 1> (c)
        r = Relu(wide)
        y = Cast <to = 10> (r)
    }"""
    model = parse(text, w=floats(8, 4, 3, 3).astype(np.float16))
    data = [{"x": each["x"].astype(np.float16)} for each in batches()]
    assert onnxcc.quantize(model, out, *data, **options).integer_work == 1
    onnx.checker.check_model(out, full_check=True)
    (noisy,), (exact,) = run(onnx.load(out), **data[0]), run(model, **data[0])
    assert noisy.dtype == np.float16 and snr(noisy.astype("f"), exact.astype("f")) > 30


def test_top1_agreement_is_reported_for_a_classifier_alone(out):
    model = parse("g (float[n, 32] x) => (float[n, 9] y) { y = MatMul(x, w) }", w=floats(32, 9))
    held = {"x": floats(400, 32, seed=1)}
    result = onnxcc.quantize(model, out, {"x": floats(40, 32) / 3}, validation=held)
    noisy, exact = (run(each, **held)[0].argmax(1) for each in (onnx.load(out), model))
    assert 0.3 < result.top1["y"] == pytest.approx(np.mean(noisy == exact), abs=0.01)
    assert result.top1["y"] < 1
    assert onnxcc.quantize(chain(), out, *batches()).top1 == {}


def test_squares_are_not_rounded_before_their_root(out):
    text = """g (float[n, 16] x) => (float[n, 16] y) {
        h = MatMul(x, w)
        squares = Mul(h, h)
        mean = ReduceMean <axes = [1]> (squares)
        sum = Add(mean, epsilon)
        root = Sqrt(sum)
        y = Div(h, root)
    }"""
    model = parse(text, w=floats(16, 16), epsilon=np.float32(1e-5))
    x = floats(60, 16) * np.resize(np.float32([1, 0.2, 0.1]), (60, 1))
    onnxcc.quantize(model, out, {"x": x}, all_integer=True)
    assert measured(model, out, {"x": x}) > 18
