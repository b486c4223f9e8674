"""Activation functions."""

from __future__ import annotations

import math

from onnxcc.loops import Operand, Scalar, Tensor, apply, elementwise, require_broadcastable, where
from onnxcc.ops.arguments import one_of
from onnxcc.ops.registry import op


def logistic(x: Scalar) -> Scalar:
    return apply("gate", 1, x)


def clamp(x: Scalar, low: Operand, high: Operand) -> Scalar:
    return apply("min", apply("max", x, low), high)


def soft_plus(x: Scalar) -> Scalar:
    small = apply("decay", -abs(x))
    # log(1 + s), with the rounding error of the sum put back so that tiny results stay accurate
    total = 1 + small
    return apply("max", x, 0) + apply("log", total) + (small - (total - 1)) / total


@op("Relu")
def relu(x: Tensor) -> Tensor:
    return x.map(lambda v: apply("max", v, 0))


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return x.map(lambda v: where(v < 0, v * alpha, v))


@op("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    require_broadcastable(slope.shape, x.shape)
    return elementwise(lambda v, s: where(v < 0, v * s, v), x, slope)


@op("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return x.map(logistic)


@op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return x.map(lambda v: clamp(v * alpha + beta, 0, 1))


@op("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return elementwise(Scalar.__mul__, x, hard_sigmoid(x, alpha=1 / 6))


@op("Softplus")
def softplus(x: Tensor) -> Tensor:
    return x.map(soft_plus)


@op("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    one_of("approximate", approximate, "none", "tanh")
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is the logistic function of 2u
        scale = 2 * math.sqrt(2 / math.pi)
        return x.map(lambda v: v * logistic(v * (v * v * (0.044715 * scale) + scale)))
    return x.map(lambda v: v * (apply("erf", v * math.sqrt(0.5)) * 0.5 + 0.5))
