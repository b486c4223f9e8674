"""Lowers index expressions and scalar expressions to statements, computing each value once."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import reduce

import numpy as np

from onnxcc import symbolic
from onnxcc.base import dtypes
from onnxcc.base.dtypes import DType, computed_as, value_type
from onnxcc.compiler.ir.buffers import Buffer
from onnxcc.compiler.ir.builder import Builder
from onnxcc.compiler.ir.syntax import (
    INDEX,
    Expression,
    Operand,
    call,
    number,
    polynomial,
    string,
    template,
)
from onnxcc.loops import Scalar
from onnxcc.loops.primitives import PRIMITIVES
from onnxcc.loops.scalar import Opaque
from onnxcc.loops.scope import Size
from onnxcc.symbolic import Apply, Atom, Dim, Expr, Symbol

_ENCODED = (*dtypes.NARROW_FLOATS, dtypes.INT4, dtypes.UINT4)  # not stored as computed
_SHORT = 4  # trips, up to which a loop's bounds stay literals for the C compiler to unroll it


class ScalarBuilder(Builder, ABC):
    """Subclasses say how buffers and sizes are reached, and how reductions are done."""

    literal_divisors = True  # whether they stay literals even where layers share the function

    @abstractmethod
    def base(self, buffer: Buffer) -> Expression:
        """A typed pointer to the buffer's first element."""

    @abstractmethod
    def size(self, atom: Atom) -> Expression | None:
        """The value of an atom that depends on sizes alone, or None to have it computed here."""

    @abstractmethod
    def reduction(self, node: Scalar) -> Expression: ...

    def bind(self, atom: Atom, value: Operand, name: str = "n") -> None:
        """Compute an atom's value here, for the rest of the open block."""
        self.known[atom] = self.declare(INDEX, name, value)

    def let(self, value: Dim, name: str = "n") -> Dim:
        """Compute an integer here, once, and return a symbol for it."""
        if not isinstance(value, Expr) or isinstance(value.atom, Symbol):
            return value
        low, high = symbolic.bounds(value)
        if low < 0 and symbolic.proved(value >= 0):
            low = 0
        symbol = Symbol(name, low, high if isinstance(high, int) else None, symbolic.nominal(value))
        self.bind(symbol, self.dim(value), name)
        return symbol.expr

    @contextmanager
    def loop(
        self, variable: Atom, start: Dim, length: Dim, step: int = 1, unroll: bool | None = None
    ) -> Iterator[None]:
        short = isinstance(length, int) and length <= _SHORT * step
        first, end = self.dim(start, short), self.dim(start + length, short)
        if isinstance(start + length, Expr):
            end = self.declare(INDEX, "end", end)
        name = variable.name if isinstance(variable, Symbol) else "i"
        with self.range(name, first, end, step, None if short and step > 1 else unroll) as counter:
            self.known[variable] = counter
            yield

    def holds(self, condition: Dim) -> AbstractContextManager[None]:
        """A block that runs if a condition holds."""
        return nullcontext() if condition == 1 else self.when(self.dim(condition).ne(0))

    @contextmanager
    def unless_empty(self, extents: Sequence[Dim]) -> Iterator[None]:
        """Skip the code inside if an extent is zero: what it hoists may not be there to read."""
        doubtful = [
            extent
            for extent in dict.fromkeys(extents)
            if ("positive", extent) not in self.known and not symbolic.proved(extent > 0)
        ]
        tests = [self.dim(extent) > 0 for extent in doubtful]
        with self.when(reduce(Expression.both, tests)) if tests else nullcontext():
            self.known.update((("positive", extent), True) for extent in doubtful)
            yield

    def pointer(self, buffer: Buffer, address: Dim = 0) -> Expression:
        return self.base(buffer) + self.dim(address)

    def raw_address(self, buffer: Buffer, address: Dim) -> Expression:
        """As an integer, so that it may lie outside the buffer."""
        offset = self.dim(address * buffer.dtype.itemsize)
        return self.base(buffer).cast("uintptr_t") + offset.cast("uintptr_t")

    def dim(self, dim: Dim, literal: bool = False) -> Expression:
        """With `literal`, its numbers stay literals even where layers share the function."""
        if self.library.largest_index < math.inf:
            self.library.largest_index = max(self.library.largest_index, _reach(dim))
        if not isinstance(dim, Expr):
            return polynomial([], dim, not literal)
        monomials = sorted(filter(None, dim.terms), key=lambda m: [atom.serial for atom in m])
        terms = [(dim.terms[m], reduce(operator.mul, map(self.atom, m))) for m in monomials]
        return polynomial(terms, dim.terms.get((), 0), not literal)

    def atom(self, atom: Atom) -> Expression:
        value: Expression | None = self.known.get(atom)
        if value is not None:
            return value
        if isinstance(atom, Opaque):
            return self.scalar(atom.value).cast(INDEX)
        given = all(isinstance(leaf, Size) and leaf not in self.known for leaf in atom.leaves)
        if given and (value := self.size(atom)) is not None:
            return value
        assert isinstance(atom, Apply), f"{atom.expr} is used outside its loop"
        if atom.op in ("div", "mod"):
            name = "quotient" if atom.op == "div" else "modulo"
            operands = self.dim(atom.args[0]), self.dim(atom.args[1], self.literal_divisors)
            return call(name if self.is_unsigned(atom) else f"floor_{name}", *operands)
        args = [self.dim(arg) for arg in atom.args]
        match atom.op:
            case "not_negative":
                return (args[0] >= 0).cast(INDEX)
            case "zero":
                return args[0].eq(0).cast(INDEX)
            case "select":
                return args[0].ne(0).choose(args[1], args[2]).cast(INDEX)
        return reduce(lambda a, b: call(f"{atom.op}64", b, a), reversed(args))

    def is_unsigned(self, division: Apply) -> bool:
        """Whether a division has no negative dividend and no zero divisor to allow for."""
        return symbolic.proved(division.args[0] >= 0) and symbolic.proved(division.args[1] > 0)

    def scalar(self, node: Scalar) -> Expression:
        """Compute what an expression needs, and return a variable or a literal for its value."""
        if node.op == "const":
            return number(node.detail, node.dtype)
        if node not in self.known:
            value = self._compute(node)
            self.known[node] = value
        found: Expression = self.known[node]
        return found

    def _compute(self, node: Scalar) -> Expression:
        kind = value_type(node.dtype)
        match node.op:
            case "local":
                value: Expression = self.known[node.detail]
                return value
            case "reduce":
                return self.reduction(node)
            case "guard":
                result = self.declare(kind, "t", 0)
                with self.holds(node.dims[0]):
                    self.assign(result, self.scalar(node.args[0]))
                with self.otherwise():
                    self.assign(result, self.scalar(node.args[1]))
                return result
            case "index":
                value = self.dim(node.dims[0]).cast(kind)
            case "read":
                value = self.base(node.detail)[self.dim(node.dims[0])]
                value = call(f"{node.dtype}_of", value) if node.dtype in _ENCODED else value
                value = value.ne(0) if node.dtype == dtypes.BOOL else value
            case _:
                value = _operation(node, [self.scalar(arg) for arg in node.args])
        return self.declare(kind, "t", value)

    def store(self, buffer: Buffer, address: Dim, value: Scalar) -> None:
        stored = self.scalar(value)
        stored = call(f"{buffer.dtype}_bits", stored) if buffer.dtype in _ENCODED else stored
        self.assign(self.base(buffer)[self.dim(address)], stored)


