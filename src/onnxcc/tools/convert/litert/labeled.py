"""Tensors with labelled axes, which make layout changes lazy.

A transpose only changes labels, and a broadcast leaves a label out. Elements move only when an
operator needs another order, so a convolution's NHWC result stays NHWC for the next one.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from onnxcc.tools.convert.litert import arrays
from onnxcc.tools.convert.litert.network import Node, check_size, constant

type Label = Hashable
type Extents = Mapping[Label, int]


class Labeled:
    """A node with a label for each axis (None for size 1). It broadcasts along other labels."""

    def __init__(self, node: Node, axes: Sequence[Label]) -> None:
        self.node = node
        pairs = list(zip(axes, node.shape, strict=True))
        self.axes: list[Label] = [None if size == 1 else label for label, size in pairs]
        self.extents: dict[Label, int] = {label: size for label, size in pairs if size != 1}

    @staticmethod
    def plain(node: Node) -> Labeled:
        """A tensor whose axes are labelled by their numbers."""
        return Labeled(node, range(node.rank))

    @staticmethod
    def iota(label: Label, extent: int) -> Labeled:
        """The vector 0, 1, 2... along a label."""
        check_size([extent])
        return Labeled(constant(np.arange(extent)), [label])

    def map(self, function: Callable[[Node], Node]) -> Labeled:
        """Apply a function that keeps the axes in their places."""
        return Labeled(function(self.node), self.axes)

    def renamed(self, names: Mapping[Label, Label]) -> Labeled:
        return Labeled(self.node, [names.get(label, label) for label in self.axes])

    def arranged(self, groups: Sequence[Sequence[Label]], extents: Extents | None = None) -> Node:
        """Transpose and reshape so that each group of labels becomes one axis.

        A label that this tensor lacks is broadcast to its size in `extents`, or else has size 1.
        """
        labels = [label for group in groups for label in group]
        units = [axis for axis, label in enumerate(self.axes) if label is None]
        order = [self.axes.index(label) for label in labels if label in self.extents]
        node = arrays.transpose(self.node, units + order)
        node = arrays.reshape(node, [self.extents.get(label, 1) for label in labels])
        sizes = {**(extents or {}), **self.extents}
        node = arrays.broadcast_to(node, [sizes.get(label, 1) for label in labels])
        return arrays.reshape(node, [math.prod(sizes.get(a, 1) for a in group) for group in groups])

    def in_layout(self, axes: Sequence[Label], extents: Extents | None = None) -> Node:
        """Transpose and broadcast so that the axes are in the given order."""
        return self.arranged([[label] for label in axes], extents)

    def regrouped(self, changes: Sequence[tuple[Sequence[Label], Extents]]) -> Labeled:
        """Flatten each given sequence of labels, and split it into new labelled axes."""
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
        return Labeled(node, [label for label, _ in result])

    def fitted(self, extents: Extents) -> Labeled:
        """Cropped, or padded with zeros, to the given extents."""
        wanted = {a: extents[label] for a, label in enumerate(self.axes) if label in extents}
        shape = self.node.shape
        node = arrays.sliced(self.node, {a: range(min(n, shape[a])) for a, n in wanted.items()})
        padding = {a: (0, max(n - shape[a], 0)) for a, n in wanted.items()}
        return Labeled(arrays.pad(node, padding), self.axes)


def common_axes(inputs: Sequence[Labeled], more: Sequence[Label] = ()) -> list[Label]:
    """A layout for the labels of all operands, and for `more`, that transposes little."""
    lead, *others = sorted(
        inputs, key=lambda f: (f.node.array is not None, -f.node.size, -f.node.depth)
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


def combined(function: Callable[..., Node], *inputs: Labeled) -> Labeled:
    """Apply an elementwise function."""
    axes = common_axes(inputs)
    return Labeled(function(*(tensor.in_layout(axes) for tensor in inputs)), axes)


def joined(parts: Sequence[Labeled], extents: Sequence[Extents], label: Label) -> Labeled:
    """Concatenate tensors, which have the given extents, along a label."""
    axes = common_axes(parts, list(extents[0]))
    nodes = [part.in_layout(axes, sizes) for part, sizes in zip(parts, extents)]
    return Labeled(arrays.concatenate(nodes, axes.index(label)), axes)


def in_rows(tensor: Labeled, extents: Extents, along: Sequence[Label]) -> tuple[Node, list[Label]]:
    """Merge the axes `along` into the last one. Also returns the other axes' labels."""
    others = [label for label in common_axes([tensor], list(extents)) if label not in along]
    return tensor.arranged([*([label] for label in others), along], extents), others
