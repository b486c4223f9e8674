"""Random graphs at sizes that they were not grown for: a size that cannot work must be refused."""

import random

import fuzz
import numpy as np
import pytest
from text_models import run

import onnxcc
from onnxcc.base import sources
from onnxcc.base.options import Options
from onnxcc.compiler import pipeline
from onnxcc.frontend.infer import solving

# Whether these work depends on data, or onnxruntime refuses or misjudges sizes that ONNX allows.
_UNDECIDED = {
    *("AveragePool", "Compress", "If", "Loop", "MaxPool", "NonZero", "Pad", "Unique"),
    *("GatherElements", "GatherND", "ScatterElements", "ScatterND", "GRU", "LSTM", "RNN"),
}


def _ours(model, feed):
    options = Options()
    try:
        facts = pipeline.trace(pipeline.prepare(sources.resolve(model), options), options)
    except onnxcc.Error:
        return None
    sizes = None if facts.error else solving.of_feed(facts, feed)
    if sizes is None or sizes.failed:
        return None
    return [tuple(map(sizes.known, tensor.shape)) for _, tensor in facts.outputs]


def verdicts(seed):
    """The output shapes by onnxruntime, and by onnxcc with fixed and with symbolic sizes."""
    graph, generator = fuzz.graph_of(seed), random.Random(seed)
    feed = {x.name: x.arrays[0] for x in graph.inputs}
    movable = [name for name, x in feed.items() if x.ndim and x.dtype.kind == "f"]
    if not movable or any(node.op_type in _UNDECIDED for node in graph.nodes):
        return None
    name = generator.choice(movable)
    shape = list(feed[name].shape)
    axis = generator.randrange(len(shape))
    shape[axis] = generator.choice([1, 2, shape[axis] + 1, max(shape[axis] - 1, 1)])
    feed[name] = np.resize(feed[name], shape)
    ours = []
    for fixed in (True, False):
        for x in graph.inputs:
            free = x.name == name and not fixed
            graph.inputs[x] = x.declared([None if free else n for n in feed[x.name].shape])
        ours.append(_ours(fuzz.packed([graph]), feed))
    try:
        theirs = [y.shape for y in run(fuzz.packed([graph]), **feed)]
    except Exception as error:
        return None if "indices element out of data bounds" in str(error) else (None, *ours)
    # onnxruntime skips its checks where there is nothing to compute.
    return None if any(0 in shape for shape in theirs) else (theirs, *ours)


@pytest.mark.parametrize("first", [0, 300])
def test_sizes_are_refused_when_onnxruntime_refuses_them(first):
    found = {seed: each for seed in range(first, first + 300) if (each := verdicts(seed))}
    assert {seed: each for seed, each in found.items() if each.count(each[0]) < 3} == {}
    assert sum(theirs is None for theirs, *_ in found.values()) > 10
