"""Rough cycle counts for loops, by which the axis to vectorise is chosen."""

import math
from collections.abc import Mapping

from onnxcc import symbolic
from onnxcc.compiler.ir import vector_forms as forms
from onnxcc.compiler.ir.loop_transforms import Loop
from onnxcc.loops import Scalar
from onnxcc.loops.primitives import PRIMITIVES
from onnxcc.loops.rewrite import Rewriter, nodes, reduced_count
from onnxcc.symbolic import Apply, Atom, Expr
from onnxcc.targets import Target

_LIBRARY = 10  # primitives from this cost up are library calls when scalar, and slower again
_ACROSS = 10  # folding the lanes of one vector into a scalar


def trips(loop: Loop, width: int = 1) -> float:
    """How often a loop runs. A last vector that is partly filled counts for more than one."""
    whole, rest = divmod(max(symbolic.nominal(loop.extent), 2), width)
    return whole + 1.5 * bool(rest)


def _own_cycles(node: Scalar) -> float:
    if node.op in PRIMITIVES:
        return PRIMITIVES[node.op].cost
    divisions = sum(
        1 if isinstance(atom.args[-1], int) else 4
        for dim in node.dims
        if isinstance(dim, Expr)
        for atom in dim.atoms()
        if isinstance(atom, Apply) and atom.op in ("div", "mod")
    )
    return (node.op != "const") + divisions


def cycles(root: Scalar, runs: Mapping[Atom, float], along: Atom | None, width: int) -> float:
    """The total for an expression, where `runs` says how often the body of each loop runs."""
    total, seen, pending = 0.0, set(), [(root, along)]
    while pending:
        node, variable = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        times = max((runs[leaf] for leaf in node.leaves if leaf in runs), default=1)
        varies = along in node.leaves
        wide = varies and variable is not None and forms.is_vectorisable(node, variable)
        if varies and not wide:
            times *= width
        if node.op == "reduce":
            if wide:
                inner = dict.fromkeys(node.detail.variables, times * reduced_count(node))
                total += cycles(node.args[0], inner, along, width) + times * reduced_count(node)
            else:
                total += times * min(_reduction_cycles(node, w) for w in {1, width})
            pending += [(part, None) for part in nodes(node.args[0]) if _is_inner_total(part, node)]
            continue
        own = _own_cycles(node)
        reads = wide and node.op == "read"
        index = forms.gather_index(node, variable) if reads and variable else None
        if index:
            own = width // 4
            pending.append((index.value, variable))
        elif reads and variable:
            own = 1 if symbolic.nominal(forms.known_stride(node.dims[0], variable)) == 1 else width
        total += times * (own * 2 if own >= _LIBRARY and not wide else own)
        lends = (
            wide
            or not varies
            or (not node.dims and all(forms.vector_type(a.dtype) for a in node.args))
        )
        parts = () if index else node.children
        pending += [(part, variable if lends and part in node.args else None) for part in parts]
    return total


def _is_inner_total(part: Scalar, outer: Scalar) -> bool:
    return part.op == "reduce" and part.leaves.isdisjoint(outer.detail.variables)


def _reduction_cycles(node: Scalar, width: int) -> float:
    """For one result, with the last variable in vectors if `width` is above one."""
    loops = list(map(Loop, node.detail.variables, node.dims))
    if width > 1 and not forms.template_for(node.detail.op, node.dtype):
        return math.inf
    count = math.prod(map(trips, loops[:-1])) * trips(loops[-1], width)
    runs = dict.fromkeys(node.detail.variables, count)
    body = cycles(_without_totals(node), runs, loops[-1].variable if width > 1 else None, width)
    return body + (count + _ACROSS if width > 1 else 2 * count)


def _without_totals(node: Scalar) -> Scalar:
    """The body of a reduction, with those reductions left out that are computed before it."""

    class Prune(Rewriter):
        def rebuild(self, part: Scalar) -> Scalar:
            if _is_inner_total(part, node):
                return Scalar("local", part.dtype)
            return super().rebuild(part)

    nested = any(part.op == "reduce" for part in nodes(node.args[0]))
    return Prune({})(node.args[0]) if nested else node.args[0]


def reduces_across_lanes(node: Scalar, width: int) -> bool:
    return width > 1 and _reduction_cycles(node, width) < _reduction_cycles(node, 1)


def unroll_factor(root: Scalar, loop: Loop, target: Target, latency_bound: bool) -> int:
    """How many vectors to work on side by side, so that their dependency chains overlap."""
    parts = [node for node in nodes(root) if loop.variable in node.leaves]
    if not all(forms.is_vectorisable(node, loop.variable) for node in parts if node.op != "index"):
        return 1
    work = sum(PRIMITIVES[node.op].cost if node.op in PRIMITIVES else 1 for node in parts)
    most = 4 if work <= 8 or (latency_bound and work <= 12) else 2 if work <= 40 else 1
    waits = target.isa.slow_functions and work <= 40 and any(map(_is_function, parts))
    most = 4 if waits else most
    if isinstance(loop.extent, int):
        count = loop.extent // target.lanes
        if waits and count >= 2 * most:
            return most
        return next(
            (copies for copies in range(most + waits, 1, -1) if count and count % copies == 0),
            most if count >= 2 * most else 1,
        )
    return most if latency_bound or waits else 1


def _is_function(node: Scalar) -> bool:
    return node.op in PRIMITIVES and PRIMITIVES[node.op].cost >= _LIBRARY
