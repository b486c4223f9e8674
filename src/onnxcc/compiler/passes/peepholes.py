"""Peephole optimisations: cheaper forms of activations that exporters spell out."""

from onnxcc.base.dtypes import FLOAT32
from onnxcc.compiler.schedule import Schedule
from onnxcc.frontend.ops.activations import soft_plus
from onnxcc.loops import Scalar, apply
from onnxcc.loops.rewrite import Rewriter, nodes


def cheapen_activations(schedule: Schedule) -> None:
    for step in filter(None, schedule.stored.values()):
        if any(node.op in ("erf", "tanh") for node in nodes(step.value)):
            step.value = _Peepholes({})(step.value)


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
