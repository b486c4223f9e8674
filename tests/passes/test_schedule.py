"""The schedule can be printed after every pass, and like layers share their code."""

from itertools import pairwise

from layers import Layers
from random_networks import random_network
from text_models import prepare
from toolchains import detector

from onnxcc import Options
from onnxcc.compiler import pipeline
from onnxcc.compiler.dump import dump
from onnxcc.compiler.passes import PASSES, build_schedule
from onnxcc.targets import find_target


def facts_of(model):
    return pipeline.trace(prepare(model), Options())


def test_every_pass_leaves_a_schedule_that_can_be_printed():
    texts = {}
    for model in (detector(), random_network(0, ["n", 3, 200, 24])):
        for goal in ("speed", "memory"):
            target = find_target("x86-64-avx2", goal)
            build_schedule(facts_of(model), target, None, lambda n, s: texts.update({n: dump(s)}))
    assert texts.keys() == {run.__name__ for run, _ in PASSES}
    assert "inlined" in texts["fuse"]
    assert "inlined" not in texts["insert_copies"]
    assert "for round below" in texts["stream_layers"]
    assert "bytes of scratch" in texts["bufferize"]


def test_layers_that_differ_only_in_their_sizes_share_one_function(tmp_path):
    net = Layers()
    y, channels = net.input(net.normal(1, 3, 3, 32)), [32, 64, 128, 32, 160, 64, 128]
    for depth, columns in pairwise(channels):
        y = net.node("Tanh", net.node("MatMul", y, net.normal(depth, columns) / 8))
    net.output(y)
    generated = pipeline.translate(facts_of(net.model()), Options(target="x86-64-avx2"))
    assert len(generated.calls) == 6
    assert sum(each.name.startswith("step") for each in generated.kernels) == 1
