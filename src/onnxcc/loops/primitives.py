"""The scalar operations that every operator is built from, each with its meaning in NumPy and C.

In a template, {0} and {1} are operands, {f} is libm's suffix, {T} the C type, {U} an unsigned type
in which arithmetic wraps, and {bits} the width. `$name` calls one of the compiler's helpers.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Primitive:
    numpy: Callable[..., Any]
    real: str | None = None
    integer: str | None = None
    vector: str | None = None  # on float32 lanes
    vector_integer: str | None = None  # on int32 lanes, and on masks of all ones or all zeros
    unsigned: str | None = None  # where it differs from `integer`
    cost: int = 1
    predicate: bool = False


def _divide(a: Any, b: Any) -> Any:
    if a.dtype.kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b


def _power(a: Any, b: Any) -> Any:
    if a.dtype.kind == "f":
        return np.power(a, b)
    return np.where(b < 0, np.where(np.abs(a) == 1, a ** (b & 1), 0), a ** np.maximum(b, 0))


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


def _arithmetic(numpy: Callable[..., Any], sign: str) -> Primitive:
    plain = f"{{0}} {sign} {{1}}"
    wrapping = f"({{T}})(({{U}}){{0}} {sign} ({{U}}){{1}})"
    return Primitive(numpy, plain, wrapping, plain, f"(vi)((vu){{0}} {sign} (vu){{1}})")


def _comparison(numpy: Callable[..., Any], sign: str) -> Primitive:
    text = f"{{0}} {sign} {{1}}"
    return Primitive(numpy, text, text, text, text, predicate=True)


def _bitwise(numpy: Callable[..., Any], sign: str) -> Primitive:
    text = f"{{0}} {sign} {{1}}"
    return Primitive(numpy, integer=text, vector_integer=text)


def _extreme(numpy: Callable[..., Any], name: str, sign: str) -> Primitive:
    real = f"(({{0}} {sign} {{1}}) || ({{0}} != {{0}})) ? {{0}} : {{1}}"
    integer = f"({{0}} {sign} {{1}}) ? {{0}} : {{1}}"
    lanes = f"$vpick({{0}} {sign} {{1}}, {{0}}, {{1}})"
    return Primitive(numpy, real, integer, f"$v{name}({{0}}, {{1}})", lanes)


def _libm(
    name: str, numpy: Callable[..., Any], vector: str | None = None, cost: int = 40
) -> Primitive:
    return Primitive(numpy, f"{name}{{f}}({{0}})", vector=vector and f"${vector}({{0}})", cost=cost)


LOG_BITS = 20  # of the fraction that `ilog2` gives
_IN_WIDTH = "({U}){1} < {bits}"

PRIMITIVES: dict[str, Primitive] = {
    "add": _arithmetic(np.add, "+"),
    "sub": _arithmetic(np.subtract, "-"),
    "mul": _arithmetic(np.multiply, "*"),
    # Integer division truncates. By zero it gives zero, as does the remainder.
    "div": Primitive(
        _divide,
        "{0} / {1}",
        "({T})$divide({0}, {1})",
        "{0} / {1}",
        unsigned="{1} ? {0} / {1} : 0",
        cost=3,
    ),
    "fmod": Primitive(
        np.fmod,
        "fmod{f}({0}, {1})",
        "{1} == 0 || {1} == -1 ? 0 : {0} % {1}",
        unsigned="{1} ? {0} % {1} : 0",
        cost=20,
    ),
    "pow": Primitive(
        _power, "pow{f}({0}, {1})", "({T})$power({0}, {1})", "$vpow({0}, {1})", cost=40
    ),
    # For fixed point: by a divisor that is positive, and of numbers in the functions' domains.
    "quotient": Primitive(_divide, integer="{0} / {1}", cost=3),
    "isqrt": Primitive(
        np.vectorize(math.isqrt), integer="({T})$integer_root((uint64_t){0})", cost=40
    ),
    "saturate_int8": Primitive(lambda a: np.clip(a, -128, 127), integer="$saturate_int8({0})"),
    "saturate_uint8": Primitive(lambda a: np.clip(a, 0, 255), integer="$saturate_uint8({0})"),
    "ilog2": Primitive(
        lambda a: np.floor(np.log2(a) * 2**LOG_BITS),
        integer=f"({{T}})$integer_log2((uint64_t){{0}}, {LOG_BITS})",
        cost=40,
    ),
    "neg": Primitive(np.negative, "-{0}", "({T})-({U}){0}", "-{0}"),
    "abs": Primitive(
        np.abs, "fabs{f}({0})", "{0} < 0 ? ({T})-({U}){0} : {0}", "$vabs({0})", unsigned="{0}"
    ),
    # The value itself, which the C compiler must round and not fuse into a later addition.
    "rounded": Primitive(np.positive, "$rounded_{T}({0})", vector="$vrounded({0})", cost=0),
    "min": _extreme(np.minimum, "min", "<"),
    "max": _extreme(np.maximum, "max", ">"),
    "lt": _comparison(np.less, "<"),
    "le": _comparison(np.less_equal, "<="),
    "eq": _comparison(np.equal, "=="),
    "and": _bitwise(np.bitwise_and, "&"),
    "or": _bitwise(np.bitwise_or, "|"),
    "xor": _bitwise(np.bitwise_xor, "^"),
    "shl": Primitive(np.left_shift, integer=f"{_IN_WIDTH} ? ({{T}})(({{U}}){{0}} << {{1}}) : 0"),
    "shr": Primitive(
        np.right_shift,
        integer=f"{{0}} >> ({_IN_WIDTH} ? {{1}} : {{bits}} - 1)",
        unsigned=f"{_IN_WIDTH} ? {{0}} >> {{1}} : 0",
    ),
    "floor": _libm("floor", np.floor, "vfloor", 2),
    "ceil": _libm("ceil", np.ceil, "vceil", 2),
    "round": _libm("rint", np.rint, "vround", 2),
    "sqrt": _libm("sqrt", np.sqrt, "vsqrt", 5),
    "exp": _libm("exp", np.exp, "vexp", 14),
    # exp of a number that is not positive, where results too small to be normal may be zero
    "decay": _libm("exp", np.exp, "vdecay", 10),
    "log": _libm("log", np.log, "vlog", 20),
    "tanh": _libm("tanh", np.tanh, "vtanh", 16),
    "erf": _libm("erf", _erf, "verf", 16),
    # a / (1 + exp(-b)): the logistic function times a factor, for the price of one division
    "gate": Primitive(
        lambda a, b: a / (1 + np.exp(-b)),
        "{0} / (1 + exp{f}(-{1}))",
        vector="$vgate({0}, {1})",
        cost=14,
    ),
    # Only the back end makes it: a division by a constant, with a result of moderate size.
    "unscale": Primitive(np.divide, "{0} / {1}", vector="$vunscale({0}, {1})", cost=3),
    # Only the back end makes it, from an erf and the arithmetic around it.
    "gelu": Primitive(
        lambda x: x * (_erf(x * 0.5**0.5) + 1) / 2,
        "{0} * erfc{f}({0} * -0.70710678f) / 2",
        vector="$vgelu({0})",
        cost=14,
    ),
    **{name: _libm(name, getattr(np, name)) for name in ("log1p", "tan", "sinh", "cosh")},
    **{name: _libm(name, getattr(np, name), f"v{name}", 18) for name in ("expm1", "sin", "cos")},
    **{
        f"a{name}": _libm(f"a{name}", getattr(np, f"arc{name}"))
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
}
