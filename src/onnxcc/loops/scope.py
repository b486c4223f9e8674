"""The trace that operator definitions append to: tensors, sizes and run-time checks.

Generated code has two phases. At plan time it knows the inputs' shapes and small input values,
checks them and lays out the arena. At run time the kernels execute, and find the sizes that depend
on data, such as a count of detections.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np

from onnxcc import symbolic
from onnxcc.base import limits
from onnxcc.base.errors import ModelError, UnsupportedError, quote
from onnxcc.loops.equalities import Equalities
from onnxcc.loops.scalar import Scalar
from onnxcc.symbolic import Apply, Dim, Expr, Symbol

FEW_TRIPS = 8
_SCAN = 512  # how many values to try in looking for the least size that meets a requirement
_DEEPEST_BOUND = 16  # a longer chain of sizes that bound each other is cut by a constant bound


class Origin(NamedTuple):
    """The ONNX node that a tensor or check came from."""

    op_type: str
    name: str

    def __str__(self) -> str:
        return f"{quote(self.op_type)[1:-1]} {quote(self.name)}"


class Size(Symbol):
    """A symbolic size. If `plan_time`, it is known before any kernel runs."""

    __slots__ = ("clamped", "depth", "meaning", "plan_time")
    clamped: bool  # it comes from data, and was clamped to the largest size
    depth: int  # the length of the chain of sizes behind its `limit`
    plan_time: bool
    meaning: str


@dataclass(eq=False)
class Define:
    """The statement `size = value`."""

    size: Size
    value: Scalar


@dataclass(eq=False)
class Check:
    """A condition that could not be proved, and so is tested by the generated code.

    Each `{}` in the message stands for one of `values`. A failure is an error, with two exceptions.
    With a `choice`, the model is compiled again with that assumption reversed. With a `waiver`, it
    is compiled again without this requirement.
    """

    condition: Dim
    message: str
    values: tuple[Dim, ...]
    origin: Origin
    choice: str | None = None
    waiver: str | None = None


@dataclass(eq=False)
class Block:
    """A sequence of tensors, routines, definitions, checks, assignments and control flow."""

    parent: Block | None = None
    items: list[object] = field(default_factory=list)
    known: dict[Hashable, Any] = field(default_factory=dict)  # checks, sizes and `once` results
    iteration: Size | None = None  # the counter of the loop whose body this is

    def recall(self, key: Hashable) -> Any:
        """Look a key up in `known`, here and then in the enclosing blocks."""
        block: Block | None = self
        while block is not None and key not in block.known:
            block = block.parent
        return None if block is None else block.known[key]


def is_plan_time(dim: Dim) -> bool:
    """Whether an expression's value is known before any kernel runs."""
    return all(isinstance(leaf, Size) and leaf.plan_time for leaf in symbolic.leaves(dim))


