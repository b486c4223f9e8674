"""Legalization: rewrites the operators that a target lacks with others, for every input size."""

import itertools

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import BOOL, INT64
from onnxcc.base.errors import ModelError
from onnxcc.frontend.infer import functions
from onnxcc.frontend.simplify import decompositions, recurrent, resize, sequences
from onnxcc.frontend.simplify.builder import GraphBuilder, Rule
from onnxcc.frontend.simplify.matching import (
    Declined,
    attribute,
    need,
    only_if,
)
from onnxcc.frontend.simplify.movement import RESHAPES, reshaped

_MAX_COPIES = 64


def expand_by_tile(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Expand as a Tile of the axes of size 1, which may be known only at run time."""
    known, (data, shape) = build.known, map(need, node.inputs)
    source, target = need(known.shape(data)), need(known.shape(node.outputs[0]))
    (length,) = need(known.shape(shape))
    assert isinstance(length, int)
    if added := len(target) - len(source):
        data, source = build("Unsqueeze", data, axes=list(range(added))), (1,) * added + source
    repeats = [1 if old == new else new if old == 1 else None for old, new in zip(source, target)]
    if len(numbers := [each for each in repeats if isinstance(each, int)]) == len(repeats):
        return build("Tile", data, numbers)
    if length < len(target):
        shape = build("Concat", [1] * (len(target) - length), shape, axis=0)
    if None in repeats:
        single = build.cast(build("Equal", build("Shape", data), [1]), INT64)
    else:
        single = build.constant([size == 1 for size in source], INT64)
    # The wanted size where the input's is 1, and 1 elsewhere.
    return build("Tile", data, build("Add", build("Mul", build("Sub", shape, [1]), single), [1]))


def expand_by_product(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Expand as a broadcasting multiplication by ones."""
    dtype = need(build.known.dtype(node.inputs[0]), "its type is not known")
    only_if(dtype == BOOL or dtype.itemsize >= 4 or dtype.kind == "f", f"Mul lacks {dtype}")
    ones = build("ConstantOfShape", node.inputs[1], value=ir.tensor(np.ones(1, dtype)))
    return build("And" if dtype == BOOL else "Mul", node.inputs[0], ones)


def constant_of_shape_by_expand(node: ir.Node, build: GraphBuilder) -> ir.Value:
    filler = attribute(node, "value")
    array = np.float32(0) if filler is None else filler.numpy().reshape(())
    return build("Expand", build.constant(array), node.inputs[0])


def tile_by_concat(node: ir.Node, build: GraphBuilder) -> ir.Value:
    result = need(node.inputs[0])
    counts = need(build.known.integers(node.inputs[1]), "its repeats are not constant")
    only_if(all(0 < count <= _MAX_COPIES for count in counts), "it makes too many copies or none")
    for axis, count in enumerate(counts):
        result = build("Concat", *[result] * count, axis=axis) if count > 1 else result
    return result


def other_reshape(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Write one of Reshape, Flatten, Squeeze and Unsqueeze with another."""
    data, target = need(node.inputs[0]), need(build.known.shape(node.outputs[0]))
    try:
        return reshaped(build, data, target)
    except Declined:
        only_if(node.op_type != "Reshape", "it does more than add or drop axes of size 1")
    source, shape = need(build.known.shape(data)), build("Shape", data)
    if node.op_type == "Flatten":
        axis = attribute(node, "axis", 1)
        sides = (build.constant(each, INT64) for each in np.split(np.arange(len(source)), [axis]))
        products = (build("ReduceProd", build("Gather", shape, side)) for side in sides)
        shape = build("Concat", *products, axis=0)
    else:
        places = [len(source) if size == 1 else source.index(size) for size in target]
        shape = build("Gather", build("Concat", shape, [1], axis=0), places)
    return build("Reshape", data, shape, allowzero=1 if build.opset >= 14 else None)


def split_by_slices(node: ir.Node, build: GraphBuilder) -> list[ir.Value]:
    axis = attribute(node, "axis", 0)
    sizes = [need(build.known.shape(value))[axis] for value in node.outputs]
    numbers = [size for size in sizes if isinstance(size, int)]
    only_if(numbers == sizes, "the sizes of its parts are not constant")
    axes = [axis % len(need(build.known.shape(node.inputs[0])))]
    return [
        build("Slice", node.inputs[0], starts=[start], ends=[end], axes=axes)
        for start, end in itertools.pairwise(itertools.accumulate(numbers, initial=0))
    ]


def function_body(node: ir.Node, build: GraphBuilder) -> list[ir.Value | None]:
    """Inline ONNX's own function body for an operator. Its nodes may need legalizing too."""
    is_function = functions.is_function(node.domain, node.op_type, build.opset)
    only_if(is_function, "onnxcc knows no other way to write it")
    tensors = [None if v is None else need(build.known.tensor(v)) for v in node.inputs]
    # Ask for every output, since a function body cannot omit one in the middle.
    results = [ir.Value(name=f"output{position}") for position in range(len(node.outputs))]
    call = ir.Node(node.domain, node.op_type, (), outputs=results)
    try:
        body, arguments = functions.expansion(call, dict(node.attributes), tensors, build.opset)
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
        if part.op_type == "CastLike" and not build.allows("CastLike"):
            results = [build.cast(need(inputs[0]), need(build.known.dtype(inputs[1])))]
        elif part.op_type == "Constant":
            (held,) = attributes
            plain = np.float32 if "float" in held.name else np.int64
            array = held.value.numpy() if held.name == "value" else np.array(held.value, plain)
            results = [build.constant(array)]
        else:
            _check_part(part, build.opset)
            results = build.add(part.op_type, inputs, attributes, len(part.outputs))
        values.update(zip(part.outputs, results))
    return [values.get(value) for value in body.outputs]


def _check_part(part: ir.Node, opset: int) -> None:
    """Decline a node of a function body that is written for a later opset than the model's."""
    reason = f"its definition takes a form of {part.op_type} that opset {opset} lacks"
    schema = need(functions.schema_of(part.domain, part.op_type, opset), reason)
    only_if(len(part.inputs) <= schema.max_input, reason)
    only_if(part.attributes.keys() <= schema.attributes.keys(), reason)
    holds_graph = any(each.type == ir.AttributeType.GRAPH for each in part.attributes.values())
    only_if(not holds_graph, "its definition takes control flow")


LEGALIZATIONS: dict[str, tuple[Rule, ...]] = {
    "Expand": (expand_by_tile, expand_by_product),
    "ConstantOfShape": (constant_of_shape_by_expand,),
    "Tile": (tile_by_concat,),
    "Split": (split_by_slices,),
    **dict.fromkeys(RESHAPES, (other_reshape,)),
    **dict.fromkeys(("Upsample", "Resize"), (resize.resize_by_interleaving,)),
    **dict.fromkeys(decompositions.DERIVED, (decompositions.from_definition,)),
    "BatchNormalization": (decompositions.batch_norm,),
    **dict.fromkeys(("Softmax", "LogSoftmax"), (decompositions.old_softmax,)),
    "Gemm": (decompositions.gemm,),
    **dict.fromkeys(recurrent.RECURRENT, (recurrent.as_scan,)),
    # These have been tried already, and give the reason why a node stays.
    **{op_type: rules for op_type, rules in sequences.RULES.items() if "Sequence" in op_type},
}
