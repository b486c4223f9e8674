"""Interned scalar expressions: the value of one element of a tensor.

Besides the primitives, a node is one of:

    const    `detail` is the value
    index    the value of `dims[0]`
    load     the element `dims` of the tensor `detail`
    read     the element `dims[0]` behind the C pointer `detail`; appears after lowering
    local    the present value of the routine's variable `detail`
    cast, bitcast
    select   `args[1]` if `args[0]` else `args[2]`; both are evaluated
    guard    `args[0]` if `dims[0]` else `args[1]`; only that one is evaluated
    reduce   `args[0]` folded over a `Fold`'s variables, each below its entry in `dims`
"""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from onnxcc import symbolic
from onnxcc.base.dtypes import (
    BOOL,
    FLOAT32,
    FLOATS,
    INT32,
    INT64,
    INTEGERS,
    DType,
    computed_as,
    integer_range,
)
from onnxcc.base.errors import ModelError, UnsupportedError
from onnxcc.loops.primitives import PRIMITIVES
from onnxcc.symbolic import Atom, Dim, Expr, Symbol
from onnxcc.symbolic.expr import NO_LEAVES, Interned

type Operand = Scalar | Dim | float

# By `symbolic.weight`. A size with a longer formula is computed, and gets a symbol of its own.
LONGEST_FORMULA = 160


class Scalar:
    """A node of an expression DAG. Equal nodes are one object, so `==` is identity.

    Python's arithmetic and ordering operators build new nodes. Use `eq` to compare values.
    """

    __slots__ = (
        "__weakref__", "_key", "args", "children", "detail", "dims", "dtype", "leaves", "op",
        "weight",
    )  # fmt: skip
    __array_ufunc__ = None
    _interned: ClassVar[Interned[Scalar]] = Interned()
    _key: frozenset[Hashable]
    op: str
    dtype: DType
    args: tuple[Scalar, ...]
    dims: tuple[Dim, ...]
    detail: Any
    children: tuple[Scalar, ...]  # `args`, then the elements that index expressions read
    leaves: frozenset[Atom]  # the free symbols
    weight: int  # the number of nodes, counting a shared one each time

    def __new__(
        cls,
        op: str,
        dtype: DType,
        args: tuple[Scalar, ...] = (),
        dims: tuple[Dim, ...] = (),
        detail: Hashable = None,
    ) -> Scalar:
        key = frozenset([(op, dtype, args, dims, repr(detail) if op == "const" else detail)])
        if (node := cls._interned.find(key)) is not None:
            return node
        node = object.__new__(cls)
        node.op, node.dtype, node.args, node.dims, node.detail = op, dtype, args, dims, detail
        leaves, children, weight = NO_LEAVES, args, 1
        if dims:
            leaves = leaves.union(*map(symbolic.leaves, dims))
            if Opaque in map(type, leaves):
                opaque = sorted(
                    (a for a in leaves if isinstance(a, Opaque)), key=lambda a: a.serial
                )
                children = (*args, *(atom.value for atom in opaque))
        for arg in args:
            leaves = leaves | arg.leaves if leaves else arg.leaves
            weight += arg.weight
        if isinstance(detail, Fold):
            leaves = frozenset(a for a in leaves if a.leaves.isdisjoint(detail.variables))
        node._key, node.children, node.leaves, node.weight = key, children, leaves, weight
        return cls._interned.add(key, node)

    def __repr__(self) -> str:
        parts = [] if self.detail is None else [self.detail]
        return f"{self.op}({', '.join(map(str, [*parts, *self.dims, *self.args]))})"

    def __bool__(self) -> bool:
        raise TypeError("an element has no truth value while compiling; use where()")

    def __add__(self, other: Operand) -> Scalar:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Scalar:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Scalar:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Scalar:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Scalar:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Scalar:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Scalar:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Scalar:
        return apply("div", other, self)

    def __neg__(self) -> Scalar:
        return apply("neg", self)

    def __abs__(self) -> Scalar:
        return apply("abs", self)

    def __lt__(self, other: Operand) -> Scalar:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Scalar:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Scalar:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Scalar:
        return apply("le", other, self)

    def __and__(self, other: Operand) -> Scalar:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Scalar:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Scalar:
        return apply("xor", self, other)

    def __invert__(self) -> Scalar:
        least, most = integer_range(self.dtype)
        return self ^ (-1 if least else most)

    def eq(self, other: Operand) -> Scalar:
        return apply("eq", self, other)

    def cast(self, dtype: DType) -> Scalar:
        return cast(self, dtype)

    def index(self, low: float = -math.inf, high: float = math.inf) -> Dim:
        """This integer or bool as an index or condition. The bounds are assumed, not checked."""
        if (dim := as_dim(self)) is not None:
            return dim
        least, most = integer_range(self.dtype)
        return Opaque.of(self, max(low, least), min(high, most)).expr


