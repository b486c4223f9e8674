"""Tensors whose axes have labels, so that their order in memory is free.

A transpose only changes labels, and a broadcast leaves one out. Elements move when an operator asks
for an order that they are not in. A convolution leaves its result as NHWC, and so it stays.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from onnxcc.tools.convert.litert import arrays
from onnxcc.tools.convert.litert.network import Node, check_size, constant

Label: TypeAlias = Hashable
Extents: TypeAlias = Mapping[Label, int]


class Field:
    """`axes` labels those of `node`, with None for size 1. It is the same along other labels."""

    def __init__(self, node: Node, axes: Sequence[Label]) -> None:
        self.node = node
        pairs = list(zip(axes, node.shape, strict=True))
        self.axes: list[Label] = [None if size == 1 else label for label, size in pairs]
        self.extents: dict[Label, int] = {label: size for label, size in pairs if size != 1}

    @staticmethod
    def plain(node: Node) -> Field:
        """A tensor whose axes are labelled by their numbers."""
        return Field(node, range(node.rank))

    @staticmethod
    def counting(label: Label, extent: int) -> Field:
        """The position along an axis."""
        check_size([extent])
        return Field(constant(np.arange(extent)), [label])

    def map(self, function: Callable[[Node], Node]) -> Field:
        """Apply a function that keeps the axes in their places."""
        return Field(function(self.node), self.axes)

    def renamed(self, names: Mapping[Label, Label]) -> Field:
        return Field(self.node, [names.get(label, label) for label in self.axes])

    def arranged(self, groups: Sequence[Sequence[Label]], extents: Extents | None = None) -> Node:
        """The elements with an axis for each group of labels.

        They are repeated along a label that this lacks if it has one of the `extents`.
        """
        labels = [label for group in groups for label in group]
        units = [axis for axis, label in enumerate(self.axes) if label is None]
        order = [self.axes.index(label) for label in labels if label in self.extents]
        node = arrays.transpose(self.node, units + order)
        node = arrays.reshape(node, [self.extents.get(label, 1) for label in labels])
        sizes = {**(extents or {}), **self.extents}
        node = arrays.broadcast_to(node, [sizes.get(label, 1) for label in labels])
        return arrays.reshape(node, [math.prod(sizes.get(a, 1) for a in group) for group in groups])

    def laid(self, axes: Sequence[Label], extents: Extents | None = None) -> Node:
        """The elements with an axis for each label."""
        return self.arranged([[label] for label in axes], extents)

    def regrouped(self, changes: Sequence[tuple[Sequence[Label], Extents]]) -> Field:
        """Read each sequence of labels as one run of elements, and cut it into new axes."""
        groups: list[Sequence[Label]] = []
        result: list[tuple[Label, int]] = []
        for label, size in zip(self.axes, self.node.shape):
            old, new = next(
                (pair for pair in changes if label in pair[0]), ([label], {label: size})
            )
            if label is None or old not in groups:
                groups.append(old)
                result += new.items()
        node = arrays.reshape(self.arranged(groups), [size for _, size in result])
        return Field(node, [label for label, _ in result])

    def fitted(self, extents: Extents) -> Field:
        """Cropped, or padded with zeros, to the given extents."""
        wanted = {a: extents[label] for a, label in enumerate(self.axes) if label in extents}
        shape = self.node.shape
        node = arrays.sliced(self.node, {a: range(min(n, shape[a])) for a, n in wanted.items()})
        padding = {a: (0, max(n - shape[a], 0)) for a, n in wanted.items()}
        return Field(arrays.pad(node, padding), self.axes)


def common_axes(fields: Sequence[Field], more: Sequence[Label] = ()) -> list[Label]:
    """An order for the labels of all the fields, and for `more`, that moves few elements."""
    lead, *others = sorted(
        fields, key=lambda f: (f.node.array is not None, -f.node.size, -f.node.depth)
    )
    axes = list(lead.axes)
    for theirs in (*(other.axes for other in others), more):
        place = 0
        for position, label in enumerate(theirs, -len(theirs)):
            if label is not None and label not in axes:
                if place - len(axes) <= position and axes[position] is None:
                    axes[position] = label
                else:
                    axes.insert(max(place, len(axes) + 1 + position), label)
            place = place if label is None else axes.index(label) + 1
    return axes


def combined(function: Callable[..., Node], *fields: Field) -> Field:
    """Apply an elementwise function."""
    axes = common_axes(fields)
    return Field(function(*(field.laid(axes) for field in fields)), axes)


def joined(parts: Sequence[Field], extents: Sequence[Extents], label: Label) -> Field:
    """Concatenate fields, which have the given extents, along a label."""
    axes = common_axes(parts, list(extents[0]))
    nodes = [part.laid(axes, sizes) for part, sizes in zip(parts, extents)]
    return Field(arrays.concatenate(nodes, axes.index(label)), axes)


def in_rows(field: Field, extents: Extents, along: Sequence[Label]) -> tuple[Node, list[Label]]:
    """The elements with `along` merged into a last axis, and the labels of the axes before it."""
    others = [label for label in common_axes([field], list(extents)) if label not in along]
    return field.arranged([*([label] for label in others), along], extents), others
