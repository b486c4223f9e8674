import numpy as np
import onnx_ir as ir
import pytest
from text_models import floats, op_types, parse, prepare, run

from onnxcc import UnsupportedError, UsageError
from onnxcc.frontend.simplify import simplify

IMAGES = [{"x": floats(*shape) * 3} for shape in ((1, 4, 3, 5), (2, 4, 1, 2), (1, 4, 6, 1))]


def on_images(line, opset, rank=4, **weights):
    result = ", ".join("?" * rank)
    return parse(f"g (float[n, 4, h, w] x) => (float[{result}] y) {{ {line} }}", opset, **weights)


@pytest.mark.parametrize("opset", [8, 13])
@pytest.mark.parametrize("declared", ["a, b", "1, b", "1, 1", "b", ""])
def test_expand_becomes_tile_for_every_size(rewritten, opset, declared):
    kind = f"float[{declared}]" if declared else "float"
    text = f"g ({kind} x, float[c, d] z) => (float[?, ?] y) {{ s = Shape(z)  y = Expand(x, s) }}"
    sizes = [({"a": 1, "b": 1}, (2, 3)), ({"a": 2, "b": 3}, (2, 1)), ({"a": 1, "b": 3}, (0, 3))]
    feeds = [
        {
            "x": np.array(floats(*(given.get(n, 1) for n in declared.split(", ") if n))),
            "z": floats(*z),
        }
        for given, z in sizes
    ]
    left = rewritten(parse(text, opset), *feeds, avoid=["Expand"])
    assert "Tile" in left
    assert "Expand" not in left


def test_expand_to_a_shorter_shape_that_is_an_input(rewritten):
    model = parse("g (float[a, b, c] x, int64[2] s) => (float[?, ?, ?] y) { y = Expand(x, s) }")
    feed = {"x": floats(2, 1, 3), "s": np.array([4, 1])}
    assert "Tile" in rewritten(model, feed, avoid=["Expand"])
    assert rewritten(model, feed, avoid=["Expand", "Tile"]) == ["ConstantOfShape", "Mul"]


@pytest.mark.parametrize(
    ("avoid", "opset", "line"),
    [
        ("HardSwish", 14, "y = HardSwish(x)"),
        ("HardSwish HardSigmoid Clip", 14, "y = HardSwish(x)"),
        ("HardSigmoid", 9, "y = HardSigmoid<alpha=0.3>(x)"),
        ("Clip", 9, "y = Clip<max=1.5>(x)"),
        ("HardSigmoid Clip", 8, "y = HardSigmoid(x)"),
        ("LeakyRelu Where Less", 8, "y = LeakyRelu(x)"),
        ("Gelu Sigmoid", 20, 'y = Gelu<approximate="tanh">(x)'),
        ("Clip", 13, "k = ReduceMean<keepdims=0>(x)  y = Clip(x, , k)"),
        ("LayerNormalization", 17, "a, m, r = LayerNormalization<axis=2>(x, x)  y = Sum(a, m, r)"),
        ("GlobalAveragePool", 7, "y = GlobalAveragePool(x)"),
        ("ReduceSumSquare", 13, "a = ReduceSumSquare<axes=[0], keepdims=0>(x)  y = Add(x, a)"),
        ("ReduceL1", 11, "y = ReduceL1(x)"),
        pytest.param("Mean", 13, f"y = Mean(x{', x' * 400})", id="many inputs"),
        ("Relu", 13, "y = Relu(x)"),
        ("LeakyRelu", 11, "y = LeakyRelu<alpha=0.1>(x)"),
        ("PRelu", 11, "y = PRelu(x, column)"),
        ("Gelu", 20, "y = Gelu(x)"),
        ("Gelu", 20, 'y = Gelu<approximate="tanh">(x)'),
        ("Neg Reciprocal", 13, "a = Neg(x)  y = Reciprocal(a)"),
        ("Sum Mean", 13, "a = Sum(x, column, x)  y = Mean(a, x)"),
        ("LayerNormalization", 17, "y = LayerNormalization<axis=1>(x, x, x)"),
        ("LayerNormalization", 18, "y = LayerNormalization<axis=-3, epsilon=0.1>(x, x)"),
        ("InstanceNormalization", 11, "y = InstanceNormalization(x, row, row)"),
        ("BatchNormalization", 11, "y = BatchNormalization(x, row, row, row, row)"),
        ("GlobalAveragePool", 18, "y = GlobalAveragePool(x)"),
        ("GlobalMaxPool", 11, "y = GlobalMaxPool(x)"),
        ("Split", 9, "a, b = Split<axis=1>(x)  y = Sub(a, b)"),
        ("Tile", 13, "k = Constant<value_ints=[1, 2, 1, 3]>()  y = Tile(x, k)"),
        ("ConstantOfShape", 13, "s = Shape(x)  y = ConstantOfShape(s)"),
        ("Softmax", 13, "y = Softmax<axis=1>(x)"),
        ("Softmax", 11, "y = Softmax<axis=2>(x)"),
        ("LogSoftmax", 11, "y = LogSoftmax(x)"),
        ("LogSoftmax", 18, "y = LogSoftmax(x)"),
        ("Mish Softplus", 18, "y = Mish(x)"),
        ("Elu", 13, "y = Elu<alpha=0.5>(x)"),
        ("Selu", 11, "y = Selu(x)"),
        ("Celu", 13, "y = Celu<alpha=2.0>(x)"),
        ("Softsign", 13, "y = Softsign(x)"),
        ("ReduceL2", 18, "k = Constant<value_ints=[1]>()  y = ReduceL2(x, k)"),
        ("ReduceL2", 13, "y = ReduceL2<axes=[1]>(x)"),
        ("ReduceL1", 11, "y = ReduceL1<axes=[1, 2]>(x)"),
        ("GroupNormalization", 21, "y = GroupNormalization<num_groups=2>(x, row, row)"),
        ("Upsample", 7, "y = Upsample<scales=[1.0, 1.0, 2.0, 3.0]>(x)"),
        ("Upsample", 9, 'y = Upsample<mode="linear">(x, scales)'),
        ("Resize", 18, "k = Constant<value_floats=[3.0]>()  y = Resize<axes=[-1]>(x, , k)"),
        ("Resize", 13, "s = Shape(x)  k = Cast<to=7>(scales)  t = Mul(s, k)  y = Resize(x, , , t)"),
        ("Resize", 10, "y = Resize(x, scales)"),
        ("Resize", 13, "y = Resize(x, , scales)"),
        ("Resize", 13, 'y = Resize<nearest_mode="floor">(x, , scales)'),
        ("Resize", 13, 'y = Resize<mode="linear">(x, , scales)'),
    ],
)
def test_an_operator_is_written_by_its_parts(rewritten, avoid, opset, line):
    weights = {"row": floats(4) ** 2, "column": floats(4, 1, 1), "scales": np.float32([1, 1, 2, 4])}
    left = rewritten(
        on_images(line, opset, **weights), *IMAGES, avoid=avoid.split(), tolerance=1e-4
    )
    assert not set(left) & set(avoid.split())


