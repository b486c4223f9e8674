"""Which operators of a network stay on the CPU under each accelerator's delegate.

The lists hold those of the operators that onnxcc writes which each project documents:

    GPU     tensorflow/lite/delegates/gpu/README.md, in the TensorFlow repository
    NNAPI   the operations of NeuralNetworksTypes.h, up to feature level 7
    Arm NN  docs/05_03_delegate.dox and docs/05_01_parsers.dox of 2023, in its repository

A device's driver may refuse more, and a newer release may take more.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from onnxcc.convert.litert.arrays import MOST_AXES
from onnxcc.convert.litert.flatbuffer import is_grouped
from onnxcc.convert.litert.network import Network, Node, ordered
from onnxcc.dtypes import INT64

_EVERYWHERE = {
    *("ADD", "AVERAGE_POOL_2D", "CONCATENATION", "CONV_2D", "DEPTHWISE_CONV_2D"),
    *("FULLY_CONNECTED", "LOGISTIC", "MAX_POOL_2D", "MAXIMUM", "MINIMUM", "MUL", "PAD", "PRELU"),
    *("RELU", "RELU6", "RESHAPE", "RESIZE_BILINEAR", "SOFTMAX", "STRIDED_SLICE", "SUB"),
    "TRANSPOSE_CONV",
}
_BEYOND_THE_GPU = _EVERYWHERE | {
    *("ABS", "ARG_MAX", "ARG_MIN", "CAST", "DEQUANTIZE", "DIV", "ELU", "EQUAL", "EXP", "GATHER"),
    *("HARD_SWISH", "LESS", "LESS_EQUAL", "LOG", "LOGICAL_NOT", "MEAN", "MIRROR_PAD", "NOT_EQUAL"),
    *("PADV2", "POW", "QUANTIZE", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"),
    *("RESIZE_NEAREST_NEIGHBOR", "RSQRT", "SIN", "SLICE", "SQRT", "SUM", "TANH", "TILE"),
    "TRANSPOSE",
}
_DELEGATED = {"BATCH_MATMUL", "FLOOR", "LOGICAL_AND", "LOGICAL_OR"}
_ARM_NN = _BEYOND_THE_GPU | {"CEIL", "CONV_3D", "FLOOR_DIV", "GELU"}
_DOCUMENTED = {
    "GPU delegate": _EVERYWHERE,
    "NNAPI delegate": _BEYOND_THE_GPU | _DELEGATED | {"SELECT_V2", "TOPK_V2"},
    "Arm NN delegate": _ARM_NN | _DELEGATED,
    "Arm NN parser": _ARM_NN | {"LEAKY_RELU"},
}


def operators(network: Network) -> list[Node]:
    """The operators that compute, which leaves out those that only unpack weights."""
    return [
        node
        for node in ordered(list(network.outputs.values()))
        if node.inputs and node.op != "SECOND"
        if node.op != "DEQUANTIZE" or node.inputs[0].array is None
    ]


def left_over(nodes: Sequence[Node]) -> dict[str, dict[str, int]]:
    """For each delegate, how many operators of each kind it does not take."""
    return {
        name: dict(Counter(filter(None, (_refusal(node, name) for node in nodes))).most_common())
        for name in _DOCUMENTED
    }


def _refusal(node: Node, delegate: str) -> str | None:
    tensors = (node, *node.inputs)
    if node.op not in _DOCUMENTED[delegate]:
        return node.op
    if node.varying:
        return f"{node.op} to a varying size"
    if max(tensor.rank for tensor in tensors) > MOST_AXES:
        return f"{node.op} on over {MOST_AXES} axes"
    if any(tensor.dtype == INT64 for tensor in tensors):
        return f"{node.op} of int64"
    return f"{node.op} in groups" if is_grouped(node) and "NNAPI" not in delegate else None
