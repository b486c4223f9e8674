"""An ensemble of decision trees as arrays, whichever of ONNX's encodings it came in."""

from dataclasses import dataclass
from enum import IntFlag

import numpy as np

from onnxcc.base.dtypes import Array
from onnxcc.base.errors import ModelError

_MOST_CATEGORIES = 1024  # a set has a bit for each whole number below its limit, at most this


class Outcome(IntFlag):
    """How a feature can compare with a threshold."""

    LESS = 1
    EQUAL = 2
    GREATER = 4
    MISSING = 8


@dataclass(frozen=True)
class Splits:
    """The inner nodes of all the trees. A root or a child is a split's number, or `~leaf`."""

    roots: Array
    features: Array
    thresholds: Array
    true_for: Array  # the outcomes that lead to the true child
    children: Array  # each split's false child, then its true child
    # For each split, the set of categories that leads to the true child, as the bits of a Python
    # integer: bit 1 for a missing value, and bit 2 + k for the number k. A split that has a set
    # has NaN as its threshold, and no outcomes.
    sets: Array | None = None


@dataclass(frozen=True)
class Leaves:
    """Entries that each give one leaf a weight for one target. A leaf may have any number."""

    count: int
    leaves: Array
    targets: Array
    weights: Array


def check(splits: Splits, leaves: Leaves, targets: int) -> None:
    """Refuse trees in which a walk could leave the tables, or never end."""
    count = len(splits.features)
    for name, values, low, high in (
        ("node", np.append(splits.roots, splits.children), -leaves.count, count),
        ("feature", splits.features, 0, 2**31),
        ("target", leaves.targets, 0, targets),
    ):
        if ((values < low) | (values >= high)).any():
            raise ModelError(f"has a tree that names a {name} which does not exist")
    # Splits are set aside once both their children are, and a cycle is what then remains.
    settled = np.arange(count + leaves.count) >= count
    pending = np.arange(count)
    while len(pending):
        ready = settled[splits.children[pending]].all(axis=1)
        if not ready.any():
            raise ModelError("has a tree with a cycle")
        settled[pending[ready]], pending = True, pending[~ready]


def with_sets(splits: Splits) -> Splits:
    """Merge each chain of tests for a category, as converters spell a set, into one split."""
    values, features = splits.thresholds, splits.features
    is_category = (values >= 0) & (values < _MOST_CATEGORIES) & (values == np.rint(values))
    is_category &= splits.true_for | Outcome.MISSING == Outcome.EQUAL | Outcome.MISSING
    sets, children = np.zeros(len(values), object), splits.children.copy()
    for split in np.flatnonzero(is_category).tolist():
        sets[split] = 4 << int(values[split]) | 2 * bool(splits.true_for[split] & Outcome.MISSING)
    for split in np.flatnonzero(is_category)[::-1].tolist():
        while (
            (after := children[split, 0]) >= 0
            and is_category[after]
            and (features[after], children[after, 1]) == (features[split], children[split, 1])
        ):
            sets[split], children[split, 0] = sets[split] | sets[after], children[after, 0]
    if np.array_equal(children, splits.children):
        return splits
    thresholds = np.where(is_category, np.nan, values)
    true_for = np.where(is_category, 0, splits.true_for)
    return _reachable(Splits(splits.roots, features, thresholds, true_for, children), sets)


def _reachable(splits: Splits, sets: Array) -> Splits:
    """Without the splits to which no root leads."""
    kept, found = np.zeros(len(sets), bool), splits.roots
    while len(found := np.unique(found[found >= 0])):
        kept[found], found = True, splits.children[found[~kept[found]]]
    numbers = kept.cumsum() - 1
    roots, children = (
        np.where(nodes < 0, nodes, numbers[nodes.clip(0)])
        for nodes in (splits.roots, splits.children[kept])
    )
    columns = splits.features[kept], splits.thresholds[kept], splits.true_for[kept]
    return Splits(roots, *columns, children, sets[kept])
