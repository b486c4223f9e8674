"""Operators that are NumPy functions."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from text_models import floats, parse

import onnxcc
from onnxcc.custom import Operators, Result

ONE = parse("g (float[n, 3] x) => (float[] y) { [mine] a = local.Op(x)\n y = Neg(a) }")
X = floats(2, 3)


def compiled(function, model=ONE, **keywords):
    operators = Operators()
    operators.numpy("Op", domain="local", **keywords)(function)
    return onnxcc.compile(model, plugin=operators)


def test_the_graph_goes_on_from_the_size_returned():
    def op(x, floor=None, *, repeats=1):
        return np.repeat(x[x > floor], repeats), np.count_nonzero(x > floor)

    text = """g (float[n, 3] x, float floor) => (float[] y, int64[] shape, int64 count) {
        a, count = local.Op <repeats = 4> (x, floor)
        y = Concat <axis = 0> (a, a)
        shape = Shape(y)
    }"""
    model = compiled(op, parse(text))
    assert [port.name for port in model.inputs] == ["x", "floor"]
    for n, floor in [(2, 0), (0, 0), (5, 99), (300_000, -1)]:
        x = floats(n, 3)
        a, count = op(x, floor, repeats=4)
        outputs = model.run({"x": x, "floor": floor})
        np.testing.assert_equal(
            outputs, {"y": np.tile(a, 2), "shape": [2 * a.size], "count": count}
        )


def test_a_shape_function_sees_values_and_keeps_shapes_known():
    def shape(x, times):
        return Result([x.shape[0] * times.ints()[0], None], x.dtype)

    text = """g (float[n, 3] x) => (float[] y) <int64 times = {2}> { y = local.Op(x, times) }"""
    calls = []

    def op(x, times):
        calls.append(x)
        return np.repeat(x.astype(np.float64), times, 0)

    model = compiled(op, parse(text), shape=shape)
    assert model.outputs[0].shape[0] == "2*n" and not calls
    np.testing.assert_array_equal(model.run({"x": X})["y"], np.repeat(X, 2, 0), strict=True)
    assert len(calls) == 1


def test_a_rank_or_type_that_only_a_run_shows():
    def op(x):
        if (x == 1).all():
            raise ValueError("made-up values")
        return x.sum(0) if x[0, 0] > 0 else x[None].astype(np.int32)

    model = compiled(op)
    for x in (abs(X), -abs(X) * 9, abs(X)):
        np.testing.assert_array_equal(model.run({"x": x})["y"], -op(x), strict=True)


def test_a_guess_that_does_not_compile_is_explained():
    text = """g (float[n, 3] x) => (float[] y) {
        a = local.Op(x)
        y = Transpose <perm = [0, 2, 1]> (a)
    }"""
    with pytest.raises(onnxcc.ModelError, match="Give it a shape function"):
        compiled(lambda x: 1 // 0, parse(text))


def test_inside_a_loop_and_on_constants():
    text = """g (float[n, 3] x, int64 trips) => (float[] y) {
        start = local.Op(w)
        y = Loop(trips, , start) <body = b (int64 i, bool on, float[] a) => (bool go, float[] c) {
            go = Identity(on)
            c = local.Op(a)
        }>
    }"""
    model = compiled(lambda a: np.append(a, a.sum()), parse(text, w=np.float32([1, 2])))
    assert model.run({"x": X, "trips": 3})["y"].tolist() == [1, 2, 3, 6, 12, 24]


def test_arguments_are_the_functions_own():
    kept = []

    def op(x):
        kept.append(x)
        x *= 2
        return x

    model, x = compiled(op), X.copy()
    model.run({"x": x})
    model.run({"x": floats(999, 3)})
    np.testing.assert_array_equal(x, X)
    np.testing.assert_array_equal(kept[-2], 2 * X)


def test_models_and_threads_that_share_a_library_keep_their_own_functions():
    models = [compiled(lambda x, *, k=k: x + k) for k in range(3)]

    def check(n):
        x = floats(n, 3, seed=n)
        np.testing.assert_array_equal(models[n % 3].run({"x": x})["y"], -(x + n % 3))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(200)))


def same(x):
    return Result(x.shape, x.dtype)


@pytest.mark.parametrize(
    ("function", "shape", "expected"),
    [
        (lambda x: x[9], None, r"raised IndexError at line \d+ of .*test_numpy.py"),
        (lambda x: None, None, "returned NoneType"),
        (lambda x: x.astype(complex), None, "returned an array of complex64|complex128"),
        (lambda x: (), None, "returned 0 of its 1 outputs"),
        (lambda x: x.T, same, r"returned float32\[3, 2\] where .* gave float32\[2, 3\]"),
        (lambda x: x[0], same, r"returned float32\[3\] where"),
        (lambda x: x > 0, same, r"returned bool\[2, 3\] where"),
        (lambda x: x, lambda x: x.shape[5], "raised IndexError"),
        (lambda x: x, lambda x: x.shape, "Give Result"),
        (lambda x: x, lambda x: Result(x.shape, "real"), "raised TypeError"),
    ],
)
def test_mistakes_name_the_node(function, shape, expected):
    with pytest.raises(onnxcc.UsageError, match=expected) as caught:
        compiled(function, shape=shape).run({"x": X})
    assert str(caught.value).count('Op "mine"') == 1


def test_an_interrupt_passes_through_and_the_model_still_runs():
    def op(x):
        if len(x) == 1:
            raise KeyboardInterrupt
        return x

    model = compiled(op, shape=same)
    with pytest.raises(KeyboardInterrupt):
        model.run({"x": X[:1]})
    np.testing.assert_array_equal(model.run({"x": X})["y"], -X)


def test_a_run_that_outgrows_the_arena_goes_on_from_where_it_is():
    calls = []

    def op(x):
        calls.append(x)
        return x

    text = """g (float[n, 3] x) => (float[] y) {
        a = local.Op(x)  top = ReduceMax <keepdims = 0> (a)  count = Cast <to = 7> (top)
        repeats = Mul(count, steps)  y = Tile(a, repeats)
    }"""
    model = compiled(op, parse(text, steps=[1, 1]))
    model.run({"x": np.ones((2, 3), np.float32)})
    calls.clear()
    x = np.float32([[1, 2, 3], [4, 5, 900]])
    np.testing.assert_array_equal(model.run({"x": x})["y"], np.tile(x, (900, 900)))
    assert len(calls) == 1
