"""Rules that cancel Transposes, such as those that a channels-last framework leaves everywhere."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxcc.frontend.simplify.analysis import Analysis
from onnxcc.frontend.simplify.builder import GraphBuilder
from onnxcc.frontend.simplify.matching import (
    attribute,
    has_one_use,
    need,
    only_if,
    producer_of,
)
from onnxcc.frontend.simplify.movement import BROADCASTING

_ELEMENTWISE = (
    *BROADCASTING, "Abs", "Cast", "Clip", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish",
    "LeakyRelu", "Log", "Mish", "Neg", "PRelu", "Reciprocal", "Relu", "Selu", "Sigmoid", "Softplus",
    "Sqrt", "Tanh",
)  # fmt: skip
_MAX_DEPTH = 16  # nodes between two Transposes


def _permutation(node: ir.Node, known: Analysis) -> Sequence[int]:
    return attribute(node, "perm") or range(len(need(known.shape(node.inputs[0]))))[::-1]


def _composed(first: ir.Node, order: Sequence[int], known: Analysis) -> list[int]:
    inner = _permutation(first, known)
    only_if(len(inner) == len(order))
    return [inner[axis] for axis in order]


def transpose_chain(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Merge two consecutive Transposes."""
    first = producer_of(node.inputs[0], "Transpose")
    order = _composed(first, _permutation(node, build.known), build.known)
    source = need(first.inputs[0])
    return source if order == sorted(order) else build("Transpose", source, perm=order)


def cancel_transposes(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Cancel a Transpose against earlier ones, across elementwise nodes and Concats."""
    only_if(build.opset >= 8)
    order = list(_permutation(node, build.known))

    def permuted(value: ir.Value, depth: int) -> ir.Value:
        if (array := build.known.stored(value)) is not None:
            if array.ndim == 0:
                return value
            only_if(has_one_use(value) or array.size <= 1024)  # no second copy of weights
            full = array.reshape((1,) * (len(order) - array.ndim) + array.shape)
            return build.constant(full.transpose(order))
        inner = producer_of(value, "Transpose", "Concat", *_ELEMENTWISE)
        if inner.op_type == "Transpose":
            only_if(_composed(inner, order, build.known) == sorted(order))
            return need(inner.inputs[0])
        only_if(has_one_use(value) and depth < _MAX_DEPTH)
        inputs = [each and permuted(each, depth + 1) for each in inner.inputs]
        if inner.op_type == "Concat":
            axis = order.index(attribute(inner, "axis") % len(order))
            return build.clone(inner, *inputs, axis=axis)
        return build.clone(inner, *inputs)

    only_if(need(node.inputs[0]).producer())
    return permuted(need(node.inputs[0]), 0)
