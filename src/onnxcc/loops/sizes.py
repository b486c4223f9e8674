"""Converts tensor elements to sizes: to an exact formula if possible, and else to a new symbol."""

import math
from fractions import Fraction

from onnxcc import symbolic
from onnxcc.base import limits
from onnxcc.base.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT32, INT64
from onnxcc.loops.rewrite import Rewriter, cost, loads, nodes
from onnxcc.loops.scalar import (
    LONGEST_FORMULA,
    Opaque,
    Scalar,
    apply,
    as_dim,
    const,
    from_dim,
    where,
)
from onnxcc.loops.scope import Define, Size, assume, current_scope, is_plan_time, require
from onnxcc.symbolic import Atom, Dim

_DEPTH = 24  # how many tensors back an element is traced
_WORK = 256  # and the most operations that it may take
_EXACT = {FLOAT32: 2**24, FLOAT64: 2**53}  # integers up to here are exact


def resolve(value: Scalar) -> Scalar:
    """Inline the definitions of loads at constant indices, as long as the result stays small."""
    done: dict[Scalar, Scalar] = {}

    def trace(node: Scalar, depth: int) -> Scalar:
        def load(old: Scalar, index: tuple[Dim, ...]) -> Scalar:
            tensor = old.detail
            element: Scalar = tensor[index]
            fixed = all(isinstance(i, int) for i in index)
            if element.op != "load" or tensor.body is None or not fixed or depth == _DEPTH:
                return element
            if element not in done:
                done[element] = element
                if cost(tensor.body) <= _WORK and len(done) <= _WORK:
                    traced = trace(tensor.at(index, unroll=_WORK), depth + 1)
                    if traced.weight <= _WORK and _from_inputs(traced):
                        done[element] = traced
            return done[element]

        return Rewriter({}, load)(node)

    return value if value.op in ("const", "index") else trace(value, 0)


def _from_inputs(value: Scalar) -> bool:
    """Whether a value reads only placeholders, such as inputs, and only at constant indices."""
    return all(node.op != "reduce" for node in nodes(value)) and all(
        load.detail.body is None and all(isinstance(i, int) for i in load.dims)
        for load in loads(value)
    )


def to_size(value: Scalar, name: str = "size", bound: Dim | None = None) -> Dim:
    """Convert an element to a size, or a bool element to a condition.

    `bound` asserts that the value lies between zero and it. Without one, a data-dependent value is
    clamped to plus or minus `MAX_SIZE`. `name` is for the symbol, if a new one is needed.
    """
    value = resolve(value)
    scope = current_scope()
    exactness: list[Dim] = []
    formula = _integer(value.cast(INT64) if value.dtype in FLOATS else value, exactness)
    what = "a size is small enough to be exact as a float"
    if formula is not None and all(assume(small, what) for small in exactness):
        return scope.canonical(formula)
    if value.dtype in FLOATS:  # one that no integer holds would lose its sign in the cast
        far = 2.0 * limits.MAX_SIZE
        value = apply("min", apply("max", value, -far), far).cast(INT64)
    return _defined(value, name, bound, _guess(value, bound))


def shortened(size: Dim) -> Dim:
    """The size itself, or a new symbol for it if its formula is too long."""
    if symbolic.weight(size) <= LONGEST_FORMULA:
        return size
    require(size <= limits.MAX_SIZE, "would get the size {}, which is past the limit", size)
    return _defined(from_dim(size), "size", limits.MAX_SIZE, symbolic.nominal(size))


def _defined(value: Scalar, name: str, bound: Dim | None, nominal: int) -> Dim:
    """A new symbol that is defined as `value`, or the symbol that already is."""
    scope = current_scope()
    if (known := scope.block.recall(value)) is not None:
        return scope.canonical(known)
    plan_time = (
        _from_inputs(value)
        and all(load.detail.is_input for load in loads(value))
        and all(is_plan_time(leaf.expr) for leaf in value.leaves)
    )
    if value.dtype == BOOL:
        bound = 1
    low, limit = (-limits.MAX_SIZE, limits.MAX_SIZE) if bound is None else (0, bound)
    meaning = f"{'computed' if plan_time else 'found at run time'} by {scope.origin}"
    size = scope.size(name, meaning, plan_time=plan_time, low=low, limit=limit, nominal=nominal)
    size.clamped = bound is None and not value.leaves
    definition = Define(size, apply("min", apply("max", value.cast(INT64), low), limits.MAX_SIZE))
    (scope.plan if plan_time else scope.block.items).append(definition)
    (scope.root if plan_time else scope.block).known[value] = size.expr
    return size.expr


