"""WHILE, IF and a free batch in LiteRT."""

import mobile_models
import numpy as np
import onnx
import pytest
from converted import Lite, checked
from text_models import floats, parse, run

import onnxcc


def free(model, **options):
    return Lite(model, {}, input=None, **options)


def test_a_long_recurrence_is_one_loop_with_its_input_projected_before():
    text = "g (float[3000, 1, 3] x) => (float[] y) { y = GRU <hidden_size = 4> (x, w, r) }"
    lite = checked(parse(text, w=floats(1, 12, 3), r=floats(1, 12, 4) / 3))
    assert len(lite.data) < 10_000
    assert (lite.operators["WHILE"], len(lite.types_of("FULLY_CONNECTED"))) == (1, 1)


NESTED = """g (float[3] x, int64 at) => (float[] y, float[] rows) {
    y, rows = Loop(four, , x) <body = step (int64 k, bool on, float[3] s)
        => (bool go, float[3] next, float[3] row) {
        go = Identity(on)
        top = ReduceMax <keepdims = 0> (s)
        high = Greater(top, one)
        next, row = If(high) <then_branch = a () => (float[3] u, float[3] same) {
            picked = Gather(s, at)
            u = Sub(s, picked)
            same = Identity(ones)
        }, else_branch = b () => (float[3] v, float[3] given) {
            v = Loop(k, , s) <body = inner (int64 j, bool still, float[3] t)
                => (bool more, float[3] grown) { more = Identity(still)  grown = Add(t, x) }>
            given = Identity(x)
        }>
    }>
}"""


def test_nested_control_flow_checks_only_the_branch_that_runs():
    model = parse(NESTED, four=4, one=np.float32(1), ones=np.ones(3, "f"))
    lite = Lite(model, {"x": floats(3), "at": np.array(0)})
    assert (lite.operators["WHILE"], lite.operators["IF"]) == (2, 1)
    for x, at in (([0.3, -1, 0.1], 0), ([5, 2, 1], -2), ([-1, -2, -3], 7)):
        lite.assert_right(x=np.float32(x), at=np.array(at))
    with pytest.raises(RuntimeError, match="GATHER"):
        lite.run(x=np.float32([5, 2, 1]), at=np.array(7))


GROWING = """g (float[1, 2] x) => (float[] y) {{
    y = Loop({trips}, yes, x) <body = step (int64 k, bool on, float[?, 2] rows)
        => (bool go, float[?, 2] more) {{
        total = ReduceSum(rows, first)
        more = Concat <axis = 0> (rows, total)
        top = ReduceMax <keepdims = 0> (more)
        go = Less(top, limit)
    }}>
}}"""


def test_a_state_that_grows_is_padded_to_a_capacity_or_else_unrolled():
    constants = {"yes": True, "first": [0], "limit": np.float32(20), "five": 5}
    endless, feed = parse(GROWING.format(trips=""), **constants), {"x": np.float32([[1, 3]])}
    with pytest.raises(onnxcc.Error, match=r"--capacity \w+=MAX"):
        Lite(endless, feed)
    lite = checked(endless, feed, capacity=8)
    assert len(lite.assert_right(x=np.float32([[1, 0.5]]))[0]) == 7
    with pytest.raises(RuntimeError, match="GATHER"):
        lite.run(x=np.float32([[0.01, 0]]))
    counted = GROWING.format(trips="five")
    assert "WHILE" in checked(parse(counted, **constants), feed).operators
    doubling = counted.replace("(rows, total)", "(rows, rows, total)")
    assert "WHILE" not in checked(parse(doubling, **constants), feed).operators


def test_a_list_that_gains_a_varying_amount_in_each_trip():
    text = """g (float[4, 5] x, int64 n) => (float[] y) {
        empty = SequenceEmpty()
        list = Loop(n, , empty) <body = step (int64 k, bool on, seq(float[?]) before)
            => (bool go, seq(float[?]) after) {
            go = Identity(on)
            row = Gather(x, k)
            keep = Greater(row, zero)
            kept = Compress(row, keep)
            after = SequenceInsert(before, kept)
        }>
        y = ConcatFromSequence <axis = 0> (list)
    }"""
    lite = Lite(parse(text, zero=np.float32(0)), {"x": floats(4, 5), "n": np.array(1)}, capacity=20)
    for trips in (1, 4):
        lite.assert_right(x=floats(4, 5, seed=trips), n=np.array(trips))


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_regions_take_as_many_samples_as_they_need(mode):
    text = f"""g (float[2, 3, 20, 24] x, float[4, 4] rois) => (float[] y) {{
        y = RoiAlign <output_height = 2, output_width = 3, mode = "{mode}"> (x, rois, images)
    }}"""
    rois = np.float32([[0, 0, 5, 5], [1, 2, 23, 19], [3, 3, 3, 4], [-4, 0, 40, 3]])
    checked(parse(text, 16, images=[0, 1, 1, 0]), {"x": floats(2, 3, 20, 24), "rois": rois})


