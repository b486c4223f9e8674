"""Sequences whose length only a run can tell. tests/random_lists.py tries many more programs."""

import numpy as np
import pytest
from text_models import floats, parse, run
from toolchains import STRICT, assert_runs_right, needs

import onnxcc

_NUMBERS = {"zero": 0, "one": 1, "last": -1, "first": [0], "yes": True, "level": np.float32(0)}


def listing(step, ending="ConcatFromSequence <axis = 0> (rows)", start="SequenceEmpty()"):
    """A loop over the rows of `x`, whose `step` makes the list `longer` from the list `s`."""
    return parse(
        f"""g (float[time, 16] x) => (float[] y) {{
            shape = Shape <end = 1> (x)
            trips = Squeeze(shape)
            start = {start}
            rows = Loop (trips, yes, start) <body = b (int64 t, bool go, seq(float[]) s)
                    => (bool on, seq(float[]) longer) {{
                on = Identity(go)
                here = Unsqueeze(t, first)
                row = Gather(x, here)
                {step}
            }}>
            y = {ending}
        }}""",
        17,
        w=floats(16, 16) / 4,
        h0=floats(1, 16),
        **_NUMBERS,
    )


def recurrence():
    step = """h = SequenceAt(s, last)  mixed = MatMul(h, w)  sum = Add(mixed, row)  new = Tanh(sum)
        longer = SequenceInsert(s, new)"""
    return listing(step, start="SequenceConstruct(h0)")


def selection():
    """Keeps the positive values of each row whose sum is positive."""
    step = """total = ReduceSum <keepdims = 0> (row)  keep = Greater(total, level)
        longer = If (keep) <
            then_branch = a () => (seq(float[]) u) {
                above = Greater(row, level)  mask = Squeeze(above, first)
                some = Compress <axis = 1> (row, mask)  u = SequenceInsert(s, some) },
            else_branch = c () => (seq(float[]) v) { v = Identity(s) }>"""
    return listing(step, "ConcatFromSequence <axis = 1> (rows)", "SequenceConstruct(h0)")


def reversal():
    step = """total = ReduceSum <keepdims = 0> (row)  keep = Greater(total, level)
        longer = If (keep) <
            then_branch = a () => (seq(float[]) u) { u = SequenceInsert(s, row, zero) },
            else_branch = c () => (seq(float[]) v) { v = Identity(s) }>"""
    return listing(step, start="SequenceConstruct(h0)")


def assert_one_build_serves(model, feeds, **options):
    compiled, builds = onnxcc.compile(model, **options), set()
    for feed in feeds:
        build, results = compiled.execute(feed)
        builds.add(build)
        for actual, expected in zip(results, run(model, **feed), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)
    assert len(builds) == 1


@pytest.mark.parametrize("make", [recurrence, selection, reversal])
@pytest.mark.parametrize("optimize", ["speed", "memory"])
def test_one_build_serves_every_length(make, optimize):
    feeds = [{"x": floats(length, 16, seed=length)} for length in (0, 1, 7, 700)]
    assert_one_build_serves(make(), feeds, optimize=optimize)


def test_a_list_of_half_a_million_tensors():
    """Copying the list in each trip would move terabytes."""
    x = floats(500_000, 16)
    kept = x[x.sum(1, dtype=np.float64) > 1e-3]
    x[abs(x.sum(1, dtype=np.float64)) <= 1e-3] = -1
    y = onnxcc.compile(selection()).run({"x": x})["y"]
    np.testing.assert_array_equal(y[0, 16:], kept[kept > 0])


def test_a_list_with_one_tensor_for_each_trip_has_a_planned_shape():
    assert onnxcc.compile(recurrence()).outputs[0].shape == ("time+1", 16)


def test_a_list_that_only_its_own_loop_reads_outlives_each_trip():
    text = """g (int64 n, float[40] x) => (float[40] y) {
        start = SequenceConstruct(x, x)
        y, rows = Loop (n, yes, x, start) <body = b (int64 t, bool go, float[40] h, seq(float[]) s)
                => (bool on, float[40] new, seq(float[]) longer) {
            on = Identity(go)
            soft = Softmax(h)  sums = CumSum(soft, zero)  again = Softmax(sums)
            old = SequenceAt(s, t)  new = Add(old, again)  longer = SequenceInsert(s, new)
        }>
    }"""
    assert_one_build_serves(parse(text, 17, **_NUMBERS), [{"n": np.array(9), "x": floats(40)}])