class Opaque(Atom):
    """A data-dependent integer inside an index expression, such as an index of Gather."""

    __slots__ = ("_key", "value")
    _interned: ClassVar[Interned[Opaque]] = Interned()
    _key: frozenset[Hashable]
    value: Scalar

    @classmethod
    def of(cls, value: Scalar, low: float, high: float) -> Opaque:
        key = frozenset([(value, low, high)])
        if (atom := cls._interned.find(key)) is None:
            atom = cls(low, high, 0)
            atom._key, atom.value, atom.weight = key, value, value.weight
            atom.leaves |= value.leaves
            atom = cls._interned.add(key, atom)
        return atom


class Fold(NamedTuple):
    """The `detail` of a reduction: its primitive (add, mul, min or max) and loop variables."""

    op: str
    variables: tuple[Symbol, ...]

    def __repr__(self) -> str:
        return f"{self.op} over {' '.join(variable.name for variable in self.variables)}"


class Counter(Symbol):
    """A loop variable that runs over `range(extent)`."""

    __slots__ = ()

    def __init__(self, extent: Dim, name: str = "i") -> None:
        super().__init__(name, 0, extent - 1)


def convert(array: Any, dtype: DType) -> Any:
    """Cast a NumPy array as `cast` would. The result has the type `computed_as(dtype)`."""
    with np.errstate(all="ignore"):
        array = np.asarray(array)
        if array.dtype in FLOATS and dtype in INTEGERS and dtype.itemsize < 4:
            array = array.astype(INT32)
        return array.astype(dtype, copy=False).astype(computed_as(dtype), copy=False)


def const(value: Any, dtype: DType) -> Scalar:
    if type(value) is int and dtype == INT64 and abs(value) < 2**63:  # the usual case, made quick
        return Scalar("const", dtype, detail=value)
    return Scalar("const", dtype, detail=convert(value, dtype).item())


def from_dim(dim: Dim, dtype: DType = INT64) -> Scalar:
    """Convert a size, index or condition to a `Scalar`."""
    if not isinstance(dim, Expr):
        return const(dim, dtype)
    if isinstance(dim.atom, Opaque):
        return cast(dim.atom.value, dtype)
    if dtype == INT64 or (dtype in (INT32, BOOL) and _fits(dim, dtype)):
        return Scalar("index", dtype, dims=(dim,))
    return cast(from_dim(dim), dtype)


def as_dim(scalar: Scalar) -> Dim | None:
    """The `Dim` that an integer `Scalar` equals, or None if it is not an index or a constant."""
    if scalar.op == "index":
        return scalar.dims[0]
    return int(scalar.detail) if scalar.op == "const" and scalar.dtype not in FLOATS else None


def _fits(dim: Dim, dtype: DType) -> bool:
    """Whether the value cannot overflow the type. The limits on sizes ensure that theirs cannot."""
    (low, high), (least, most) = symbolic.bounds(dim), integer_range(dtype)
    if least <= low and high <= most:
        return True
    return (
        dtype != BOOL
        and isinstance(dim, Expr)
        and all(abs(factor) < 2**24 for factor in dim.terms.values())
        and not any(isinstance(leaf, Counter | Opaque) for leaf in symbolic.leaves(dim))
    )


def lift(value: Operand, dtype: DType) -> Scalar:
    """Convert a number or a `Dim` to a `Scalar` of the given type. A `Scalar` is left as it is."""
    if isinstance(value, Scalar):
        return value
    if isinstance(value, Expr):
        return from_dim(value, dtype)
    if dtype in FLOATS:  # a formula's constants keep the precision that it is computed in
        return Scalar("const", dtype, detail=convert(value, computed_as(dtype)).item())
    if not float(value).is_integer():
        raise UnsupportedError(f"is defined for floating-point types here, and gets {dtype}")
    return const(int(value), dtype)


def _unify(values: Sequence[Operand]) -> tuple[Scalar, ...]:
    """The operands as elements of one type."""
    types = [value.dtype for value in values if isinstance(value, Scalar)]
    if not types:
        types = [FLOAT32 if any(isinstance(value, float) for value in values) else INT64]
    for other in types:
        if other != types[0]:
            raise ModelError(f"needs operands of one type and gets {types[0]} and {other}")
    return tuple([lift(value, types[0]) for value in values])


_ON_DIMS: dict[str, Callable[..., Dim | None]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "lt": operator.lt,
    "le": operator.le,
    "eq": symbolic.equal,
    "min": symbolic.minimum,
    "max": symbolic.maximum,
    "abs": lambda a: symbolic.maximum(a, -a),
    "div": lambda a, b: symbolic.truncating_div(a, b) if symbolic.proved(b > 0) else None,
    "fmod": lambda a, b: a % b if symbolic.proved(b > 0) and symbolic.proved(a >= 0) else None,
}
_ON_CONDITIONS: dict[str, Callable[..., Dim | None]] = {
    "and": symbolic.all_of,
    "or": symbolic.any_of,
    "xor": lambda a, b: 1 - symbolic.equal(a, b),
}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}


