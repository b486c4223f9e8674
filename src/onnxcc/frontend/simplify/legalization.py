"""Rewrites the operators that a target lacks into ones that it has, for every size."""

from __future__ import annotations

import itertools

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import BOOL, INT64
from onnxcc.base.errors import ModelError
from onnxcc.frontend.infer import functions
from onnxcc.frontend.simplify import decompositions, resize
from onnxcc.frontend.simplify.builder import Declined, Draft, Rule, attribute, need, only_if
from onnxcc.frontend.simplify.movement import RESHAPES, reshaped

_MOST_COPIES = 64


def expand_by_tile(node: ir.Node, draft: Draft) -> ir.Value:
    """Repeat the axes of size 1. Which those are may differ from run to run."""
    known, (data, shape) = draft.known, map(need, node.inputs)
    source, target = need(known.shape(data)), need(known.shape(node.outputs[0]))
    (length,) = need(known.shape(shape))
    assert isinstance(length, int)
    if added := len(target) - len(source):
        data, source = draft("Unsqueeze", data, axes=list(range(added))), (1,) * added + source
    repeats = [1 if old == new else new if old == 1 else None for old, new in zip(source, target)]
    if len(numbers := [each for each in repeats if isinstance(each, int)]) == len(repeats):
        return draft("Tile", data, numbers)
    if length < len(target):
        shape = draft("Concat", [1] * (len(target) - length), shape, axis=0)
    if None in repeats:
        single = draft.cast(draft("Equal", draft("Shape", data), [1]), INT64)
    else:
        single = draft.constant([size == 1 for size in source], INT64)
    # The wanted size where the input's is 1, and 1 elsewhere.
    return draft("Tile", data, draft("Add", draft("Mul", draft("Sub", shape, [1]), single), [1]))


def expand_by_product(node: ir.Node, draft: Draft) -> ir.Value:
    """Let a product with ones do the broadcasting."""
    dtype = need(draft.known.dtype(node.inputs[0]), "its type is not known")
    only_if(dtype == BOOL or dtype.itemsize >= 4 or dtype.kind == "f", f"Mul lacks {dtype}")
    ones = draft("ConstantOfShape", node.inputs[1], value=ir.tensor(np.ones(1, dtype)))
    return draft("And" if dtype == BOOL else "Mul", node.inputs[0], ones)


def filled_by_expand(node: ir.Node, draft: Draft) -> ir.Value:
    filler = attribute(node, "value")
    array = np.float32(0) if filler is None else filler.numpy().reshape(())
    return draft("Expand", draft.constant(array), node.inputs[0])


def tile_by_concat(node: ir.Node, draft: Draft) -> ir.Value:
    result = need(node.inputs[0])
    counts = need(draft.known.integers(node.inputs[1]), "its repeats are not constant")
    only_if(all(0 < count <= _MOST_COPIES for count in counts), "it makes too many copies or none")
    for axis, count in enumerate(counts):
        result = draft("Concat", *[result] * count, axis=axis) if count > 1 else result
    return result


def other_reshape(node: ir.Node, draft: Draft) -> ir.Value:
    """One of Reshape, Flatten, Squeeze and Unsqueeze by another."""
    data, target = need(node.inputs[0]), need(draft.known.shape(node.outputs[0]))
    try:
        return reshaped(draft, data, target)
    except Declined:
        only_if(node.op_type != "Reshape", "it does more than add or drop axes of size 1")
    source, shape = need(draft.known.shape(data)), draft("Shape", data)
    if node.op_type == "Flatten":
        axis = attribute(node, "axis", 1)
        sides = (draft.constant(each, INT64) for each in np.split(np.arange(len(source)), [axis]))
        products = (draft("ReduceProd", draft("Gather", shape, side)) for side in sides)
        shape = draft("Concat", *products, axis=0)
    else:
        places = [len(source) if size == 1 else source.index(size) for size in target]
        shape = draft("Gather", draft("Concat", shape, [1], axis=0), places)
    return draft("Reshape", data, shape, allowzero=1 if draft.opset >= 14 else None)


