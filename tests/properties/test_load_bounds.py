"""At any sizes, a definition either refuses its operands or stays inside them.

Every input of a node gets free sizes, and is then resized on one axis, alone or with the others
that have the same size there.
"""

import itertools
import random

import fuzz
import load_bounds
import microsoft_nodes
import numpy as np
import onnx
import pytest
from mutants import node_tests
from onnx import helper, numpy_helper
from text_models import floats, parse

import onnxcc
from onnxcc.base import sources
from onnxcc.base.options import Options
from onnxcc.compiler import pipeline
from onnxcc.frontend.infer import Specialize, infer
from onnxcc.frontend.ops import Registry
from onnxcc.loops import Tensor

SHARDS = 16
_TRIES = 16  # sets of sizes for each model


def traced(model, feed):
    """The facts with every size free, but for the inputs whose shape or value the code needs."""
    model, fixed, feed = onnx.ModelProto.FromString(model.SerializeToString()), set(), dict(feed)
    while True:
        del model.graph.input[:]
        model.graph.input.extend(
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(x.dtype),
                x.shape if name in fixed else [None] * x.ndim,
            )
            for name, x in feed.items()
        )
        facts = pipeline.trace(pipeline.prepare(sources.resolve(model), Options()), Options())
        if not isinstance(facts.error, Specialize):
            if not facts.error or fixed >= set(feed):
                return facts, feed, fixed
            fixed |= set(feed)
            continue
        for name, aspect in facts.error.needs.items():
            if aspect == "value":
                model.graph.initializer.append(numpy_helper.from_array(feed.pop(name), name))
            fixed.add(name)


def resized_feeds(feed, fixed):
    axes = [(name, a) for name, x in feed.items() if name not in fixed for a in range(x.ndim)]
    sizes = {(name, a): feed[name].shape[a] for name, a in axes}
    groups = [[axis] for axis in axes]
    for size in set(sizes.values()):
        alike = [axis for axis in axes if sizes[axis] == size]
        groups += [alike, *map(list, itertools.combinations(alike, 2))]
    for group in filter(None, groups):
        old = sizes[group[0]]
        for new in {0, 1, max(old - 1, 0), old + 1, 2 * old} - {old}:
            yield group, new


def search(model, feed):
    """The faults, and how many sets of sizes were accepted and followed to the end."""
    try:
        facts, feed, fixed = traced(model, feed)
    except onnxcc.Error:
        return set(), 0
    feed = {name: facts.labels.encode(name, x, {}) for name, x in feed.items()}
    changes = list(resized_feeds(feed, fixed))
    random.Random(0).shuffle(changes)
    found, accepted = set(), 0
    for group, new in [] if facts.error else [([], 0), *changes]:
        resized = {
            name: np.resize(x, [new if (name, a) in group else n for a, n in enumerate(x.shape)])
            for name, x in feed.items()
        }
        try:
            shapes = [x.shape for x in resized.values()]
            found.update(f"{each} for {shapes}" for each in load_bounds.faults(facts, resized))
        except load_bounds.NotRun:
            continue
        if (accepted := accepted + 1) == _TRIES:
            break
    return found, accepted


def check(cases):
    results = [search(*case) for case in cases]
    assert sorted(set().union(*(found for found, _ in results))) == []
    assert sum(accepted for _, accepted in results) > 3 * len(results)


def _forms_in_node_tests():
    """One test for each operator with each set of inputs and attributes."""
    forms = {}
    for case in node_tests():
        node, given = case.model.graph.node[0], case.data_sets[0][0]
        if len(case.model.graph.node) == 1 and all(
            isinstance(x, np.ndarray | np.generic) for x in given
        ):
            form = node.op_type, *map(bool, node.input), *(each.name for each in node.attribute)
            names = (value.name for value in case.model.graph.input)
            forms.setdefault(form, (case.model, dict(zip(names, map(np.asarray, given)))))
    return list(forms.values())


@pytest.mark.parametrize("shard", range(SHARDS))
def test_standard_operators(shard):
    check(_forms_in_node_tests()[shard::SHARDS])


@pytest.mark.parametrize("shard", range(8))
def test_microsoft_operators(shard):
    nodes = microsoft_nodes.NODES[shard::8]
    check(microsoft_nodes.model_of([(0, node)], all_fed=True) for node in nodes)


@pytest.mark.parametrize("first", range(0, 45, 15))
def test_random_graphs(first):
    graphs = map(fuzz.graph_of, range(first, first + 15))
    check((fuzz.packed([g]), {x.name: x.arrays[0] for x in g.inputs}) for g in graphs)


def test_an_assumed_size_is_noticed():
    registry = Registry()
    registry.op("Add")(lambda a, b: Tensor(a.shape, a.dtype, lambda i: a[i] + b[i]))
    model = parse("g (float[n] a, float[m] b) => (y) { y = Add(a, b) }")
    facts = infer(pipeline.prepare(sources.resolve(model), Options()), registry=registry)
    assert load_bounds.faults(facts, {"a": floats(3), "b": floats(3)}) == []
    assert load_bounds.faults(facts, {"a": floats(3), "b": floats(2)}) != []
