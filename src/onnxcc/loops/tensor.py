"""The lazy tensor: a shape, a type, and an expression for the element at any index."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from onnxcc import symbolic
from onnxcc.base import limits
from onnxcc.base.dtypes import INT64, SUPPORTED, Array, DType
from onnxcc.base.errors import ModelError, UnsupportedError
from onnxcc.loops.evaluate import evaluate
from onnxcc.loops.rewrite import Rewriter, cost, loads
from onnxcc.loops.scalar import Counter, Operand, Scalar, cast, const, lift, switch
from onnxcc.loops.scope import Scope, Size, current_scope, require
from onnxcc.loops.sizes import resolve, to_size
from onnxcc.symbolic import Atom, Dim, Expr

type Index = tuple[Dim, ...]
type Shape = tuple[Dim, ...]

SMALL = 64  # tensors up to this size carry their values symbolically
# Constant folding may create this many elements, or four times as many as it reads...
_FOLD_GROWTH = 1 << 16
_FOLD_WORK = 1 << 25  # ...and may take this many operations beyond a few for each element.
# The same two limits for folding on demand, when a kernel or an operator needs the values.
_MOST_GROWTH = 1 << 24
_MOST_WORK = 1 << 28
_LAZY_DEPTH = 16  # folding is lazy, but only along chains of up to this many tensors


class NeedsValue(UnsupportedError):
    """The structure of the code depends on a tensor whose values are not constant."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__("needs an axis, a rank or a like argument that is known when compiling")
        self.tensor = tensor


