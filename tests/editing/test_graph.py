import numpy as np
import onnx
import onnx_ir as ir
import pytest
from text_models import floats, parse, run

import onnxcc

X = floats(2, 2, 5, 4)
MODEL = parse(
    """g (float[n, 2, h, w] x) => (float[n, 2, ?, ?] y) {
    [first] a = Conv<strides=[2, 2]>(x, w1)
    s = Sigmoid(a)  b = Mul(a, s)
    [second] c = Conv(b, w2)
    t = Sigmoid(c)  d = Mul(t, c)
    shape = Shape(w1)
    y = Relu(d) }""",
    w1=floats(2, 2, 1, 1),
    w2=floats(2, 2, 1, 1, seed=1),
)


def silu(op, x):
    return op.Mul(x, op.Sigmoid(x))


def results(graph, **feed):
    onnx.checker.check_model(graph.to_proto(), full_check=True)
    return run(graph.to_proto(), **(feed or {"x": X}))[0]


def op_types(graph):
    return [node.op_type for node in graph.nodes()]


@pytest.fixture
def graph():
    return onnxcc.load(MODEL)


def test_queries(graph):
    assert graph.inputs == [("x", np.float32, ("n", 2, "h", "w"))]
    assert graph.shape("b") == graph.outputs[0].shape == ("n", 2, "(h+1)//2", "(w+1)//2")
    assert (graph.shape("w1"), graph.dtype("shape")) == ((2, 2, 1, 1), np.int64)
    assert graph.producer("a") is graph.node("first")
    assert graph.producer("x") is None
    assert [node.op_type for node in graph.consumers("a")] == ["Sigmoid", "Mul"]
    assert graph.nodes("Conv", name="sec*") == [graph.node("second")]
    assert graph.value("shape").tolist() == [2, 2, 1, 1]
    assert graph.value("a") is None
    assert graph.problem is None


def test_options_apply_on_loading():
    assert onnxcc.load(MODEL, input_shape="[1,2,8,6]").shape("y") == (1, 2, 4, 3)


def test_a_mistyped_name_gets_the_nearest(graph):
    with pytest.raises(onnxcc.UsageError, match='Did you mean "shape"'):
        graph.shape("shap")
    with pytest.raises(onnxcc.UsageError, match='Did you mean "first"'):
        graph.node("frist")


def test_a_function_pattern_matches_in_either_order(graph):
    assert [match["x"].name for match in graph.match(silu)] == ["a", "c"]
    found = graph.match(silu, where=lambda x: x.producer().name == "second")
    assert [[node.op_type for node in match.nodes] for match in found] == [["Sigmoid", "Mul"]]


def test_a_chain_has_choices_and_optional_steps(graph):
    def lengths(text):
        return [len(match.nodes) for match in graph.match(text)]

    assert lengths("Conv -> Sigmoid -> Mul") == [3, 3]
    assert lengths("Mul -> Relu|Conv") == [2, 2]
    assert lengths("Mul? -> Conv") == [1, 2]
    with pytest.raises(onnxcc.UsageError, match="Write operators in a chain"):
        graph.match("Conv ->")


def test_replace_keeps_names_and_infers_again(graph):
    def padded(op, x):
        return op.Pad(op.Abs(x), graph.constant([0, 0, 1, 0, 0, 0, 0, 0]))

    assert graph.replace(silu, padded) == 2
    assert graph.shape("d") == graph.shape("y") == ("n", 2, "(h+1)//2+2", "(w+1)//2")
    assert results(graph).shape == (2, 2, 5, 2)


def test_replacements_each_have_their_own_initializers(graph):
    factors = iter([2, 3])

    def scaled(op, x):
        return op.Mul(x, op.initializer(ir.tensor(np.float32(next(factors))), name="factor"))

    graph.replace(silu, scaled)
    product = graph.value("w2")[:, :, 0, 0] @ graph.value("w1")[:, :, 0, 0]
    expected = np.einsum("oc,nchw->nohw", 6 * product, X[:, :, ::2, ::2]).clip(0)
    np.testing.assert_allclose(results(graph), expected, atol=1e-5)


