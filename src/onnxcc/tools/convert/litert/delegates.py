"""Which operators of a network stay on the CPU under each accelerator's delegate.

The lists hold those of the operators that onnxcc writes which each project takes:

    GPU     NewOperationParser and GetOpsToReplace in LiteRT's gpu/common/model_builder.cc, and
            its tools/versioning/gpu_compatibility.cc
    NNAPI   NNAPIDelegateKernel::Validate in LiteRT's nnapi_delegate.cc, at feature level 7
    Arm NN  VisitNode in its armnn_delegate.cpp, and the parser's docs/05_01_parsers.dox

A device's driver may refuse more, and a newer release may take more.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from onnxcc.base.dtypes import BOOL, FLOAT32, INT8, INT32, INT64, UINT8, DType
from onnxcc.tools.convert.litert.arrays import MAX_RANK
from onnxcc.tools.convert.litert.flatbuffer import is_grouped
from onnxcc.tools.convert.litert.network import Network, Node, all_nodes

_COMPARISONS = {"EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL"}
_EVERYWHERE = _COMPARISONS | {
    *("ABS", "ADD", "AVERAGE_POOL_2D", "CAST", "CONCATENATION", "CONV_2D", "DEPTHWISE_CONV_2D"),
    *("DEQUANTIZE", "DIV", "ELU", "EXP", "FULLY_CONNECTED", "GATHER", "HARD_SWISH", "LOG"),
    *("LOGISTIC", "MAX_POOL_2D", "MAXIMUM", "MEAN", "MINIMUM", "MIRROR_PAD", "MUL", "PAD", "PADV2"),
    *("POW", "PRELU", "QUANTIZE", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "RELU", "RELU6"),
    *("RESHAPE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "RSQRT", "SIN", "SLICE", "SOFTMAX"),
    *("SQRT", "STRIDED_SLICE", "SUB", "SUM", "TANH", "TILE", "TRANSPOSE", "TRANSPOSE_CONV"),
    "LEAKY_RELU",
}
_DELEGATED = _EVERYWHERE | {"BATCH_MATMUL", "FLOOR", "LOGICAL_AND"}
_GPU = _DELEGATED | {"COS", "CUMSUM", "FLOOR_DIV", "FLOOR_MOD", "GELU", "SELECT_V2"}
_NNAPI = _DELEGATED | {"ARG_MAX", "ARG_MIN", "COS", "LOGICAL_NOT", "LOGICAL_OR", "TOPK_V2"}
_NNAPI_ON_INT32 = _COMPARISONS | {
    *("ADD", "ARG_MAX", "ARG_MIN", "BATCH_MATMUL", "CAST", "GATHER", "MAXIMUM", "MINIMUM"),
    *("MIRROR_PAD", "MUL", "RESHAPE", "SLICE", "SUB", "TILE", "TOPK_V2", "TRANSPOSE"),
}
_NNAPI_ON_BOOL = _COMPARISONS | {"LOGICAL_AND", "LOGICAL_NOT", "LOGICAL_OR", "TRANSPOSE"}
_ARM_NN_PARSER = _EVERYWHERE | {
    *("ARG_MAX", "ARG_MIN", "CEIL", "CONV_3D", "FLOOR_DIV", "GELU", "LOGICAL_NOT"),
}
_ARM_NN_DELEGATE = _ARM_NN_PARSER | _DELEGATED | {"LOGICAL_OR", "SCATTER_ND"}
_BYTES_AND_FLOATS = (FLOAT32, INT8, UINT8)


def operators(network: Network) -> list[Node]:
    """The network's operators, except those that only dequantize weights."""
    return [
        node
        for node in all_nodes(network)
        if node.inputs and node.op != "RESULT"
        if node.op != "DEQUANTIZE" or node.inputs[0].array is None
    ]


def _gpu_limit(node: Node) -> str | None:
    source = node.inputs[0]
    allowed: tuple[DType, ...] = _BYTES_AND_FLOATS
    if node.op == "CAST":
        allowed = (FLOAT32, BOOL if BOOL in (source.dtype, node.dtype) else INT32)
    elif node.op in (*_COMPARISONS, "SELECT_V2", "LOGICAL_AND"):
        allowed += (BOOL,)
    operands = node.inputs[:1] if node.op == "GATHER" else node.inputs
    for tensor in (node, *(x for x in operands if x.array is None)):
        if tensor.dtype not in allowed:
            return f"of {tensor.dtype}"
    if ("SLICE" in node.op or "PAD" in node.op) and source.rank < 3:
        return "on under 3 axes"
    computed = is_grouped(node) and node.inputs[1].op not in ("CONSTANT", "DEQUANTIZE")
    return "in groups with computed weights" if computed else None


def _nnapi_limit(node: Node) -> str | None:
    dtype = node.inputs[0].dtype
    if node.op == "CAST" and node.dtype == BOOL:
        return "to bool"
    takers = {INT32: _NNAPI_ON_INT32, BOOL: _NNAPI_ON_BOOL}.get(dtype)
    if takers and node.op not in (*takers, "TRANSPOSE_CONV"):  # whose first input is a shape
        return f"of {dtype}"
    return _ungrouped(node)  # A grouped CONV_2D is version 6, and NNAPI takes up to 5.


def _ungrouped(node: Node) -> str | None:
    return "in groups" if is_grouped(node) else None


# Each delegate's operators, and a function that describes any unsupported form of them.
_DELEGATES: dict[str, tuple[set[str], Callable[[Node], str | None]]] = {
    "GPU delegate": (_GPU, _gpu_limit),
    "NNAPI delegate": (_NNAPI, _nnapi_limit),
    "Arm NN delegate": (_ARM_NN_DELEGATE, _ungrouped),
    "Arm NN parser": (_ARM_NN_PARSER, _ungrouped),
}


def cpu_fallbacks(nodes: Sequence[Node]) -> dict[str, dict[str, int]]:
    """For each delegate, the count of each kind of operator that it leaves to the CPU."""
    return {
        name: dict(Counter(filter(None, (_refusal(node, name) for node in nodes))).most_common())
        for name in _DELEGATES
    }


def _refusal(node: Node, delegate: str) -> str | None:
    tensors, (taken, limit) = (node, *node.inputs), _DELEGATES[delegate]
    if node.op not in taken:
        return node.op
    if any(x.op == "SLICE" for x in (node, *node.inputs)):  # only cuts an output to its true size
        return f"{node.op} to a varying size"
    if max(tensor.rank for tensor in tensors) > MAX_RANK:
        return f"{node.op} on over {MAX_RANK} axes"
    if any(tensor.dtype == INT64 for tensor in tensors):
        return f"{node.op} of int64"
    return f"{node.op} {form}" if (form := limit(node)) else None
