"""Peephole rules that recognise LiteRT's activations, RSQRT and MEAN in plain arithmetic."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from onnxcc.base.dtypes import FLOAT32
from onnxcc.tools.convert.litert.arrays import elementwise, reshape
from onnxcc.tools.convert.litert.network import Node, constant

_RANGES = {"RELU": (0.0, math.inf), "RELU6": (0.0, 6.0)}


class ClippedAffine(NamedTuple):
    """A tensor as `clip(base * scale + shift, low, high)`."""

    base: Node
    scale: float = 1.0
    shift: float = 0.0
    low: float = -math.inf
    high: float = math.inf

    def is_multiple_of(self, *numbers: float) -> bool:
        """Whether this is some positive factor times the form with the given numbers."""
        factor = self.scale / numbers[0]
        return factor > 0 and all(
            math.isclose(mine, factor * theirs, rel_tol=1e-6)
            for mine, theirs in zip(self[1:], numbers)
        )


def affine_forms(x: Node) -> Iterator[ClippedAffine]:
    """Each way to write `x` as a clipped affine function, of ever earlier tensors."""
    form: ClippedAffine | None = ClippedAffine(x)
    while form:
        yield form
        form = _absorb_producer(form)


def _absorb_producer(form: ClippedAffine) -> ClippedAffine | None:
    node, scale, shift, low, high = form
    number = node.inputs[1].number if len(node.inputs) == 2 else None
    if node.op in _RANGES:
        least, most = _RANGES[node.op]
    elif not number:
        return None
    elif node.op == "ADD":
        return ClippedAffine(node.inputs[0], scale, shift + scale * number, low, high)
    elif node.op in ("MUL", "DIV"):
        factor = number if node.op == "MUL" else 1 / number
        return ClippedAffine(node.inputs[0], scale * factor, shift, low, high)
    elif node.op == "MINIMUM":
        least, most = -math.inf, number
    else:
        return None
    low, high = max(low, scale * least + shift), min(high, scale * most + shift)
    increasing = scale > 0 and low < high
    return ClippedAffine(node.inputs[0], scale, shift, low, high) if increasing else None


def _times(x: Node, factor: float) -> Node:
    if math.isclose(factor, 1, rel_tol=1e-6):
        return x
    return elementwise("MUL", x, constant(factor, FLOAT32))


def _gated(x: Node, gate: ClippedAffine) -> Node | None:
    """Recognise `x * gate` as HARD_SWISH or GELU."""
    if gate.base is x and gate.is_multiple_of(1 / 6, 0.5, 0, 1):
        return _times(elementwise("HARD_SWISH", x), gate.high)
    if gate.base.op == "ERF" and gate.is_multiple_of(1, 1, -math.inf, math.inf):
        for inner in affine_forms(gate.base.inputs[0]):
            plain = inner.base is x and inner.is_multiple_of(1, 0, -math.inf, math.inf)
            if plain and math.isclose(inner.scale, math.sqrt(0.5), rel_tol=1e-6):
                return _times(elementwise("GELU", x), 2 * gate.scale)
    return None


def _product(a: Node, b: Node) -> Node | None:
    if b.number is not None and a.op == "MUL" and a.inputs[0].op in ("GELU", "HARD_SWISH"):
        factor = a.inputs[1].number
        return None if factor is None else _times(a.inputs[0], factor * b.number)
    for value, gate in ((a, b), (b, a)):
        for x in affine_forms(value):
            if x.is_multiple_of(1, 0, -math.inf, math.inf):
                for found in filter(None, (_gated(x.base, form) for form in affine_forms(gate))):
                    return _product(found, constant(x.scale, FLOAT32)) or _times(found, x.scale)
    return None


def _quotient(a: Node, b: Node) -> Node | None:
    if a.number == 1 and b.op == "SQRT":
        return replace(b, op="RSQRT")
    total = a.inputs[0] if a.op == "RESHAPE" else a
    if total.op == "SUM" and total.inputs[0].size / total.size == b.number:
        return reshape(replace(total, op="MEAN"), a.shape)
    return _product(a, constant(1 / b.number, FLOAT32)) if b.number else None


def _leaky_activation(condition: Node, below: Node, x: Node) -> Node | None:
    if condition.op != "LESS" or condition.inputs[0] is not x or condition.inputs[1].number != 0:
        return None
    if below.op == "MUL" and below.inputs[0] is x and below.shape == x.shape:
        slope = below.inputs[1]
        if slope.number is not None:
            return elementwise("LEAKY_RELU", x, alpha=slope.number)
        if slope.array is not None:
            return elementwise("PRELU", x, slope)
    for form in affine_forms(below):
        if (
            form.base.op == "EXP"
            and form.base.inputs[0] is x
            and form == ClippedAffine(form.base, 1, -1)
        ):
            return elementwise("ELU", x)
    return None


def recognise(op: str, *inputs: Node) -> Node | None:
    """A built-in operator for this float operation, if any. A constant operand comes second."""
    match op, inputs:
        case "MUL", (a, b):
            return _product(a, b)
        case "DIV", (a, b):
            return _quotient(a, b)
        case "MAXIMUM", (a, b) if b.number == 0:
            return elementwise("RELU", a)
        case "MINIMUM", (a, b) if b.number == 6 and a.op == "RELU":
            return replace(a, op="RELU6")
        case "SELECT_V2", (condition, below, x):
            return _leaky_activation(condition, below, x)
    return None
