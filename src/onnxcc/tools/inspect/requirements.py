"""Describes in words the constraints that a model puts on its inputs' sizes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxcc import symbolic
from onnxcc.base import limits
from onnxcc.base.dtypes import Array
from onnxcc.frontend.infer import Facts
from onnxcc.loops.scope import Check, Define, Size
from onnxcc.symbolic import Apply, Dim, Expr, show
from onnxcc.symbolic.expr import from_terms, terms_of

_SCAN = 1 << 14  # sizes from 0 to this are tested, to find a pattern among the valid ones
_OBVIOUS = re.compile(r"\w+ is at least 0")
_RUNS = 3  # the most ranges of valid sizes that are printed


@dataclass(frozen=True)
class Requirement:
    """A constraint, and the nodes that impose it. Violating an `assumed` one causes a recompile."""

    text: str
    nodes: list[str]
    assumed: bool = False


def requirements(facts: Facts) -> list[Requirement]:
    """Constraints on one size are merged into its set of valid values. Others stay formulas."""
    alone: dict[Size, list[Check]] = {size: [] for size in facts.sizes}
    related: dict[tuple[str, bool], list[str]] = {}
    switches = {
        item.size.expr
        for item in facts.scope.plan
        if isinstance(item, Define) and item.size.high == 1
    }
    for check in (item for item in facts.scope.plan if isinstance(item, Check)):
        leaves = symbolic.leaves(check.condition)
        if not check.choice and (size := next((s for s in alone if leaves == {s}), None)):
            alone[size].append(check)
        elif not (check.choice and _holds_short_of_huge(check.condition)):
            plain = check.condition in switches and not check.values
            text = f"it {check.message}" if plain else in_words(check.condition)
            related.setdefault((text, bool(check.choice)), []).append(str(check.origin))
    related = {key: nodes for key, nodes in related.items() if not _OBVIOUS.fullmatch(key[0])}
    found = [each for size, checks in alone.items() for each in _on_one_size(size, checks)]
    return found + [Requirement(text, nodes, assumed) for (text, assumed), nodes in related.items()]


def _holds_short_of_huge(condition: Dim) -> bool:
    sizes = np.arange(1, _SCAN)
    lone = len(symbolic.leaves(condition)) == 1
    return lone and bool(np.all(symbolic.evaluate(condition, lambda _: sizes)))


def _on_one_size(size: Size, checks: Sequence[Check]) -> Iterator[Requirement]:
    candidates, valid, nodes = np.arange(_SCAN), np.ones(_SCAN, bool), []
    for check in checks:
        narrower = valid & (symbolic.evaluate(check.condition, lambda _: candidates) != 0)
        if (narrower != valid).any():
            nodes.append(str(check.origin))
        valid = narrower
    if not valid.any():
        for check in checks:
            yield Requirement(in_words(check.condition), [str(check.origin)])
    elif not valid.all() or size.high < limits.MAX_SIZE:
        yield Requirement(f"{size.name} is {_values(valid, size)}", list(dict.fromkeys(nodes)))


def _values(valid: Array, size: Size) -> str:
    """Describe a set of sizes, given as a mask indexed by size."""
    edges = np.flatnonzero(np.diff(valid, prepend=False, append=False))
    starts, ends = edges[::2], edges[1::2] - 1
    high = int(min(size.high, limits.MAX_SIZE))
    capped = f", up to {high}" if high < limits.MAX_SIZE else ""
    if len(starts) == 1 and valid[-1]:
        return f"at least {starts[0]}{capped}"
    runs = [str(a) if a == b else f"{a} to {b}" for a, b in zip(starts[: _RUNS + 1], ends)]
    if len(runs) <= _RUNS and not valid[-1]:
        return " or ".join(runs)
    # Skip the first range, as a size of 1 often broadcasts, and the last, which the scan may cut.
    steps = {*np.diff(starts[1:]), *np.diff(ends[1:-1])}
    if len(steps) == 1 and ends[-1] + (step := int(steps.pop())) >= min(high, _SCAN - 1):
        if (starts == ends).all() and starts[0] % step == 0 and starts[1] - starts[0] == step:
            return f"a multiple of {step}{f' from {starts[0]}' if starts[0] else ''}{capped}"
        return f"{', '.join(runs[:_RUNS])} and so on, every {step}{capped}"
    return f"{', '.join(runs[:_RUNS])} or some larger sizes{capped}"


def in_words(condition: Dim, nested: bool = False) -> str:
    """A condition as a clause, such as `width equals 1 or width is at least 2*height`."""
    atom = condition.atom if isinstance(condition, Expr) else None
    if isinstance(atom, Apply) and atom.op in ("zero", "not_negative"):
        terms = terms_of(atom.args[0])
        left = from_terms({monomial: n for monomial, n in terms.items() if n > 0})
        right, equal = left - atom.args[0], atom.op == "zero"
        if isinstance(left, int):
            return f"{show(right)} {'equals' if equal else 'is at most'} {left}"
        return f"{show(left)} {'equals' if equal else 'is at least'} {show(right)}"
    if isinstance(atom, Apply) and atom.op in ("min", "max"):
        parts = (in_words(part, nested=True) for part in atom.args)
        text = (" and " if atom.op == "min" else " or ").join(parts)
        return f"({text})" if nested else text
    if isinstance(opposite := 1 - condition, Expr) and opposite.atom:
        return f"not ({in_words(opposite)})"
    return f"{show(condition)} is not 0"
