"""Random operators: what differs from run to run, and what repeats."""

import numpy as np
import pytest
from text_models import floats, parse

import onnxcc

X = {"x": np.full((2, 500), 0.5, np.float32)}
EVERY_OPERATOR = """g (float[2, n] x) => (a, b, c, d, e, f) {
    a = RandomUniform<shape=[9] SEED>()  b = RandomNormal<shape=[9] SEED>()
    c = RandomUniformLike<dtype=1 SEED>(x)  d = RandomNormalLike<dtype=1 SEED>(x)
    e = Bernoulli<dtype=1 SEED>(x)  f = Multinomial<sample_size=9 SEED>(x) }"""


def series(model, runs=3, **options):
    """For each output, the bytes that each run gave."""
    compiled = onnxcc.compile(model, **options)
    return list(zip(*([y.tobytes() for y in compiled.run(X).values()] for _ in range(runs))))


def all_differ(*several):
    every = [run for each in several for output in each for run in output]
    return len(set(every)) == len(every)


def test_runs_differ_and_the_callers_seed_repeats_them():
    model = parse(EVERY_OPERATOR.replace(" SEED", ""), 15)
    assert all_differ(series(model), series(model), series(model, seed=0), series(model, seed=-1))
    assert series(model, seed=7, threads=1) == series(model, seed=7, threads=2)


def test_a_seed_attribute_repeats_the_series_whatever_the_callers_seed():
    model = parse(EVERY_OPERATOR.replace(" SEED", ", seed=3.0"), 15)
    assert all(len(set(output)) == 3 for output in series(model))
    assert series(model) == series(model) == series(model, seed=1)


@pytest.mark.parametrize("attribute", ["", ", seed=1.0"])
def test_each_iteration_of_nested_loops_draws_anew(attribute):
    model = parse(
        """g (int64 n, bool c) => (y) {
        y = Loop(n, c) <body = outer(int64 i, bool p) => (bool p2, float[?, 2] rows) {
            p2 = Identity(p)
            rows = Loop(n, p) <body = inner(int64 j, bool q) => (bool q2, float[2] row) {
                q2 = Identity(q)
                row = If(q) <
                    then_branch = a() => (float[2] u) { u = RandomUniform<shape=[2] SEED>() },
                    else_branch = b() => (float[2] v) { v = RandomNormal<shape=[2]>() }> }> }> }
        """.replace(" SEED", attribute)
    )
    compiled = onnxcc.compile(model, seed=0)
    drawn = [compiled.run({"n": np.array(4), "c": np.array(True)})["y"] for _ in range(2)]
    assert len(np.unique(drawn)) == 2 * 4 * 4 * 2


@pytest.mark.parametrize("optimize", ["speed", "memory"])
def test_readers_see_one_value_and_equal_nodes_stay_apart(optimize):
    model = parse("""g (float[2, n] x) => (a, turned, chosen, apart) {
        a = RandomNormalLike(x)  b = RandomNormalLike(x)  turned = Transpose(a)
        high = Greater(a, x)  chosen = NonZero(high)  apart = Sub(a, b) }""")
    compiled = onnxcc.compile(onnxcc.simplify(model).graph, optimize=optimize, seed=0)
    a, turned, chosen, apart = compiled.run(X).values()
    np.testing.assert_array_equal(turned, a.T)
    np.testing.assert_array_equal(chosen, np.nonzero(a > 0.5))
    assert apart.std() == pytest.approx(2**0.5, rel=0.1)


def test_simplify_folds_no_random_node():
    model = parse("""g (float[2, n] x) => (y) { half = Constant<value = float[1] {0.5}>()
        a = RandomUniformLike<seed=1.0>(half)  y = Mul(a, half) }""")
    assert all_differ(series(onnxcc.simplify(model).graph))


def test_a_uniform_number_is_never_rounded_up_to_its_bound():
    model = parse("g () => (y) { y = RandomUniform<shape=[100000], dtype=10>() }")
    y = onnxcc.compile(model, seed=0).run({})["y"]
    assert y.min() >= 0
    assert 0.999 < y.max() < 1


def test_quantizing_does_not_count_random_noise_as_its_own(tmp_path):
    text = "g (float[8, 64] x) => (y) { r = RandomNormalLike(x)  s = Add(x, r)  y = MatMul(s, w) }"
    samples = [{"x": floats(8, 64, seed=k)} for k in range(8)]
    assert onnxcc.quantize(parse(text, w=floats(64, 64)), tmp_path / "q.onnx", *samples).snr > 25


def test_reseeding_starts_the_series_again():
    model = onnxcc.compile(parse(EVERY_OPERATOR.replace(" SEED", ""), 15), seed=4)
    first = model.run(X)["a"]
    model.reseed(4)
    np.testing.assert_array_equal(model.run(X)["a"], first)
