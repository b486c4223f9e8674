"""Nodes of the domain com.microsoft, with inputs, in the forms that onnxruntime can run."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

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
_BYTES = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
_HUGE = np.float16([[[4e4, 1, 2, 3]]])  # twice this is more than float16 holds


def grouped(batch, queries, keys, past, lasts, total, *others, cache=real, **attributes):
    """A GroupQueryAttention with heads of 16."""
    new = [real(batch, queries, 64), real(batch, keys, 32), real(batch, keys, 32)]
    pasts = [cache(batch, 2, past, 16) if past else None for _ in range(2)]
    inputs = (*new, *pasts, i32(lasts), i32(total), *others)
    return node("GroupQueryAttention", *inputs, **_GROUPS | attributes)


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
    node("MatMulBnb4", real(2, 3, 41), u8(103), real(13), K=41, N=5, block_size=16, quant_type=0),
    node("MatMulBnb4", real(3, 48), u8(120), real(8), K=48, N=5, block_size=32, quant_type=1),
    node("GatherBlockQuantized", u8(6, 16), ids(6, 2, 3), real(6, 2), block_size=16),
    grouped(1, 5, 0, 5, [4], 5, *rotations(9, 8), do_rotary=1),
    grouped(2, 1, 0, 6, [4, 2], 5),
    grouped(2, 3, 3, 0, [2, 2], 3, *rotations(9, 8), np.array([[3, 1, 2], [1, 0, 1]]), do_rotary=1),
    grouped(1, 2, 2, 3, [4], 5, *rotations(9, 8), np.array([[7, 1]]), do_rotary=1),
    grouped(1, 3, 3, 2, [4], 5, None, None, None, real(1, 1, 3, 5), real(4)),
    grouped(1, 3, 3, 0, [2], 3, smooth_softmax=1),
    grouped(2, 3, 3, 0, [2, 2], 3, causal=0),
    grouped(1, 2, 2, 3, [4], 5, qk_output=1, outputs=4),
    grouped(1, 2, 2, 3, [4], 5, qk_output=2, outputs=4),
    grouped(1, 2, 2, 3, [4], 5, *[None] * 5, f32(0.05)[None], f32(0.02)[None], cache=i8, **_BYTES),
    grouped(1, 1, 1, 3, [3], 4, *[None] * 5, *(0.01 + abs(real(2, 1, 2, 1, 16)) / 50), cache=i8,
            **_BYTES | {"k_quant_type": "PER_CHANNEL", "v_quant_type": "PER_CHANNEL"}),
    *(node("MultiHeadAttention", real(1, queries, 8), real(1, 5, 8), real(1, 5, 8), num_heads=2,
           unidirectional=1) for queries in (1, 3, 6)),
    node("MultiHeadAttention", *real(3, 2, 4, 8), None, i32([2, 4, 0, 4, 8, 0, 4, 8]), num_heads=2),
    node("RotaryEmbedding", real(1, 3, 32), np.array([[0, 1, 5]]), *rotations(9, 8), num_heads=2,
         rotary_embedding_dim=8),
    node("QLinearAveragePool", u8(1, 2, 6, 6), *grid(0.02), *grid(0.0213), ceil_mode=1,
         count_include_pad=1, **_POOL),
    node("QLinearSoftmax", u8(2, 3, 4), *grid(0.05), *grid(1 / 256, 0), opset=11),
    node("SkipLayerNormalization", _HUGE, _HUGE, np.ones(4, np.float16)),
    node("SkipSimplifiedLayerNormalization", _HUGE, _HUGE, np.ones(4, np.float16)),
    node("FusedGemm", real(3, 5), real(5, 4), activation="Softplus", activation_gamma=2.0),
]
# fmt: on


def model_of(cases, domain="com.microsoft", all_fed=False):
    """One model of independent nodes, and its feed."""
    graph, feed = helper.make_graph([], "nodes", [], []), {}
    for k, (op, inputs, outputs, attributes) in cases:
        names = [f"x{k}_{j}" if x is not None else "" for j, x in enumerate(inputs)]
        results = [f"y{k}_{j}" if j in outputs else "" for j in range(max(outputs) + 1)]
        graph.node.append(helper.make_node(op, names, results, domain=domain, **attributes))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in results if name)
        for name, x in ((name, np.asarray(x)) for name, x in zip(names, inputs) if name):
            if all_fed or name == names[0]:
                kind = helper.np_dtype_to_tensor_dtype(x.dtype)
                graph.input.append(helper.make_tensor_value_info(name, kind, x.shape))
                feed[name] = x
            else:
                graph.initializer.append(numpy_helper.from_array(x, name))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), feed
