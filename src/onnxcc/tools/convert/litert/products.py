"""Matrix products and convolutions."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from onnxcc.base.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, INT64, integer_range
from onnxcc.frontend.ops.windows import split_padding
from onnxcc.loops import Scalar, Tensor, Window
from onnxcc.tools.convert.litert import arrays
from onnxcc.tools.convert.litert.arithmetic import apply, floor_div, floor_mod
from onnxcc.tools.convert.litert.labeled import Extents, Label, Labeled
from onnxcc.tools.convert.litert.network import Node, QParams, constant, operator

_EXACT_IN_FLOAT = 2**24


def _no_bias(channels: int) -> Node:
    return constant(np.zeros(channels), FLOAT32)


def _as_floats(x: Node) -> Node:
    if x.dtype != FLOAT32 and x.array is not None and np.ptp(x.array.astype(INT64)) < 256:
        zero = np.asarray(-128 - int(x.array.min()))  # the zero point as int8
        if x.array.min() <= 0 <= x.array.max():
            return constant(x.array, FLOAT32, QParams(np.ones((), FLOAT32), zero))
    return arrays.cast(x, FLOAT32)


def _value_range(x: Scalar | Tensor) -> tuple[int, int]:
    """Bounds on integers, traced through casts and the subtraction of a zero point."""
    if isinstance(x, Tensor) and x.is_constant:
        return int(x.numpy().min(initial=0)), int(x.numpy().max(initial=0))
    least, most = low, high = integer_range(x.dtype)
    if isinstance(x, Tensor):
        return (least, most) if x.body is None else _value_range(x.body)
    if x.op == "const":
        low = high = int(x.detail)
    elif x.op == "load":
        low, high = _value_range(x.detail)
    elif x.op == "cast" and x.args[0].dtype not in FLOATS:
        low, high = integer_range(x.args[0].dtype)
    elif x.op == "sub" and all(arg.op in ("cast", "const") for arg in x.args):
        left, right = map(_value_range, x.args)
        low, high = left[0] - right[1], left[1] - right[0]
    return (low, high) if least <= low and high <= most else (least, most)


def exact_product(
    product: Callable[[Node, Node], Node],
    operands: Sequence[Node],
    sources: Sequence[Scalar | Tensor],
    depth: int,
) -> Node | None:
    """Apply `product`, a float layer that sums `depth` products, to floats or integers.

    `sources` are the operands' definitions. If an integer sum could exceed what float32 holds
    exactly, the first operand is split into digits. Returns None if even that is not exact.
    """
    x, weights = operands
    if x.dtype == FLOAT32:
        return product(x, weights)
    largest, largest_weight = (max(map(abs, _value_range(source))) for source in sources)
    gain = largest_weight * depth
    if weights.array is not None:  # Each sum reads one slice of the first axis.
        rows = np.abs(weights.array.astype(FLOAT64)).reshape(weights.shape[0], -1)
        gain = min(gain, int(rows.sum(1).max()))
    base = _EXACT_IN_FLOAT // max(gain, 1)
    if x.dtype != INT32 or base < 2:
        return None
    weights, digits = _as_floats(weights), []
    while largest > base:
        digits.append(floor_mod(x, base))
        x, largest = floor_div(x, base), -(-largest // base)
    sums = (arrays.cast(product(_as_floats(d), weights), INT32) for d in (x, *reversed(digits)))
    return reduce(lambda high, low: apply("add", apply("mul", high, base), low), sums)


def _fully_connected(x: Node, weights: Node) -> Node:
    shape = (x.shape[0], weights.shape[0])
    return operator("FULLY_CONNECTED", x, weights, _no_bias(shape[1]), shape=shape)


def _batch_matmul(a: Node, b: Node, transposed: bool) -> Node:
    shape = (*a.shape[:3], b.shape[2 if transposed else 3])
    return operator("BATCH_MATMUL", a, b, shape=shape, adjY=transposed)


def as_matmul(
    factors: Sequence[Labeled], sources: Sequence[Scalar], summed: Extents
) -> Labeled | None:
    """The sum of two factors' products over some labels, if that is a matrix product."""
    if factors[0].node.array is not None:
        factors, sources = factors[::-1], sources[::-1]
    left, right = factors
    depth = [label for label in left.extents if label in summed]
    batch = [label for label in left.extents if label in right.extents and label not in summed]
    rows = [label for label in left.extents if label not in right.extents]
    columns = [label for label in right.extents if label not in left.extents]
    shared = all(label in left.extents and label in right.extents for label in summed)
    if not shared or not (rows or columns) or left.node.array is not None:
        return None
    product: Callable[[Node, Node], Node] = _fully_connected
    if right.node.array is not None and not batch:
        a, b = left.arranged([rows, depth]), right.arranged([columns, depth])
    else:
        transposed = bool(columns) and next(reversed(right.extents)) in depth
        a = left.arranged([(), batch, rows, depth])
        b = right.arranged([(), batch, *((columns, depth) if transposed else (depth, columns))])
        product = partial(_batch_matmul, transposed=transposed)
    if (result := exact_product(product, (a, b), sources, a.shape[-1])) is None:
        return None
    extents = left.extents | right.extents
    axes: list[Label] = [None] * (left.axes[0] is None) + batch + rows + columns
    return Labeled(arrays.reshape(result, [extents.get(label, 1) for label in axes]), axes)


