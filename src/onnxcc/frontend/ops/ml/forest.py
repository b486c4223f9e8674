"""Runs an ensemble of decision trees from tables, with no branch that depends on a comparison.

The two children of a split lie side by side, so that a step down is

    node += jump[node] + (whether the sample takes the second child)

A leaf jumps by zero and its comparison never holds, so it stays where it is. Several trees can
therefore be walked in lockstep, which hides the latency of each one's chain of loads.
"""

from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from onnxcc import symbolic
from onnxcc.base.dtypes import BOOL, INT32, INT64, UINT32, Array
from onnxcc.frontend.ops.ml.splits import Leaves, Outcome, Splits, check, with_sets
from onnxcc.loops import Routine, Scalar, Tensor, apply, cast, require, where
from onnxcc.loops.primitives import PRIMITIVES
from onnxcc.loops.scalar import identity_of
from onnxcc.symbolic import Dim

_LOCKSTEP = 8  # trees that are walked together
_BLOCK = 64  # samples that go through those trees while they are in the cache
_CYCLES_PER_TREE = 25


def _table(values: Array) -> Tensor:
    """Integers in the narrowest type that holds them."""
    ends = int(values.min(initial=0)), int(values.max(initial=0))
    return Tensor.constant(values, np.result_type(*map(np.min_scalar_type, ends)))


def _flags(second: Array, compares: Array) -> dict[Outcome, Array | None]:
    """For each outcome that can lead to a second child, at which splits; or None for all."""
    flags: dict[Outcome, Array | None] = {}
    for outcome in Outcome:
        if (taken := second & outcome > 0).any():
            # A threshold of NaN stops the other outcomes at a leaf, but not a missing value.
            always = taken[compares].all() and outcome is not Outcome.MISSING
            flags[outcome] = None if always else taken
    return flags


def _oriented(splits: Splits) -> tuple[Array, dict[Outcome, Array | None]]:
    """Each split's children in the order that is cheapest to test, and the `_flags` for that."""
    true_for, compares = splits.true_for, ~np.isnan(splits.thresholds)
    choices = []
    for to_first in Outcome:
        swapped = true_for & to_first > 0
        choices.append((swapped, _flags(np.where(swapped, ~true_for, true_for), compares)))
    swapped, flags = min(choices, key=lambda c: sum(1 if f is None else 3 for f in c[1].values()))
    return np.where(swapped[:, None], splits.children[:, ::-1], splits.children), flags