class Tensor:
    """A tensor defined by a function from an index to an element.

    `element` is called once, with symbolic loop variables, and its result is kept as `body`.
    Without it the tensor is a placeholder, such as an input or a routine's result. `structure` is a
    hint that lets kernel selection recognise a convolution or a matrix product (see `structures`).
    """

    def __init__(
        self,
        shape: Sequence[Dim],
        dtype: DType,
        element: Callable[[Index], Operand] | None = None,
        structure: object = None,
    ) -> None:
        scope = current_scope()
        self.shape: Shape = _checked(shape)
        if dtype not in SUPPORTED:
            raise UnsupportedError(f"uses the type {dtype}, which onnxcc does not support")
        fixed = [size for size in self.shape if isinstance(size, int)]
        if (
            math.prod(fixed) * dtype.itemsize > limits.MAX_TENSOR_BYTES
            or max(fixed, default=0) > limits.MAX_SIZE
        ):
            raise UnsupportedError(
                f"gives a tensor of {symbolic.show_shape(self.shape)}, and the limits are "
                f"{limits.MAX_TENSOR_BYTES:,} bytes in all and {limits.MAX_SIZE:,} for an axis"
            )
        self.dtype, self.structure = dtype, structure
        self.origin, self.block = scope.origin, scope.block
        self.name = ""
        self.is_input = False
        self.is_constant = False  # it has been constant-folded, or will be when it is read
        self.foldable = False  # it can be folded on demand, though that may be costly
        self.must_store = False
        self.index: Index = ()
        self.body: Scalar | None = None
        self.sources: tuple[Tensor, ...] = ()
        self._array: Array | None = None
        self._values: list[Scalar] | None = None
        self._depth = 0
        if element is not None:
            self.index = tuple(0 if size == 1 else Counter(size).expr for size in self.shape)
            self._define(cast(element(self.index), dtype))
        scope.block.items.append(self)

    @staticmethod
    def constant(array: Any, dtype: DType | None = None) -> Tensor:
        array = np.asarray(array, dtype)
        tensor = Tensor(array.shape, array.dtype)
        tensor._array, tensor.is_constant, tensor.foldable = array, True, True
        return tensor

    @staticmethod
    def of(values: Sequence[Operand], dtype: DType = INT64) -> Tensor:
        """A vector of the given sizes or elements."""
        elements = [cast(value, dtype) for value in values]
        return Tensor([len(elements)], dtype, lambda i: _pick(elements, i[0], dtype))

    def _define(self, body: Scalar) -> None:
        self.body = body
        self.sources = tuple(dict.fromkeys(load.detail for load in loads(body)))
        if (shape := self.static_shape) is None:
            return
        size = math.prod(shape)
        sized = any(isinstance(leaf, Size) for leaf in body.leaves)
        self.foldable = not sized and all(source.foldable for source in self.sources)
        read = sum(source.nominal_size for source in self.sources) if self.foldable else 0
        work = size * (cost(body) - 64) if self.foldable else 0
        if size > max(16 * read, _MOST_GROWTH) or work > max(256 * size, _MOST_WORK):
            self.foldable = False  # a tiny file must not fill the compiler's memory
        if self.foldable and all(source.is_constant for source in self.sources):
            self.is_constant = work <= _FOLD_WORK and size <= max(4 * read, _FOLD_GROWTH)
            self._depth = 1 + max((source._depth for source in self.sources), default=0)
            if self.is_constant and self._depth > _LAZY_DEPTH:
                self.numpy()
        elif size <= SMALL and all(s.is_constant or s._values is not None for s in self.sources):
            self._tabulate(shape)

    def _tabulate(self, shape: tuple[int, ...]) -> None:
        """Propagate values: compute each element of a small tensor that depends only on sizes."""
        values = [self.at(index, unroll=SMALL) for index in _indices(shape)]
        if all(value.op == "const" for value in values):
            self._array = np.array([value.detail for value in values], self.dtype).reshape(shape)
            self.is_constant = self.foldable = True
        elif all(value.weight <= SMALL and not loads(value) for value in values):
            self._values, self.sources = values, ()
            self.body = _pick(values, _position(self.index, shape), self.dtype)

    def refresh(self, scope: Scope) -> None:
        """Simplify the shape by the equalities learnt since this tensor was created."""
        if Expr not in map(type, self.shape):
            return
        if (shape := tuple(map(scope.canonical, self.shape))) == self.shape:
            return
        self.shape = shape
        # An axis of size one has no loop variable. The scheduler relies on that to match loads.
        index = tuple(0 if size == 1 else i for i, size in zip(self.index, shape))
        if index != self.index:
            self.body, self.index = self.at(index), index

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return symbolic.product(self.shape)

    @property
    def nominal_size(self) -> int:
        """The number of elements, at typical input sizes."""
        return math.prod(max(symbolic.nominal(size), 0) for size in self.shape)

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        sizes = tuple([size for size in self.shape if isinstance(size, int)])
        return sizes if len(sizes) == self.rank else None

    def __repr__(self) -> str:
        return f"{self.name or self.origin.op_type}:{self.dtype}{symbolic.show_shape(self.shape)}"

    def __getitem__(self, index: Dim | Sequence[Dim]) -> Scalar:
        """The element at an index, which must be in range."""
        index = (index,) if isinstance(index, Dim) else tuple(index)
        if len(index) != len(self.shape):
            raise ModelError(f"needs an input of rank {len(index)} and gets rank {self.rank}")
        if 1 in self.shape:
            index = tuple([0 if size == 1 else i for i, size in zip(index, self.shape)])
        if self.body is not None and self.body.op == "const":
            return self.body
        if (self.is_constant or self._values is not None) and Expr not in map(type, index):
            sizes = self.static_shape or ()
            if all(isinstance(i, int) and 0 <= i < size for i, size in zip(index, sizes)):
                if self._values is not None:
                    return self._values[symbolic.nominal(_position(index, sizes))]
                return const(self.numpy()[tuple(map(symbolic.nominal, index))], self.dtype)
        return Scalar("load", self.dtype, dims=index, detail=self)

    def __iter__(self) -> Iterator[Scalar]:
        return iter(self.items())

    def bindings(self, index: Sequence[Dim]) -> dict[Atom, Dim]:
        """Maps each of this tensor's loop variables to its value at an index."""
        return {
            counter.atom: value
            for counter, value in zip(self.index, index)
            if isinstance(counter, Expr) and counter.atom
        }

    def at(self, index: Sequence[Dim], unroll: int = 0) -> Scalar:
        """The element's definition, inlined at an index. `tensor[index]` gives a load instead."""
        assert self.body is not None
        return Rewriter(self.bindings(index), unroll=unroll)(self.body)

    def map(self, function: Callable[[Scalar], Scalar], dtype: DType | None = None) -> Tensor:
        return Tensor(self.shape, dtype or self.dtype, lambda i: function(self[i]))

    def cast(self, dtype: DType) -> Tensor:
        return self if dtype == self.dtype else self.map(lambda x: x, dtype)

    def stored(self) -> Tensor:
        """Mark this tensor to be computed once, into memory, and never fused into its readers."""
        self.must_store = True
        return self

    def items(self) -> list[Scalar]:
        """Every element, in terms of constants, sizes and the model's inputs where possible."""
        shape = self.static_shape
        if shape is None or math.prod(shape) > 16 * SMALL:
            raise NeedsValue(self)
        return [resolve(self[index]) for index in _indices(shape)]

    def item(self) -> Scalar:
        """The only element, whatever the rank."""
        require(symbolic.equal(self.size, 1), "needs a single value and gets {}", self.size)
        return resolve(self[(0,) * self.rank])

    def ints(self) -> list[Dim]:
        """The elements as sizes. Those that depend on data become new symbols."""
        return [to_size(value) for value in self.items()]

    def numpy(self) -> Array:
        """The values, which must be known when compiling."""
        if self._array is None:
            shape = self.static_shape
            if self.foldable and self.body is not None and shape is not None:
                self._array, self._depth = evaluate(self.body, self.index, shape), 0
            elif all(value.op == "const" for value in self.items()):
                return np.array([v.detail for v in self.items()], self.dtype).reshape(shape or ())
            else:
                raise NeedsValue(self)
        return self._array

    def constant_ints(self) -> list[int]:
        """The elements of an argument, such as axes, that must be known when compiling."""
        if self.foldable:
            return [int(value) for value in self.numpy().flat]
        sizes = [
            size for size in map(current_scope().canonical, self.ints()) if isinstance(size, int)
        ]
        if len(sizes) != self.size:
            raise NeedsValue(self)
        return sizes