def channels_last(rank: int, first: int = 0, last: int = 1) -> list[Label]:
    """The labels of an ONNX tensor in LiteRT's order, with a height of 1 where it has none."""
    return [first, *[None] * (rank == 3), *range(2, rank), last]


def in_two_axes(geometry: Sequence[Window]) -> list[Window]:
    return [Window(1, 1, 1, 1, 0, 0, 1)] * (len(geometry) == 1) + list(geometry)


def padding_of(geometry: Sequence[Window]) -> dict[int, tuple[int, int]]:
    """The padding that the windows read before and after each spatial axis of NHWC."""
    return {
        axis: (number(w.before), max(number(w.source(w.count - 1, w.kernel - 1) + 1 - w.size), 0))
        for axis, w in enumerate(geometry, 1)
    }


def is_same(geometry: Sequence[Window]) -> bool:
    """Whether the windows need padding, and LiteRT's SAME padding is the right one."""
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
    """Pad and crop the input, so that VALID padding gives exactly these windows."""
    amounts = padding_of(geometry)
    x = arrays.pad(x, {axis: (max(a, 0), b) for axis, (a, b) in amounts.items()}, filler)
    taken = {}
    for axis, w in enumerate(geometry, 1):
        start = max(-amounts[axis][0], 0)
        end = start + number(w.count * w.stride) + (w.kernel - 1) * w.dilation
        taken[axis] = range(start, min(end, x.shape[axis]))
    return arrays.sliced(x, taken)


def by_group(convolve: Callable[..., Node], x: Node, *parameters: Node) -> Node:
    """A grouped convolution as one for each group. `parameters` have a row per filter."""
    depth = parameters[0].shape[-1]
    groups, last = x.shape[-1] // depth, x.rank - 1
    filters = parameters[0].shape[0] // groups
    parts = [
        convolve(
            arrays.sliced(x, {last: range(k * depth, (k + 1) * depth)}),
            *(arrays.sliced(p, {0: range(k * filters, (k + 1) * filters)}) for p in parameters),
        )
        for k in range(groups)
    ]
    return arrays.concatenate(parts, last)


def conv(x: Node, weights: Node, geometry: Sequence[Window], groups: int) -> Node:
    """`x` [N, ..., C] with `weights` [M, ..., C/groups], over two or three spatial axes."""
    filters, *kernel, depth = weights.shape
    if len(kernel) == 3 and groups > 1:
        return by_group(partial(conv, geometry=geometry, groups=1), x, weights)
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


def conv_transpose(x: Node, weights: Node, strides: Sequence[int]) -> Node:
    """The whole transposed convolution of `x` [N, H, W, C] with `weights` [M, H, W, C]."""
    sizes = [(n - 1) * s + k for n, s, k in zip(x.shape[1:3], strides, weights.shape[1:3])]
    shape = (x.shape[0], *sizes, weights.shape[0])
    options = {"padding": "VALID", **per_axis_options("stride{}", strides)}
    inputs = constant(shape), weights, x, _no_bias(shape[-1])
    return Node("TRANSPOSE_CONV", inputs, shape, x.dtype, options)
