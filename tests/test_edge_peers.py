"""`bench` beside the engines that take files of their own."""

import importlib.util

import pytest
from layers import Layers

import onnxcc


@pytest.mark.parametrize(("engine", "module"), [("mnn", "MNN"), ("ncnn", "ncnn")])
def test_a_peer_gives_our_results(engine, module):
    if not importlib.util.find_spec(module):
        pytest.skip(f"{module} is not installed")
    net = Layers()
    y = net.node("Conv", net.input(net.normal(1, 3, 8, 9)), net.normal(5, 3, 3, 3))
    net.output(net.node("Sigmoid", y))
    net.output(net.node("Relu", y))
    result = onnxcc.bench(net.model(), net.feed, against=engine, threads=1, seconds=0.01)
    assert not result.refusals
    assert result.engines[engine].difference < 1e-3
