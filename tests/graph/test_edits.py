import itertools

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from text_models import floats, input_shapes, op_types, parse, prepare, run

from onnxcc.base.errors import UnsupportedError, UsageError

PAIR = """g (float[1,3,4,5] x, float[1] ratio) => (float[1,3,4,5] y) {
    [first] a = Relu(x)  b = Mul(a, ratio)  y = Neg(b)
}"""
MEAN, SCALE = np.float32([10, 20, 30]), np.float32([2, 4, 5])


def convolution(attributes="", opset=13):
    text = f"g (float[1,3,6,5] x) => (float[1,3,?,?] y) {{ y = Conv {attributes} (x, w) }}"
    return parse(text, opset, w=floats(3, 1 if "group" in attributes else 3, 3, 3))


def test_sizes_are_fixed_freed_and_bounded():
    prepared = prepare(parse(PAIR), input="x[2,3,?,4..8]")
    assert input_shapes(prepared) == {"x": [2, 3, None, None], "ratio": [1]}
    assert prepared.bounds == {("x", 3): (4, 8)}
    assert not any(isinstance(size, int) for size in prepared.model.graph.outputs[0].shape)
    x = floats(2, 3, 7, 6)
    np.testing.assert_array_equal(run(prepared, x=x, ratio=np.float32([2]))[0], -2 * x.clip(0))


@pytest.mark.parametrize(
    ("options", "x", "ratio"),
    [
        ({"input_shape": "[2,3,4,5],[5]"}, [2, 3, 4, 5], [5]),
        ({"input": "ratio,x", "input_shape": "[5],[2,3,4,5]"}, [2, 3, 4, 5], [5]),
        ({"batch": 8}, [8, 3, 4, 5], [1]),
        ({"batch": "?"}, [None, 3, 4, 5], [1]),
        ({"batch": 8, "layout": "x(hcnw)"}, [1, 3, 8, 5], [1]),
        ({"input": "x[1,3,8,9]", "layout": "x(nchw->nhwc)"}, [1, 8, 9, 3], [1]),
        ({"input": "x[1,8,9,3]", "layout": "x(nchw->nhwc)"}, [1, 8, 9, 3], [1]),
        ({"source_layout": "x(nc...)", "target_layout": "x(n...c)"}, [1, 4, 5, 3], [1]),
    ],
)
def test_shapes(options, x, ratio):
    assert input_shapes(prepare(parse(PAIR), **options)) == {"x": x, "ratio": ratio}


def test_bounds_follow_the_layout():
    prepared = prepare(parse(PAIR), input="x[1,3,2..9,5]", layout="nchw->nhwc")
    assert prepared.bounds == {("x", 1): (2, 9)}


@pytest.mark.parametrize(
    "options",
    [
        {"input": "ratio->0.5"},
        {"input": "x,ratio[5]{f32}->[0.5 0.5 0.5 0.5 0.5]"},
        {"freeze_placeholder_with_value": "ratio->0.5", "input_shape": "[1,3,4,5]"},
    ],
)
def test_freezing(options):
    x = floats(1, 3, 4, 5)
    np.testing.assert_array_equal(run(prepare(parse(PAIR), **options), x=x)[0], -0.5 * x.clip(0))


def test_cutting():
    def describe(model, name):
        return np.dtype("float32"), [1, 3, None, 5]

    prepared, a = prepare(parse(PAIR), describe, input="a", output="b"), floats(1, 3, 2, 5)
    assert op_types(prepared) == ["Mul"]
    assert input_shapes(prepared) == {"ratio": [1], "a": [1, 3, None, 5]}
    onnx.checker.check_model(ir.to_proto(prepared.model), full_check=True)
    np.testing.assert_array_equal(run(prepared, a=a, ratio=np.float32([3]))[0], 3 * a)
    assert list(input_shapes(prepare(parse(PAIR), output="first"))) == ["x"]


def test_cutting_where_inference_fails():
    def describe(model, name):
        raise UnsupportedError("unknown operator")

    prepared = prepare(parse(PAIR.replace("Relu", "local.Odd")), describe, input="b[2]{f32}")
    assert run(prepared, b=np.float32([1, 2]))[0].tolist() == [-1, -2]


def test_cutting_away_a_subgraph_frees_its_captures():
    model = parse("""g (float[4] x, bool c) => (float[4] y) {
        a = Abs(x)  b = Neg(x)
        y = If(c) <then_branch = t () => (a) { }, else_branch = e () => (b) { }>
    }""")
    assert op_types(prepare(model, output="b")) == ["Neg"]


