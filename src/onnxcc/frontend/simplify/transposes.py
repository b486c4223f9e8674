"""Rules that cancel Transposes, such as those that a channels-last framework leaves everywhere."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxcc.frontend.simplify.analysis import Knowledge
from onnxcc.frontend.simplify.builder import Draft, attribute, is_private, made_by, need, only_if
from onnxcc.frontend.simplify.movement import BROADCASTING

_ELEMENTWISE = (
    *BROADCASTING, "Abs", "Cast", "Clip", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish",
    "LeakyRelu", "Log", "Mish", "Neg", "PRelu", "Reciprocal", "Relu", "Selu", "Sigmoid", "Softplus",
    "Sqrt", "Tanh",
)  # fmt: skip
_DEEPEST = 16  # nodes between two Transposes


def _permutation(node: ir.Node, known: Knowledge) -> Sequence[int]:
    return attribute(node, "perm") or range(len(need(known.shape(node.inputs[0]))))[::-1]


def _composed(first: ir.Node, order: Sequence[int], known: Knowledge) -> list[int]:
    inner = _permutation(first, known)
    only_if(len(inner) == len(order))
    return [inner[axis] for axis in order]


def transpose_chain(node: ir.Node, draft: Draft) -> ir.Value:
    """Two permutations are one."""
    first = made_by(node.inputs[0], "Transpose")
    order = _composed(first, _permutation(node, draft.known), draft.known)
    source = need(first.inputs[0])
    return source if order == sorted(order) else draft("Transpose", source, perm=order)


def transposes_around(node: ir.Node, draft: Draft) -> ir.Value:
    """A Transpose that undoes others, across nodes that work in any layout."""
    only_if(draft.opset >= 8)
    order = list(_permutation(node, draft.known))

    def permuted(value: ir.Value, depth: int) -> ir.Value:
        if (array := draft.known.stored(value)) is not None:
            if array.ndim == 0:
                return value
            only_if(is_private(value) or array.size <= 1024)  # no second copy of weights
            full = array.reshape((1,) * (len(order) - array.ndim) + array.shape)
            return draft.constant(full.transpose(order))
        inner = made_by(value, "Transpose", "Concat", *_ELEMENTWISE)
        if inner.op_type == "Transpose":
            only_if(_composed(inner, order, draft.known) == sorted(order))
            return need(inner.inputs[0])
        only_if(is_private(value) and depth < _DEEPEST)
        inputs = [each and permuted(each, depth + 1) for each in inner.inputs]
        if inner.op_type == "Concat":
            return draft.like(
                inner, *inputs, axis=order.index(attribute(inner, "axis") % len(order))
            )
        return draft.like(inner, *inputs)

    only_if(need(node.inputs[0]).producer())
    return permuted(need(node.inputs[0]), 0)
