"""The bodies of the standard operators that ONNX itself defines as functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from onnxcc.errors import ModelError
from onnxcc.loops import Tensor
from onnxcc.ops.catalog import has_body


def schema_of(domain: str, name: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(name, opset, domain)
    except onnx.defs.SchemaError:
        return None


def is_function(domain: str, name: str, opset: int) -> bool:
    schema = schema_of(domain, name, opset)
    return schema is not None and has_body(schema)


def _newest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_of(value: object) -> bytes:
    if not isinstance(value, Tensor):
        return b""
    shape = [size if isinstance(size, int) else None for size in value.shape]
    kind = ir.DataType.from_numpy(value.dtype)
    return onnx.helper.make_tensor_type_proto(kind, shape).SerializeToString()


def expansion(
    node: ir.Node, attributes: Mapping[str, ir.Attr], inputs: Sequence[object], opset: int
) -> tuple[ir.Function, dict[str, ir.Attr]]:
    """The function that a node stands for, and its attributes with the defaults filled in."""
    schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
    filled = {
        name: ir.serde.deserialize_attribute(attribute.default_value)
        for name, attribute in schema.attributes.items()
        if attribute.default_value.name
    } | dict(attributes)
    if schema.has_function:  # type: ignore[attr-defined]
        version = _newest(schema.function_opset_versions, opset)  # type: ignore[attr-defined]
        body = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        call = onnx.helper.make_node(
            node.op_type,
            ["" if value is None else f"input{k}" for k, value in enumerate(inputs)],
            [f"output{k}" if value.name else "" for k, value in enumerate(node.outputs)],
            domain=node.domain,
        )
        for name, attribute in attributes.items():
            call.attribute.append(ir.serde.serialize_attribute(attribute))
            call.attribute[-1].name = name
        version = _newest(schema.context_dependent_function_opset_versions, opset)  # type: ignore[attr-defined]
        body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, call.SerializeToString(), [_type_of(value) for value in inputs]
        )
    if not body:
        raise ModelError("has inputs or attributes for which ONNX defines no result")
    function = onnx.FunctionProto.FromString(body)
    # A body lists every output of the operator, and computes only those that the node asks for.
    computed = {name for inner in function.node for name in inner.output}
    while function.output and function.output[-1] not in computed:
        function.output.pop()
    return ir.serde.deserialize_function(function), filled
