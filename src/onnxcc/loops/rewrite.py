"""Traversal and substitution of scalar expressions."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from functools import reduce

from onnxcc import symbolic
from onnxcc.loops.primitives import PRIMITIVES
from onnxcc.loops.scalar import Opaque, Scalar, apply, cast, from_dim, identity_of, where
from onnxcc.symbolic import Atom, Dim

Load = Callable[[Scalar, tuple[Dim, ...]], Scalar]


def nodes(*roots: Scalar) -> Iterator[Scalar]:
    """Every distinct node of the expressions, in depth-first preorder."""
    seen, pending = set(), list(reversed(roots))
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending.extend(node.children[::-1])


def loads(*roots: Scalar) -> list[Scalar]:
    return [node for node in nodes(*roots) if node.op == "load"]


def cost(root: Scalar) -> int:
    """An estimate of the arithmetic operations for one element, at typical input sizes."""
    total, seen, pending = 0, set(), [root]
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.op == "reduce":
            total += (1 + cost(node.args[0])) * reduced_count(node)
            continue
        if node.op in PRIMITIVES:
            total += PRIMITIVES[node.op].cost
        elif node.op in ("cast", "select", "guard"):
            total += 1
        pending.extend(node.children)
    return total


def reduced_count(node: Scalar) -> int:
    """How many terms a reduction has, at typical input sizes."""
    return math.prod(max(symbolic.nominal(extent), 2) for extent in node.dims)


def _reload(node: Scalar, index: tuple[Dim, ...]) -> Scalar:
    element: Scalar = node.detail[index]
    return element


class Rewriter:
    """Rebuilds expressions bottom-up, substituting `values` for symbols and simplifying.

    `load` gives the replacement for each load, from the old node and its new index. Reductions of
    at most `unroll` terms are unrolled.
    """

    def __init__(self, values: Mapping[Atom, Dim], load: Load = _reload, unroll: int = 0) -> None:
        self._values, self._load, self._unroll = values, load, unroll
        self._done: dict[Scalar, Scalar] = {}

    def replace(self, node: Scalar, replacement: Scalar) -> None:
        self._done[node] = replacement

    def dim(self, dim: Dim) -> Dim:
        return dim if isinstance(dim, int) else symbolic.substitute(dim, self._values, self._leaf)

    def _leaf(self, atom: Atom) -> Dim:
        return (
            self(atom.value).index(atom.low, atom.high) if isinstance(atom, Opaque) else atom.expr
        )

    def __call__(self, node: Scalar) -> Scalar:
        if (result := self._done.get(node)) is None:
            result = self._done[node] = self.rebuild(node)
        return result

    def rebuild(self, node: Scalar) -> Scalar:
        dims = tuple(map(self.dim, node.dims))
        if node.op == "load":
            return self._load(node, dims)
        if node.op == "index":
            return from_dim(dims[0], node.dtype)
        if node.op == "guard" and isinstance(dims[0], int):
            return self(node.args[0 if dims[0] else 1])
        if node.op == "reduce":
            sizes = [extent for extent in dims if isinstance(extent, int)]
            if len(sizes) == len(dims) and math.prod(sizes) <= self._unroll:
                return self._written_out(node, sizes)
        args = tuple(map(self, node.args))
        if args == node.args and dims == node.dims:
            return node
        match node.op:
            case "cast":
                return cast(args[0], node.dtype)
            case "select":
                return where(*args)
            case "guard":
                return where(dims[0], *args)
            case op if op in PRIMITIVES:
                return apply(op, *args)
        return Scalar(node.op, node.dtype, args, dims, node.detail)

    def _written_out(self, node: Scalar, sizes: list[int]) -> Scalar:
        op, variables = node.detail
        terms = [
            Rewriter({**self._values, **dict(zip(variables, k))}, self._load, self._unroll)(
                node.args[0]
            )
            for k in itertools.product(*map(range, sizes))
        ]
        return reduce(lambda a, b: apply(op, a, b), terms or [identity_of(op, node.dtype)])