def _reach(dim: Dim) -> float:
    """A bound on the magnitude of an expression, and of every partial result on the way to it."""
    if not isinstance(dim, Expr):
        return abs(dim)
    return sum(
        abs(factor) * math.prod(max(-atom.low, atom.high, 1) for atom in monomial)
        for monomial, factor in dim.terms.items()
    )


def _operation(node: Scalar, args: Sequence[Expression]) -> Expression:
    source, kind = node.args[0].dtype, value_type(node.dtype)
    match node.op:
        case "select":
            return args[0].choose(args[1], args[2])
        case "lookup":
            return string(node.detail)[args[0].cast("uint8_t")].cast(kind)
        case "cast":
            return _cast(args[0], source, node.dtype)
        case "bitcast":
            bits = call(f"{source}_bits", args[0]) if source in dtypes.FLOATS else args[0]
            bits = bits.cast(f"uint{8 * source.itemsize}_t")
            return (
                call(f"{node.dtype}_of", bits) if node.dtype in dtypes.FLOATS else bits.cast(kind)
            )
    return _foregone(node, args) or primitive(node.op, source, *args)


def _foregone(node: Scalar, args: Sequence[Expression]) -> Expression | None:
    """The result of comparing integers, if it is known and so a C compiler would warn of it."""
    dtype = node.args[0].dtype
    if node.op not in ("lt", "le", "eq", "min", "max") or dtype.kind not in "iub":
        return None
    whole = (0, 1) if dtype == dtypes.BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    a, b = ((int(x.detail),) * 2 if x.op == "const" else whole for x in node.args)
    same = args[0] is args[1]
    at_most, at_least = same or a[1] <= b[0], same or a[0] >= b[1]
    match node.op:
        case "lt" if at_least:
            return number(0, node.dtype)
        case "le" | "eq" if at_most and (same or node.op == "le"):
            return number(1, node.dtype)
        case "min" | "max" if at_most or at_least:
            return args[at_most == (node.op == "max")]
    return None


def primitive(op: str, dtype: DType, *args: Expression) -> Expression:
    entry, bits = PRIMITIVES[op], 8 * dtype.itemsize
    if dtype in dtypes.FLOATS:
        text = entry.real
    else:
        text = (dtype not in dtypes.SIGNED and entry.unsigned) or entry.integer
    assert text is not None
    suffix = "f" if computed_as(dtype) == dtypes.FLOAT32 else ""
    types = {"f": suffix, "T": value_type(dtype), "U": f"uint{max(bits, 32)}_t", "bits": bits}
    return template(text.format("{0}", "{1}", **types), *args)


def _cast(value: Expression, source: DType, target: DType) -> Expression:
    if target == dtypes.BOOL:
        return value.ne(0)
    if source in dtypes.FLOATS and target in dtypes.INTEGERS:
        wide = {dtypes.UINT64: "uint64", dtypes.INT64: "int64", dtypes.UINT32: "int64"}
        narrow = "int32" if source == dtypes.FLOAT64 else "int32_single"  # doubles may be slow
        value = call(f"to_{wide.get(target, narrow)}", value)
    value = value.cast(value_type(target))
    return call(f"{target}_of", call(f"{target}_bits", value)) if target in _ENCODED else value
