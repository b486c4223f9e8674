"""Tree ensembles: reads ONNX's two encodings of them into the form that `forest` runs."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxcc.base.dtypes import FLOAT32, FLOAT64, INT64, Array, DType
from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops.arguments import one_of
from onnxcc.frontend.ops.arithmetic import add_terms
from onnxcc.frontend.ops.ml.domain import ml_op, optional, required, samples
from onnxcc.frontend.ops.ml.forest import run_forest
from onnxcc.frontend.ops.ml.scores import (
    TRANSFORMS,
    Classified,
    both_classes,
    classified,
    labelled,
    transformed,
)
from onnxcc.frontend.ops.ml.splits import Leaves, Outcome, Splits
from onnxcc.loops import Tensor, where

# Both in the order of TreeEnsemble's codes for them.
_AGGREGATES = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}
_MODES = {
    "BRANCH_LEQ": Outcome.LESS | Outcome.EQUAL,
    "BRANCH_LT": Outcome.LESS,
    "BRANCH_GTE": Outcome.GREATER | Outcome.EQUAL,
    "BRANCH_GT": Outcome.GREATER,
    "BRANCH_EQ": Outcome.EQUAL,
    "BRANCH_NEQ": ~Outcome.EQUAL,
}
_MEMBER = len(_MODES)  # the code of BRANCH_MEMBER
_ORDERED = ~Outcome.MISSING

type Attributes = Mapping[str, Any]


def _working_type(x: Tensor) -> DType:
    return FLOAT64 if x.dtype == FLOAT64 else FLOAT32


def _columns(attributes: Attributes, count: int, *names: str) -> list[Array]:
    """Lists of integers that describe the same `count` things."""
    columns = [np.asarray(attributes.get(name, ()), INT64) for name in names]
    for name, column in zip(names, columns):
        if column.shape != (count,):
            raise ModelError(f"has {column.size} {name} and needs {count}")
    return columns


def _true_for(modes: Array, thresholds: Array, attributes: Attributes) -> Array:
    """The outcomes for which each node takes its true branch, from the codes of the modes."""
    outcomes = np.array([*_MODES.values(), Outcome.EQUAL])[modes]
    # Every comparison with a threshold of NaN comes out as it does for a missing value.
    fixed = np.where(outcomes & Outcome.MISSING, outcomes | _ORDERED, 0)
    outcomes = np.where(np.isnan(thresholds) & (modes != _MEMBER), fixed, outcomes)
    if len(attributes.get(name := "nodes_missing_value_tracks_true", ())):
        outcomes |= np.where(_columns(attributes, len(modes), name)[0], Outcome.MISSING, 0)
    return outcomes


def _without_nan(thresholds: Array) -> Array:
    return np.where(np.isnan(thresholds), 0, thresholds)


def _from_node_lists(attributes: Attributes, prefix: str, dtype: DType) -> tuple[Splits, Leaves]:
    """The older encoding, in which splits and leaves are all nodes with a tree and an id."""
    thresholds = required(attributes, "nodes_values").astype(dtype)
    weights = required(attributes, f"{prefix}_weights").astype(dtype)
    names = ("treeids", "nodeids", "featureids", "falsenodeids", "truenodeids")
    trees, ids, features, *branches = _columns(
        attributes, len(thresholds), *(f"nodes_{name}" for name in names)
    )
    weighted_trees, weighted_ids, targets = _columns(
        attributes, len(weights), f"{prefix}_treeids", f"{prefix}_nodeids", f"{prefix}_ids"
    )
    codes = {mode: code for code, mode in enumerate(_MODES)} | {"LEAF": -1}
    for mode in sorted(set(attributes["nodes_modes"])):
        one_of("the mode", mode, *codes)
    listed = {"nodes_modes": [codes[mode] for mode in attributes["nodes_modes"]]}
    (modes,) = _columns(listed, len(thresholds), "nodes_modes")
    is_split = modes >= 0
    numbers = np.where(is_split, is_split.cumsum() - 1, -(~is_split).cumsum())
    keys = (trees << 32) + ids
    order = np.argsort(keys, kind="stable")

    def find(tree: Array, node: Array) -> tuple[Array, Array]:
        """The numbers of some nodes, and whether each exists."""
        wanted = (tree << 32) + node
        places = order[np.searchsorted(keys[order], wanted).clip(max=len(keys) - 1)]
        return numbers[places], keys[places] == wanted

    children, found = find(trees[is_split, None], np.stack(branches, 1)[is_split])
    weighted, known = find(weighted_trees, weighted_ids)
    if not (found.all() and known.all()):
        raise ModelError("has a tree that names a node which does not exist")
    roots = numbers[np.sort(np.unique(trees, return_index=True)[1])]  # a tree's first node
    true_for = _true_for(modes, thresholds, attributes)[is_split]
    on_leaf = weighted < 0  # old converters gave weights to splits too
    return (
        Splits(roots, features[is_split], _without_nan(thresholds[is_split]), true_for, children),
        Leaves(int((~is_split).sum()), ~weighted[on_leaf], targets[on_leaf], weights[on_leaf]),
    )


def _with_members_chained(splits: Splits, tests: Array, values: Array) -> Splits:
    """Turn each test for membership of a set into a chain of tests for equality."""
    parts = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    if len(parts) < len(tests):
        raise ModelError(f"has too few membership_values for {len(tests)} sets")
    features, thresholds, true_for, children = (
        each.tolist()
        for each in (splits.features, splits.thresholds, splits.true_for, splits.children)
    )
    for split, part in zip(tests.tolist(), parts):
        first, *others = part[~np.isnan(part)].tolist() or [None]
        if first is None:
            true_for[split] &= Outcome.MISSING
        thresholds[split] = first or 0
        for value in others:  # each is put between the split and its false child
            features.append(features[split])
            thresholds.append(value)
            true_for.append(true_for[split])
            children.append(list(children[split]))
            children[split][0] = len(children) - 1
    columns = np.array(features), np.array(thresholds, splits.thresholds.dtype), np.array(true_for)
    return Splits(splits.roots, *columns, np.array(children))


def _scores(
    x: Tensor, splits: Splits, leaves: Leaves, targets: int, aggregate: str, base: Array | None
) -> Tensor:
    one_of("aggregate_function", aggregate, *_AGGREGATES)
    if targets < 1 or not len(splits.roots):
        raise ModelError("needs at least one tree and one target")
    if base is not None and len(base) not in (1, targets):
        raise ModelError(f"has {len(base)} base_values for {targets} scores")
    rows = samples(x, _working_type(x))
    totals = run_forest(rows, splits, leaves, targets, _AGGREGATES[aggregate])
    if aggregate == "AVERAGE":
        totals = totals.map(lambda v: v / len(splits.roots))
    elif aggregate != "SUM":  # a target for which no leaf had a weight is zero
        totals = totals.map(
            lambda v: where(v.eq(math.inf if aggregate == "MIN" else -math.inf), 0, v)
        )
    return add_terms(totals, None if base is None else Tensor.constant(base, rows.dtype))


@ml_op("TreeEnsembleRegressor")
def tree_ensemble_regressor(
    x: Tensor,
    *,
    aggregate_function: str = "SUM",
    n_targets: int = 1,
    post_transform: str = "NONE",
    **lists: Any,
) -> Tensor:
    forest = _from_node_lists(lists, "target", _working_type(x))
    scores = _scores(x, *forest, n_targets, aggregate_function, optional(lists, "base_values"))
    return transformed(scores, post_transform).cast(FLOAT32)


@ml_op("TreeEnsembleClassifier")
def tree_ensemble_classifier(
    x: Tensor, *, post_transform: str = "NONE", **lists: Any
) -> Classified:
    labels, base = required(lists, "classlabels"), optional(lists, "base_values")
    splits, leaves = _from_node_lists(lists, "class", _working_type(x))
    if len(labels) != 2 or len(np.unique(leaves.targets)) > 1:
        scores = _scores(x, splits, leaves, len(labels), "SUM", base)
        label, scores = classified(scores, labels, post_transform)
        return label, scores.cast(FLOAT32)
    # One score stands for both classes. It is a probability if nothing says otherwise.
    leaves = dataclasses.replace(leaves, targets=np.zeros_like(leaves.targets))
    score = _scores(x, splits, leaves, 1, "SUM", None if base is None else base[-1:])
    is_probability = post_transform in ("NONE", "PROBIT") and bool((leaves.weights >= 0).all())
    winners = score.map(lambda v: v > (0.5 if is_probability else 0), INT64)
    scores = both_classes(score, post_transform, complement=is_probability)
    return labelled(winners, labels), scores.cast(FLOAT32)


@ml_op("TreeEnsemble")
def tree_ensemble(
    x: Tensor,
    *,
    leaf_weights: Array,
    n_targets: int,
    nodes_splits: Array,
    tree_roots: list[int],
    aggregate_function: int = 1,
    membership_values: Array | None = None,
    post_transform: int = 0,
    **lists: Any,
) -> Tensor:
    one_of("aggregate_function", aggregate_function, *range(len(_AGGREGATES)))
    one_of("post_transform", post_transform, *range(len(TRANSFORMS)))
    dtype = _working_type(x)
    thresholds, weights = nodes_splits.ravel().astype(dtype), leaf_weights.ravel().astype(dtype)
    names = ("modes", "featureids", "falsenodeids", "truenodeids", "falseleafs", "trueleafs")
    modes, features, *links = _columns(lists, len(thresholds), *(f"nodes_{n}" for n in names))
    for mode in np.unique(modes).tolist():
        one_of("the mode", mode, *range(_MEMBER + 1))
    ids, is_leaf = np.stack(links[:2], 1), np.stack(links[2:], 1)
    roots = np.array(tree_roots, INT64)
    if min(ids.min(initial=0), roots.min(initial=0)) < 0:
        raise ModelError("has a tree that names a node which does not exist")
    true_for = _true_for(modes, thresholds, lists)
    splits = Splits(
        roots, features, _without_nan(thresholds), true_for, np.where(is_leaf, ~ids, ids)
    )
    if len(tests := np.flatnonzero(modes == _MEMBER)):
        members = np.zeros(0) if membership_values is None else membership_values
        splits = _with_members_chained(splits, tests, members.ravel().astype(dtype))
    (targets,) = _columns(lists, len(weights), "leaf_targetids")
    leaves = Leaves(len(weights), np.arange(len(weights)), targets, weights)
    scores = _scores(x, splits, leaves, n_targets, list(_AGGREGATES)[aggregate_function], None)
    return transformed(scores, list(TRANSFORMS)[post_transform]).cast(x.dtype)
