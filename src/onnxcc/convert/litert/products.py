"""Matrix products and convolutions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxcc.convert.litert import arrays
from onnxcc.convert.litert.fields import Extents, Field, Label
from onnxcc.convert.litert.network import Node, Steps, constant, operator
from onnxcc.dtypes import FLOAT32, INT64
from onnxcc.ops.windows import Window, split_padding


def _no_bias(channels: int) -> Node:
    return constant(np.zeros(channels), FLOAT32)


def as_floats(x: Node) -> Node:
    """LiteRT multiplies integers only as quantized values. Sums up to 2**24 are exact as floats."""
    if x.dtype != FLOAT32 and x.array is not None and np.ptp(x.array.astype(INT64)) < 256:
        zero = np.asarray(-128 - int(x.array.min()))  # with which they are stored as int8
        if x.array.min() <= 0 <= x.array.max():
            return constant(x.array, FLOAT32, Steps(np.ones((), FLOAT32), zero))
    return arrays.cast(x, FLOAT32)


def contracted(left: Field, right: Field, summed: Extents) -> Field | None:
    """The sums of products over some labels, if they are a matrix product."""
    dtype = left.node.dtype
    if left.node.array is not None:
        left, right = right, left
    depth = [label for label in left.extents if label in summed]
    batch = [label for label in left.extents if label in right.extents and label not in summed]
    rows = [label for label in left.extents if label not in right.extents]
    columns = [label for label in right.extents if label not in left.extents]
    shared = all(label in left.extents and label in right.extents for label in summed)
    if not shared or not (rows or columns) or left.node.array is not None or dtype == INT64:
        return None
    left, right = left.map(as_floats), right.map(as_floats)
    if right.node.array is not None and not batch:
        x, weights = left.arranged([rows, depth]), right.arranged([columns, depth])
        shape = (x.shape[0], weights.shape[0])
        result = operator("FULLY_CONNECTED", x, weights, _no_bias(shape[1]), shape=shape)
    else:
        turned = bool(columns) and next(reversed(right.extents)) in depth
        a = left.arranged([(), batch, rows, depth])
        b = right.arranged([(), batch, columns, depth] if turned else [(), batch, depth, columns])
        sizes = (*a.shape[:3], b.shape[2 if turned else 3])
        result = operator("BATCH_MATMUL", a, b, shape=sizes, adjY=turned)
    extents = left.extents | right.extents
    axes: list[Label] = [None] * (left.axes[0] is None) + batch + rows + columns
    result = arrays.reshape(result, [extents.get(label, 1) for label in axes])
    return Field(arrays.cast(result, dtype), axes)


def channels_last(rank: int, first: int = 0, last: int = 1) -> list[Label]:
    """The labels of an ONNX tensor in LiteRT's order, with a height of 1 where it has none."""
    return [first, *[None] * (rank == 3), *range(2, rank), last]


def in_two_axes(geometry: Sequence[Window]) -> list[Window]:
    return [Window(1, 1, 1, 1, 0, 0, 1)] * (len(geometry) == 1) + list(geometry)


def padding_of(geometry: Sequence[Window]) -> dict[int, tuple[int, int]]:
    """The elements that the windows read before and after each spatial axis of an NHWC tensor."""
    return {
        axis: (number(w.before), max(number(w.source(w.count - 1, w.kernel - 1) + 1 - w.size), 0))
        for axis, w in enumerate(geometry, 1)
    }


def is_same(geometry: Sequence[Window]) -> bool:
    """Whether LiteRT's SAME padding gives these windows, and they need some."""
    amounts = padding_of(geometry).values()
    return any(map(any, amounts)) and all(
        w.count == -(-w.size // w.stride) and split_padding(sum(pair), "SAME_UPPER") == pair
        for w, pair in zip(geometry, amounts)
    )


def number(size: object) -> int:
    assert isinstance(size, int)
    return size


def output_shape(x: Node, geometry: Sequence[Window], channels: int) -> tuple[int, ...]:
    return (x.shape[0], *(number(window.count) for window in geometry), channels)


def per_axis_options(pattern: str, values: Sequence[int]) -> dict[str, int]:
    return {pattern.format(letter): value for letter, value in zip("WHD", reversed(values))}


def valid_part(x: Node, geometry: Sequence[Window], filler: float = 0) -> Node:
    """The input, padded and cropped so that the windows are all those that fit in it."""
    amounts = padding_of(geometry)
    x = arrays.pad(x, {axis: (max(a, 0), b) for axis, (a, b) in amounts.items()}, filler)
    taken = {}
    for axis, w in enumerate(geometry, 1):
        start = max(-amounts[axis][0], 0)
        end = start + number(w.count * w.stride) + (w.kernel - 1) * w.dilation
        taken[axis] = range(start, min(end, x.shape[axis]))
    return arrays.sliced(x, taken)


def convolved(x: Node, weights: Node, geometry: Sequence[Window], groups: int) -> Node:
    """`x` [N, ..., C] with `weights` [M, ..., C/groups], over two or three spatial axes."""
    filters, *kernel, depth = weights.shape
    shape = output_shape(x, geometry, filters)
    same = is_same(geometry)
    x = x if same else valid_part(x, geometry)
    options = {
        "padding": "SAME" if same else "VALID",
        **per_axis_options("stride{}", [window.stride for window in geometry]),
        **per_axis_options("dilation{}Factor", [window.dilation for window in geometry]),
    }
    op = "CONV_2D"
    if len(kernel) == 3:
        op, weights = "CONV_3D", arrays.transpose(weights, (1, 2, 3, 4, 0))
    elif depth == 1 and groups > 1:
        op, weights = "DEPTHWISE_CONV_2D", arrays.transpose(weights, (3, 1, 2, 0))
        options["depthMultiplier"] = filters // groups
    return Node(op, (x, weights, _no_bias(filters)), shape, x.dtype, options)


def convolved_backwards(x: Node, weights: Node, strides: Sequence[int]) -> Node:
    """The whole transposed convolution of `x` [N, H, W, C] with `weights` [M, H, W, C]."""
    sizes = [(n - 1) * s + k for n, s, k in zip(x.shape[1:3], strides, weights.shape[1:3])]
    shape = (x.shape[0], *sizes, weights.shape[0])
    options = {"padding": "VALID", **per_axis_options("stride{}", strides)}
    inputs = constant(shape), weights, x, _no_bias(shape[-1])
    return Node("TRANSPOSE_CONV", inputs, shape, x.dtype, options)