def test_a_body_that_needs_its_trip_when_compiling_is_unrolled():
    text = """g (float[2, 3] x) => (float[] y) {
        start = SequenceEmpty()
        rows = Loop (n, yes, start) <body = b (int64 t, bool go, seq(float[]) s)
                => (bool on, seq(float[]) longer) {
            on = Identity(go)
            axis = Mod(t, two)  sums = CumSum(x, axis)  longer = SequenceInsert(s, sums)
        }>
        y = ConcatFromSequence <axis = 0> (rows)
    }"""
    assert_one_build_serves(parse(text, 17, n=11, two=2, yes=True), [{"x": floats(2, 3)}])


def test_an_optional_value_that_a_loop_fills():
    text = """g (float[n] x) => (bool found, float y) {
        trips = Size(x)
        none = Optional <type = float> ()
        best = Loop (trips, yes, none) <body = b (int64 t, bool go, optional(float) old)
                => (bool on, optional(float) new) {
            on = Identity(go)
            item = Gather(x, t)  good = Greater(item, level)
            new = If (good) <then_branch = a () => (optional(float) u) { u = Optional(item) },
                else_branch = c () => (optional(float) v) { v = Identity(old) }>
        }>
        found = OptionalHasElement(best)
        y = If (found) <then_branch = d () => (float u) { u = OptionalGetElement(best) },
            else_branch = e () => (float v) { v = Identity(level) }>
    }"""
    model = onnxcc.compile(parse(text, 18, **_NUMBERS))
    for x, expected in ([], [0, 0]), ([-1, -2], [0, 0]), ([3, 4, -1], [1, 4]):
        assert list(model.run({"x": np.float32(x)}).values()) == expected


@pytest.mark.parametrize(
    ("ending", "length", "message"),
    [
        ("ConcatFromSequence <axis = 0> (rows)", 0, "cannot join an empty sequence"),
        ("ConcatFromSequence <axis = 1> (rows)", 3, "equal sizes on axis 0 and would get 0 and 2"),
        ("SequenceAt(rows, one)", 1, "position 1 for a sequence of length 1"),
    ],
)
def test_what_a_sequence_cannot_do_is_reported(ending, length, message):
    model = listing("front = Slice(x, first, here)  longer = SequenceInsert(s, front)", ending)
    with pytest.raises(onnxcc.InputError, match=message):
        onnxcc.compile(model).run({"x": floats(length, 16)})


@needs("make", "gcc")
@pytest.mark.parametrize("make", [recurrence, selection, reversal])
def test_one_export_serves_every_length_in_a_bounded_arena(make, tmp_path):
    project = onnxcc.export(make(), tmp_path, input="x[1..64,16]", target="scalar")
    assert project.max_arena_bytes < 24_000
    project.make("CC=gcc", STRICT)
    for length in (1, 5, 64):
        assert_runs_right(project, make(), {"x": floats(length, 16, seed=length)})


def test_a_capacity_bounds_trips_that_an_input_gives(tmp_path):
    text = """g (int64 n, float[4] x) => (float[] y) {
        start = SequenceEmpty()
        rows = Loop (n, yes, start) <body = b (int64 t, bool go, seq(float[]) s)
            => (bool on, seq(float[]) longer) { on = Identity(go)  longer = SequenceInsert(s, x) }>
        y = ConcatFromSequence <axis = 0> (rows)
    }"""
    model = parse(text, 17, yes=True)
    project = onnxcc.export(model, tmp_path, capacity=8, target="cortex-m4", check=False)
    assert project.max_arena_bytes == 8 * 4 * 4
    with pytest.raises(onnxcc.InputError, match="is 9 and has a capacity of 8"):
        onnxcc.compile(model, capacity=8).run({"n": np.array(9), "x": floats(4)})
