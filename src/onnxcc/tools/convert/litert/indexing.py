"""Reads a tensor at computed indices, with the cheapest operators that can.

Axes whose indices share a label are flattened and read together. Constant positions often turn out
to be a slice, a reshape or a transpose, and all else is a gather. Indices are clamped, since those
in padding and in branches not taken may be out of range. Assertions check all others.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial, reduce

import numpy as np

from onnxcc.base.dtypes import Array
from onnxcc.tools.convert.litert import arrays
from onnxcc.tools.convert.litert.arithmetic import apply, clamp
from onnxcc.tools.convert.litert.labeled import Extents, Label, Labeled, combined
from onnxcc.tools.convert.litert.network import Node


def read(source: Labeled, indices: Mapping[Label, Labeled]) -> Labeled:
    """Index `source` along each of its labels. The result has the labels of the indices."""
    ranges: dict[int, range] = {}
    names: dict[Label, Label] = {}
    harder = []
    for group in _groups(indices):
        index = position(source.extents, group, indices)
        run = _progression(index) if len(group) == 1 and len(index.extents) < 2 else None
        if run is None:
            harder.append((group, index))
        else:
            ranges[source.axes.index(group[0])] = run
            names[group[0]] = next(iter(index.extents), None)
    result = source.map(lambda node: arrays.sliced(node, ranges)).renamed(names)
    for group, index in harder:
        result = (
            _reshaped(result, group, index)
            or _transposed(result, group, indices)
            or _gathered(result, group, index)
        )
    return result


def _groups(indices: Mapping[Label, Labeled]) -> list[list[Label]]:
    groups: list[list[Label]] = []
    for axis, index in indices.items():
        linked = [g for g in groups if any(indices[a].extents.keys() & index.extents for a in g)]
        members = {axis}.union(*linked)
        groups = [*(g for g in groups if g not in linked), [a for a in indices if a in members]]
    return groups


def position(extents: Extents, axes: Sequence[Label], indices: Mapping[Label, Labeled]) -> Labeled:
    """The row-major position that the indices address, within the given axes."""
    terms, stride = [], 1
    for axis in reversed(axes):
        size, index = extents[axis], indices[axis]
        terms.append(Labeled(apply("mul", clamp(index.node, 0, size - 1), stride), index.axes))
        stride *= size
    return reduce(partial(combined, partial(apply, "add")), terms)


def _progression(index: Labeled, order: Sequence[Label] | None = None) -> range | None:
    if (array := index.in_layout(index.axes if order is None else order).array) is None:
        return None
    flat = array.ravel()
    first, step = int(flat[0]), int(flat[1] - flat[0]) if flat.size > 1 else 1
    even = step != 0 and (np.diff(flat) == step).all()
    return range(first, first + step * flat.size, step) if even else None


def _offsets_along(index: Labeled, label: Label) -> Array:
    """The offsets of the position along one label, from its first value."""
    assert index.node.array is not None
    line = index.node.array[tuple(slice(None) if a == label else 0 for a in index.axes)]
    return np.asarray(line - line[0])


def _reshaped(source: Labeled, axes: Sequence[Label], index: Labeled) -> Labeled | None:
    if index.node.array is None:
        return None
    order = sorted(index.extents, key=lambda label: -abs(int(_offsets_along(index, label)[1])))
    if (run := _progression(index, order)) is None:
        return None
    line, at = _flattened(source, axes)
    node = arrays.sliced(line.node, {at: run})
    return _unflattened(node, line.axes, at, {label: index.extents[label] for label in order})


def _gathered(source: Labeled, axes: Sequence[Label], index: Labeled) -> Labeled:
    line, at = _flattened(source, axes)
    node = arrays.gather(line.node, at, arrays.reshape(index.node, [index.node.size]))
    return _unflattened(node, line.axes, at, index.extents)


def _flattened(source: Labeled, axes: Sequence[Label]) -> tuple[Labeled, int]:
    """The source with some axes merged into one, and the position of that axis."""
    label = object()
    line = source.regrouped([(axes, {label: math.prod(source.extents[a] for a in axes)})])
    return line, line.axes.index(label)


def _unflattened(node: Node, axes: Sequence[Label], at: int, new: dict[Label, int]) -> Labeled:
    shape = (*node.shape[:at], *new.values(), *node.shape[at + 1 :])
    return Labeled(arrays.reshape(node, shape), (*axes[:at], *new, *axes[at + 1 :]))


def _digits(profile: Array) -> list[tuple[int, int]] | None:
    """The strides and sizes, outermost first, of the nested loops that give these offsets."""
    digits: list[tuple[int, int]] = []
    while profile.size > 1:
        stride = int(profile[1])
        breaks = np.flatnonzero(np.diff(profile) != stride)
        size = int(breaks[0]) + 1 if breaks.size else profile.size
        if profile.size % size or (np.diff(profile.reshape(-1, size)) != stride).any():
            return None
        digits.insert(0, (stride, size))
        profile = profile[::size]
    return digits


def _transposed(
    source: Labeled, axes: Sequence[Label], indices: Mapping[Label, Labeled]
) -> Labeled | None:
    """Recognise a reshape-transpose-reshape of all elements, as in DepthToSpace."""
    axes = [label for label in source.extents if label in axes]
    if any(indices[axis].node.array is None for axis in axes):
        return None
    index = position(source.extents, axes, indices)
    profiles = {label: _offsets_along(index, label) for label in index.extents}
    digits = {label: _digits(profile) or [(0, 0)] for label, profile in profiles.items()}
    inner, covered = {}, 1
    for stride, size in sorted(digit for each in digits.values() for digit in each):
        if stride != covered:
            return None
        inner[stride, size], covered = size, covered * size
    grids = np.ix_(*(profiles.get(label, np.zeros(1, int)) for label in index.axes))
    whole = covered == math.prod(source.extents[axis] for axis in axes)
    if not whole or not np.array_equal(sum(grids), np.asarray(index.node.array)):
        return None
    split = source.regrouped([(axes, dict(reversed(inner.items())))])
    return split.regrouped([(digits[label], {label: n}) for label, n in index.extents.items()])
