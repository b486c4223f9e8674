"""Rules for the nodes that only move or convert elements."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxcc import symbolic
from onnxcc.base.dtypes import BOOL, FLOATS, INTEGERS, DType, integer_range
from onnxcc.frontend.simplify.analysis import Knowledge, is_random
from onnxcc.frontend.simplify.builder import (
    Declined,
    Draft,
    attribute,
    is_private,
    made_by,
    need,
    only_if,
    operand,
)
from onnxcc.loops import Shape

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
BROADCASTING = (
    "Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean", "Where", "And", "Or",
    "Xor", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "BitShift", "BitwiseAnd",
    "BitwiseOr", "BitwiseXor",
)  # fmt: skip


def no_op(node: ir.Node, draft: Draft) -> ir.Value:
    """A node whose definition, for these arguments, gives back one of its inputs."""
    only_if(not any(value.uses() or value.is_graph_output() for value in node.outputs[1:]))
    if node.op_type == "Identity":
        return need(node.inputs[0])
    only_if(not is_random(node) and not node.op_type.endswith("uantizeLinear"))
    result = need(draft.known.tensor(node.outputs[0]))
    for value in filter(None, node.inputs):
        source = draft.known.tensor(value)
        if source is result:
            return value
        same = source and (source.shape, source.dtype) == (result.shape, result.dtype)
        body = result.body
        if same and body is not None and body.detail is source and body.dims == result.index:
            return value
    raise Declined


def constant_shape(known: Knowledge, source: Shape, target: Shape) -> list[int]:
    """Reshape's argument as numbers, with 0 for a size to copy and -1 for one that follows."""
    numbers = [
        size if isinstance(size, int) else 0 if source[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(target)
    ]
    only_if(0 not in target and numbers.count(-1) <= 1)
    if -1 in numbers:  # nothing follows from an empty tensor
        others = (size for size, number in zip(target, numbers) if number != -1)
        only_if(all(known.proves(size >= 1) for size in others))
    return numbers


def reshaped(draft: Draft, value: ir.Value, target: Shape) -> ir.Value:
    """A value in another shape, by at most one node."""
    source = need(draft.known.shape(value))
    if source == target:
        return value
    if draft.offers("Reshape"):
        try:
            return draft("Reshape", value, shape=constant_shape(draft.known, source, target))
        except Declined:
            pass
    if len(target) > len(source):
        return draft("Unsqueeze", value, axes=_added_axes(source, target))
    return draft("Squeeze", value, axes=_added_axes(target, source))


def _added_axes(short: Shape, long: Shape) -> list[int]:
    axes: list[int] = []
    for axis, size in enumerate(long):
        if short[axis - len(axes) :][:1] != (size,):
            only_if(size == 1)
            axes.append(axis)
    only_if(len(short) + len(axes) == len(long))
    return axes


def reshape_chain(node: ir.Node, draft: Draft) -> ir.Value:
    """Two changes of shape are one."""
    source = need(made_by(node.inputs[0], *RESHAPES).inputs[0])
    shape = operand(node, 1) if node.op_type == "Reshape" else None
    try:
        return reshaped(draft, source, need(draft.known.shape(node.outputs[0])))
    except Declined:
        # An argument without zeros does not look at the shape of the input.
        sizes = need(draft.known.sizes(shape))
        only_if(all(draft.known.proves(1 - symbolic.equal(size, 0)) for size in sizes))
        return draft.like(node, source, shape)


def reshape_by_numbers(node: ir.Node, draft: Draft) -> ir.Value:
    """A computed shape that 0 and -1 can spell."""
    known, (data, shape) = draft.known, (node.inputs[0], need(operand(node, 1)))
    only_if(not shape.is_initializer())
    source, target = need(known.shape(data)), need(known.shape(node.outputs[0]))
    given = known.sizes(shape) or []
    if -1 in given and not attribute(node, "allowzero"):  # it already fails where -1 does
        copied = [0 if source[a : a + 1] == (size,) else size for a, size in enumerate(given)]
        if all(isinstance(size, int) for size in copied):
            return draft("Reshape", data, shape=copied)
    return draft("Reshape", data, shape=constant_shape(known, source, target))


def _holds_all(wide: DType, narrow: DType) -> bool:
    if narrow == BOOL:
        return True
    if narrow in INTEGERS and wide in INTEGERS:
        (least, most), (low, high) = integer_range(wide), integer_range(narrow)
        return least <= low and high <= most
    return narrow in FLOATS and wide in FLOATS and wide.itemsize > narrow.itemsize


def cast_chain(node: ir.Node, draft: Draft) -> ir.Value:
    """A conversion that loses nothing need not come before another."""
    known, source = draft.known, need(made_by(node.inputs[0], "Cast").inputs[0])
    first, middle, last = (need(known.dtype(v)) for v in (source, node.inputs[0], node.outputs[0]))
    only_if(_holds_all(middle, first))
    return source if first == last else draft.like(node, source)


def cast_like(node: ir.Node, draft: Draft) -> ir.Value:
    return draft.cast(need(node.inputs[0]), need(draft.known.dtype(node.inputs[1])))


def concat_of_concat(node: ir.Node, draft: Draft) -> ir.Value:
    """Join everything at once, and leave out the parts that are empty."""
    rank = len(need(draft.known.shape(node.outputs[0])))
    axis = attribute(node, "axis", 1) % rank
    parts: list[ir.Value | None] = []
    for value in filter(None, node.inputs):
        inner = value.producer()
        joins = inner and inner.op_identifier() == node.op_identifier() and is_private(value)
        if inner and joins and attribute(inner, "axis", 1) % rank == axis:
            parts += inner.inputs
        elif need(draft.known.shape(value))[axis] != 0:
            parts.append(value)
    only_if(parts and parts != list(node.inputs))
    return draft.like(node, *parts)


def needless_expand(node: ir.Node, draft: Draft) -> ir.Value:
    """An operator that broadcasts anyway can read what an Expand reads."""
    only_if(draft.opset >= 8)
    known, result = draft.known, need(draft.known.shape(node.outputs[0]))
    for position, value in enumerate(node.inputs):
        expand = need(value).producer()
        if expand is None or expand.op_identifier()[:2] != ("", "Expand"):
            continue
        inputs = [*node.inputs[:position], expand.inputs[0], *node.inputs[position + 1 :]]
        shapes = [need(known.shape(each)) for each in inputs]
        axes = range(-len(result), 0)
        if all(any(len(s) >= -a and s[a] == result[a] for s in shapes) for a in axes):
            return draft.like(node, *inputs)
    raise Declined


def _run(node: ir.Node, known: Knowledge) -> tuple[int, int, int] | None:
    """The axis, start and end of a Slice that takes a constant run along one axis."""
    shape, starts = known.shape(node.inputs[0]), known.argument(node, "starts", 1)
    ends, steps = known.argument(node, "ends", 2), operand(node, 4)
    axes = known.argument(node, "axes", 3) if "axes" in node.attributes or operand(node, 3) else [0]
    if not (shape and starts and ends and axes) or len(starts) > 1:
        return None
    if not isinstance(size := shape[axes[0]], int) or (steps and known.integers(steps) != [1]):
        return None
    return axes[0] % len(shape), *slice(starts[0], ends[0]).indices(size)[:2]


def slices_to_split(node: ir.Node, draft: Draft) -> ir.Value:
    """Slices that cut an axis into consecutive parts are one Split."""
    known, source = draft.known, need(node.inputs[0])
    axis = need(_run(node, known))[0]
    siblings = [
        (run[1:], each)
        for each in source.consumers()
        if each.op_identifier() == node.op_identifier() and each.graph is node.graph
        if each.inputs[0] is source and (run := _run(each, known)) and run[0] == axis
    ]
    siblings.sort(key=lambda sibling: sibling[0])
    starts, ends = zip(*(run for run, _ in siblings))
    only_if(len(siblings) > 1 and (0, *ends) == (*starts, need(known.shape(source))[axis]))
    sizes = np.subtract(ends, starts).tolist()
    only_if(min(sizes) > 0)
    parts = draft.many("Split", len(sizes), source, axis=axis, split=sizes)
    for (_, each), part in zip(siblings, parts):
        draft.also_replace(each, part)
    return parts[[each for _, each in siblings].index(node)]
