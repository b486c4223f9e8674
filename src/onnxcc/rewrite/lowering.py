"""Rewrites the operators that a target lacks into ones that it has, for every size."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxcc.dtypes import BOOL, INT64
from onnxcc.errors import ModelError
from onnxcc.infer import functions
from onnxcc.rewrite.drafting import Declined, Draft, Rule, need, only_if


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


def function_body(node: ir.Node, draft: Draft) -> list[ir.Value | None]:
    """The parts by which ONNX itself defines an operator. They may need lowering in their turn."""
    is_function = functions.is_function(node.domain, node.op_type, draft.opset)
    only_if(is_function, "onnxcc knows no other way to write it")
    tensors = [value and need(draft.known.tensor(value)) for value in node.inputs]
    try:
        body, arguments = functions.expansion(node, dict(node.attributes), tensors, draft.opset)
    except ModelError as error:
        raise Declined(f"it {error}") from error
    values: dict[ir.Value | None, ir.Value | None] = dict(zip(body.inputs, node.inputs))
    for part in body:
        attributes = [
            ir.Attr(name, given.type, given.value)
            for name, each in part.attributes.items()
            if (given := arguments.get(each.ref_attr_name) if each.ref_attr_name else each)
        ]
        inputs = [values.get(value) for value in part.inputs]
        if part.op_type == "CastLike" and not draft.offers("CastLike"):
            dtype = draft.known.dtype(inputs[1]) or need(tensors[0]).dtype
            results = [draft.cast(need(inputs[0]), dtype)]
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
}