def split_by_slices(node: ir.Node, draft: Draft) -> list[ir.Value]:
    axis = attribute(node, "axis", 0)
    sizes = [need(draft.known.shape(value))[axis] for value in node.outputs]
    numbers = [size for size in sizes if isinstance(size, int)]
    only_if(numbers == sizes, "the sizes of its parts are not constant")
    axes = [axis % len(need(draft.known.shape(node.inputs[0])))]
    return [
        draft("Slice", node.inputs[0], starts=[start], ends=[end], axes=axes)
        for start, end in itertools.pairwise(itertools.accumulate(numbers, initial=0))
    ]


def function_body(node: ir.Node, draft: Draft) -> list[ir.Value | None]:
    """The parts by which ONNX itself defines an operator. They may need lowering in their turn."""
    is_function = functions.is_function(node.domain, node.op_type, draft.opset)
    only_if(is_function, "onnxcc knows no other way to write it")
    tensors = [None if v is None else need(draft.known.tensor(v)) for v in node.inputs]
    # Every result is asked for, since a body cannot leave out one in the middle.
    results = [ir.Value(name=f"output{position}") for position in range(len(node.outputs))]
    call = ir.Node(node.domain, node.op_type, (), outputs=results)
    try:
        body, arguments = functions.expansion(call, dict(node.attributes), tensors, draft.opset)
    except (ModelError, ir.serde.SerdeError) as error:
        raise Declined("ONNX does not define it for these arguments") from error
    values: dict[ir.Value | None, ir.Value | None] = dict(zip(body.inputs, node.inputs))
    for part in body:
        attributes = [
            ir.Attr(name, given.type, given.value)
            for name, each in part.attributes.items()
            if (given := arguments.get(each.ref_attr_name) if each.ref_attr_name else each)
        ]
        inputs = [values.get(value) for value in part.inputs]
        if part.op_type == "CastLike" and not draft.offers("CastLike"):
            results = [draft.cast(need(inputs[0]), need(draft.known.dtype(inputs[1])))]
        elif part.op_type == "Constant":
            (held,) = attributes
            plain = np.float32 if "float" in held.name else np.int64
            array = held.value.numpy() if held.name == "value" else np.array(held.value, plain)
            results = [draft.constant(array)]
        else:
            _check_part(part, draft.opset)
            results = draft.add(part.op_type, inputs, attributes, len(part.outputs))
        values.update(zip(part.outputs, results))
    return [values.get(value) for value in body.outputs]


def _check_part(part: ir.Node, opset: int) -> None:
    """A body may be written for a later opset than the model's."""
    reason = f"its definition takes a form of {part.op_type} that opset {opset} lacks"
    schema = need(functions.schema_of(part.domain, part.op_type, opset), reason)
    only_if(len(part.inputs) <= schema.max_input, reason)
    only_if(part.attributes.keys() <= schema.attributes.keys(), reason)
    holds_graph = any(each.type == ir.AttributeType.GRAPH for each in part.attributes.values())
    only_if(not holds_graph, "its definition takes control flow")


LOWERINGS: dict[str, tuple[Rule, ...]] = {
    "Expand": (expand_by_tile, expand_by_product),
    "ConstantOfShape": (filled_by_expand,),
    "Tile": (tile_by_concat,),
    "Split": (split_by_slices,),
    **dict.fromkeys(RESHAPES, (other_reshape,)),
    **dict.fromkeys(("Upsample", "Resize"), (resize.resize_by_parts,)),
    **dict.fromkeys(decompositions.DERIVED, (decompositions.from_definition,)),
    "BatchNormalization": (decompositions.batch_norm,),
    **dict.fromkeys(("Softmax", "LogSoftmax"), (decompositions.old_softmax,)),
    "Gemm": (decompositions.gemm,),
}
