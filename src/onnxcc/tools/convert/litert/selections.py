"""TopK, ArgMax, CumSum, NonZero and NMS. Results of varying size are padded to their bound."""

import math
from collections.abc import Sequence

import numpy as np

from onnxcc.base.dtypes import BOOL, FLOAT32, INT32, INT64, integer_range
from onnxcc.base.errors import UnsupportedError
from onnxcc.loops import Routine, Tensor, normalize_axis
from onnxcc.loops.routine import When
from onnxcc.loops.scope import Size
from onnxcc.symbolic import Expr
from onnxcc.tools.convert.litert import arrays
from onnxcc.tools.convert.litert.arithmetic import apply, floor_div, floor_mod, where
from onnxcc.tools.convert.litert.calls import Call
from onnxcc.tools.convert.litert.labeled import Labeled, combined, in_rows
from onnxcc.tools.convert.litert.network import Node, constant, operator, with_second
from onnxcc.tools.convert.litert.values import Results, Rule, Values


def _padded_with(values: Values, x: Tensor, filler: float) -> Labeled:
    """A tensor whose padding is set to a value that the operator ignores."""
    if (real := values.real_elements(x)) is None:
        return values[x]
    return combined(lambda mask, node: where(mask, node, filler), real, values[x])


def _worst(values: Values, x: Tensor, largest: bool) -> float:
    dtype = values[x].node.dtype
    least, most = (-math.inf, math.inf) if dtype == FLOAT32 else integer_range(dtype)
    return least if largest else most


def _top(rows: Node, count: int) -> tuple[Node, Node]:
    """The largest elements of each row and their positions. Ties keep their order."""
    shape = (*rows.shape[:-1], count)
    return with_second(operator("TOPK_V2", rows, constant(count), shape=shape), shape, INT32)


def _reversed_order(x: Node) -> Node:
    return apply("neg", x) if x.dtype == FLOAT32 else apply("sub", -1, x)


def _top_k(values: Values, call: Call) -> Results:
    x, largest = call.input, bool(call.attributes["largest"])
    axis, extents = normalize_axis(call.attributes["axis"], x.rank), values.extents(x)
    rows, others = in_rows(_padded_with(values, x, _worst(values, x, largest)), extents, [axis])
    count = min(values.sizes.capacity(call.result.shape[axis]), extents[axis])
    best, places = _top(rows if largest else _reversed_order(rows), count)
    results = best if largest else _reversed_order(best), arrays.cast(places, INT64)
    return [Labeled(result, [*others, axis]) for result in results]


def _arg_extreme(values: Values, call: Call) -> Results:
    x, given, largest = call.input, call.attributes, call.op_type == "ArgMax"
    if given["select_last_index"] or values[x].node.dtype not in (FLOAT32, INT32):
        return None
    axis = normalize_axis(given["axis"], x.rank)
    tensor = _padded_with(values, x, _worst(values, x, largest))
    rows, others = in_rows(tensor, values.extents(x), [axis])
    op, last = "ARG_MAX" if largest else "ARG_MIN", constant([rows.rank - 1])
    places = operator(op, rows, last, shape=rows.shape[:-1], dtype=INT32, outputType="INT32")
    result = Labeled(arrays.cast(places, INT64), others)
    squeezed = result.renamed({a + 1: a for a in range(axis, x.rank)})
    return [result if given["keepdims"] else squeezed]


def _cumulative_sum(values: Values, call: Call) -> Results:
    x, given = call.input, call.attributes
    if not call.inputs[1].foldable:
        return None
    axis = normalize_axis(call.inputs[1].numpy().item(), x.rank)
    rows, others = in_rows(_padded_with(values, x, 0), values.extents(x), [axis])
    flags = {name: bool(given[name]) for name in ("exclusive", "reverse")}
    sums = Node("CUMSUM", (rows, constant(rows.rank - 1)), rows.shape, rows.dtype, flags)
    return [Labeled(sums, [*others, axis])]


def _true_positions(mask: Node, count: int) -> Node:
    """The positions of the true elements in order, and after them those of the others."""
    return _top(arrays.reshape(arrays.cast(mask, INT32), [mask.size]), min(count, mask.size))[1]


def _coordinates(positions: Node, shape: Sequence[int]) -> list[Node]:
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(floor_mod(positions, size))
        positions = floor_div(positions, size)
    return [positions, *reversed(coordinates)]


def _stacked(vectors: Sequence[Node], axis: int) -> Labeled:
    shapes = [(1, v.size) if axis == 0 else (v.size, 1) for v in vectors]
    table = arrays.concatenate(list(map(arrays.reshape, vectors, shapes)), axis)
    return Labeled.plain(arrays.cast(table, INT64))


def _places(values: Values, x: Tensor, result: Tensor) -> Labeled:
    """The coordinates of the elements that are not zero, as NonZero gives them."""
    mask = arrays.cast(_padded_with(values, x, 0).in_layout(range(x.rank), values.extents(x)), BOOL)
    positions = _true_positions(mask, values.sizes.capacity(result.shape[1]))
    return _stacked(_coordinates(positions, mask.shape), 0)


def _non_zero(values: Values, call: Call) -> Results:
    return [_places(values, call.input, call.result)] if call.result.body is None else None


