"""Running a compiled model: sizes, bad input, ownership, threads and memory."""

import gc
import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from text_models import floats, parse, run

import onnxcc

# Halves the image twice, doubles it once and joins the two, as a detector's neck does.
NECK = parse(
    """neck (float[batch, 3, height, width] images) => (float[?, ?, ?, ?] y)
    <float[4] twice = {1, 1, 2, 2}> {
        a = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (images, w1)
        b = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (a, w2)
        c = Resize(b, , twice)
        [join] d = Concat <axis = 1> (c, a)
        y = Conv <pads = [1, 1, 1, 1]> (d, w3)
    }""",
    w1=floats(16, 3, 3, 3),
    w2=floats(16, 16, 3, 3) / 12,
    w3=floats(8, 32, 3, 3) / 17,
)
COUNTED = parse("""counted (float[n] x, int64[m] at) => (int64[1, ?] found, float[m] taken) {
    found = NonZero(x)
    [take] taken = Gather(x, at)
}""")


@pytest.fixture(scope="module")
def neck():
    return onnxcc.compile(NECK, threads=2)


@pytest.fixture(scope="module")
def counted():
    return onnxcc.compile(COUNTED, threads=1)


def refusal(model, feed):
    with pytest.raises(onnxcc.InputError) as caught:
        model.run(feed)
    return str(caught.value)


def test_one_compile_serves_every_size(compiles):
    model = onnxcc.compile(NECK)
    for shape in [(1, 3, 8, 8), (2, 3, 63, 20), (1, 3, 4, 99), (0, 3, 8, 8), (1, 3, 8, 8)]:
        x = floats(*shape)
        np.testing.assert_allclose(model.run({"images": x})["y"], run(NECK, images=x)[0], atol=1e-3)
    assert len(compiles) == 1


def test_a_size_that_does_not_work(neck):
    assert refusal(neck, {"images": floats(1, 3, 42, 40)}) == (
        'input "images" is 1x3x42x40, which this model cannot take\n'
        '  Concat "join" needs equal heights and would get 22 and 21.\n'
        "  The nearest heights that work are 40 and 43."
    )


def test_two_sizes_that_do_not_work(neck):
    assert refusal(neck, {"images": floats(1, 3, 42, 9)}).splitlines()[2:] == [
        "  The nearest heights that work are 40 and 43.",
        "  With that, the nearest widths that work are 8 and 11.",
    ]


def test_sizes_that_must_be_equal_however_far_apart():
    text = "g (float[n, 2] a, float[m, 2] b) => (float[?, 4] y) { y = Concat <axis = 1> (a, b) }"
    message = refusal(onnxcc.compile(parse(text)), {"a": floats(5000, 2), "b": floats(3, 2)})
    assert message.splitlines()[2:] == [
        '  The nearest size on axis 0 of "a" that works is 3.',
        '  Otherwise, the nearest size on axis 0 of "b" that works is 5000.',
    ]


@pytest.mark.parametrize(
    ("feed", "expected"),
    [
        ({"image": floats(1, 3, 8, 8)}, 'no input "image". Did you mean "images"?'),
        ({"images": floats(1, 3, 8, 8), 7: 0}, 'no input "7"'),
        ({}, 'no value is given for "images"'),
        (floats(1, 3, 8, 8), "a dict of arrays by name, not ndarray"),
        ([floats(1, 3, 8, 8)], "not list"),
        (None, "not NoneType"),
        ({"images": None}, '"images" is object'),
        ({"images": np.zeros((1, 3, 8, 8), np.uint8)}, "is uint8, and the model takes float32"),
        ({"images": floats(3, 8, 8)}, "takes [batch, 3, height, width]\n  Add an axis"),
        ({"images": floats(8)}, "Give an array of rank 4"),
        ({"images": np.zeros((1,) * 40, np.float32)}, "Give an array of rank 4"),
        ({"images": floats(1, 8, 8, 3)}, "channels come last"),
        ({"images": floats(1, 4, 8, 8)}, "Axis 1 must have size 3"),
        ({"images": floats(1, 3, 0, 8)}, "The nearest height that works is 3"),
        ({"images": floats(0, 3, 2**32, 8)}, '"images"'),
    ],
)
def test_bad_input(neck, feed, expected):
    assert expected in refusal(neck, feed)
    assert neck.run({"images": floats(1, 3, 8, 8)})["y"].shape == (1, 8, 4, 4)


def test_an_index_out_of_range_names_its_node(counted):
    assert 'Gather "take"' in refusal(counted, {"x": floats(3), "at": [3]})