@pytest.mark.parametrize(
    ("line", "rank"),
    [
        ("y = Flatten(x)", 2),
        ("y = Flatten<axis=3>(x)", 2),
        ("y = Flatten<axis=0>(x)", 2),
        ("y = Unsqueeze<axes=[0, 3]>(x)", 6),
        ("a = ReduceMax<axes=[1]>(x)  y = Squeeze<axes=[1]>(a)", 3),
    ],
)
def test_changes_of_shape_become_reshape(rewritten, line, rank):
    avoid = ["Flatten", "Squeeze", "Unsqueeze"]
    assert rewritten(on_images(line, 11, rank), *IMAGES, avoid=avoid)[-1] == "Reshape"


@pytest.mark.parametrize(
    ("op", "inputs", "casts"),
    [("HardSwish", "x", False), ("Mean", "x, x", False), ("LayerNormalization", "x, x", True)],
)
def test_only_a_normalization_widens_float16(rewritten, op, inputs, casts):
    model = parse(f"g (float16[n, 8] x) => (float16[n, 8] y) {{ y = {op}({inputs}) }}", 17)
    left = rewritten(model, {"x": (floats(2, 8) * 300).astype("f2")}, avoid=[op], tolerance=1e-2)
    assert ("Cast" in left) == casts


def test_a_function_with_a_skipped_output(rewritten):
    text = """g (float[1, 2, s, 4] x) => (float[1, 2, s, 4] y, float[1, 2, s, s] scores) {
        y, "", "", scores = Attention(x, x, x) }"""
    assert "Softmax" in rewritten(parse(text, 23), {"x": floats(1, 2, 3, 4)}, avoid=["Attention"])


def test_a_resize_whose_size_a_concat_ties_to_another(rewritten):
    line = """a = MaxPool<kernel_shape=[1, 1], strides=[2, 2]>(x)
        b = Resize(a, , s)  y = Concat<axis=1>(x, b)"""
    model = on_images(line, 13, s=np.float32([1, 1, 2, 2]))
    assert "Resize" not in rewritten(model, {"x": floats(1, 4, 2, 6)}, avoid=["Resize"])