class _Sets:
    """Tests a sample's category against a split's set."""

    def __init__(self, x: Tensor, sets: Array) -> None:
        distinct, numbers = np.unique(sets, return_inverse=True)
        words = -(-int(distinct[-1]).bit_length() // 32)
        rows = [np.frombuffer(each.to_bytes(4 * words, "little"), "<u4") for each in distinct]
        self._words, self._numbers = Tensor.constant(np.concatenate(rows)), _table(numbers * words)

        def bit(value: Scalar) -> Scalar:  # 0 is in no set
            known = (value >= 0) & (value < 32 * words - 2) & value.eq(apply("floor", value))
            return where(known, value + 2, (~value.eq(value)).cast(value.dtype))

        self._bits = x.map(bit, INT32).stored()

    def contains(self, sample: Dim, feature: Dim, node: Dim) -> Scalar:
        bit = self._bits[sample, feature].cast(UINT32)
        word = self._words[self._numbers[node].index() + apply("shr", bit, 5).index()]
        return (apply("shr", word, bit & 31) & 1).cast(INT32)


class _Nodes:
    """The tables of the nodes, of which each split has a pair: one for either child."""

    def __init__(self, x: Tensor, splits: Splits) -> None:
        children, flags = _oriented(splits)
        count, roots = len(children), splits.roots
        # Each root gets a pair too, just before that of its children, so that jumps stay short.
        order = np.argsort(np.append(np.arange(count), roots - 0.5), kind="stable")
        places = 2 * np.argsort(order)
        self._held = np.append(children, np.stack([roots, roots], 1), axis=0)[order].ravel()
        self.roots = _table(places[count:])
        jumps = self._of_splits(places[:count], 0) - np.arange(len(self._held))
        self.jumps = _table(np.where(self._held < 0, 0, jumps))
        self._x, self._features = x, _table(self._of_splits(splits.features, 0))
        self._thresholds = Tensor.constant(self._of_splits(splits.thresholds, np.nan))
        self._flags = {
            outcome: None if taken is None else _table(self._of_splits(taken, False))
            for outcome, taken in flags.items()
        }
        self._sets = None if splits.sets is None else _Sets(x, self._of_splits(splits.sets, 0))

    def _of_splits(self, by_split: Array, for_leaves: float) -> Array:
        """A table by node, from one by split."""
        padded: Array = np.append(by_split, np.array(for_leaves, by_split.dtype))
        return padded[np.maximum(self._held, -1)]

    def of_leaves(self, by_leaf: Array) -> Array:
        """A table by node, from one by leaf."""
        return by_leaf[(~self._held).clip(0)]

    def step(self, sample: Dim, node: Dim) -> Scalar:
        """How far it is to the next node."""
        feature, threshold = self._features[node].index(0), self._thresholds[node]
        value = self._x[sample, feature]
        tests = {
            Outcome.LESS: value < threshold,
            Outcome.EQUAL: value.eq(threshold),
            Outcome.GREATER: value > threshold,
            Outcome.MISSING: ~value.eq(value),
        }
        terms = [self._sets.contains(sample, feature, node)] if self._sets else []
        for outcome, flags in self._flags.items():
            terms.append(tests[outcome].cast(INT32) & (flags[node].cast(INT32) if flags else 1))
        return self.jumps[node].cast(INT32) + reduce(Scalar.__or__, terms, cast(0, INT32))


class _Weights:
    """The leaves' weights: a row for each leaf, or a target and a weight where that is all."""

    def __init__(self, nodes: _Nodes, leaves: Leaves, targets: int, primitive: str) -> None:
        dtype = leaves.weights.dtype
        neutral = identity_of(primitive, dtype).detail
        used = leaves.weights != neutral
        rows, columns = leaves.leaves[used], leaves.targets[used]
        self._single = len(np.unique(rows * targets + columns)) == len(np.unique(rows))
        self.width = 1 if self._single else targets
        weights = np.full((leaves.count, self.width), neutral, dtype)
        join: Any = PRIMITIVES[primitive].numpy
        join.at(weights, (rows, columns % self.width), leaves.weights[used])
        first = np.zeros(leaves.count, INT64)
        first[rows] = columns * self._single
        self._first = _table(nodes.of_leaves(first)) if first.any() else None
        self._rows = None
        if self._single:
            self._weights = Tensor.constant(nodes.of_leaves(weights))
        else:
            distinct, numbers = np.unique(weights, axis=0, return_inverse=True)
            self._weights, self._rows = Tensor.constant(distinct), _table(nodes.of_leaves(numbers))

    def target(self, node: Dim, k: Dim) -> Dim:
        return self._first[node].index(0) if self._first else k

    def weight(self, node: Dim, k: Dim) -> Scalar:
        return self._weights[self._rows[node].index(0) if self._rows else node, k]


def run_forest(x: Tensor, splits: Splits, leaves: Leaves, targets: int, primitive: str) -> Tensor:
    """For each sample and target, the weights reached, joined in order by add, min or max.

    The samples, the thresholds and the weights have one type.
    """
    check(splits, leaves, targets)
    splits = with_sets(splits)
    needed = int(splits.features.max(initial=0)) + 1
    require(x.shape[1] >= needed, f"gets {{}} features and needs {needed}", x.shape[1])
    trees, count = len(splits.roots), x.shape[0]
    groups = -(-trees // _LOCKSTEP)
    lanes = -(-trees // groups)
    # The last group is filled up with trees that are one more leaf, which has no weights.
    leaves = replace(leaves, count=leaves.count + 1)
    roots = np.append(splits.roots, np.full(groups * lanes - trees, -leaves.count))
    nodes = _Nodes(x.stored(), replace(splits, roots=roots))
    weights = _Weights(nodes, leaves, targets, primitive)

    def add_group(routine: Routine, totals: Tensor, sample: Dim, group: Dim) -> None:
        walkers = [routine.local(nodes.roots[group * lanes + k], INT32) for k in range(lanes)]
        jumps = (nodes.jumps[walker.index].cast(INT32) for walker in walkers)
        with routine.repeat_while(reduce(Scalar.__or__, jumps).cast(BOOL)):
            for walker in walkers:
                walker.set(walker.value + nodes.step(sample, walker.index))
        with routine.loop(weights.width) as k:
            for walker in walkers:
                place = sample, weights.target(walker.index, k)
                total = apply(primitive, totals[place], weights.weight(walker.index, k))
                routine.store(totals, place, total)

    with Routine() as routine:
        totals = routine.tensor((count, targets), x.dtype)
        cycles = _BLOCK * trees * _CYCLES_PER_TREE
        with routine.parallel_loop(symbolic.ceil_div(count, _BLOCK), cycles) as block:
            start = block * _BLOCK
            length = symbolic.clamp(count - start, 0, _BLOCK)
            with routine.loops((length, targets)) as (row, target):
                routine.store(totals, (start + row, target), identity_of(primitive, x.dtype))
            with routine.loops((groups, length)) as (group, row):
                add_group(routine, totals, start + row, group)
    return totals