def test_arrays_of_any_layout(neck):
    x = floats(1, 3, 8, 12)
    wanted, frozen = neck.run({"images": x})["y"], x.copy()
    frozen.flags.writeable = False
    shifted = np.frombuffer(b"_" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for same in (
        np.asfortranarray(x),
        x.astype(">f4"),
        x.astype(float),
        x.tolist(),
        shifted,
        frozen,
    ):
        np.testing.assert_array_equal(neck.run({"images": same})["y"], wanted)


def test_outputs_are_the_callers():
    model = onnxcc.compile(
        parse("""g (float[n] x) => (float[n] x, float[n] y, int64[1, ?] found, float[2] fixed) {
            y = Identity(x)
            found = NonZero(x)
            fixed = Constant <value = float[2] {1, 2}> ()
        }""")
    )
    x = np.float32([0, 1, 2])
    first = model.run({"x": x})
    assert list(first) == ["x", "y", "found", "fixed"]
    kept = {name: array.copy() for name, array in first.items()}
    x[:] = [5, 0, 0]
    for array in model.run({"x": x}).values():
        array[...] = 9
    assert model.run({"x": x})["fixed"].tolist() == [1, 2] and x.tolist() == [5, 0, 0]
    del model
    gc.collect()
    np.testing.assert_equal(first, kept)


def test_the_arena_grows_for_a_count_that_the_data_decides(counted):
    x = np.zeros(3_000_000, np.float32)
    for step in (1_000_000, 1, 7):
        x[:], x[::step] = 0, 1
        found = counted.run({"x": x, "at": [0]})["found"]
        np.testing.assert_array_equal(found, np.nonzero(x))


def test_results_do_not_depend_on_the_thread_count():
    feed = {"images": floats(2, 3, 96, 124)}
    one, *others = (onnxcc.compile(NECK, threads=n).run(feed)["y"] for n in (1, 2, 3, 7))
    for other in others:
        np.testing.assert_array_equal(other, one)


def test_python_threads_share_a_model(neck):
    feeds = [{"images": floats(1, 3, 4 * k, 64, seed=k)} for k in range(1, 25)]
    wanted = [neck.run(feed) for feed in feeds]
    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_equal(list(pool.map(neck.run, feeds * 4)), wanted * 4)


def test_python_threads_compile_at_once(compiles):
    def compute(k):
        text = f"g (float[n] x) => (float[n] y) <float k = {{{k % 3}}}> {{ y = Add(x, k) }}"
        return onnxcc.compile(parse(text)).run({"x": [1]})["y"].item()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(compute, range(6))) == [1, 2, 3] * 2
    assert len(compiles) == 3 and gc.isenabled()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_on_threads_of_its_own(neck):
    feed = {"images": floats(1, 3, 128, 128)}
    wanted = neck.run(feed)["y"]
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            same = np.array_equal(neck.run(feed)["y"], wanted)
            os._exit(0 if same and len(os.listdir("/proc/self/task")) == 2 else 1)
        finally:
            os._exit(2)
    np.testing.assert_array_equal(neck.run(feed)["y"], wanted)
    assert os.waitpid(child, 0)[1] == 0


def test_idle_workers_sleep(neck):
    def running():
        stats = (path.read_text() for path in Path("/proc/self/task").glob("*/stat"))
        return sum(stat.rpartition(")")[2].split()[0] == "R" for stat in stats)

    neck.run({"images": floats(1, 3, 128, 128)})
    for _ in range(600):
        if running() == 1:
            break
        time.sleep(0.05)
    assert running() == 1


def test_a_signal_stops_an_endless_loop():
    model = onnxcc.compile(
        parse("""g (bool on, float x) => (float y) {
            y = Loop(, on, x) <body = b (int64 i, bool going, float a) => (bool next, float b) {
                next = Identity(going)
                b = Neg(a)
            }>
        }""")
    )
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            model.run({"on": True, "x": 1})
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert model.run({"on": False, "x": 1})["y"] == 1


def test_pickling(neck):
    feed, copy = {"images": floats(1, 3, 8, 8)}, pickle.loads(pickle.dumps(neck))
    np.testing.assert_equal(copy.run(feed), neck.run(feed))
    assert copy.threads == 2


def test_memory_is_flat_over_runs_sizes_and_compiles(counted):
    def use(start):
        for n in range(start, start + 4000):
            counted.run({"x": np.ones(1 + n % 50, np.float32), "at": np.zeros(n // 50, np.int64)})
        for _ in range(60):
            onnxcc.compile(NECK, threads=2).run({"images": np.ones((1, 3, 128, 128), np.float32)})
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        maps = len(Path("/proc/self/maps").read_text().splitlines())
        return np.array(
            [resident, maps, *(len(os.listdir(f"/proc/self/{x}")) for x in ("fd", "task"))]
        )

    before = use(0)
    assert (use(4000) - before <= [2 << 20, 10, 0, 0]).all()
