"""The operators that onnxruntime leaves in saved files, against onnxruntime itself."""

from functools import cache

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from text_models import session

import onnxcc
from onnxcc.ops import catalog

_numbers = np.random.default_rng(0)


def real(*shape):
    return _numbers.standard_normal(shape).astype(np.float32)


def whole(dtype, *shape, low=None, high=None):
    limits = np.iinfo(dtype)
    low, high = limits.min if low is None else low, limits.max if high is None else high
    return _numbers.integers(low, high, shape, dtype, endpoint=True)


def u8(*shape):
    return whole(np.uint8, *shape)


def i8(*shape):
    return whole(np.int8, *shape)


def ids(count, *shape):
    return whole(np.int32, *shape, low=0, high=count - 1)


def f32(*values):
    return np.array(values[0] if len(values) == 1 else values, np.float32)


def i32(values):
    return np.array(values, np.int32)


def grid(scale, zero=120, dtype=np.uint8):
    return f32(scale), np.array(zero, dtype)


def node(op, *inputs, outputs=1, **attributes):
    """The first input is fed, and the others are weights. `outputs` may list those wanted."""
    return op, inputs, range(outputs) if isinstance(outputs, int) else outputs, attributes


def rotations(length, width):
    angles = real(length, width)
    return np.cos(angles), np.sin(angles)


