"""Elementwise arithmetic, comparison, logic and conversion."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

from onnxcc.base.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    MINIFLOATS,
    UNSIGNED,
    DType,
    computed_as,
    float_info,
)
from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops.arguments import dtype_of, one_of
from onnxcc.frontend.ops.registry import op
from onnxcc.loops import (
    Scalar,
    Tensor,
    apply,
    bitcast,
    broadcast_index,
    cast,
    const,
    elementwise,
    require_broadcastable,
    where,
)

_UNARY: dict[str, Callable[[Scalar], Scalar]] = {
    **{
        name: partial(apply, name.lower())
        for name in (
            *("Abs", "Neg", "Floor", "Ceil", "Round", "Sqrt", "Exp", "Expm1", "Log", "Log1p"),
            *("Sin", "Cos", "Tan", "Sinh", "Cosh"),
            *("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"),
        )
    },
    "Erf": lambda x: apply("erf", x if x.dtype in FLOATS else x.cast(FLOAT64)),
    "Reciprocal": lambda x: 1 / x,
    "Sign": lambda x: where(x > 0, 1, x if x.dtype in UNSIGNED else where(x < 0, -1, x)),
    "Not": operator.invert,
    "BitwiseNot": operator.invert,
}
_BINARY = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "And", "Or", "Xor")},
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor")},
}
_COMPARISONS: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "Equal": Scalar.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}


def _unary(function: Callable[[Scalar], Scalar]) -> Callable[[Tensor], Tensor]:
    return lambda x: x.map(function)


def _binary(primitive: str) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: elementwise(partial(apply, primitive), a, b)


def _comparison(function: Callable[..., Scalar]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: elementwise(function, a, b, dtype=BOOL)


def _variadic(primitive: str) -> Callable[..., Tensor]:
    return lambda first, *others: reduce(_binary(primitive), others, first)


for _name, _function in _UNARY.items():
    op(_name)(_unary(_function))
for _name, _primitive in _BINARY.items():
    op(_name)(_binary(_primitive))
for _name, _test in _COMPARISONS.items():
    op(_name)(_comparison(_test))
op("Min")(_variadic("min"))
op("Max")(_variadic("max"))
sum_ = op("Sum")(_variadic("add"))


def to_compute_type(x: Tensor) -> Tensor:
    """Cast to the type in which arithmetic is done, such as float32 for float16."""
    return x.cast(computed_as(x.dtype))


def add_terms(first: Tensor, *others: Tensor | None) -> Tensor:
    """`first` plus each term that is not None. The terms must broadcast to its shape."""

    def plus(x: Tensor, term: Tensor) -> Tensor:
        require_broadcastable(term.shape, x.shape)
        return Tensor(
            x.shape, x.dtype, lambda i: x[i] + term[broadcast_index(i, term.shape)].cast(x.dtype)
        )

    return reduce(plus, filter(None, others), first)


@op("Mean")
def mean(first: Tensor, *others: Tensor) -> Tensor:
    total = sum_(*map(to_compute_type, (first, *others)))
    return total.map(lambda v: v / (1 + len(others))).cast(first.dtype)


def power(base: Scalar, exponent: Scalar) -> Scalar:
    if exponent.op == "const":
        if exponent.detail in (1, 2, 3, 4):
            return reduce(operator.mul, [base] * int(exponent.detail))
        if exponent.detail == 0.5 and base.dtype in FLOATS:
            return where(base.eq(-math.inf), math.inf, abs(apply("sqrt", base)))
    if base.dtype not in FLOATS and exponent.dtype in FLOATS:
        return apply("pow", base.cast(FLOAT64), exponent.cast(FLOAT64))
    working = FLOAT64 if exponent.dtype == FLOAT64 else computed_as(base.dtype)
    return apply("pow", base.cast(working), exponent.cast(working))


@op("Pow")
def pow_(x: Tensor, y: Tensor) -> Tensor:
    return elementwise(power, x, y)


@op("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    def remainder(x: Scalar, y: Scalar) -> Scalar:
        if not fmod and {x.op, y.op} == {"index", "const"} and y.op == "const" and y.detail > 0:
            return cast(x.index() % y.index(), x.dtype)
        rest = apply("fmod", x, y)
        if fmod or x.dtype in UNSIGNED:
            return rest
        # The result has the divisor's sign, even when it is zero.
        zero = where(y < 0, const(-0.0, x.dtype), const(0, x.dtype))
        return where(rest.eq(0), zero, where((rest < 0) ^ (y < 0), rest + y, rest))

    return elementwise(remainder, a, b)


@op("BitShift")
def bit_shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    one_of("direction", direction, "LEFT", "RIGHT")
    return _binary("shl" if direction == "LEFT" else "shr")(x, y)


@op("Where")
def where_(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return elementwise(lambda c, a, b: where(c.cast(BOOL), a, b), condition, x, y, dtype=x.dtype)


@op("Clip")
def clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    limits = [(name, bound.item()) for name, bound in (("max", min), ("min", max)) if bound]
    return x.map(
        lambda v: reduce(lambda v, pair: apply(pair[0], v, pair[1].cast(v.dtype)), limits, v)
    )


@op("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return x.map(lambda v: ~v.eq(v), BOOL)


@op("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return x.map(
        lambda v: (
            (v.eq(-math.inf) & bool(detect_negative)) | (v.eq(math.inf) & bool(detect_positive))
        ),
        BOOL,
    )


def narrowed(x: Tensor, dtype: DType, saturate: int) -> Tensor:
    """A cast. With `saturate`, what is too large for an 8-bit float becomes its largest number."""
    if dtype not in MINIFLOATS or not saturate:
        return x.cast(dtype)
    most = float(float_info(dtype).max)
    return x.map(lambda v: apply("min", apply("max", v.cast(FLOAT32), -most), most), dtype)


@op("Cast")
def cast_(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return narrowed(x, dtype_of(to), saturate)  # `round_mode` concerns float8e8m0 alone


@op("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return narrowed(x, like.dtype, saturate)


@op("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise ModelError(f"cannot read {x.dtype} as {dtype}, which has another width")
    return x.map(lambda v: bitcast(v, dtype), dtype)