def _checked(shape: Sequence[Dim]) -> Shape:
    scope = current_scope()
    if len(shape) > limits.MAX_RANK:
        raise UnsupportedError(f"has rank {len(shape)}, and the limit is {limits.MAX_RANK}")
    for size in shape:
        if symbolic.bounds(size)[0] < 0:
            require(size >= 0, "cannot give a negative size, and would get {}", size)
        if isinstance(size, Expr) and _depends_on_clamped_value(size):
            require(size < limits.MAX_SIZE, "would get a size of at least {}, the limit", size)
    return tuple(scope.canonical(size) if isinstance(size, Expr) else int(size) for size in shape)


def _depends_on_clamped_value(size: Dim) -> bool:
    """Whether a size grows with a value that `to_size` clamped, and so is wrong at the limit."""
    clamped = [a for a in symbolic.leaves(size) if isinstance(a, Size) and a.clamped]
    return any(
        symbolic.nominal(symbolic.substitute(size, {leaf: limits.MAX_SIZE})) >= limits.MAX_SIZE
        for leaf in clamped
        if leaf.high >= limits.MAX_SIZE
    )


def _indices(shape: Sequence[int]) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, shape))


def _position(index: Sequence[Dim], shape: Sequence[int]) -> Dim:
    return sum(i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(index))


def _pick(values: Sequence[Scalar], position: Dim, dtype: DType) -> Scalar:
    """`values[position]` for a symbolic position."""
    return switch(position, range(len(values)), values.__getitem__) if values else lift(0, dtype)
