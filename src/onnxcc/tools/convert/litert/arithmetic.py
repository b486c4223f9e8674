"""The primitives of `loops` as LiteRT operators, with NumPy's broadcasting and constant folding."""

from collections.abc import Callable
from functools import partial

import numpy as np

from onnxcc.base.dtypes import (
    BOOL,
    FLOAT32,
    FLOATS,
    INT32,
    INT64,
    MINIFLOATS,
    Array,
    DType,
    integer_range,
)
from onnxcc.base.errors import UnsupportedError
from onnxcc.loops.primitives import PRIMITIVES
from onnxcc.tools.convert.litert import peephole
from onnxcc.tools.convert.litert.arrays import broadcast_to, cast, elementwise, reshape, with_rank
from onnxcc.tools.convert.litert.network import Node, compute_type, constant

Operand = Node | float

_ON_NUMBERS = {
    **{name: name.upper() for name in ("add", "sub", "mul")},
    "min": "MINIMUM",
    "max": "MAXIMUM",
    "lt": "LESS",
    "le": "LESS_EQUAL",
    "eq": "EQUAL",
}
_ON_FLOATS = {
    **{name: name.upper() for name in ("div", "pow", "abs", "floor", "ceil", "round", "sqrt")},
    **{name: name.upper() for name in ("exp", "tanh", "sin", "cos", "erf")},
    "decay": "EXP",
}
_ON_BOOLS = {"and": "LOGICAL_AND", "or": "LOGICAL_OR", "min": "LOGICAL_AND", "max": "LOGICAL_OR"}
_COMMUTING = ("add", "mul", "min", "max")
# erf(x) is tanh(x * P(x * x)) to within 6e-8 for |x| up to the limit, past which both are 1.
_ERF_POLYNOMIAL = (
    *(1.12837971, 0.102765481, -1.84382952e-4, -6.25720273e-4),
    *(8.97128723e-5, -5.98574053e-6, 1.5896325e-7),
)
_ERF_LIMIT = 4.0


def converted(x: Node, dtype: DType) -> Node:
    """Cast to an ONNX type, held in its `compute_type`. Narrow integers wrap around."""
    if dtype in MINIFLOATS:
        raise UnsupportedError(f"rounds to {dtype}, which LiteRT cannot")
    wide = cast(x, compute_type(dtype))
    if dtype in FLOATS or dtype == wide.dtype or x.dtype in (BOOL, FLOAT32):
        return wide
    least, most = integer_range(dtype)
    return apply("add", floor_mod(apply("sub", wide, least), most - least + 1), least)


def _nodes(operands: tuple[Operand, ...]) -> list[Node]:
    dtype = next(x.dtype for x in operands if isinstance(x, Node))
    return [x if isinstance(x, Node) else constant(x, dtype) for x in operands]


def _builtin(op: str, *inputs: Node, dtype: DType | None = None) -> Node:
    found = peephole.recognise(op, *inputs) if inputs[-1].dtype == FLOAT32 else None
    return found or elementwise(op, *inputs, dtype=dtype)


def apply(primitive: str, *operands: Operand, exact: bool = False) -> Node:
    """With `exact`, no peephole rule may replace it by an operator that rounds differently."""
    inputs = _nodes(operands)
    dtype = inputs[0].dtype
    result = BOOL if PRIMITIVES[primitive].predicate else dtype
    arrays = [x.array for x in inputs if x.array is not None]
    if len(arrays) == len(inputs):
        with np.errstate(all="ignore"):
            return constant(PRIMITIVES[primitive].numpy(*arrays), result)
    if primitive in _COMMUTING and inputs[0].array is not None:
        inputs.reverse()
    if primitive == "sub" and inputs[1].array is not None:
        negated = apply("neg", inputs[1])
        if qparams := inputs[1].qparams:  # As int8, the integer q becomes -1 - q.
            negated.qparams = qparams._replace(zero=np.asarray(-1 - qparams.zero))
        return apply("add", inputs[0], negated)
    if (primitive, inputs[-1].number) in (("add", 0), ("mul", 1)):
        return reshape(inputs[0], np.broadcast_shapes(*(x.shape for x in inputs)))
    if dtype == BOOL:
        return _logical(primitive, *inputs)
    if op := _ON_NUMBERS.get(primitive) or (dtype == FLOAT32 and _ON_FLOATS.get(primitive)):
        return (elementwise if exact else _builtin)(op, *inputs, dtype=result)
    if formula := (_FLOAT_FORMULAS if dtype == FLOAT32 else _INTEGER_FORMULAS).get(primitive):
        return formula(*inputs)
    raise UnsupportedError(f"needs {primitive} of {dtype}, which LiteRT lacks")


def _logical(primitive: str, a: Node, b: Node) -> Node:
    if primitive in _ON_BOOLS:
        return elementwise(_ON_BOOLS[primitive], a, b)
    if primitive != "xor":
        return cast(apply(primitive, cast(a, INT32), cast(b, INT32)), BOOL)
    if b.number and a.rank >= b.rank:
        return elementwise("LOGICAL_NOT", a)
    return elementwise("NOT_EQUAL", cast(a, INT32), cast(b, INT32), dtype=BOOL)


