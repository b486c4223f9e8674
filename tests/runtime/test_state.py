"""Recurrent state, on a graph of the make of a video matting network."""

import numpy as np
import pytest
from text_models import floats, parse, run

import onnxcc

MATTING = parse(
    """g (float[n, 3, h, w] src, float[n, c, h, w] r1i, float[1] ratio)
        => (float[n, 4, h, w] pha, float[n, 4, ?, ?] r1o) <float[2] ones = {1, 1}> {
        scales = Concat <axis = 0> (ones, ratio, ratio)
        small = Resize <mode = "linear"> (src, , scales)
        features = Conv <pads = [1, 1, 1, 1]> (small, w1)
        shape = Shape(features)
        past = Expand(r1i, shape)
        both = Concat <axis = 1> (features, past)
        mixed = Conv <pads = [1, 1, 1, 1]> (both, w2)
        r1o = Tanh(mixed)
        pha = GlobalAveragePool(r1o)
    }""",
    w1=floats(4, 3, 3, 3) / 5,
    w2=floats(4, 8, 3, 3) / 8,
)
SUM = parse("""g (float[n, 2] x, float[n, 2] total)
    => (float[n, 4] y, float[n, 2] next, bool[n, 2] up) {
    y = Concat <axis = 1> (x, total)
    next = Add(x, total)
    up = Less(total, next)
}""")


def test_frames_at_two_scales_on_one_compile(compiles):
    stream = onnxcc.compile(MATTING).with_state({"r1i": "r1o"})
    for ratio in np.float32([[0.25], [0.7], [0.25]]):
        stream.reset()
        state = np.zeros((1, 1, 1, 1), np.float32)
        for frame in range(10):
            feed = {"src": floats(1, 3, 20, 30, seed=frame), "ratio": ratio}
            pha, state = run(MATTING, r1i=state, **feed)
            outputs = stream.run(feed)
            assert list(outputs) == ["pha"]
            np.testing.assert_allclose(outputs["pha"], pha, atol=1e-4)
            np.testing.assert_allclose(stream.state["r1i"], state, atol=1e-4)
    assert len(compiles) == 1
    kept = stream.state["r1i"]
    with pytest.raises(onnxcc.InputError, match='"r1i" is 1x4x5x7'):
        stream.run({**feed, "ratio": [0.5]})
    assert stream.state["r1i"] is kept


def test_streams_are_apart_and_start_as_told():
    model, start, x = onnxcc.compile(SUM), np.full((3, 2), 10, np.float32), floats(3, 2)
    zero, ten = (model.with_state({"total": "next"}, given) for given in (None, {"total": start}))
    start[:] = 0
    for stream, base in [(zero, 0), (ten, 10)]:
        stream.run({"x": x})
        np.testing.assert_array_equal(stream.run({"x": x})["y"][:, 2:], x + base)
    ten.reset()
    assert (ten.run({"x": x})["y"][:, 2:] == 10).all()
    assert (ten.run({"x": x, "total": start})["y"][:, 2:] == 0).all()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([{"totl": "next"}], 'Did you mean "total"'),
        ([{"total": "nxt"}], 'Did you mean "next"'),
        ([{"total": "up"}], '"up" is bool'),
        ([{"total": "next"}, {"x": 0}], "no state input"),
        (["total"], "a dict of outputs by input"),
    ],
)
def test_a_wrong_declaration(arguments, expected):
    with pytest.raises(onnxcc.UsageError, match=expected):
        onnxcc.compile(SUM).with_state(*arguments)