def test_gemm_becomes_matmul(rewritten):
    model = parse(
        "g (float[3, n] x) => (float[n, 4] y) { y = Gemm<transA=1, transB=1, beta=0.5>(x, w, b) }",
        w=floats(4, 3), b=floats(4),
    )  # fmt: skip
    assert rewritten(model, {"x": floats(3, 2)}, avoid=["Gemm"]) == ["Transpose", "MatMul", "Add"]


def test_an_upsample_that_its_opset_forbids_becomes_resize():
    line, scales = 'y = Upsample<mode="linear">(x, s)', np.float32([1, 1, 1.5, 2])
    prepared = prepare(on_images(line, 13, s=scales))
    simplify(prepared)
    assert op_types(prepared) == ["Resize"]
    expected = run(on_images(line, 9, s=scales), **IMAGES[0])
    np.testing.assert_allclose(run(prepared, **IMAGES[0]), expected, atol=1e-5)


def test_operators_are_avoided_inside_subgraphs(rewritten):
    model = parse(
        """g (float[n] x, bool c) => (float[n] y) {
        y = If(c) <then_branch = t () => (float[?] a) { a = HardSwish(x) },
                   else_branch = e () => (float[?] b) { b = Neg(x) }> }""",
        14,
    )
    rewritten(model, {"x": floats(9), "c": np.array(True)}, avoid=["HardSwish"])
    assert "HardSwish" not in {n.op_type for n in ir.from_proto(rewritten.model).graph.all_nodes()}


def test_operators_are_avoided_inside_loops_and_after_an_open_rank(rewritten):
    model = parse(
        """g (float[n] x, int64 trips) => (float[?] y, float[1] z) {
        y = Loop(trips, , x) <body = b (int64 i, bool c, float[?] s) => (bool c2, float[?] next) {
            c2 = Identity(c)  a = Neg(s)  next = HardSwish(a) }>
        q = Squeeze(x)  h = HardSwish(q)  k = Constant<value_ints=[-1]>()  f = Reshape(h, k)
        z = ReduceMax(f) }""",
        14,
    )
    rewritten(model, {"x": floats(9), "trips": np.array(2)}, avoid=["HardSwish"])
    assert "HardSwish" not in {n.op_type for n in ir.from_proto(rewritten.model).graph.all_nodes()}


def test_what_cannot_be_avoided_is_listed_with_reasons():
    model = on_images("a = Resize(x, , s)  y = Sin(a)", 13, s=np.float32([1, 1, 1.5, 2]))
    with pytest.raises(UnsupportedError) as caught:
        simplify(prepare(model), ["Resize", "Sin"])
    assert 'Resize "a": only an enlargement by constant whole factors' in str(caught.value)
    assert 'Sin "y": onnxcc knows no other way' in str(caught.value)
    lenient = prepare(model)
    simplify(lenient, ["Resize", "Sin"], strict=False)
    assert op_types(lenient) == ["Resize", "Sin"]


def test_a_mistyped_operator_gets_the_nearest_name():
    with pytest.raises(UsageError, match='Did you mean "Expand"'):
        simplify(prepare(on_images("y = Relu(x)", 13)), ["expand"])


@pytest.mark.parametrize(
    ("op", "gates", "attributes", "more"),
    [
        ("RNN", 1, 'activations = ["Relu", "LeakyRelu"], activation_alpha = [0.3]', ""),
        ("GRU", 3, "clip = 0.7", ""),
        ("GRU", 3, "linear_before_reset = 1", ""),
        ("LSTM", 4, "input_forget = 0", ", h0, p"),
        ("LSTM", 4, "input_forget = 1", ""),
    ],
)
@pytest.mark.parametrize("time", ["t", "1"])
def test_a_recurrent_layer_becomes_a_scan(op, gates, attributes, more, time):
    text = f"""g (float[{time}, 3, 2] x, int32[3] lengths) => (float[] y, float[] h) {{
        y, h = {op} <hidden_size = 4, direction = "bidirectional", {attributes}> (
            x, w, r, b, lengths, h0{more})
    }}"""
    shapes = {"w": (4 * gates, 2), "r": (4 * gates, 4), "b": (8 * gates,), "h0": (3, 4), "p": (12,)}
    model = parse(text, 14, **{name: floats(2, *shape) for name, shape in shapes.items()})
    simplify(prepared := prepare(model), op)
    assert ("Scan" in op_types(prepared)) == (time == "t")
    steps = 5 if time == "t" else 1
    feed = {"x": floats(steps, 3, 2), "lengths": np.int32([steps, 1, 0])}
    for actual, expected in zip(run(prepared, **feed), run(model, **feed), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=1e-4)