def test_a_replacement_may_pass_a_value_through_decline_or_hold_its_pattern():
    graph = onnxcc.load(parse("g (float[n] x) => (float[n] y) { a = Neg(x)  y = Relu(a) }"))
    assert graph.replace("Neg", lambda op: None) == 0
    assert graph.replace("Neg", lambda op, x: op.Neg(op.Neg(x))) == 1
    assert graph.replace("Relu", lambda op, match: op.Sqrt(match.outputs[0])) == 1
    assert results(graph, x=np.float32([4, -1])).tolist() == [2, 0]
    assert graph.replace("Neg|Relu|Sqrt", lambda op, x: x) == 4
    assert [port.name for port in graph.inputs + graph.outputs] == ["x", "y"]
    assert results(graph, x=np.float32([4, -1])).tolist() == [4, -1]


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (lambda op, x: op.Flatten(x), 'undone, as after it Conv "second"'),
        (lambda op, x: op.Abs(x) if x.name == "a" else 1 / 0, "raised ZeroDivisionError"),
        (lambda op, x: 3, "does not give the 1 values"),
    ],
)
def test_an_edit_that_fails_is_undone(graph, replacement, message):
    before = graph.to_proto()
    with pytest.raises(onnxcc.Error, match=message):
        graph.replace(silu, replacement)
    assert graph.to_proto() == before


def test_groups_share_a_function_and_keep_their_shapes(graph):
    expected, shape = results(graph), graph.shape("y")
    calls = graph.group("Conv -> Sigmoid -> Mul", "Block")
    assert [call.op_type for call in calls] == ["Block", "Block_2"]
    graph.group([calls[1], "y"], "Head")
    assert (op_types(graph), graph.shape("y")) == (["Block", "Head"], shape)
    np.testing.assert_allclose(results(graph), expected, atol=1e-6)
    np.testing.assert_allclose(onnxcc.compile(graph.to_proto()).run({"x": X})["y"], expected, 1e-4)
    graph.simplify()
    assert op_types(graph).count("Conv") == 2

    again = onnxcc.load(MODEL)
    assert [call.op_type for call in again.group("Sigmoid", "Gate")] == ["Gate", "Gate"]
    assert len(again.model.functions) == 1


def test_a_group_with_a_gap_is_refused(graph):
    with pytest.raises(onnxcc.ModelError, match="makes a cycle"):
        graph.group(["first", "second"], "Ends")
    assert op_types(graph).count("Conv") == 2


def test_the_two_parts_of_a_cut_make_the_whole(graph, tmp_path):
    front, back = graph.cut(outputs="b"), graph.cut(inputs=["b"])
    assert (op_types(front), len(graph.nodes())) == (["Conv", "Sigmoid", "Mul"], 8)
    assert [port.name for port in back.inputs] == ["b"]
    np.testing.assert_array_equal(results(back, b=results(front)), results(graph))
    back.save(tmp_path / "back.onnx")
    assert onnxcc.load(tmp_path / "back.onnx").outputs == back.outputs


def test_set_value(graph):
    graph.set_value("w2", np.ones((3, 2, 1, 1)))
    assert (graph.shape("y")[1], graph.dtype("w2")) == (3, np.float32)
    graph.set_value("b", np.ones((1, 2, 1, 1)))
    np.testing.assert_allclose(results(graph).ravel(), [2 / (1 + np.exp(-2))] * 3, 1e-6)
    graph.set_value("x", X)
    assert graph.inputs == []


def test_edits_by_hand_are_checked_as_one(graph):
    with graph.editing():
        graph.set_value("w1", floats(3, 2, 1, 1))
        graph.set_value("w2", floats(2, 3, 1, 1))
        graph.node("first").attributes["strides"] = ir.AttrInt64s("strides", [1, 1])
    assert graph.shape("b") == ("n", 3, "h", "w")


def test_an_unknown_operator_can_be_replaced():
    graph = onnxcc.load(parse("g (float[n] x) => (float[] y) { a = local.Twice(x)  y = Abs(a) }"))
    assert "local.Twice" in graph.problem
    graph.replace("local.Twice", lambda op, x: op.Concat(x, x, axis=0))
    assert (graph.problem, graph.shape("y")) == (None, ("2*n",))


def test_the_simplify_command(command):
    onnx.save(MODEL, "model.onnx")
    done = command("simplify", "model.onnx", "-o", "small.onnx", "--avoid", "Relu,Expand")
    assert "7 nodes, from 8" in done.out
    np.testing.assert_array_equal(run(onnx.load("small.onnx"), x=X), run(MODEL, x=X))
    refused = command("simplify", "model.onnx", "-o", "no.onnx", "--avoid", "Conv", status=1)
    assert 'Conv "first" and 1 more' in refused.err
    assert "is an input" in command("simplify", "model.onnx", "-o", "model.onnx", status=1).err
