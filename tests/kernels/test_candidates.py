"""Every candidate for a layer is right, and not only the one that the cost model picks."""

from collections import Counter

import pytest
from layers import TARGETS, Layers, errors
from random_networks import scheduled

from onnxcc.compiler import passes

# Channels, height, width, filters, kernel, and attributes.
CONVOLUTIONS = {
    "pointwise": (37, 9, 11, 83, 1, {}),
    "stem": (3, 17, 23, 37, 3, {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
    "dense": (11, 13, 15, 21, 3, {"pads": [1, 0, 1, 2]}),
    "strided": (9, 23, 19, 11, 3, {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
    "depthwise": (19, 5, 23, 19, 3, {"group": 19, "pads": [1, 1, 1, 1]}),
}


def copies_of(case, count):
    channels, height, width, filters, kernel, attributes = CONVOLUTIONS[case]
    net = Layers()
    x = net.input(net.normal(1, channels, height, width))
    for _ in range(count):
        weights = net.normal(filters, channels // attributes.get("group", 1), kernel, kernel)
        net.output(net.node("Conv", x, weights, net.normal(filters), **attributes))
    return net


@pytest.mark.parametrize("case", CONVOLUTIONS)
@pytest.mark.parametrize("target", [TARGETS[0], "x86-64-avx2", "cortex-a55"])
def test_each_candidate_agrees_with_the_definition(target, case, monkeypatch, tmp_path):
    offered, taken = [], Counter()

    def in_turn(tensor, kernels):
        offered[:] = kernels
        kernel = kernels[taken.total() % len(kernels)]
        taken[kernel] += 1
        return kernel

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(passes, "Cheapest", lambda: in_turn)
    scheduled(copies_of(case, 1).model(), "speed", target)
    net = copies_of(case, len(offered))
    taken.clear()
    actual = net.run(tmp_path, target)
    assert len(taken) == len(offered) > 1
    assert max(errors(actual, net.plainly()).values()) < 5e-5
