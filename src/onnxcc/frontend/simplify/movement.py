"""Rewrite rules for nodes that only move or convert elements: Reshape, Cast, Concat, Slice."""

from contextlib import suppress

import numpy as np
import onnx_ir as ir

from onnxcc import symbolic
from onnxcc.base.dtypes import BOOL, FLOATS, INTEGERS, DType, integer_range
from onnxcc.frontend.simplify.analysis import Analysis, is_random
from onnxcc.frontend.simplify.builder import GraphBuilder
from onnxcc.frontend.simplify.matching import (
    Declined,
    attribute,
    has_one_use,
    is_used,
    need,
    only_if,
    operand,
    producer_of,
)
from onnxcc.loops import Shape, holds

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
BROADCASTING = (
    "Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean", "Where", "And", "Or",
    "Xor", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "BitShift", "BitwiseAnd",
    "BitwiseOr", "BitwiseXor",
)  # fmt: skip


def no_op(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Remove a node whose definition, for these arguments, returns one of its inputs."""
    only_if(not any(map(is_used, node.outputs[1:])))
    if node.op_type == "Identity":
        return need(node.inputs[0])
    only_if(not is_random(node) and not node.op_type.endswith("uantizeLinear"))
    result = need(build.known.tensor(node.outputs[0]))
    for value in filter(None, node.inputs):
        source = build.known.tensor(value)
        if source is result:
            return value
        same = source and (source.shape, source.dtype) == (result.shape, result.dtype)
        body = result.body
        if same and body is not None and body.detail is source and body.dims == result.index:
            return value
    raise Declined


def constant_shape(source: Shape, target: Shape) -> list[int]:
    """A constant argument for Reshape, with 0 for a copied size and -1 for an inferred one."""
    numbers = [
        size if isinstance(size, int) else 0 if source[axis : axis + 1] == (size,) else -1
        for axis, size in enumerate(target)
    ]
    only_if(0 not in target and numbers.count(-1) <= 1)
    if -1 in numbers:  # -1 cannot be inferred if another size is 0.
        others = (size for size, number in zip(target, numbers) if number != -1)
        only_if(all(holds(size >= 1) for size in others))
    return numbers


def reshaped(build: GraphBuilder, value: ir.Value, target: Shape) -> ir.Value:
    """Reshape a value with at most one Reshape, Squeeze or Unsqueeze."""
    source = need(build.known.shape(value))
    if source == target:
        return value
    if build.allows("Reshape"):
        with suppress(Declined):
            return build("Reshape", value, shape=constant_shape(source, target))
    if len(target) > len(source):
        return build("Unsqueeze", value, axes=_added_axes(source, target))
    return build("Squeeze", value, axes=_added_axes(target, source))


def _added_axes(short: Shape, long: Shape) -> list[int]:
    axes: list[int] = []
    for axis, size in enumerate(long):
        if short[axis - len(axes) :][:1] != (size,):
            only_if(size == 1)
            axes.append(axis)
    only_if(len(short) + len(axes) == len(long))
    return axes


def reshape_chain(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Merge two consecutive reshapes."""
    source = need(producer_of(node.inputs[0], *RESHAPES).inputs[0])
    shape = operand(node, 1) if node.op_type == "Reshape" else None
    try:
        return reshaped(build, source, need(build.known.shape(node.outputs[0])))
    except Declined:
        # Without zeros, the shape argument does not depend on the input's shape.
        sizes = need(build.known.sizes(shape))
        only_if(all(holds(1 - symbolic.equal(size, 0)) for size in sizes))
        return build.clone(node, source, shape)


def reshape_with_constant_shape(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Replace a computed shape by a constant one, using 0 and -1."""
    known, (data, shape) = build.known, (node.inputs[0], need(operand(node, 1)))
    only_if(not shape.is_initializer())
    source, target = need(known.shape(data)), need(known.shape(node.outputs[0]))
    given = known.sizes(shape) or []
    if -1 in given and not attribute(node, "allowzero"):  # Then no new input can fail.
        copied = [0 if source[a : a + 1] == (size,) else size for a, size in enumerate(given)]
        if all(isinstance(size, int) for size in copied):
            return build("Reshape", data, shape=copied)
    return build("Reshape", data, shape=constant_shape(source, target))


def _is_lossless(wide: DType, narrow: DType) -> bool:
    if narrow == BOOL:
        return True
    if narrow in INTEGERS and wide in INTEGERS:
        (least, most), (low, high) = integer_range(wide), integer_range(narrow)
        return least <= low and high <= most
    return narrow in FLOATS and wide in FLOATS and wide.itemsize > narrow.itemsize


def cast_chain(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Drop a lossless Cast that is followed by another Cast."""
    known, source = build.known, need(producer_of(node.inputs[0], "Cast").inputs[0])
    first, middle, last = (need(known.dtype(v)) for v in (source, node.inputs[0], node.outputs[0]))
    only_if(_is_lossless(middle, first))
    return source if first == last else build.clone(node, source)


def cast_like(node: ir.Node, build: GraphBuilder) -> ir.Value:
    return build.cast(need(node.inputs[0]), need(build.known.dtype(node.inputs[1])))


def concat_of_concat(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Flatten nested Concats, and drop empty inputs."""
    rank = len(need(build.known.shape(node.outputs[0])))
    axis = attribute(node, "axis", 1) % rank
    parts: list[ir.Value | None] = []
    for value in filter(None, node.inputs):
        inner = value.producer()
        joins = inner and inner.op_identifier() == node.op_identifier() and has_one_use(value)
        if inner and joins and attribute(inner, "axis", 1) % rank == axis:
            parts += inner.inputs
        elif need(build.known.shape(value))[axis] != 0:
            parts.append(value)
    only_if(parts and parts != list(node.inputs))
    return build.clone(node, *parts)


def redundant_expand(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Bypass an Expand whose consumer broadcasts to the same shape anyway."""
    only_if(build.opset >= 8)
    known, result = build.known, need(build.known.shape(node.outputs[0]))
    for position, value in enumerate(node.inputs):
        expand = need(value).producer()
        if expand is None or expand.op_identifier()[:2] != ("", "Expand"):
            continue
        inputs = [*node.inputs[:position], expand.inputs[0], *node.inputs[position + 1 :]]
        shapes = [need(known.shape(each)) for each in inputs]
        axes = range(-len(result), 0)
        if all(any(len(s) >= -a and s[a] == result[a] for s in shapes) for a in axes):
            return build.clone(node, *inputs)
    raise Declined


def _slice_range(node: ir.Node, known: Analysis) -> tuple[int, int, int] | None:
    """The axis, start and end of a Slice that takes a constant range of one axis."""
    shape, starts = known.shape(node.inputs[0]), known.argument(node, "starts", 1)
    ends, steps = known.argument(node, "ends", 2), operand(node, 4)
    axes = known.argument(node, "axes", 3) if "axes" in node.attributes or operand(node, 3) else [0]
    if not (shape and starts and ends and axes) or len(starts) > 1:
        return None
    if not isinstance(size := shape[axes[0]], int) or (steps and known.integers(steps) != [1]):
        return None
    return axes[0] % len(shape), *slice(starts[0], ends[0]).indices(size)[:2]


def slices_to_split(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Merge the Slices that cut an axis into consecutive parts into one Split."""
    known, source = build.known, need(node.inputs[0])
    axis = need(_slice_range(node, known))[0]
    siblings = [
        (run[1:], each)
        for each in source.consumers()
        if each.op_identifier() == node.op_identifier() and each.graph is node.graph
        if each.inputs[0] is source and (run := _slice_range(each, known)) and run[0] == axis
    ]
    siblings.sort(key=lambda sibling: sibling[0])
    starts, ends = zip(*(run for run, _ in siblings))
    only_if(len(siblings) > 1 and (0, *ends) == (*starts, need(known.shape(source))[axis]))
    sizes = np.subtract(ends, starts).tolist()
    only_if(min(sizes) > 0)
    parts = build.many("Split", len(sizes), source, axis=axis, split=sizes)
    for (_, each), part in zip(siblings, parts):
        build.also_replace(each, part)
    return parts[[each for _, each in siblings].index(node)]