def test_regions_that_the_data_selects_are_pooled():
    text = """g (float[1, 3, 20, 24] x, float[4, 5] found, bool[4] keep) => (float[] y, float[] z) {
        kept = Compress <axis = 0> (found, keep)
        z = MaxRoiPool <pooled_shape = [2, 2]> (x, kept)
        first, rois = Split <axis = 1> (kept, sizes)
        column = Squeeze(first, one)
        images = Cast <to = 7> (column)
        y = RoiAlign <output_height = 2, output_width = 3> (x, rois, images)
    }"""
    found = np.float32([[0, 0, 0, 5, 5], [0, 1, 2, 23, 19], [0, 3, 3, 3, 4], [0, 4, 0, 20, 3]])
    feed = {"x": floats(1, 3, 20, 24), "found": found, "keep": np.array([1, 1, 0, 1], bool)}
    checked(parse(text, 16, sizes=[1, 4], one=[1]), feed)


@pytest.mark.parametrize(
    "body",
    [
        "c = Conv(x, w)  p = GlobalAveragePool(c)  y = Flatten(p)",
        "c = Conv(x, w)  a, b = Split <axis = 1> (c)  y = Mul(a, b)",
        "y = ReduceMean <axes = [0]> (x)",
        "f = Flatten(x)  t = Transpose(f)  y = MatMul(f, t)",
        "s = Shape(x)  token = Expand(row, s)  y = Concat <axis = 1> (token, x)",
        "s = Shape(x)  n = Gather(s, zero)  k = Range(zero, n, one)  y = Gather(x, k)",
        "best = ArgMax <axis = 3> (x)  y = GatherElements <axis = 3> (x, best)",
        "y = Concat <axis = 0> (x, x)",
        "high = Greater(x, limit)  flat = Reshape(high, last)  y = Compress(x, flat)",
        "y = Slice(x, last, before, first, last)",
        """f = Reshape(x, rows)  t = Transpose <perm = [1, 0, 2]> (f)
            y = LSTM <hidden_size = 2, direction = "reverse"> (t, u, r)""",
        """top = ReduceMax <keepdims = 0> (x)  high = Greater(top, limit)
            y = If(high) <then_branch = a () => (float[] p) { p = Conv(x, w) },
                else_branch = b () => (float[] q) { c = Conv(x, w)  q = Neg(c) }>""",
    ],
)
def test_the_batch_stays_free(body):
    model = parse(
        f"g (float[n, 3, 5, 6] x) => (float[] y) {{ {body} }}",
        w=floats(4, 3, 3, 3),
        row=floats(6),
        u=floats(1, 8, 6),
        r=floats(1, 8, 2),
        zero=0,
        one=1,
        first=[0],
        last=[-1],
        before=[-(2**62)],
        rows=[0, 15, 6],
        limit=np.float32(2.5),
    )
    lite = free(model)
    assert lite.interpreter.get_input_details()[0]["shape_signature"].tolist() == [-1, 3, 5, 6]
    for batch in (1, 4, 2, 20):
        lite.assert_right(x=floats(batch, 3, 5, 6))


def test_a_network_with_a_free_batch_is_still_delegated_whole():
    model = mobile_models.mobilenet()
    batch, *sizes = model.graph.input[0].type.tensor_type.shape.dim
    batch.dim_param = "n"
    lite = free(model)
    lite.assert_right(**{model.graph.input[0].name: floats(3, *(x.dim_value for x in sizes))})
    assert lite.plan() == ["DELEGATE"]


@pytest.mark.parametrize(
    ("inputs", "body", "reason"),
    [
        ("float[n, 2] x", "y = Slice(x, first, hundred)", "every size alike"),
        ("float[n, 2] x", "y = Reshape(x, threes)", "a size of 1"),
        ("float[n, 2] x", "y = Slice(x, second, end)", "empty tensor at a size of 1"),
        ("float[n, 2] x, float[m, 2] z", "y = Concat <axis = 0> (x, z)", "independent"),
    ],
)
def test_other_free_sizes_are_refused_with_the_reason(inputs, body, reason):
    text = f"g ({inputs}) => (float[] y) {{ {body} }}"
    with pytest.raises(onnxcc.UnsupportedError, match=rf"{reason}.\n.*x\[SIZE,2\]"):
        free(parse(text, first=[0], second=[1], end=[2**62], hundred=[100], threes=[3, -1]))


def test_a_quantized_recurrence_has_no_floats(tmp_path):
    text = """g (float[7, n, 6] x) => (float[7, 1, n, 8] y, float[1, n, 8] h) {
        y, h = LSTM <hidden_size = 8, direction = "reverse"> (x, w, r)
    }"""
    model, path = parse(text, w=floats(1, 32, 6) / 3, r=floats(1, 32, 8) / 3), tmp_path / "q.onnx"
    data = [{"x": floats(7, 4, 6, seed=k)} for k in range(3)]
    onnxcc.quantize(model, path, *data, all_integer=True, integer_io=True)
    lite, x = free(onnx.load(path)), np.int8(floats(7, 3, 6) * 30)
    assert lite.operators["WHILE"] == 1 and "DEQUANTIZE" not in lite.operators
    for ours, theirs in zip(lite.run(x=x), run(lite.model, x=x)):
        assert np.abs(ours - theirs.astype(int)).mean() < 1
    assert (
        "WHILE"
        not in onnxcc.export(
            path, tmp_path / "q.tflite", format="armnn", input="x[7,2,6]"
        ).operators
    )