@pytest.mark.parametrize("opset", [7, 18])
@pytest.mark.parametrize(
    "attributes", ["", "<pads = [1,1,1,1]>", '<auto_pad = "SAME_UPPER">', "<group = 3>"]
)
def test_preprocessing_matches_numpy(attributes, opset):
    model = convolution(attributes, opset)
    frame = np.random.default_rng(0).integers(0, 256, (1, 6, 5, 3), np.uint8)
    for reverse, mean, scale in itertools.product([False, True], repeat=3):
        prepared = prepare(
            model,
            input="x{u8}",
            layout="x(nchw->nhwc),y(nchw->nhwc)",
            reverse_input_channels=reverse,
            mean_values="[10,20,30]" if mean else None,
            scale_values="x(2,4,5)" if scale else None,
        )
        onnx.checker.check_model(ir.to_proto(prepared.model), full_check=True)
        x = (frame[..., ::-1] if reverse else frame).astype(np.float32)
        x = (x - MEAN * mean) / (SCALE if scale else 1)
        expected = run(model, x=x.transpose(0, 3, 1, 2))[0].transpose(0, 2, 3, 1)
        np.testing.assert_allclose(run(prepared, x=frame)[0], expected, rtol=1e-5, atol=1e-3)
    steps = ["Gather", "Sub", "Div"] if "group" in attributes else ["Sub"] if attributes else []
    assert op_types(prepared) == ["Transpose", "Cast", *steps, "Conv", "Transpose"]


def test_folding_leaves_shared_weights_alone():
    model = parse(
        "g (float[1,3,4,4] x) => (float[1,3,4,4] y) { a = Conv(x, w, b)  y = Conv(a, w, b) }",
        w=floats(3, 3, 1, 1),
        b=floats(3),
    )
    x, prepared = floats(1, 3, 4, 4), prepare(model, scale=4, mean_values="[1]")
    assert op_types(prepared) == ["Conv", "Conv"]
    np.testing.assert_allclose(run(prepared, x=x), run(model, x=(x - 1) / 4), atol=1e-5)


def test_channels_last_model():
    model, x = parse("g (float[n,h,w,3] x) => (y) { y = Neg(x) }"), floats(1, 2, 2, 3)
    prepared = prepare(model, reverse_input_channels=True, mean_values="[10,20,30]")
    np.testing.assert_array_equal(run(prepared, x=x)[0], MEAN - x[..., ::-1])


@pytest.mark.parametrize("options", [{"compress_to_fp16": True}, {"data_type": "FP16"}])
def test_float16_weights(options):
    w, large, x = floats(8, 8), floats(8, 8) * 1e6, floats(8, 8, seed=1)
    model = parse(
        "g (float[8,8] x) => (y, z, s) { y = MatMul(x, w)  z = Add(x, large)  s = Mul(x, step) }",
        w=w,
        large=large,
        step=np.float32(0.6),
    )
    y, z, s = run(prepare(model, **options), x=x)
    np.testing.assert_allclose(y, x @ w.astype(np.float16).astype(np.float32), atol=1e-5)
    np.testing.assert_array_equal([z, s], [x + large, x * np.float32(0.6)])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"input": "ration->1"}, 'mean "ratio"'),
        ({"output": "yy"}, 'mean "y"'),
        ({"input": "x[1,3]"}, "4 axes"),
        ({"input": "x,x"}, "twice"),
        ({"input": "a"}, "Give its shape and type"),
        ({"input": "b{f32}", "output": "a"}, 'no output depends on "b"'),
        ({"input": "ratio->[1 2]"}, "2 values"),
        ({"input": "ratio->1e60"}, "cannot hold"),
        ({"input_shape": "[1,3,4,5]"}, "for 2 inputs"),
        ({"input": "x[2,3,4,5]", "batch": 3}, "contradicts"),
        ({"mean_values": "x[1,2]"}, "channel axis"),
        ({"layout": "x(chw)"}, "3 axes"),
        ({"layout": "x(nchw->nhwd)"}, "same letters"),
        ({"input": "x[1,2,4,5]", "reverse_input_channels": True}, "three channels"),
    ],
)
def test_mistakes(options, words):
    with pytest.raises(UsageError, match=words):
        prepare(parse(PAIR), **options)
