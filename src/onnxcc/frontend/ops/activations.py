"""Activation functions."""

import math
from collections.abc import Callable, Iterator

from onnxcc.frontend.ops.arguments import one_of
from onnxcc.frontend.ops.registry import op
from onnxcc.loops import Operand, Scalar, Tensor, apply, elementwise, require_broadcastable, where

Activation = Callable[[Scalar], Scalar]


def logistic(x: Scalar) -> Scalar:
    return apply("gate", 1, x)


def clamp(x: Scalar, low: Operand, high: Operand) -> Scalar:
    return apply("min", apply("max", x, low), high)


def soft_plus(x: Scalar) -> Scalar:
    small = apply("decay", -abs(x))
    # log(1 + s), with the rounding error of the sum put back so that tiny results stay accurate
    total = 1 + small
    return apply("max", x, 0) + apply("log", total) + (small - (total - 1)) / total


def _exponential(x: Scalar, alpha: float) -> Scalar:
    return where(x < 0, apply("expm1", x) * alpha, x)


# Each function of an element, with the defaults of its attributes alpha and beta, if it has them.
_FUNCTIONS: dict[str, tuple[Callable[..., Scalar], tuple[float, ...]]] = {
    "Affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "Celu": (lambda x, alpha: where(x < 0, apply("expm1", x / alpha) * alpha, x), (1.0,)),
    "Elu": (_exponential, (1.0,)),
    "HardSigmoid": (lambda x, alpha, beta: clamp(x * alpha + beta, 0, 1), (0.2, 0.5)),
    "HardSwish": (lambda x: x * clamp(x * (1 / 6) + 0.5, 0, 1), ()),
    "LeakyRelu": (lambda x, alpha: where(x < 0, x * alpha, x), (0.01,)),
    "Mish": (lambda x: x * apply("tanh", soft_plus(x)), ()),
    "ParametricSoftplus": (lambda x, alpha, beta: soft_plus(x * beta) * alpha, (1.0, 1.0)),
    "Relu": (lambda x: apply("max", x, 0), ()),
    "ScaledTanh": (lambda x, alpha, beta: apply("tanh", x * beta) * alpha, (1.0, 1.0)),
    "Sigmoid": (logistic, ()),
    "Softplus": (soft_plus, ()),
    "Softsign": (lambda x: x / (1 + abs(x)), ()),
    "Swish": (lambda x, alpha: x * logistic(x * alpha), (1.0,)),
    "Tanh": (lambda x: apply("tanh", x), ()),
    "ThresholdedRelu": (lambda x, alpha: where(x > alpha, x, 0), (1.0,)),
}


def named_activation(name: str, alphas: Iterator[float], betas: Iterator[float]) -> Activation:
    """The activation with this name. It consumes the next alpha and beta only if it has them."""
    name = next((known for known in _FUNCTIONS if known.lower() == name.lower()), name)
    one_of("activation", name, *_FUNCTIONS)
    function, defaults = _FUNCTIONS[name]
    parameters = [next(given, default) for given, default in zip((alphas, betas), defaults)]
    return lambda x: function(x, *parameters)


def activation_definition(name: str) -> Callable[..., Tensor]:
    def activation(x: Tensor, *, alpha: float | None = None, beta: float | None = None) -> Tensor:
        given = (iter([] if value is None else [value]) for value in (alpha, beta))
        return x.map(named_activation(name, *given))

    return activation


for _name in _FUNCTIONS:
    op(_name)(activation_definition(_name))


@op("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    require_broadcastable(slope.shape, x.shape)
    return elementwise(lambda v, s: where(v < 0, v * s, v), x, slope)


@op("Selu")
def selu(x: Tensor, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Tensor:
    return x.map(lambda v: _exponential(v, alpha) * gamma)


@op("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    one_of("approximate", approximate, "none", "tanh")
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is the logistic function of 2u
        scale = 2 * math.sqrt(2 / math.pi)
        return x.map(lambda v: v * logistic(v * (v * v * (0.044715 * scale) + scale)))
    return x.map(lambda v: v * (apply("erf", v * math.sqrt(0.5)) * 0.5 + 0.5))
