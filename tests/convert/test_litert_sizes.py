"""Counts that depend on data, control flow, and seeded random graphs in LiteRT."""

import fuzz
import numpy as np
import pytest
import small_models
from converted import Lite, assert_close, checked
from random_graphs import packed
from text_models import floats, parse, run

import onnxcc


def suppression(attributes="", **arguments):
    text = f"""g (float[2, 30, 4] boxes, float[2, 3, 30] scores) => (int64[] kept, float[] best) {{
        kept = NonMaxSuppression {attributes} (boxes, scores, most, overlap, floor)
        column = Gather <axis = 1> (kept, two)
        best = Gather <axis = 1> (boxes, column)
    }}"""
    given = {"most": [4], "overlap": np.float32([0.25]), "floor": np.float32([0.5]), "two": 2}
    return parse(text, **given | arguments)


@pytest.mark.parametrize("attributes", ["", "<center_point_box = 1>"])
@pytest.mark.parametrize("most", [4, 2**63 - 1])
def test_suppression_gives_its_true_count_down_to_none(attributes, most):
    feed = {"boxes": abs(floats(2, 30, 4)), "scores": floats(2, 3, 30)}
    lite = Lite(suppression(attributes, most=[most]), feed)
    counts = [
        len(lite.assert_right(**feed | {"scores": feed["scores"] + shift})[0])
        for shift in (0, -9, -1.5, 9)
    ]
    assert counts[1] == 0 < counts[2] < counts[0]


def test_suppression_breaks_ties_as_onnx_does():
    """Equal scores go by position, and an overlap of exactly the threshold suppresses nothing."""
    corners = np.random.default_rng(0).integers(0, 3, (2, 30, 2))
    boxes = np.float32(np.concatenate([corners, corners + np.array([1, 3])], 2))
    net = suppression(most=[30], overlap=np.float32([0.5]))
    checked(net, {"boxes": boxes, "scores": np.ones((2, 3, 30), np.float32)})


@pytest.mark.parametrize("overlap", [0.25, 1])
def test_a_box_that_suppresses_nothing_is_picked_once(overlap):
    boxes = abs(floats(2, 30, 4))
    boxes[:, 0::5, 2], boxes[:, 1::5, 0], boxes[:, 2::5, 1] = boxes[:, 0::5, 0], np.inf, np.nan
    net = suppression(most=[30], overlap=np.float32([overlap]))
    feed = {"boxes": boxes, "scores": floats(2, 3, 30)}
    np.testing.assert_array_equal(Lite(net, feed).run(**feed)[0], run(net, **feed)[0])


FILTER = """g (float[40] x) => (float[] top, float[] total, float[] joined, float[] shares) {
    passing = Greater(x, zero)
    places = NonZero(passing)
    rows = Transpose(places)
    taken = GatherND(x, rows)
    count = Shape(taken)
    k = Min(count, five)
    top, _ = TopK <largest = 0> (taken, k)
    total = ReduceSum(taken)
    others = Compress(x, passing)
    joined = Concat <axis = 0> (top, others, x)
    shares = Softmax(taken)
}"""


def test_padding_never_reaches_the_results():
    lite = Lite(parse(FILTER, zero=np.float32(0), five=[5]), {"x": floats(40)})
    for shift in (0, -1.3, 9):
        lite.assert_right(x=floats(40) + shift)


def test_a_run_that_passes_its_capacity_stops():
    lite = Lite(parse(FILTER, zero=np.float32(0), five=[5]), {"x": floats(40)}, capacity=8)
    lite.assert_right(x=floats(40) - 1.3)
    with pytest.raises(RuntimeError, match="GATHER"):
        lite.run(x=floats(40) + 9)


def test_a_size_without_a_bound_is_named_with_its_remedy():
    text = """g (float[3] x) => (float[] y) {
        top = ReduceMax <keepdims = 0> (x)
        y = Range(zero, top, one)
    }"""
    net, feed = parse(text, zero=np.float32(0), one=np.float32(1)), {"x": np.float32([1, 6, 2])}
    with pytest.raises(onnxcc.Error, match=r'Range "y" has a size .*\n.* --capacity \w+=MAX'):
        Lite(net, feed)
    checked(net, feed, capacity=10)


def test_the_matting_model_needs_its_ratio_frozen():
    net, state = small_models.matting(), np.zeros((1, 1, 1, 1), np.float32)
    feed = {"src": floats(1, 3, 16, 24), **{f"r{k}i": state + k for k in range(1, 5)}}
    with pytest.raises(onnxcc.Error, match='--input "downsample_ratio->VALUE"'):
        Lite(net, feed)
    lite = Lite(net, feed, freeze_placeholder_with_value="downsample_ratio->[0.5]")
    expected = run(net, **feed, downsample_ratio=np.float32([0.5]))
    for mine, theirs in zip(lite.run(**feed), expected):
        assert_close(mine, theirs, 1e-5)


@pytest.mark.parametrize("make", [small_models.suppressor, small_models.segmenter])
def test_detectors_with_free_sizes(make):
    checked(net := make(), {net.graph.input[0].name: floats(1, 3, 32, 48)})


def test_a_branch_and_a_loop_that_stops_early():
    text = """g (float[4] x) => (float[] y, float[] last, float[] trail) {
        top = ReduceMax <keepdims = 0> (x)
        high = Greater(top, one)
        y = If(high) <then_branch = a () => (float[] u) { u = Concat <axis = 0> (x, x) },
            else_branch = b () => (float[] v) { v = Neg(x) }>
        last, trail = Loop(six, yes, top) <body = step (int64 k, bool on, float at)
            => (bool go, float next, float seen) {
            next = Add(at, at)
            go = Less(next, one)
            seen = Identity(at)
        }>
    }"""
    lite = Lite(parse(text, one=np.float32(1), six=6, yes=True), {"x": floats(4)})
    trips = [len(lite.assert_right(x=np.float32([0, 0, 0, top]))[2]) for top in (2, 0.2, 0.001)]
    assert trips == [1, 3, 6]
    assert lite.operators["IF"] == lite.operators["WHILE"] == 1


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_recurrent_layers(op, gates):
    text = f"""g (float[5, 2, 3] x) => (float[] y, float[] h) {{
        y, h = {op} <hidden_size = 4, direction = "bidirectional"> (x, w, r, , lengths)
    }}"""
    weights = {"w": floats(2, 4 * gates, 3), "r": floats(2, 4 * gates, 4)}
    checked(parse(text, 14, **weights, lengths=np.int32([5, 3])))


def test_random_graphs_are_right_or_refused():
    right = refused = 0
    for graph in map(fuzz.graph_of, range(0, 900, 3)):
        feed = {x.name: x.arrays[0] for x in graph.inputs}
        if all(x.size for x in feed.values()):
            try:
                lite = Lite(packed([graph]), feed)
            except onnxcc.UnsupportedError as error:
                refused += "computes in float64" not in str(error)
                continue
            for actual, value in zip(lite.run(**feed), graph.outputs):
                assert_close(actual, value.arrays[0], 0 if value.exact else 2e-4)
            right += 1
    assert refused < right / 20


def test_a_loop_needs_no_bound_on_its_count():
    text = """g (int64 n, float[2] x) => (float[] y) {
        [doubling] y = Loop(n, , x) <body = step (int64 k, bool on, float[2] at)
            => (bool go, float[2] next) { go = Identity(on)  next = Add(at, at) }>
    }"""
    lite = Lite(parse(text), {"n": np.array(3), "x": floats(2)})
    for trips in (0, 3, 100):
        lite.assert_right(n=np.array(trips), x=floats(2))