_FLAGS = i32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
_SIGNED = grid(0.01, 0, np.int8)
_POOL = {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "strides": [2, 2]}
_GROUPS = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
# fmt: off
NODES = [
    node("FusedConv", real(1, 4, 7, 6), real(5, 4, 3, 3), real(5), activation="Relu"),
    node("FusedConv", real(1, 4, 7, 6), real(4, 1, 3, 3), real(4), real(1, 4, 5, 4), group=4,
         activation="Clip", activation_params=[0.0, 1.5]),
    node("FusedConv", real(1, 2, 5, 5), real(3, 2, 1, 1), activation="HardSigmoid",
         activation_params=[0.3, 0.4]),
    node("FusedGemm", real(3, 5), real(4, 5), real(4), transB=1, activation="LeakyRelu",
         activation_alpha=0.2),
    node("FusedMatMul", real(2, 5, 3), real(2, 4, 5), transA=1, transB=1, alpha=0.5),
    node("FusedMatMul", real(3, 2, 5), real(5, 2, 4), transBatchA=1, transBatchB=1),
    node("TransposeMatMul", real(5, 3), real(5, 4), transA=1),
    node("Gelu", real(3, 7)),
    node("BiasGelu", real(2, 3, 7), real(7)),
    node("FastGelu", real(2, 3, 7), real(7)),
    node("QuickGelu", real(3, 7)),
    node("QuickGelu", real(3, 7), alpha=1.0),
    node("GatherND", real(3, 4), ids(3, 5, 1)),
    node("GridSample", real(1, 2, 4, 5), real(1, 3, 3, 2), mode="bilinear", padding_mode="border"),
    node("Trilu", real(4, 5), np.array(1), upper=0),
    node("SkipLayerNormalization", real(2, 3, 8), real(2, 3, 8), real(8), real(8), real(8),
         outputs=[0, 3]),
    node("SkipSimplifiedLayerNormalization", real(2, 3, 8), real(2, 3, 8), real(8), outputs=[0, 3]),
    node("EmbedLayerNormalization", ids(9, 2, 5), ids(2, 2, 5), real(9, 8), real(6, 8), real(2, 8),
         real(8), real(8), _FLAGS, outputs=3),
    node("Attention", real(2, 5, 8), real(8, 24) / 3, real(24), _FLAGS, num_heads=2),
    node("Attention", real(2, 5, 8), real(8, 24) / 3, real(24), i32([5, 4, 0, 1]), num_heads=2),
    node("Attention", real(2, 2, 8), real(8, 24) / 3, real(24), None, real(2, 2, 2, 3, 4),
         num_heads=2, unidirectional=1, outputs=2),
    node("Attention", real(2, 5, 8), real(8, 20) / 3, real(20), i32([5, 3]), None,
         real(1, 2, 5, 5), num_heads=2, qkv_hidden_sizes=[8, 8, 4], scale=0.3),
    node("MultiHeadAttention", real(2, 3, 8), real(2, 5, 8), real(2, 5, 8), real(24), _FLAGS,
         num_heads=2),
    node("MultiHeadAttention", real(2, 1, 8), real(2, 1, 8), real(2, 1, 8), None, None, None,
         real(2, 2, 3, 4), real(2, 2, 3, 4), num_heads=2, unidirectional=1, outputs=3),
    node("RotaryEmbedding", real(2, 3, 16), ids(9, 2, 3).astype(np.int64), *rotations(9, 4)),
    node("RotaryEmbedding", real(2, 2, 3, 8), np.array([2]), *rotations(9, 4), interleaved=1),
    node("GroupQueryAttention", real(2, 5, 32), real(2, 5, 16), real(2, 5, 16), None, None,
         i32([4, 4]), i32(5), local_window_size=3, **_GROUPS),
    node("GroupQueryAttention", real(1, 1, 128), None, None, real(1, 2, 3, 16), real(1, 2, 3, 16),
         i32([3]), i32(4), *rotations(9, 8), do_rotary=1, softcap=2.0, **_GROUPS),
    node("QuantizeLinear", real(3, 7), *grid(0.02)),
    node("DequantizeLinear", u8(3, 7), *grid(0.02)),
    node("QLinearAdd", u8(3, 7), *grid(0.02), u8(7), *grid(0.03), *grid(0.047)),
    node("QLinearMul", u8(3, 7), *grid(0.02), u8(7), *grid(0.03), *grid(0.047)),
    node("QLinearLeakyRelu", u8(3, 7), *grid(0.02), *grid(0.023), alpha=0.1),
    node("QLinearSigmoid", i8(3, 7), *grid(0.05, 3, np.int8), *grid(1 / 256, -128, np.int8)),
    node("QLinearSoftmax", u8(3, 7), *grid(0.02), *grid(1 / 256, 0), axis=-1, opset=13),
    node("QLinearAveragePool", u8(1, 3, 7, 6), *grid(0.02), *grid(0.013), **_POOL),
    node("QLinearGlobalAveragePool", u8(1, 7, 6, 3), *grid(0.02), *grid(0.007), channels_last=1),
    node("QLinearConcat", *grid(0.031), u8(2, 3), *grid(0.02), u8(2, 4), *grid(0.04), axis=1),
    node("QLinearWhere", real(3, 7) > 0, u8(3, 7), *grid(0.02), u8(7), *grid(0.04), *grid(0.031)),
    node("QLinearConv", u8(1, 7, 6, 4), *grid(0.02), i8(5, 4, 3, 3), *_SIGNED, *grid(0.07),
         ids(999, 5), channels_last=1),
    node("NhwcMaxPool", u8(1, 7, 6, 3), **_POOL),
    node("QGemm", u8(3, 9), *grid(0.02), i8(4, 9), *_SIGNED, ids(999, 4), *grid(0.03), transB=1),
    node("QGemm", u8(3, 9), *grid(0.02), i8(9, 4), *_SIGNED, alpha=0.5),
    node("MatMulIntegerToFloat", u8(2, 3, 9), i8(9, 4), f32(0.02), abs(real(4)), u8(), None,
         real(4)),
    node("DynamicQuantizeMatMul", real(2, 3, 9), i8(9, 4), *_SIGNED, real(4)),
    node("QAttention", u8(2, 5, 8), i8(8, 24), real(24), f32(0.01), f32(0.01), _FLAGS,
         np.uint8(120), np.int8(0), num_heads=2),
    node("QEmbedLayerNormalization", ids(9, 2, 5), ids(2, 2, 5), u8(9, 8), u8(6, 8), u8(2, 8),
         u8(8), u8(8), _FLAGS, *[f32(0.01)] * 5, *[np.uint8(120)] * 5, outputs=2),
    node("DynamicQuantizeLSTM", real(4, 2, 6), i8(1, 6, 20), i8(1, 5, 20), real(1, 40), *[None] * 4,
         *[f32(0.005)[None], np.int8([0])] * 2, hidden_size=5, outputs=3),
    node("MatMulNBits", real(3, 40), u8(5, 3, 8), real(15) / 9, K=40, N=5, block_size=16, bits=4),
    node("MatMulNBits", real(3, 48), u8(5, 3, 8), real(15) / 9, u8(10), None, real(5), K=48, N=5,
         block_size=16, bits=4),
    node("GatherBlockQuantized", u8(6, 16), ids(6, 2, 3), real(6, 2), block_size=16),
]
# fmt: on
_GPU_ONLY = {"BiasAdd", "BiasSplitGelu", "GroupNorm"}


def model_of(cases, domain="com.microsoft"):
    """One model of independent nodes, and its feed."""
    graph, feed = helper.make_graph([], "nodes", [], []), {}
    for k, (op, inputs, outputs, attributes) in cases:
        names = [f"x{k}_{j}" if x is not None else "" for j, x in enumerate(inputs)]
        results = [f"y{k}_{j}" if j in outputs else "" for j in range(max(outputs) + 1)]
        graph.node.append(helper.make_node(op, names, results, domain=domain, **attributes))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in results if name)
        first, *weights = (
            numpy_helper.from_array(np.asarray(x), n) for n, x in zip(names, inputs) if n
        )
        graph.initializer.extend(weights)
        graph.input.append(helper.make_tensor_value_info(first.name, first.data_type, first.dims))
        feed[first.name] = np.asarray(inputs[0])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), feed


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


def test_every_listed_operator_is_tested():
    listed = {entry.name for entry in catalog.supported() if entry.domain == "com.microsoft"}
    assert listed == {each[0] for each in NODES} | _GPU_ONLY
