"""Finds the nodes whose last bit matters, where a rewrite must not change the rounding.

`x * (1 / 49)` is as good as `x / 49` before a Sigmoid, but before a Floor it turns 49 / 49 into 0.
"""

import onnx_ir as ir

from onnxcc.frontend.infer.tracer import subgraphs

_DISCONTINUOUS = {
    "Floor", "Ceil", "Round", "Sign", "Mod", "Equal", "Less", "LessOrEqual", "Greater",
    "GreaterOrEqual", "NonZero", "ThresholdedRelu", "Shrink", "Range", "OneHot", "Unique",
}  # fmt: skip
# These round differently in every runtime, so nothing after them can rely on exact values.
_APPROXIMATE = {
    "Exp", "Log", "Sin", "Cos", "Erf", "Tanh", "Sigmoid", "Softmax", "LogSoftmax", "Softplus",
    "Gelu", "Mish", "BatchNormalization", "InstanceNormalization", "LayerNormalization",
}  # fmt: skip
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def must_be_exact(node: ir.Node, main: ir.Graph) -> bool:
    """Whether a result reaches a discontinuous operator by arithmetic that can be exact.

    The search does not follow values into or out of a subgraph, and takes them to matter.
    """
    pending, seen = list(node.outputs), set()
    while pending:
        value = pending.pop()
        if value in seen or (value.dtype is not None and not value.dtype.is_floating_point()):
            continue
        seen.add(value)
        if value.is_graph_output() and value.graph is not main:
            return True
        for user in value.consumers():
            if _is_discontinuous(user) or list(subgraphs(user)):
                return True
            if user.op_type not in (*_APPROXIMATE, "Shape") and not _has_trained_weights(user):
                pending += user.outputs
    return False


def _is_discontinuous(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return not ir.DataType(node.attributes.get_int("to", 0)).is_floating_point()
    return node.op_type in _DISCONTINUOUS


def _has_trained_weights(node: ir.Node) -> bool:
    """Whether a layer's sums round anyway, unlike those of a filter such as [1, 2, 1] / 4."""
    weights = node.inputs[1] if node.op_type in _LAYERS else None
    tensor = None if weights is None else weights.const_value
    return tensor is not None and bool((tensor.numpy().flat[:4096] % 2**-8).any())