def is_const(scalar: Scalar, value: float) -> bool:
    return scalar.op == "const" and bool(scalar.detail == value)


def apply(op: str, *operands: Operand) -> Scalar:
    """Apply a primitive such as "add" or "exp", with constant folding and simplification."""
    primitive, args = PRIMITIVES[op], _unify(operands)
    dtype = args[0].dtype
    if (primitive.real if dtype in FLOATS else primitive.integer) is None:
        raise UnsupportedError(f"cannot apply {op} to {dtype}")
    result = BOOL if primitive.predicate else dtype
    if all(arg.op == "const" for arg in args):
        with np.errstate(all="ignore"):
            value = primitive.numpy(*(np.asarray(arg.detail, computed_as(dtype)) for arg in args))
        return Scalar("const", result, detail=convert(value, computed_as(result)).item())
    if op in _NEUTRAL and is_const(args[1], _NEUTRAL[op]):
        return args[0]
    if op in ("add", "mul") and is_const(args[0], _NEUTRAL[op]):
        return args[1]
    if op == "mul":
        for gate, factor in (args, args[::-1]):
            if gate.op == "gate" and is_const(gate.args[0], 1):
                return Scalar("gate", dtype, (factor, gate.args[1]))
    rule = (_ON_CONDITIONS if dtype == BOOL else _ON_DIMS).get(op)
    if rule and dtype not in FLOATS and None not in (dims := [as_dim(arg) for arg in args]):
        dim = rule(*dims)
        if dim is not None and _fits(dim, result) and symbolic.weight(dim) <= LONGEST_FORMULA:
            return from_dim(dim, result)
    return Scalar(op, result, args)


def cast(value: Operand, dtype: DType) -> Scalar:
    if not isinstance(value, Scalar):
        return lift(value, dtype)
    if value.dtype == dtype:
        return value
    if value.op == "const":
        return const(np.asarray(value.detail, computed_as(value.dtype)), dtype)
    if value.op == "index" and dtype == BOOL:
        return from_dim(1 - symbolic.equal(value.dims[0], 0), BOOL)
    if value.op == "index" and dtype in (INT32, INT64) and _fits(value.dims[0], dtype):
        return Scalar("index", dtype, dims=value.dims)
    return Scalar("cast", dtype, (value,))


def bitcast(value: Scalar, dtype: DType) -> Scalar:
    """The same bits as another type of the same width."""
    return value if value.dtype == dtype else Scalar("bitcast", dtype, (value,))


def where(condition: Scalar | Dim, if_true: Operand, if_false: Operand) -> Scalar:
    """`if_true` if the condition holds, and else `if_false`.

    With a `Dim` condition only the chosen arm is evaluated, so the other may index out of range.
    With a `Scalar` condition both are evaluated; pass `condition.index()` to avoid that.
    """
    arms = _unify((if_true, if_false))
    dim = as_dim(condition) if isinstance(condition, Scalar) else condition
    if isinstance(dim, int) or arms[0] is arms[1]:
        return arms[1] if dim == 0 else arms[0]
    first, second = map(as_dim, arms)
    if dim is not None and first is not None and second is not None:
        chosen = symbolic.select(dim, first, second)
        plain = not any(isinstance(leaf, Opaque) for leaf in arms[0].leaves | arms[1].leaves)
        if plain and max(map(abs, symbolic.bounds(chosen))) < 2**62:
            return from_dim(chosen, arms[0].dtype)
    if isinstance(condition, Scalar):
        return Scalar("select", arms[0].dtype, (condition, *arms))
    return Scalar("guard", arms[0].dtype, arms, (condition,))


def switch(position: Dim, starts: Sequence[Dim], case: Callable[[int], Scalar]) -> Scalar:
    """`case(k)` for the last `k` with `starts[k] <= position`, by a balanced tree of guards."""

    def among(low: int, high: int) -> Scalar:
        if high - low == 1:
            return case(low)
        middle = (low + high) // 2
        return where(position < starts[middle], among(low, middle), among(middle, high))

    return among(0, len(starts))


def identity_of(op: str, dtype: DType) -> Scalar:
    """The identity element of a reduction, which is its result on an empty axis."""
    least, most = (-math.inf, math.inf) if dtype in FLOATS else integer_range(dtype)
    return const({"add": 0, "mul": 1, "min": most, "max": least}[op], dtype)


def fold(op: str, extents: Sequence[Dim], element: Callable[[tuple[Dim, ...]], Scalar]) -> Scalar:
    """Reduce `element(k)` by add, mul, min or max over every `k` below `extents`.

    The extents may depend on the enclosing index, but not on each other.
    """
    counters = [None if extent == 1 else Counter(extent, "k") for extent in extents]
    body = element(tuple(counter.expr if counter else 0 for counter in counters))
    if 0 in extents:
        return identity_of(op, body.dtype)
    if not (variables := tuple(filter(None, counters))):
        return body
    sizes = tuple(extent for extent in extents if extent != 1)
    return Scalar("reduce", body.dtype, (body,), sizes, Fold(op, variables))