def translate_compress(values: Values, routine: Routine) -> None:
    """Translate the NonZero inside a Compress, whose definition gathers at its result."""
    (mask,) = (step.value.detail for step in routine.statements() if isinstance(step, When))
    (result,) = routine.tensors
    try:
        values.known[result] = _places(values, mask, result)
    except UnsupportedError as error:
        values.known[result] = values.located(error, routine.origin)


def _ranked(scores: Node, floor: Node) -> Node:
    """Replace scores by their ranks within each row, or by 0 if they are at most `floor`.

    This breaks ties: ONNX takes the first of two boxes with equal scores, and LiteRT either.
    """
    rows, count = scores.shape
    passing = apply("lt", floor, scores)
    order = _top(where(passing, scores, -math.inf), count)[1]
    places = apply("add", order, constant(np.arange(rows)[:, None] * count))
    ranks = _counted_down(rows, count)
    inputs = arrays.reshape(places, (scores.size, 1)), ranks, constant([scores.size])
    scattered = operator("SCATTER_ND", *inputs, shape=[scores.size], dtype=FLOAT32)
    return where(passing, arrays.reshape(scattered, scores.shape), 0)


def _counted_down(rows: int, count: int) -> Node:
    """`count` down to 1, for each row. It is repeated at run time to keep the file small."""
    line = constant(np.arange(count, 0, -1), FLOAT32)
    return operator("TILE", line, constant([rows]), shape=[rows * count])


def _corners(boxes: Node) -> Node:
    centres, sizes = (arrays.sliced(boxes, {2: range(k, k + 2)}) for k in (0, 2))
    half = apply("mul", sizes, 0.5)
    return arrays.concatenate([apply(side, centres, half) for side in ("sub", "add")], 2)


def _isolate_degenerate(corners: Node, overlap: Node) -> Node:
    """Replace each box that cannot suppress others by one that is far from all.

    LiteRT picks a box again and again unless it suppresses itself, which it does not if its area is
    0 or not finite, or if the threshold is 1.
    """
    first, second = (arrays.sliced(corners, {2: range(k, k + 2)}) for k in (0, 2))
    sides = apply("sub", second, first)
    area = apply("abs", apply("mul", *(arrays.sliced(sides, {2: range(k, k + 1)}) for k in (0, 1))))
    sound = apply("and", apply("lt", 0, area), apply("lt", area, 1e38))
    far = np.arange(corners.shape[1])[None, :, None] * [1, 0, 1, 0] + np.array([0, 1e30, 1, 2e30])
    return where(apply("and", sound, apply("lt", overlap, 1)), corners, constant(far, FLOAT32))


def _suppressed(boxes: Node, scores: Node, most: int, overlap: Node) -> tuple[Node, Node]:
    inputs = boxes, scores, constant(most), overlap, constant(0, FLOAT32)
    kept = operator("NON_MAX_SUPPRESSION_V4", *inputs, shape=[most], dtype=INT32)
    return with_second(kept, (), INT32)


def _non_max_suppression(values: Values, call: Call) -> Results:
    def scalar(tensor: Tensor | None, default: float) -> Node:
        return constant(default, FLOAT32) if tensor is None else values[tensor].in_layout([])

    boxes, scores, wanted, overlap, floor = call.inputs
    corners = values.in_layout(boxes)
    corners = _corners(corners) if call.attributes["center_point_box"] else corners
    corners = _isolate_degenerate(corners, scalar(overlap, 0))
    batch, classes, count = values.extents(scores).values()
    table = _padded_with(values, scores, -math.inf).arranged([(0, 1), (2,)], values.extents(scores))
    ranks = _ranked(table, scalar(floor, -math.inf))
    limit = arrays.cast(apply("min", scalar(wanted, 0), count), INT32)
    most = count if limit.number is None else max(int(limit.number), 1)
    # LiteRT suppresses at an overlap equal to the threshold too, and ONNX only above it.
    above = apply("min", apply("max", apply("mul", scalar(overlap, 0), 1 + 2**-23), 1e-30), 1)
    images = [
        arrays.reshape(arrays.sliced(corners, {0: range(k, k + 1)}), (corners.shape[1], 4))
        for k in range(batch)
    ]
    kept, counts = [], []
    for row in range(batch * classes):
        line = arrays.reshape(arrays.sliced(ranks, {0: range(row, row + 1)}), [count])
        places, found = _suppressed(images[row // classes], line, most, above)
        kept.append(places)
        counts.append(arrays.reshape(found, (1, 1)))
    taken = apply("min", arrays.concatenate(counts, 0), limit)
    real = apply("lt", constant(np.arange(most)[None]), taken)
    total = call.result.shape[0]
    if isinstance(total, Expr) and isinstance(total.atom, Size):
        summed = arrays.reduce("add", arrays.cast(real, INT32), (0, 1))
        values.sizes.define(total.atom, Labeled.plain(summed))
    positions = _true_positions(real, values.sizes.capacity(total))
    image, kind, _ = _coordinates(positions, (batch, classes, most))
    return [_stacked([image, kind, arrays.gather(arrays.concatenate(kept, 0), 0, positions)], 1)]


RULES: dict[str, Rule] = {
    "TopK": _top_k,
    "ArgMax": _arg_extreme,
    "ArgMin": _arg_extreme,
    "CumSum": _cumulative_sum,
    "NonZero": _non_zero,
    "NonMaxSuppression": _non_max_suppression,
}
