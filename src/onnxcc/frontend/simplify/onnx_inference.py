"""ONNX's own type and shape inference, for a node that the compiler cannot trace."""

from collections.abc import Mapping

import onnx
import onnx_ir as ir

from onnxcc.frontend.infer.functions import schema_of

_LARGEST_ARGUMENT = 64  # elements of a constant that may decide a shape


def standard_types(
    node: ir.Node, opsets: Mapping[str, int], types: Mapping[ir.Value, onnx.TypeProto]
) -> dict[ir.Value, onnx.TypeProto]:
    """The output types, given the types of all that the node reads. Empty on failure."""
    schema = schema_of(node.domain, node.op_type, opsets.get(node.domain, 1))
    if schema is None:
        return {}
    constants = {
        str(value.name): ir.serde.serialize_tensor(tensor)
        for value in types
        if (tensor := value.const_value) is not None and tensor.size <= _LARGEST_ARGUMENT
    }
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema,
            ir.serde.serialize_node(node),
            {str(value.name): kind for value, kind in types.items()},
            constants,
            opset_imports=[onnx.helper.make_opsetid(*each) for each in opsets.items()],
        )
    except onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError:
        return {}
    return {value: found[value.name] for value in node.outputs if value.name in found}
