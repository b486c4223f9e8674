"""A signal's handler runs in the middle of a run, and the model stays usable."""

import signal

import numpy as np
import pytest
from text_models import floats, parse

import onnxcc

PRODUCT = "g (float[n, k] a, float[k, m] b) => (y) { y = MatMul(a, b) }"
REDUCTION = "g (float[n, 1] a, float[1, m] b) => (y) { d = Sub(a, b)  y = ReduceL1<axes=[1]>(d) }"


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("text", "shapes"), [(PRODUCT, [(8192, 8192)] * 2), (REDUCTION, [(200_000, 1), (1, 200_000)])]
)
def test_one_long_step_is_interrupted(text, shapes, threads):
    model = onnxcc.compile(parse(text), threads=threads)
    small = {"a": floats(5, 1), "b": floats(1, 3)}
    build, (expected,) = model.execute(small)
    seconds = np.zeros(len(build.manifest.layers))  # a step gets its time when it ends
    before = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            build.run([np.zeros(shape, np.float32) for shape in shapes], seconds)
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert seconds[-1] == 0
    np.testing.assert_array_equal(model.run(small)["y"], expected)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_step_that_is_done_in_rounds_is_done_whole(threads):
    model = onnxcc.compile(parse(PRODUCT), threads=threads)
    a, b = floats(3001, 2500), floats(2500, 2403, seed=1)
    probe = floats(2403, seed=2).astype(np.float64)
    expected = a @ (b @ probe)
    actual = model.run({"a": a, "b": b})["y"] @ probe
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
