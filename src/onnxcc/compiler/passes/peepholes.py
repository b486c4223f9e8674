"""Peephole optimisations: cheaper forms of activations that exporters spell out."""

import math

from onnxcc.base.dtypes import FLOAT32
from onnxcc.compiler.schedule import Schedule
from onnxcc.frontend.ops.activations import soft_plus
from onnxcc.loops import Scalar, apply
from onnxcc.loops.rewrite import Rewriter, nodes


def cheapen_activations(schedule: Schedule) -> None:
    for step in filter(None, schedule.stored.values()):
        if any(node.op in ("erf", "tanh") for node in nodes(step.value)):
            step.value = _Peepholes({})(step.value)
            if schedule.target.isa.slow_functions:
                step.value = _WholeGelu({})(step.value)


class _Peepholes(Rewriter):
    def rebuild(self, node: Scalar) -> Scalar:
        node = super().rebuild(node)
        if node.op not in ("erf", "tanh") or node.dtype != FLOAT32:
            return node
        (inner,) = node.args
        # GELU has erf(x / sqrt(2)), where a last bit more or less is lost in erf's own error.
        if inner.op == "div" and inner.args[1].op == "const" and 1e-9 < inner.args[1].detail < 1e9:
            return apply(node.op, inner.args[0] * (1 / inner.args[1].detail))
        x = inner
        for _ in range(3):  # to where Softplus has its argument
            x = x.args[0] if x.args else x
        if node.op == "tanh" and x.dtype == FLOAT32 and inner is soft_plus(x):  # as in Mish
            power = apply("exp", apply("min", x, 20))
            square = power * (power + 2)  # (1 + e^x)^2 - 1
            return square / (square + 2)
        return node


def _factors(node: Scalar, depth: int = 3) -> tuple[float, list[Scalar]]:
    """A product as a number and its other factors, looking only `depth` multiplications deep."""
    if node.op == "const":
        return node.detail, []
    if node.op == "rounded":
        return _factors(node.args[0], depth)
    if node.op != "mul" or not depth:
        return 1, [node]
    (a, first), (b, second) = (_factors(arg, depth - 1) for arg in node.args)
    return a * b, first + second


def _normal_distribution(node: Scalar) -> tuple[float, Scalar] | None:
    """`k` and `x`, if the node is `k * (1 + erf(x / sqrt(2))) / 2`."""
    if node.op != "add":
        return None
    for term, half in (node.args, node.args[::-1]):
        number, rest = _factors(term)
        if half.op == "const" and half.detail == number and [n.op for n in rest] == ["erf"]:
            scale, others = _factors(rest[0].args[0], 1)
            if len(others) == 1 and math.isclose(scale, math.sqrt(0.5), rel_tol=2e-7):
                return 2 * number, others[0]
    return None


class _WholeGelu(Rewriter):
    """As one function it needs no division, and half as many operations."""

    def rebuild(self, node: Scalar) -> Scalar:
        if node.op == "mul" and node.dtype == FLOAT32:
            number, rest = _factors(node)
            for share, x in (rest, rest[::-1]) if len(rest) == 2 else ():
                if (found := _normal_distribution(share)) and found[1] is x:
                    return apply("gelu", self(x)) * (number * found[0])
        return super().rebuild(node)
