"""The operators that onnxruntime leaves in saved files, against onnxruntime itself."""

from functools import cache

import numpy as np
import pytest
from microsoft_nodes import NODES, grouped, i32, model_of, node, real
from text_models import session

import onnxcc
from onnxcc.frontend.ops import catalog

_GPU_ONLY = {"BiasAdd", "BiasSplitGelu", "GroupNorm"}


@cache
def results():
    model, feed = model_of(enumerate(NODES))
    return onnxcc.compile(model).run(feed)


@pytest.mark.parametrize("k", range(len(NODES)), ids=[each[0] for each in NODES])
def test_agrees_with_onnxruntime(k):
    model, feed = model_of([(k, NODES[k])])
    # onnxruntime quantizes that operator's input and state as it goes; onnxcc keeps them exact.
    tolerance = 0.02 if NODES[k][0] == "DynamicQuantizeLSTM" else 2e-5
    for output, expected in zip(model.graph.output, session(model).run(None, feed), strict=True):
        actual = results()[output.name]
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, 1e-4, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_operators_that_onnxruntime_runs_only_on_a_gpu():
    x, bias, skip, gamma = real(2, 3, 4, 6), real(6), real(2, 3, 4, 6), real(6)
    nodes = [
        node("BiasAdd", x, bias, skip),
        node("BiasSplitGelu", x, bias),
        node("GroupNorm", x, gamma, bias, groups=2, activation=1),
    ]
    model, feed = model_of(enumerate(nodes))
    added, gated, normal = onnxcc.compile(model).run(feed).values()
    np.testing.assert_allclose(added, x + bias + skip, atol=1e-6)
    value, gate = np.split(x + bias, 2, -1)
    gelu, gelu_feed = model_of([(0, node("Gelu", gate))])
    np.testing.assert_allclose(gated, value * session(gelu).run(None, gelu_feed)[0], atol=1e-5)
    groups = x.reshape(2, 12, 2, 3)
    centred = groups - groups.mean((1, 3), keepdims=True)
    y = (centred / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)).reshape(
        x.shape
    ) * gamma + bias
    np.testing.assert_allclose(normal, y / (1 + np.exp(-y)), atol=1e-5)


def test_packed_queries_keys_and_values():
    packed, bias = real(2, 3, 2, 3, 4), real(24)
    q, k, v = (packed[:, :, :, part].reshape(2, 3, 8) for part in range(3))
    forms = [(packed, None, None), (q, packed[:, :, :, 1:], None), (q, k, v)]
    nodes = [node("MultiHeadAttention", *form, bias, num_heads=2) for form in forms]
    apart, apart_feed = model_of([(0, nodes[2])])
    model, feed = model_of(enumerate(nodes))
    for actual in onnxcc.compile(model).run(feed).values():
        np.testing.assert_allclose(actual, session(apart).run(None, apart_feed)[0], atol=1e-5)


_STEP = (1, 1, 1, 3, [3], 4)
_LACKING = [
    grouped(*_STEP, kv_cache_bit_width=4),
    grouped(*_STEP, sliding_window_cache=1),
    grouped(*_STEP, *[None] * 7, real(16), real(16)),
    grouped(*_STEP, *[None] * 9, i32([1])),
    node("Attention", real(1, 2, 4), real(4, 12), None, i32(np.ones((1, 1, 2, 2))), num_heads=1),
    node("MultiHeadAttention", *real(3, 1, 2, 4), num_heads=1, outputs=4),
    node("Gelu", real(3), an_attribute_of_a_later_release=1),
]


@pytest.mark.parametrize("lacking", _LACKING)
def test_a_form_that_onnxcc_lacks_is_no_fault_of_the_model(lacking):
    with pytest.raises(onnxcc.UnsupportedError):
        onnxcc.compile(model_of([(0, lacking)])[0])


def test_grouped_queries_need_as_many_keys_or_none():
    with pytest.raises(onnxcc.ModelError, match="gets 3 queries and 2 keys"):
        onnxcc.compile(model_of([(0, grouped(1, 3, 2, 4, [4], 5))])[0])


def test_every_listed_operator_is_tested():
    listed = {entry.name for entry in catalog.supported() if entry.domain == "com.microsoft"}
    assert listed == {each[0] for each in NODES} | _GPU_ONLY