class Scope:
    """Everything recorded while one model is traced.

    `flipped` names the assumptions to reverse in this trace. A `cautious` scope makes no
    assumptions, so what it records holds for every input that the model accepts. A loop that
    carries a sequence is unrolled if it is known to make at most `most_unrolled` trips.
    """

    def __init__(
        self, flipped: frozenset[str] = frozenset(), most_unrolled: int = FEW_TRIPS
    ) -> None:
        self.root = self.block = Block()
        self.plan: list[Define | Check] = []
        self.origin = Origin("Model", "inputs")
        self.flipped = flipped
        self.cautious = False
        self.most_unrolled = most_unrolled
        self.choices: list[str] = []
        self.random: Any = None  # the Tensor of the seed and the run's number, if a node reads it
        self.vocabulary: dict[str, int] = {}  # the number that stands for each string
        # For each loop, the state sizes that vary, and the loops that may stop before their trip
        # count. An inner loop is traced repeatedly, and these save finding that out each time.
        self.varying: dict[Hashable, set[tuple[int, int]]] = {}
        self.stopping: set[Origin] = set()
        self._uses: dict[Hashable, int] = {}
        self._names: set[str] = set()
        self._equalities = Equalities()

    @contextmanager
    def active(self) -> Iterator[Scope]:
        token = _SCOPE.set(self)
        try:
            yield self
        finally:
            _SCOPE.reset(token)

    @contextmanager
    def nested(self, block: Block | None = None) -> Iterator[Block]:
        """Record into a conditionally executed block: a new one, or else the one given."""
        outer, self.block = self.block, block or Block(self.block)
        try:
            yield self.block
        finally:
            self.block = outer

    def checkpoint(self) -> Callable[[], None]:
        """A function that forgets what is traced from now on, so that it can be traced again.

        Plan-time sizes and checks stay. An assumption gets the same name each time.
        """
        block, origin, length = self.block, self.origin, len(self.block.items)
        known, choices = dict(block.known), len(self.choices)
        uses = {key: count for key, count in self._uses.items() if isinstance(key, Origin)}

        def restore() -> None:
            self.origin = origin
            del block.items[length:], self.choices[choices:]
            planned = {item.size.expr for item in self.plan if isinstance(item, Define)}
            block.known = known | {k: v for k, v in block.known.items() if v in planned}
            self._uses = uses | {k: n for k, n in self._uses.items() if not isinstance(k, Origin)}

        return restore

    def count(self, key: Hashable) -> int:
        """How many times this has been called with the key, this call included."""
        self._uses[key] = self._uses.get(key, 0) + 1
        return self._uses[key]

    def size(
        self, name: str, meaning: str, *, plan_time: bool, low: int, limit: Dim, nominal: int
    ) -> Size:
        """Create a size. Its name is made unique, and `meaning` describes it to users."""
        unique = name
        while unique in self._names:
            unique = f"{name}_{self.count(name) + 1}"
        self._names.add(unique)
        below = (leaf.depth for leaf in symbolic.leaves(limit) if isinstance(leaf, Size))
        if (depth := 1 + max(below, default=0)) > _DEEPEST_BOUND:
            depth, limit = 1, int(min(symbolic.bounds(limit)[1], limits.MAX_SIZE))
        size = Size(unique, low, limit, nominal)
        size.depth, size.plan_time, size.meaning = depth, plan_time, meaning
        size.clamped = False
        return size

    def canonical(self, dim: Dim) -> Dim:
        """The simplest expression that the plan-time checks so far prove equal to this one."""
        return self._equalities.canonical(dim)

    def check(self, check: Check) -> None:
        self.block.known[check.condition] = 1
        if self.block is self.root and all(map(is_plan_time, (check.condition, *check.values))):
            self.plan.append(check)
            self._learn(check.condition)
        else:
            self.block.items.append(check)

    def equate(self, left: Dim, right: Dim) -> None:
        """Record that a check makes two sizes equal. Only a plan-time check has any effect."""
        if self.block is self.root and is_plan_time(left - right):
            self._equalities.equate(left, right)

    def _learn(self, condition: Dim) -> None:
        """Tighten the symbols' bounds, which is safe as plan-time checks precede all other code."""
        atom = condition.atom if isinstance(condition, Expr) else None
        *others, newest = sorted(symbolic.leaves(condition), key=lambda leaf: leaf.serial)
        assert isinstance(newest, Size)
        line = isinstance(atom, Apply) and symbolic.split_linear(atom.args[0], newest)
        if isinstance(atom, Apply) and line and isinstance(slope := line[0], int):
            rest = line[1]
            lone = isinstance(rest, int) or _lone(rest * -slope)
            if atom.op == "zero" and abs(slope) == 1 and lone:
                self._equalities.replace(newest, rest * -slope)
                return
            if atom.op == "not_negative" and isinstance(rest, int) and slope:
                if slope > 0:
                    newest.narrow(low=-(rest // slope))
                else:
                    newest.narrow(high=rest // -slope)
                return
        if not others and isinstance(low := newest.low, int):
            valid = symbolic.evaluate(condition, lambda _: np.arange(low, low + _SCAN))
            if valid.any():
                newest.narrow(low=low + int(valid.argmax()))


def _lone(dim: Dim) -> bool:
    return isinstance(dim, Expr) and isinstance(dim.atom, Symbol)


_SCOPE: ContextVar[Scope] = ContextVar("scope")


def current_scope() -> Scope:
    return _SCOPE.get()


def once[T](make: Callable[..., T], *arguments: Hashable) -> T:
    """What `make(*arguments)` gives, traced only once for all the nodes that can see its result."""
    block, key = current_scope().block, (make, arguments)
    if (found := block.recall(key)) is None:
        found = block.known[key] = make(*arguments)
    return cast("T", found)


def holds(condition: Dim) -> bool:
    """Whether a condition is proved, or has been checked in this block or an enclosing one."""
    scope = current_scope()
    condition = scope.canonical(condition)
    return symbolic.proved(condition) or scope.block.recall(condition) == 1


def require(condition: Dim, message: str, *values: Dim, waiver: str | None = None) -> None:
    """Prove a condition on sizes, or else check it at run time.

    The message follows the node's name: `"needs a square matrix and gets {} by {}"`.
    """
    if holds(condition):
        return
    scope = current_scope()
    condition = scope.canonical(condition)
    if condition == 0:
        raise ModelError(message.format(*map(symbolic.show, values)))
    scope.check(Check(condition, message, values, scope.origin, waiver=waiver))


def require_unless_waived(waiver: str, condition: Dim, message: str, *values: Dim) -> bool:
    """Require a condition that only degenerate sizes break. Returns whether it was required.

    It is not required if it can never hold, or if the model is being recompiled because the check
    failed. The caller must then handle every size. Many nodes may share one `waiver` name.
    """
    if not holds(condition) and (waiver in current_scope().flipped or holds(1 - condition)):
        return False
    require(condition, message, *values, waiver=waiver)
    return True


def require_equal(left: Dim, right: Dim, message: str) -> Dim:
    """Require two sizes to be equal, and return the simpler. They fill the message's two `{}`."""
    scope = current_scope()
    left, right = scope.canonical(left), scope.canonical(right)
    if left == right:
        return left
    require(symbolic.equal(left, right), message, left, right)
    simpler, other = sorted((left, right), key=lambda d: (not is_plan_time(d), symbolic.weight(d)))
    scope.equate(simpler, other)
    return scope.canonical(simpler)


def choose(condition: Dim, what: str, expected: bool | None = None) -> bool:
    """Decide a condition on which the structure of the code depends, such as a rank.

    If it cannot be proved either way, it is assumed to be as `expected`, or else as it is for
    typical sizes. A guard checks that, and the runtime compiles the other case if the guard fails.
    """
    scope = current_scope()
    condition = scope.canonical(condition)
    if holds(condition) or holds(1 - condition):
        return holds(condition)
    if scope.cautious:
        raise UnsupportedError(f"depends on whether {what}, which only a run can tell")
    key = f"{scope.origin}#{scope.count(scope.origin)}"
    if expected is None:
        expected = bool(symbolic.nominal(condition))
    outcome = expected != (key in scope.flipped)
    message = f"was compiled for the case that {what} is {str(outcome).lower()}"
    scope.choices.append(key)
    scope.check(Check(condition if outcome else 1 - condition, message, (), scope.origin, key))
    return outcome


def assume(condition: Dim, what: str) -> bool:
    """Whether to take a fast path that is valid under a condition which nearly always holds.

    The caller's general path must be correct whether or not the condition holds.
    """
    return holds(condition) if current_scope().cautious else choose(condition, what, True)