def where(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    a, b = _nodes((if_true, if_false))
    if (mask := condition.array) is not None:
        shape = np.broadcast_shapes(condition.shape, a.shape, b.shape)
        if a.array is not None and b.array is not None:
            return constant(np.where(mask, a.array, b.array), a.dtype)
        if mask.all() or not mask.any():
            taken = a if mask.all() else b
            return broadcast_to(with_rank(taken, len(shape)), shape)
    return _builtin("SELECT_V2", condition, a, b, dtype=a.dtype)


def _floored(op: str, function: Callable[[Array, Array], Array], x: Node, divisor: Operand) -> Node:
    a, b = _nodes((x, divisor))
    if a.array is not None and b.array is not None:
        return constant(function(a.array, b.array), a.dtype)
    if op == "FLOOR_DIV" and a.dtype == INT64:
        return _long_quotient(apply("sub", a, floor_mod(a, b)), b)
    return elementwise(op, a, b)


floor_div = partial(_floored, "FLOOR_DIV", np.floor_divide)
floor_mod = partial(_floored, "FLOOR_MOD", np.mod)


def clamp(x: Node, low: float, high: float) -> Node:
    return apply("min", apply("max", x, low), high)


def erf(x: Node) -> Node:
    """A polynomial for the ERF nodes that did not fuse into a GELU. LiteRT has no such operator."""
    x = clamp(x, -_ERF_LIMIT, _ERF_LIMIT)
    square, total = apply("mul", x, x), constant(_ERF_POLYNOMIAL[-1], FLOAT32)
    for coefficient in _ERF_POLYNOMIAL[-2::-1]:
        total = apply("add", apply("mul", square, total), coefficient)
    return apply("tanh", apply("mul", x, total))


def _integer_quotient(a: Node, b: Node) -> Node:
    zero = apply("eq", b, 0)  # Division by zero stops LiteRT, and padding may hold zeros.
    b = where(zero, 1, b)
    return where(zero, 0, elementwise("DIV", a, b) if a.dtype == INT32 else _long_quotient(a, b))


def _long_quotient(a: Node, b: Node) -> Node:
    """Divide int64, which LiteRT cannot, by float divisions that each give 22 more bits."""
    rest, quotient = apply("sub", a, _remainder(a, b)), constant(0, INT64)
    for _ in range(3):
        estimate = apply("div", cast(rest, FLOAT32), cast(b, FLOAT32))
        part = cast(apply("round", estimate), INT64)
        rest, quotient = apply("sub", rest, apply("mul", part, b)), apply("add", quotient, part)
    return quotient


def _with_sign_of(x: Node, magnitude: Node) -> Node:
    return where(apply("lt", x, 0), apply("neg", magnitude), magnitude)


def _remainder(a: Node, b: Node) -> Node:
    divisor = apply("abs", b) if b.dtype == FLOAT32 else apply("max", apply("abs", b), 1)
    return _with_sign_of(a, floor_mod(apply("abs", a), divisor))


def _logarithm(x: Node) -> Node:
    """XNNPACK's LOG gives about 88 for infinity and NaN, so it is multiplied by a correction.

    That is exactly 1 for a finite `x`, and unlike a select, every delegate can compute it.
    """
    correction = apply("add", apply("mul", apply("sqrt", x), 1e-30), 1)
    return apply("mul", elementwise("LOG", x), correction)


def _root(x: Node, sign: int, shift: int) -> Node:
    return apply("sqrt", apply("add", apply("mul", apply("mul", x, x), sign), shift))


def _hyperbolic(primitive: str, x: Node) -> Node:
    return apply("mul", apply(primitive, apply("exp", x), apply("exp", apply("neg", x))), 0.5)


def _angle(y: Node, x: Node) -> Node:
    return elementwise("ATAN2", y, broadcast_to(x, y.shape))


def _bitwise_xor(a: Node, b: Node) -> Node:
    if a.dtype != INT32:
        raise UnsupportedError(f"needs xor of {a.dtype}, which LiteRT lacks")
    return elementwise("BITWISE_XOR", a, b)


_INTEGER_FORMULAS: dict[str, Callable[..., Node]] = {
    "neg": lambda x: apply("mul", x, -1),
    "abs": lambda x: apply("max", x, apply("neg", x)),
    "div": _integer_quotient,
    "fmod": _remainder,
    "xor": _bitwise_xor,
}
_FLOAT_FORMULAS: dict[str, Callable[..., Node]] = {
    "neg": _INTEGER_FORMULAS["neg"],
    "fmod": _remainder,
    "log": _logarithm,
    "gate": lambda a, b: apply("mul", a, elementwise("LOGISTIC", b)),
    "expm1": lambda x: apply("sub", apply("exp", x), 1),
    "log1p": lambda x: apply("log", apply("add", x, 1)),
    "tan": lambda x: apply("div", apply("sin", x), apply("cos", x)),
    "sinh": lambda x: _hyperbolic("sub", x),
    "cosh": lambda x: _hyperbolic("add", x),
    "atan": lambda x: _angle(x, constant(np.ones([1] * x.rank), FLOAT32)),
    "asin": lambda x: _angle(x, _root(x, -1, 1)),
    "acos": lambda x: _angle(_root(x, -1, 1), x),
    "asinh": lambda x: _with_sign_of(
        x, apply("log", apply("add", apply("abs", x), _root(x, 1, 1)))
    ),
    "acosh": lambda x: apply("log", apply("add", x, _root(x, 1, -1))),
    "atanh": lambda x: apply(
        "mul", apply("sub", apply("log1p", x), apply("log1p", apply("neg", x))), 0.5
    ),
}
