"""Loop splitting, coalescing and interchange, which fit a loop nest to the addresses in it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from onnxcc import symbolic
from onnxcc.loops import Index, Scalar
from onnxcc.loops.rewrite import Rewriter, nodes
from onnxcc.loops.scalar import Counter, Fold, Opaque
from onnxcc.symbolic import Apply, Atom, Dim, Expr


class Loop(NamedTuple):
    variable: Atom
    extent: Dim


def counters(extents: Sequence[Dim]) -> Index:
    """A new loop variable for each extent that is not one."""
    return tuple(0 if extent == 1 else Counter(extent).expr for extent in extents)


def bindings(index: Sequence[Dim], values: Sequence[Dim]) -> dict[Atom, Dim]:
    """The value for each counter of an index."""
    return {i.atom: value for i, value in zip(index, values) if isinstance(i, Expr) and i.atom}


def loops_over(index: Sequence[Dim], shape: Sequence[Dim]) -> list[Loop]:
    """The loops that the counters of an index stand for."""
    return [Loop(*pair) for pair in bindings(index, shape).items()]


def typical_stride(address: Dim, loop: Loop) -> float:
    """How far an address moves for each step of a loop, on average, at the reference size."""
    if loop.variable not in symbolic.leaves(address):
        return 0
    if line := symbolic.split_linear(address, loop.variable):
        return abs(symbolic.nominal(line[0])) or 1
    last = max(symbolic.nominal(loop.extent) - 1, 1)

    def at(position: int) -> int:
        def leaf(atom: Atom) -> int:
            moves = atom is loop.variable or (
                isinstance(atom, Opaque) and loop.variable in atom.leaves
            )
            return position if moves else atom.nominal

        return int(symbolic.evaluate(address, leaf))

    return max(abs(at(1) - at(0)), abs(at(last) - at(0)) / last) or 1


class Readdress(Rewriter):
    """Substitutes counters in addresses, and cancels the divisions that this makes needless."""

    def dim(self, dim: Dim) -> Dim:
        return symbolic.recombine(super().dim(dim))


def _dims(roots: Sequence[Scalar]) -> Iterator[Dim]:
    return (dim for node in nodes(*roots) for dim in node.dims)


def _divisors(dim: Dim, variable: Atom) -> Iterator[Dim]:
    for atom in dim.atoms() if isinstance(dim, Expr) else ():
        if isinstance(atom, Apply) and variable in atom.leaves:
            if atom.op in ("div", "mod") and atom.args[0] == variable.expr:
                yield atom.args[1]
            for arg in atom.args:
                yield from _divisors(arg, variable)


def _substituted(roots: Sequence[Scalar], values: Mapping[Atom, Dim]) -> list[Scalar]:
    return list(map(Readdress(values), roots))


def _split(loops: list[Loop], roots: list[Scalar]) -> tuple[list[Loop], list[Scalar]]:
    """Where `i // d` or `i % d` is used and d divides the extent, loop over those two instead."""
    for position, (variable, extent) in enumerate(loops):
        for divisor in (d for dim in _dims(roots) for d in _divisors(dim, variable)):
            count = extent // divisor
            if count * divisor == extent and 1 not in (count, divisor):
                outer, inner = Counter(count), Counter(divisor)
                parts = [Loop(outer, count), Loop(inner, divisor)]
                roots = _substituted(roots, {variable: outer.expr * divisor + inner.expr})
                return _split([*loops[:position], *parts, *loops[position + 1 :]], roots)
    return loops, roots


def _moves_as_one(dim: Dim, outer: Loop, inner: Loop) -> bool:
    """Whether an expression depends on two variables only through `outer * extent + inner`."""
    if symbolic.leaves(dim).isdisjoint((outer.variable, inner.variable)):
        return True
    lines = [symbolic.split_linear(dim, loop.variable) for loop in (outer, inner)]
    if lines[0] is None or lines[1] is None:
        return False
    slow, fast = lines[0][0], lines[1][0]
    return slow == fast * inner.extent and outer.variable not in symbolic.leaves(fast)


def _coalesce(loops: list[Loop], roots: list[Scalar]) -> tuple[list[Loop], list[Scalar]]:
    dims = set(_dims(roots))
    for position in range(len(loops) - 1):
        outer, inner = loops[position : position + 2]
        both = symbolic.all_of(outer.extent >= 0, inner.extent >= 0)
        if symbolic.proved(both) and all(_moves_as_one(dim, outer, inner) for dim in dims):
            merged = Loop(Counter(outer.extent * inner.extent), outer.extent * inner.extent)
            roots = _substituted(roots, {outer.variable: 0, inner.variable: merged.variable.expr})
            return _coalesce([*loops[:position], merged, *loops[position + 2 :]], roots)
    return loops, roots


def arrange(loops: Sequence[Loop], roots: Sequence[Scalar]) -> tuple[list[Loop], list[Scalar]]:
    """The fewest and plainest loops, ordered by the strides of the first root's widest read."""
    plain, rewritten = _split(list(loops), list(roots))
    reads = [node.dims[0] for node in nodes(rewritten[0]) if node.op == "read"]
    variables = {loop.variable for loop in plain}
    address = max(reads, key=lambda dim: len(variables & symbolic.leaves(dim)), default=0)
    plain.sort(key=lambda loop: -typical_stride(address, loop))
    return _coalesce(plain, rewritten)


class ArrangeReductions(Rewriter):
    """Arranges the loops of every reduction in an expression."""

    def __init__(self) -> None:
        super().__init__({})

    def rebuild(self, node: Scalar) -> Scalar:
        node = super().rebuild(node)
        if node.op != "reduce":
            return node
        loops, (body,) = arrange(list(map(Loop, node.detail.variables, node.dims)), node.args)
        variables, extents = zip(*loops)
        return Scalar("reduce", node.dtype, (body,), extents, Fold(node.detail.op, variables))
