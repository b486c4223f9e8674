"""Validates the results of TopK and NonMaxSuppression, which ties make ambiguous."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import Array

_OVERLAP_ROUNDING = 1e-5  # the rounding error allowed in an intersection over union

Inputs = Sequence[Array | None]


def _is_top_k(
    node: ir.Node, inputs: Inputs, actual: Sequence[Array], expected: Sequence[Array]
) -> bool:
    """The values equal the reference's, and the indices are distinct and point at them."""
    x, axis = inputs[0], node.attributes.get_int("axis", -1)
    assert x is not None
    if [each.shape for each in actual] != [each.shape for each in expected] or len(actual) < 2:
        return False
    (values, indices), wanted = actual, expected[0]
    if ((indices < 0) | (indices >= x.shape[axis])).any():
        return False
    if (np.diff(np.sort(indices, axis), axis=axis) == 0).any():
        return False
    if not np.array_equal(np.take_along_axis(x, indices, axis), values, equal_nan=True):
        return False
    if not node.attributes.get_int("sorted", 1):
        values, wanted = np.sort(values, axis), np.sort(wanted, axis)
    return np.array_equal(values, wanted, equal_nan=True)


def _is_suppression(
    node: ir.Node, inputs: Inputs, actual: Sequence[Array], expected: Sequence[Array]
) -> bool:
    """The rows are sorted by image and class, and each group is a valid greedy selection."""
    boxes, scores, *limits = (*inputs, None, None, None)
    assert boxes is not None and scores is not None
    most, overlap, floor = (
        default if given is None or not given.size else given.item()
        for given, default in zip(limits, (0, 0.0, -np.inf))
    )
    (rows,) = actual
    if rows.shape[1:] != (3,) or ((rows < 0) | (rows >= scores.shape)).any():
        return False
    groups = rows[:, 0] * scores.shape[1] + rows[:, 1]
    if (np.diff(groups) < 0).any():
        return False
    first, second = np.split(boxes.astype(np.float64), 2, axis=-1)
    if node.attributes.get_int("center_point_box", 0):
        first, second = first - second / 2, first + second / 2
    corners = np.stack([np.minimum(first, second), np.maximum(first, second)], axis=2)
    return all(
        _is_greedy(rows[groups == group, 2], corners[at[0]], scores[at], most, overlap, floor)
        for group, at in enumerate(np.ndindex(scores.shape[:2]))
    )


def _is_greedy(
    picks: Array, corners: Array, scores: Array, most: float, overlap: float, floor: float
) -> bool:
    """Each pick has the best remaining score, and no box remains unless `most` were picked."""
    allowed = scores > floor  # boxes that may remain, as an overlap at the threshold may round
    required = allowed.copy()  # boxes that certainly remain
    for pick in picks:
        if not allowed[pick] or (scores[required] > scores[pick]).any():
            return False
        overlaps = _overlaps(corners, corners[pick])
        allowed &= overlaps <= overlap + _OVERLAP_ROUNDING
        required &= (overlaps <= overlap - _OVERLAP_ROUNDING) | (overlaps == 0)
        allowed[pick] = required[pick] = False
    return len(picks) == most or (len(picks) < most and not required.any())


def _overlaps(boxes: Array, box: Array) -> Array:
    """Intersection over union. A box is its lowest corner and its highest."""
    with np.errstate(all="ignore"):
        sides = np.minimum(boxes[:, 1], box[1]) - np.maximum(boxes[:, 0], box[0])
        shared = np.maximum(sides, 0).prod(-1)
        both = (boxes[:, 1] - boxes[:, 0]).prod(-1) + (box[1] - box[0]).prod()
        overlaps: Array = np.nan_to_num(shared / (both - shared))
    return overlaps


VALIDATORS: dict[str, Callable[[ir.Node, Inputs, Sequence[Array], Sequence[Array]], bool]] = {
    "TopK": _is_top_k,
    "NonMaxSuppression": _is_suppression,
}
"""For each operator, whether a result that differs from the reference's is still valid."""
