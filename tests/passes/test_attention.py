"""Attention in bands gives what the plain definitions give, and its scores never exist whole."""

from functools import cache

import numpy as np
import pytest
from layers import Layers, errors
from toolchains import STRICT, assert_runs_right, needs

import onnxcc

# The axes before the matrices, then queries, keys, and the depths of a key and of a value.
SIZES = [
    ((2, 3), 101, 67, 24, 40),
    ((), 49, 197, 64, 16),
    ((5,), 7, 3, 5, 2),
    ((1, 2), 96, 96, 32, 32),
]


def scaled(net, scores, shape, free):
    return net.node("Softmax", net.node("Mul", scores, np.float32(0.3)))


def masked(net, scores, shape, free):
    mask = np.where(np.tri(*shape[-2:]), 0, -np.inf).astype("f")
    return net.node("Softmax", net.node("Add", scores, net.input(mask, (0, 1) * free)))


def guarded(net, scores, shape, free):
    weights = net.node("Softmax", net.node("Tanh", scores))
    return net.node("Where", net.node("IsNaN", weights), np.float32(0), weights)


def squared(net, scores, shape, free):
    powers = net.node("Mul", *[net.node("Relu", scores)] * 2)
    return net.node(
        "Div", powers, net.node("Add", net.node("ReduceSum", powers, [-1]), np.float32(1))
    )


def down_the_columns(net, scores, shape, free):
    return net.node("Softmax", scores, axis=-2)


def also_an_output(net, scores, shape, free):
    return net.output(net.node("Softmax", scores))


def read_again(net, scores, shape, free):
    weights = net.node("Softmax", scores)
    net.output(net.node("ReduceMax", weights, [-2]))
    return weights


FUSED, WHOLE = (scaled, masked, guarded, squared), (down_the_columns, also_an_output, read_again)


def attend(net, between, sizes, free=False, turned=False):
    outer, queries, keys, depth, width = sizes
    rows = len(outer)
    swap = [*range(rows), rows + 1, rows]

    def matrices(height, length, swapped=False):
        axes = (*range(rows)[:1], rows + swapped) * free
        shape = (length, height) if swapped else (height, length)
        return net.input(net.normal(*outer, *shape), axes)

    query = matrices(queries, depth, turned)
    query = net.node("Transpose", query, perm=swap) if turned else query
    scores = net.node("MatMul", query, net.node("Transpose", matrices(keys, depth), perm=swap))
    weights = between(net, scores, (*outer, queries, keys), free)
    result = net.node("MatMul", weights, matrices(keys, width))
    if turned:
        result = net.node("Transpose", net.node("Relu", result), perm=list(range(rows + 2))[::-1])
    net.output(result)
    return net


@cache
def network(free):
    net = Layers()
    for k, between in enumerate(FUSED * 2 + WHOLE):
        attend(net, between, SIZES[(k + k // 4) % len(SIZES)], free, turned=k % 3 == 1)
    return net, net.plainly()


@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize("options", [{}, {"target": "scalar", "optimize": "memory"}])
def test_any_rowwise_work_agrees_with_the_definitions(free, options, tmp_path):
    net, expected = network(free)
    alone = net.run(tmp_path, threads=1, **options)
    assert max(errors(alone, expected).values()) < 1e-5
    np.testing.assert_equal(net.run(tmp_path, threads=3, **options), alone)


@pytest.mark.parametrize("between", FUSED + WHOLE)
def test_it_is_one_step_only_if_each_row_keeps_to_itself(between):
    assert ("attention" in attend(Layers(), between, SIZES[0]).kernels()) == (between in FUSED)


@pytest.mark.parametrize("optimize", ["speed", "memory"])
def test_the_arena_is_far_smaller_than_the_scores(optimize):
    model = attend(Layers(), scaled, ((4,), 2000, 2000, 16, 16)).model()
    assert onnxcc.inspect(model, optimize=optimize, threads=1).memory.arena < 2000 * 2000


@needs("make", "gcc")
def test_an_export_stays_inside_its_memory_at_any_size(tmp_path):
    model = attend(Layers(), scaled, SIZES[0], free=True, turned=True).model()
    project = onnxcc.export(model, tmp_path / "c", check=False)
    project.make("CC=gcc", f"{STRICT} -O1 -fsanitize=address", "LDFLAGS=-fsanitize=address")
    for batch, queries, keys in ((1, 1, 1), (2, 49, 300), (0, 5, 5), (1, 0, 4), (1, 4, 0)):
        feed = attend(Layers(), scaled, ((batch, 3), queries, keys, 24, 40), turned=True).feed
        assert_runs_right(project, model, feed)
