"""Finds concrete values for a model's symbolic sizes: from given inputs, or by a search."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from onnxcc import symbolic
from onnxcc.base.dtypes import Array
from onnxcc.frontend.infer.facts import Facts
from onnxcc.loops import Scalar, control
from onnxcc.loops.rewrite import Rewriter
from onnxcc.loops.scalar import const
from onnxcc.loops.scope import Check, Define, Size
from onnxcc.symbolic import Apply, Atom, Dim, Expr

_REACH = 1024  # how far on either side of a size to look for one that works


@dataclass
class Sizes:
    """Concrete sizes, derived from those of the inputs. `failed` is the first check that fails.

    An input that `feed` lacks is taken to be all ones, as a ratio is in a random feed.
    """

    values: dict[Atom, int]
    feed: Mapping[str, Array] = field(default_factory=dict)
    failed: Check | None = None
    passed: int = 0
    reads_inputs: bool = True  # If not, what follows from an input's values stays unknown.
    _roots: dict[Atom, frozenset[Atom]] = field(default_factory=dict)

    def known(self, dim: Dim) -> int | None:
        """The value, or None if it depends on data."""
        if not symbolic.leaves(dim) <= self.values.keys():
            return None
        return int(symbolic.evaluate(dim, self.values.__getitem__))

    def typical(self, dim: Dim) -> int:
        """The value, with a nominal guess for each size that depends on data."""
        return max(int(symbolic.evaluate(dim, lambda leaf: self.values.get(leaf, leaf.nominal))), 0)

    def roots(self, leaves: Iterable[Atom]) -> frozenset[Atom]:
        """The input sizes from which these sizes are derived."""
        return frozenset[Atom]().union(*(self._roots.get(leaf, (leaf,)) for leaf in leaves))

    def follow(self, items: Iterable[object]) -> None:
        """Interpret definitions and checks in order, entering the branches known to be taken."""
        for item in items:
            match item:
                case Define(size, value) if value.leaves <= self.values.keys():
                    result = Rewriter(self.values, self._element)(value)
                    if result.op == "const":
                        self.values[size] = int(result.detail)
                        self._roots[size] = self.roots(value.leaves)
                case Check() if self.known(item.condition) == 0:
                    self.failed = item
                case Check():
                    self.passed += 1
                case control.Branch() if (taken := self.known(item.condition)) is not None:
                    self.follow(item.arms[0 if taken else 1].items)
                case control.Repeat():  # what its body defines again has only its first value here
                    for inner in item.body.items:
                        if isinstance(inner, Define):
                            self.values.pop(inner.size, None)
            if self.failed:
                return

    def _element(self, load: Scalar, index: tuple[Dim, ...]) -> Scalar:
        tensor, place = load.detail, tuple(i for i in index if isinstance(i, int))
        if not (tensor.is_input and self.reads_inputs) or len(place) < len(index):
            return load
        given = self.feed.get(tensor.name)
        if given is None or any(not 0 <= i < size for i, size in zip(place, given.shape)):
            return const(1, load.dtype)
        return const(given[place], load.dtype)


def _steps(facts: Facts) -> list[object]:
    kinds = (Define, Check, control.Branch, control.Repeat)
    return [*facts.scope.plan, *(i for i in facts.scope.root.items if isinstance(i, kinds))]


def of_feed(facts: Facts, feed: Mapping[str, Array]) -> Sizes:
    """The sizes for inputs of the right ranks."""
    sizes = Sizes({size: feed[name].shape[at] for size, (name, at) in facts.sizes.items()}, feed)
    sizes.follow(_steps(facts))
    return sizes


def exactly(facts: Facts, wanted: Mapping[tuple[str, int], int]) -> Sizes:
    """What follows from the sizes `wanted` by (input, axis) alone. Any other is typical."""
    sizes = Sizes(
        {size: wanted.get(axis, size.nominal) for size, axis in facts.sizes.items()},
        reads_inputs=False,
    )
    sizes.follow(_steps(facts))
    return sizes


def choose(facts: Facts, wanted: Mapping[tuple[str, int], int]) -> Sizes:
    """Sizes that pass the model's checks, near those `wanted` by (input, axis) or else typical.

    This is a local search: each round makes the smallest change that gets past the first failing
    check. If no change does, the result has that check as `failed`.
    """
    steps = _steps(facts)

    def attempt(values: Mapping[Atom, int]) -> Sizes:
        sizes = Sizes({size: values[size] for size in facts.sizes})
        sizes.follow(steps)
        return sizes

    best = attempt({size: wanted.get(axis, size.nominal) for size, axis in facts.sizes.items()})
    while best.failed:
        trials = map(attempt, _moves(facts, best, best.failed.condition))
        better = next((t for t in trials if not t.failed or t.passed > best.passed), None)
        if better is None:
            return best
        best = better
    # Where two sizes broadcast, the model's author meant them to be equal.
    for condition in _equal_if_possible(facts):
        if best.known(condition) == 0:
            trials = map(attempt, _moves(facts, best, condition))
            best = next((t for t in trials if not t.failed and t.known(condition)), best)
    return best


def _moves(facts: Facts, sizes: Sizes, condition: Dim) -> Iterator[dict[Atom, int]]:
    """Nearby values for the sizes in a condition. A square image stays square if it can."""
    roots = sizes.roots(symbolic.leaves(condition))
    involved = [size for size in reversed(facts.sizes) if size in roots]
    alike: dict[tuple[str, int], list[Size]] = {}
    for size in involved:
        alike.setdefault((facts.sizes[size][0], sizes.values[size]), []).append(size)
    groups: list[Sequence[Size]] = [*alike.values()]
    groups += [[size] for group in groups if len(group) > 1 for size in group]
    for group in groups:
        now = sizes.values[group[0]]
        near = (now + sign * step for step in range(1, _REACH) for sign in (-1, 1))
        far = (int(group[0].low), *sizes.values.values(), *(2**power for power in range(11, 17)))
        for value in itertools.chain(near, far):
            moved = sizes.values | dict.fromkeys(group, value)
            # Trying the one condition first is far cheaper than following every step.
            direct = symbolic.leaves(condition) <= facts.sizes.keys()
            if value > 0 and not (direct and Sizes(moved).known(condition) == 0):
                yield moved


def _equal_if_possible(facts: Facts) -> list[Dim]:
    dims = {dim: None for tensor in facts.tensors.values() for dim in tensor.shape}
    atoms = {atom: None for dim in dims if isinstance(dim, Expr) for atom in dim.atoms()}
    return [
        symbolic.equal(*pair)
        for atom in atoms
        if isinstance(atom, Apply) and atom.op == "broadcast"
        for pair in itertools.pairwise(atom.args)
    ]