def _guess(value: Scalar, bound: Dim | None) -> int:
    """A typical value for cost models, taking every loaded element to be 1."""
    if bound is not None:
        return min(symbolic.nominal(bound), 256)
    sizes: dict[Atom, Dim] = {leaf: leaf.nominal for leaf in value.leaves if isinstance(leaf, Size)}
    guess = Rewriter(sizes, lambda load, _: const(1, load.dtype))(value)
    return max(int(guess.detail), 16) if guess.op == "const" else 16


def _integer(value: Scalar, exactness: list[Dim]) -> Dim | None:
    """An exact formula for an integer element, or None.

    Float arithmetic on the way is exact only under the conditions that this appends to `exactness`.
    """
    if any(isinstance(leaf, Opaque) for leaf in value.leaves):
        return None
    if (dim := as_dim(value)) is not None or not value.args or value.op == "reduce":
        return dim
    if value.args[0].dtype in FLOATS:
        if value.op == "cast" and value.dtype in (INT32, INT64):
            ratio = _quotient(value.args[0], exactness)
            return None if ratio is None else symbolic.truncating_div(*ratio)
        pair = _common(value.args, exactness) if value.op in ("lt", "le", "eq") else None
        return None if pair is None else as_dim(apply(value.op, *pair[:2]))
    dims = [_integer(arg, exactness) for arg in value.args]
    args = [from_dim(dim, arg.dtype) for dim, arg in zip(dims, value.args) if dim is not None]
    if len(args) < len(dims) or value.op == "bitcast":
        return None
    if value.op == "cast":
        return as_dim(args[0].cast(value.dtype))
    if value.op in ("select", "guard"):
        return as_dim(where(*value.dims, *args))
    return as_dim(apply(value.op, *args))


def _quotient(value: Scalar, exactness: list[Dim]) -> tuple[Dim, Dim] | None:
    """A float as (numerator, denominator), which rounds to the same integers as the float does.

    One inexact division is allowed: a/b is at least 1/b from any integer that it does not equal,
    which is more than the rounding error as long as a is exact.
    """
    if value.op != "div":
        return _real(value, exactness)
    pair = _common(value.args, exactness)
    if pair is None or not symbolic.proved(pair[1] > 0):
        return None
    exactness.append(symbolic.maximum(pair[0], -pair[0]) <= _EXACT.get(value.dtype, 0))
    return pair[:2]


def _common(args: tuple[Scalar, ...], exactness: list[Dim]) -> tuple[Dim, Dim, int] | None:
    """Two floats as their numerators and a common denominator."""
    left, right = (_real(arg, exactness) for arg in args)
    if left is None or right is None:
        return None
    below = max(left[1], right[1])
    return left[0] * (below // left[1]), right[0] * (below // right[1]), below


def _real(value: Scalar, exactness: list[Dim]) -> tuple[Dim, int] | None:
    """A float as (numerator, power of two), exact under the conditions appended to `exactness`."""
    if value.dtype not in _EXACT or (result := _unrounded(value, exactness)) is None:
        return None
    exactness.extend(side <= _EXACT[value.dtype] for side in (result[0], -result[0]))
    return result


def _unrounded(value: Scalar, exactness: list[Dim]) -> tuple[Dim, int] | None:
    match value.op:
        case "const" if math.isfinite(value.detail):
            fraction = Fraction(value.detail)
            return (
                (fraction.numerator, fraction.denominator) if fraction.denominator <= 256 else None
            )
        case "cast" if value.args[0].dtype in FLOATS:
            return _real(value.args[0], exactness)
        case "cast":
            whole = _integer(value.args[0], exactness)
            return None if whole is None else (whole, 1)
        case "floor" | "ceil" if ratio := _quotient(value.args[0], exactness):
            return (ratio[0] // ratio[1] if value.op == "floor" else symbolic.ceil_div(*ratio)), 1
        case "add" | "sub" | "min" | "max" if pair := _common(value.args, exactness):
            combined = as_dim(apply(value.op, *pair[:2]))
            return None if combined is None else (combined, pair[2])
        case "mul" | "div":
            left, right = (_real(arg, exactness) for arg in value.args)
            if left is None or right is None:
                return None
            if value.op == "mul":
                return left[0] * right[0], left[1] * right[1]
            if isinstance(right[0], int) and right[0] > 0 and right[0].bit_count() == 1:
                return left[0] * right[1], left[1] * right[0]
    return None
