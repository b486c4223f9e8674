"""Vectorizes an operator's definition: from one element's expression to whole-tensor operators.

This is why an operator needs no export rule of its own. Each loop counter becomes an axis, each
load a slice or a gather, and each reduction a LiteRT reduction or a matrix product.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial, reduce

import numpy as np

from onnxcc import symbolic
from onnxcc.base.dtypes import BOOL, INT32, INT64, INTEGERS, integer_range
from onnxcc.base.errors import UnsupportedError
from onnxcc.loops import Scalar, Tensor
from onnxcc.loops.primitives import PRIMITIVES
from onnxcc.loops.scalar import Opaque, identity_of
from onnxcc.symbolic import Apply, Atom, Dim, Expr
from onnxcc.tools.convert.litert import arrays, products, subgraphs
from onnxcc.tools.convert.litert.arithmetic import (
    apply,
    clamp,
    converted,
    floor_div,
    floor_mod,
    where,
)
from onnxcc.tools.convert.litert.indexing import read
from onnxcc.tools.convert.litert.labeled import Extents, Label, Labeled, combined, common_axes
from onnxcc.tools.convert.litert.network import Node, compute_type, constant, operator
from onnxcc.tools.convert.litert.sizes import Sizes

_OVERFLOWING = ("add", "sub", "mul", "neg")
_MOST_PADDED_TERMS = 256


def _as_index(x: Node) -> Node:
    return x if x.dtype == INT32 else arrays.cast(clamp(x, *integer_range(INT32)), INT32)


def _on_indices(op: str, *operands: Node) -> Node:
    """Compute one of the non-polynomial operations of `symbolic`."""
    parts = [arrays.cast(x, np.result_type(*(y.dtype for y in operands))) for x in operands]
    first, last = parts[0], parts[-1]
    match op:
        case "div" | "mod":
            return (floor_div if op == "div" else floor_mod)(first, apply("max", last, 1))
        case "broadcast":
            return reduce(lambda a, b: where(apply("eq", a, 1), b, a), parts)
        case "not_negative" | "zero":
            return arrays.cast(apply("eq" if op == "zero" else "le", 0, first), INT32)
        case "select":
            return where(arrays.cast(first, BOOL), parts[1], last)
    return reduce(partial(apply, op), parts)


def _is_read_from_data(dim: Dim) -> bool:
    atoms = dim.atoms() if isinstance(dim, Expr) else []
    inner = (arg for atom in atoms if isinstance(atom, Apply) for arg in atom.args)
    return any(isinstance(atom, Opaque) for atom in atoms) or any(map(_is_read_from_data, inner))


def pointwise(primitive: str, *inputs: Labeled) -> Labeled:
    return combined(partial(apply, primitive), *inputs)


class Vectorizer:
    """Evaluates expressions for all values of the counters in `extents` at once.

    `load` gives a tensor's elements. With `exact`, no rewrite may change how results are rounded.
    """

    def __init__(
        self, sizes: Sizes, load: Callable[[Tensor], Labeled], extents: Extents, exact: bool
    ) -> None:
        self._exact_arithmetic = exact
        self._sizes, self._load, self.extents = sizes, load, dict(extents)
        self._done: dict[Scalar | Atom, Labeled] = {}

    def value(self, node: Scalar) -> Labeled:
        if node not in self._done:
            self._done[node] = self._compute(node)
        return self._done[node]

    def index(self, dim: Dim) -> Labeled:
        """A size, an index or a condition, as int32."""
        return self._exact(dim).map(_as_index)

    def _exact(self, dim: Dim) -> Labeled:
        """The value of an expression, as int64 if it may not fit in int32."""
        dim = self._sizes.simplified(dim)
        if isinstance(dim, Expr) and dim.atom:
            return self._atom(dim.atom)
        parts = dict(dim.terms) if isinstance(dim, Expr) else {(): dim}
        largest = max(map(abs, (*symbolic.bounds(dim), *parts.values())))
        dtype = INT32 if largest <= integer_range(INT32)[1] else INT64
        terms = []
        for atoms, factor in parts.items():
            least, most = integer_range(dtype)
            scale = Labeled.plain(constant(min(max(factor, least), most), dtype))
            factors = (self._atom(atom).map(partial(arrays.cast, dtype=dtype)) for atom in atoms)
            terms.append(reduce(partial(pointwise, "mul"), factors, scale))
        return reduce(partial(pointwise, "add"), terms)

    def condition(self, dim: Dim) -> Labeled:
        return self.index(dim).map(lambda node: arrays.cast(node, BOOL))

    def in_range(self, sizes: Mapping[Label, Dim]) -> Labeled | None:
        """A mask of the positions below the true `sizes`, or None if there is no padding."""
        tests = [
            pointwise("lt", Labeled.iota(label, self.extents[label]), self.index(size))
            for label, size in sizes.items()
            if self._sizes.simplified(size) != self.extents[label]
        ]
        return reduce(partial(pointwise, "and"), tests) if tests else None

    def _atom(self, atom: Atom) -> Labeled:
        if atom not in self._done:
            if isinstance(atom, Apply):
                tensor = combined(partial(_on_indices, atom.op), *map(self._exact, atom.args))
            elif isinstance(atom, Opaque):
                fits = max(-atom.low, atom.high) <= integer_range(INT32)[1]
                wanted = INT32 if fits or atom.value.dtype == INT32 else INT64
                tensor = self.value(atom.value).map(lambda node: arrays.cast(node, wanted))
            elif atom in self.extents:
                tensor = Labeled.iota(atom, self.extents[atom])
            else:
                tensor = self._sizes.value(atom)
            self._done[atom] = tensor
        return self._done[atom]

    def _compute(self, node: Scalar) -> Labeled:
        dtype = compute_type(node.dtype)
        match node.op:
            case "const":
                with np.errstate(over="ignore"):
                    return Labeled.plain(constant(node.detail, dtype))
            case "index":
                return self._exact(node.dims[0]).map(lambda x: arrays.cast(x, dtype))
            case "load":
                source = self._load(node.detail)
                present = [axis for axis in range(len(node.dims)) if axis in source.extents]
                return read(source, {axis: self.index(node.dims[axis]) for axis in present})
            case "reduce":
                return self._reduce(node)
            case "min" | "max" if folded := self._reroll_reduction(node):
                return folded
        args = [self.value(arg) for arg in node.args]
        match node.op:
            case "cast" if np.can_cast(node.args[0].dtype, node.dtype):
                return args[0].map(lambda x: arrays.cast(x, dtype))
            case "cast":
                return args[0].map(lambda x: converted(x, node.dtype))
            case "bitcast" if node.dtype == dtype and node.args[0].dtype == args[0].node.dtype:
                return args[0].map(lambda x: operator("BITCAST", x, shape=x.shape, dtype=dtype))
            case "log" if {term.op for term in node.args[0].args} == {"const", "decay"}:
                return args[0].map(partial(arrays.elementwise, "LOG"))  # finite, as in Softplus
            case "select":
                return combined(where, *args)
            case "guard":
                return combined(where, self.condition(node.dims[0]), *args)
        if node.op not in PRIMITIVES:
            raise UnsupportedError(f"needs a {node.op} of {node.dtype}, which LiteRT lacks")
        exact = self._exact_arithmetic and node.op in ("mul", "div")
        result = combined(partial(apply, node.op, exact=exact), *args)
        if node.op in _OVERFLOWING and node.dtype in INTEGERS:
            return result.map(lambda x: converted(x, node.dtype))
        return result

    def _reroll_reduction(self, node: Scalar) -> Labeled | None:
        """Turn an unrolled min or max over a tensor's elements back into one reduction.

        The bounds check of a short list of indices is traced in this form, with a term for each.
        """
        terms, pending = [], [node]
        while pending:
            term = pending.pop()
            if term.op == node.op:
                pending.extend(reversed(term.args))
            else:
                widened = term.op == "cast" and np.can_cast(term.args[0].dtype, term.dtype)
                terms.append(term.args[0] if widened else term)
        loads = [x for x in terms if x.op == "load" and all(isinstance(i, int) for i in x.dims)]
        if len(loads) < 3 or len({load.detail for load in loads}) > 1:
            return None
        source, label, places = self._load(loads[0].detail), object(), [x.dims for x in loads]
        indices: dict[Label, Labeled] = {
            axis: Labeled(constant(column), [label])
            for axis, column in enumerate(zip(*places))
            if axis in source.extents
        }
        extreme = arrays.reduce(node.op, read(source, indices).in_layout([label]), [0])
        parts = [Labeled.plain(extreme), *(self.value(x) for x in terms if x not in loads)]
        cast = partial(arrays.cast, dtype=compute_type(node.dtype))
        return reduce(partial(pointwise, node.op), (part.map(cast) for part in parts))

    def _reduce(self, node: Scalar) -> Labeled:
        (primitive, variables), body = node.detail, node.args[0]
        most = math.prod(symbolic.bounds(self._sizes.simplified(dim))[1] for dim in node.dims)
        if most > _MOST_PADDED_TERMS and any(map(_is_read_from_data, node.dims)):
            return self._reduce_in_loop(node)
        extents = {label: self._sizes.capacity(size) for label, size in zip(variables, node.dims)}
        self.extents |= extents
        counted = self.in_range(dict(zip(variables, node.dims)))

        def term(part: Scalar) -> Labeled:
            if counted is None:
                return self.value(part)
            neutral = self.value(identity_of(primitive, body.dtype))
            return combined(where, counted, self.value(part), neutral)

        if primitive == "add" and body.op == "mul":
            factors = [term(factor) for factor in body.args]
            if product := products.as_matmul(factors, body.args, extents):
                return product
        terms = term(body)
        axes = common_axes([terms], variables)
        along = [axes.index(label) for label in variables]
        return Labeled(arrays.reduce(primitive, terms.in_layout(axes, extents), along), axes)

    def _reduce_in_loop(self, node: Scalar) -> Labeled:
        """A reduction whose length differs between elements, as in RoiAlign: a WHILE over terms."""
        (primitive, variables), body = node.detail, node.args[0]
        inner = Vectorizer(self._sizes, self._load, self.extents, self._exact_arithmetic)
        trip = rest = subgraphs.parameter(constant(0))
        trips, counted = constant(1), []
        for variable, dim in zip(variables, node.dims):
            counts = self.index(dim)
            longest = arrays.reduce("max", counts.node, range(counts.node.rank))
            longest = apply("max", arrays.reshape(longest, ()), 1)
            position = inner._done[variable] = Labeled.plain(floor_mod(rest, longest))
            rest, trips = floor_div(rest, longest), apply("mul", trips, longest)
            counted.append(pointwise("lt", position, counts))
        neutral = self.value(identity_of(primitive, body.dtype))
        term = combined(
            where, reduce(partial(pointwise, "and"), counted), inner.value(body), neutral
        )
        start = arrays.filled(term.node.shape, neutral.node)
        total = subgraphs.parameter(start)
        following = apply("add", trip, 1), apply(primitive, total, term.node)
        going = apply("lt", trip, trips)
        _, result = subgraphs.while_loop((constant(0), start), (trip, total), going, following)
        return Labeled(result, term.axes)
