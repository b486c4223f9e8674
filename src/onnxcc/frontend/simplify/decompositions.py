"""Activations, normalisations and other arithmetic, written with plainer operators.

ONNX defines some of these as functions too, but often for a later opset than the model's, and
by way of Shape and Reshape, which the targets that lack them tend to lack as well.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import FLOAT32, FLOATS, DType
from onnxcc.frontend.simplify.builder import Draft, attribute, need, only_if, operand
from onnxcc.frontend.simplify.linear import batch_norm_terms


def _input(node: ir.Node, draft: Draft) -> tuple[ir.Value, DType]:
    value = need(node.inputs[0])
    only_if(draft.opset >= 7, "operators broadcast only from opset 7")
    return value, need(draft.known.dtype(value), "its type is not known")


def _rank(value: ir.Value, draft: Draft) -> int:
    return len(need(draft.known.shape(value)))


def _hard_sigmoid(x: ir.Value, dtype: DType, alpha: float, beta: float, draft: Draft) -> ir.Value:
    line = draft("Add", draft("Mul", x, draft.constant(alpha, dtype)), draft.constant(beta, dtype))
    if draft.offers("Clip") and draft.opset < 11:
        return draft("Clip", line, min=0.0, max=1.0)
    zero, one = draft.constant(0, dtype), draft.constant(1, dtype)
    if draft.offers("Clip"):
        return draft("Clip", line, zero, one)
    return _between(line, zero, one, draft)


def _between(x: ir.Value, low: ir.Value | None, high: ir.Value | None, draft: Draft) -> ir.Value:
    only_if(draft.opset >= 8, "Min and Max broadcast only from opset 8")
    x = x if low is None else draft("Max", x, low)
    return x if high is None else draft("Min", x, high)


def hard_sigmoid(node: ir.Node, draft: Draft) -> ir.Value:
    alpha, beta = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
    return _hard_sigmoid(*_input(node, draft), alpha, beta, draft)


def hard_swish(node: ir.Node, draft: Draft) -> ir.Value:
    x, dtype = _input(node, draft)
    return draft("Mul", x, _hard_sigmoid(x, dtype, 1 / 6, 0.5, draft))


def clip(node: ir.Node, draft: Draft) -> ir.Value:
    x, dtype = _input(node, draft)
    low, high = (
        draft.constant(attribute(node, name), dtype)
        if name in node.attributes
        else operand(node, k)
        for k, name in enumerate(("min", "max"), 1)
    )
    return _between(x, low, high, draft)


def relu(node: ir.Node, draft: Draft) -> ir.Value:
    x, dtype = _input(node, draft)
    return _between(x, draft.constant(0, dtype), None, draft)


def leaky_relu(node: ir.Node, draft: Draft) -> ir.Value:
    """LeakyRelu and PRelu, as `max(x, 0) + slope * min(x, 0)`."""
    x, dtype = _input(node, draft)
    slope = operand(node, 1) or draft.constant(attribute(node, "alpha", 0.01), dtype)
    zero = draft.constant(0, dtype)
    below = draft("Mul", _between(x, None, zero, draft), slope)
    return draft("Add", _between(x, zero, None, draft), below)


def negative(node: ir.Node, draft: Draft) -> ir.Value:
    x, dtype = _input(node, draft)
    return draft("Mul", x, draft.constant(-1, dtype))


def reciprocal(node: ir.Node, draft: Draft) -> ir.Value:
    x, dtype = _input(node, draft)
    return draft("Div", draft.constant(1, dtype), x)


def added(node: ir.Node, draft: Draft) -> ir.Value:
    """Sum and Mean."""
    _, dtype = _input(node, draft)
    result = reduce(lambda a, b: draft("Add", a, b), filter(None, node.inputs))
    if node.op_type == "Sum":
        return result
    return draft("Div", result, draft.constant(len(node.inputs), dtype))


def gelu(node: ir.Node, draft: Draft) -> ir.Value:
    x, dtype = _input(node, draft)

    def times(value: ir.Value, number: float) -> ir.Value:
        return draft("Mul", value, draft.constant(number, dtype))

    if attribute(node, "approximate") == "tanh":
        cubic = times(draft("Mul", draft("Mul", x, x), x), 0.044715)
        curve = draft("Tanh", times(draft("Add", x, cubic), math.sqrt(2 / math.pi)))
    else:
        curve = draft("Erf", times(x, math.sqrt(0.5)))
    return draft("Mul", times(x, 0.5), draft("Add", curve, draft.constant(1, dtype)))


def _standardized(node: ir.Node, axes: Sequence[int], draft: Draft) -> ir.Value:
    """The input less its mean, over its deviation. Squares would overflow a narrow type."""
    x, dtype = _input(node, draft)
    working = dtype if dtype.itemsize >= 4 else FLOAT32
    x = x if working == dtype else draft.cast(x, working)
    centred = draft("Sub", x, draft("ReduceMean", x, axes=list(axes)))
    variance = draft("ReduceMean", draft("Mul", centred, centred), axes=list(axes))
    epsilon = draft.constant(attribute(node, "epsilon", 1e-5), working)
    result = draft("Div", centred, draft("Sqrt", draft("Add", variance, epsilon)))
    return result if working == dtype else draft.cast(result, dtype)


def layer_norm(node: ir.Node, draft: Draft) -> ir.Value:
    only_if(not any(v.uses() or v.is_graph_output() for v in node.outputs[1:]))
    first = attribute(node, "axis", -1)
    axes = range(first, 0 if first < 0 else _rank(need(node.inputs[0]), draft))
    result = draft("Mul", _standardized(node, axes, draft), node.inputs[1])
    return draft("Add", result, bias) if (bias := operand(node, 2)) else result


def instance_norm(node: ir.Node, draft: Draft) -> ir.Value:
    rank = _rank(need(node.inputs[0]), draft)
    gain, bias = (draft("Reshape", v, [-1, *[1] * (rank - 2)]) for v in node.inputs[1:])
    return draft("Add", draft("Mul", _standardized(node, range(2, rank), draft), gain), bias)


def batch_norm(node: ir.Node, draft: Draft) -> ir.Value:
    x, dtype = _input(node, draft)
    shape = (-1, *[1] * (_rank(x, draft) - 2))
    scale, shift = (draft.constant(a.reshape(shape), dtype) for a in batch_norm_terms(node, draft))
    return draft("Add", draft("Mul", x, scale), shift)


def global_pool(node: ir.Node, draft: Draft) -> ir.Value:
    x = need(node.inputs[0])
    op_type = "ReduceMax" if node.op_type == "GlobalMaxPool" else "ReduceMean"
    return draft(op_type, x, axes=list(range(2, _rank(x, draft))))


def sum_of_function(node: ir.Node, draft: Draft) -> ir.Value:
    """ReduceL1, ReduceL2 and ReduceSumSquare before opset 18, from which they are functions."""
    only_if(draft.opset < 18)
    x = need(node.inputs[0])
    terms = draft("Abs", x) if node.op_type == "ReduceL1" else draft("Mul", x, x)
    kept, axes = attribute(node, "keepdims"), attribute(node, "axes")
    result = draft("ReduceSum", terms, axes=axes, keepdims=kept)
    if node.op_type != "ReduceL2":
        return result
    only_if(_input(node, draft)[1] in FLOATS, "Sqrt lacks integers")
    return draft("Sqrt", result)


def old_softmax(node: ir.Node, draft: Draft) -> ir.Value:
    """Softmax and LogSoftmax before opset 13, which work on every axis from the given one."""
    only_if(draft.opset < 13)
    x, _ = _input(node, draft)
    rank = _rank(x, draft)
    axes = list(range(attribute(node, "axis", 1) % rank, rank))
    shifted = draft("Sub", x, draft("ReduceMax", x, axes=axes))
    powers = draft("Exp", shifted)
    total = draft("ReduceSum", powers, axes=axes)
    if node.op_type == "Softmax":
        return draft("Div", powers, total)
    return draft("Sub", shifted, draft("Log", total))


def gemm(node: ir.Node, draft: Draft) -> ir.Value:
    _, dtype = _input(node, draft)

    def matrix(value: ir.Value | None, flag: str) -> ir.Value | None:
        if not attribute(node, flag):
            return value
        array = draft.known.stored(value)
        return draft("Transpose", value, perm=[1, 0]) if array is None else draft.constant(array.T)

    def scaled(value: ir.Value, name: str) -> ir.Value:
        factor = attribute(node, name, 1.0)
        only_if(np.asarray(factor, dtype) == np.float32(factor) or dtype.kind not in "iu")
        return value if factor == 1 else draft("Mul", value, draft.constant(factor, dtype))

    left, right = matrix(node.inputs[0], "transA"), matrix(node.inputs[1], "transB")
    result, bias = scaled(draft("MatMul", left, right), "alpha"), operand(node, 2)
    return result if bias is None else draft("Add", result, scaled(bias, "beta"))
