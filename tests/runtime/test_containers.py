"""Sequences and optional values as a model's inputs and outputs."""

import numpy as np
import onnx
import pytest
from text_models import floats, parse, run, session
from toolchains import STRICT, needs

import onnxcc
import onnxcc.session

MIXED = parse(
    """g (seq(float[n, 4]) xs, optional(float[1, 4]) h, float[2, 4] x)
            => (seq(float[?, 4]) ys, float[?, 4] y, optional(float[1, 4]) same) {
        has = OptionalHasElement(h)
        z = If (has) <
            then_branch = a () => (float[2, 4] u) { e = OptionalGetElement(h)  u = Add(x, e) },
            else_branch = b () => (float[2, 4] v) { v = Neg(x) }>
        ys = SequenceInsert(xs, z)
        y = ConcatFromSequence <axis = 0> (ys)
        same = Identity(h)
    }""",
    16,
)
FEEDS = [
    {"xs": [], "x": floats(2, 4)},
    {"xs": [floats(3, 4), floats(0, 4), floats(1, 4, seed=1)], "h": None, "x": floats(2, 4)},
    {"xs": [floats(1, 4)], "h": floats(1, 4, seed=2), "x": floats(2, 4)},
]


def described(value):
    if isinstance(value, list):
        return list(map(described, value))
    return None if value is None else (value.dtype, value.shape, value.tolist())


def assert_as_in_onnxruntime(runner, model, feeds):
    for feed in feeds:
        assert described(list(runner(feed).values())) == described(run(model, **feed))


def test_one_build_takes_any_list_and_any_presence():
    model = onnxcc.compile(MIXED)
    assert_as_in_onnxruntime(model.run, MIXED, FEEDS)
    assert len({model.execute(feed)[0] for feed in FEEDS}) == 1
    for ports in model.inputs, model.outputs:
        assert [port.sequence for port in ports] == [True, False, False]
    assert [port.optional for port in model.inputs] == [False, True, False]


def test_a_session_describes_them_as_onnxruntime_does():
    ours, theirs = onnxcc.session.InferenceSession(MIXED.SerializeToString()), session(MIXED)
    for side in "get_inputs", "get_outputs":
        mine, other = (
            [(a.name, a.type, a.shape) for a in getattr(s, side)()] for s in (ours, theirs)
        )
        assert mine == other
    for feed in FEEDS:
        assert described(ours.run(None, feed)) == described(theirs.run(None, feed))


def test_another_backend_takes_them():
    assert_as_in_onnxruntime(onnxcc.compile(MIXED, backends="onnxruntime").run, MIXED, FEEDS)


@pytest.mark.parametrize("declared", ["float[]", "float[2]"])
def test_tensors_of_undeclared_shapes_and_ranks(declared):
    text = f"""g (seq({declared}) xs) => (seq(float[]) rest, float[] y) {{
        first = SequenceAt(xs, zero)  y = Neg(first)  rest = SequenceErase(xs, zero)
    }}"""
    model = parse(text, 16, zero=0)
    lists = [floats(2)], [floats(3), floats(1, 2), floats()], [floats(1, 2), floats(), floats(4)]
    assert_as_in_onnxruntime(onnxcc.compile(model).run, model, [{"xs": xs} for xs in lists])


def test_a_state_starts_empty():
    runner = onnxcc.compile(MIXED).with_state({"xs": "ys", "h": "same"})
    assert [len(runner.run({"x": floats(2, 4)})["y"]) for _ in range(3)] == [2, 4, 6]


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"xs": floats(2, 4)}, '"xs" is a sequence, and gets ndarray'),
        ({"xs": [np.ones((1, 4), np.int32)]}, '"xs" is int32'),
        ({"xs": [floats(1, 5)]}, "equal sizes on axis 1"),
        ({"xs": [], "h": floats(1, 5)}, '"h" is 1x5'),
        ({}, 'no value is given for "xs"'),
    ],
)
def test_bad_input(feed, message):
    with pytest.raises(onnxcc.InputError, match=message):
        onnxcc.compile(MIXED).run({"x": floats(2, 4), **feed})


def test_reading_an_input_that_is_left_out():
    model = parse("g (optional(float[4]) h) => (float[4] y) { y = OptionalGetElement(h) }", 16)
    with pytest.raises(onnxcc.InputError, match="optional value that is empty"):
        onnxcc.compile(model).run({})


@needs("make", "gcc")
def test_one_export_takes_any_list_and_any_presence(tmp_path):
    project = onnxcc.export(MIXED, tmp_path, FEEDS[1], target="scalar")
    assert "passed" in project.make("CC=gcc", STRICT, "all", "check")
    assert_as_in_onnxruntime(project.run, MIXED, FEEDS)


@pytest.mark.parametrize(
    "shapes", [[[2, 4], [2, 4]], [[4, 4], [-1, 4]], [[2**62, 4]] * 4 + [[3, 4]]]
)
def test_shapes_that_do_not_fit_the_values_are_refused(shapes):
    """A caller in C makes the list of shapes itself."""
    build, _ = onnxcc.compile(MIXED).execute(FEEDS[0])
    with pytest.raises(onnxcc.InputError, match='input "xs"'):
        build.run_tensors([floats(3, 4), floats(1, 4), floats(2, 4), np.array(shapes)])


def test_the_commands_take_them(tmp_path):
    onnx.save(MIXED, path := tmp_path / "model.onnx")
    np.savez(data := tmp_path / "data.npz", xs=floats(3, 2, 4), x=floats(2, 4))
    assert onnxcc.verify(path, data) and onnxcc.verify(path)
    assert onnxcc.inspect(path, data).problem is None
    with pytest.raises(onnxcc.UnsupportedError, match='"xs" is a sequence'):
        onnxcc.quantize(path, tmp_path / "small.onnx", data)
