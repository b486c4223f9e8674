"""The bodies of the standard operators that ONNX itself defines as functions."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import onnx
import onnx_ir as ir
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError

from onnxcc.base.dtypes import BFLOAT16, FLOAT16, FLOAT32
from onnxcc.base.errors import ModelError, UnsupportedError, printable, quote
from onnxcc.frontend.graph import protos
from onnxcc.frontend.ops.catalog import has_body
from onnxcc.loops import Tensor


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
    return bytes(onnx.helper.make_tensor_type_proto(kind, shape).SerializeToString())


def _simplify_names(graph: onnx.GraphProto) -> None:
    """ONNX builds a body as text, in which only identifiers can stand."""
    defined = (name for each in protos.all_graphs(graph) for name in protos.defined_names(each))
    plain = {"": "", **{name: f"value{k}" for k, name in enumerate(defined)}}
    for each in protos.all_graphs(graph):
        for value in (*each.input, *each.output, *each.initializer):
            value.name = plain[value.name]
        for node in each.node:
            if captured := [name for name in node.input if name not in plain]:
                raise UnsupportedError(f"has a graph that reads {quote(captured[0])} from outside")
            node.input[:] = [plain[name] for name in node.input]
            node.output[:] = [plain[name] for name in node.output]


def in_float32(
    node: ir.Node, opset: int, inputs: Sequence[Any], body: Callable[[Sequence[Any]], list[Any]]
) -> list[Any]:
    """Run a body with 16-bit floats widened, and round its results once, as definitions do.

    A node whose own graph is written for 16-bit floats keeps them.
    """
    narrow = [isinstance(x, Tensor) and x.dtype in (FLOAT16, BFLOAT16) for x in inputs]
    graphs = [a.as_graph() for a in node.attributes.values() if isinstance(a.value, ir.Graph)]
    halves = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    if not any(narrow) or any(x.dtype in halves for graph in graphs for x in graph.inputs):
        return body(inputs)
    results = body([x.cast(FLOAT32) if widen else x for x, widen in zip(inputs, narrow)])
    schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
    bound = {p.type_str: x.dtype for p, x in zip(schema.inputs, inputs) if isinstance(x, Tensor)}
    first = inputs[narrow.index(True)].dtype
    types = [bound.get(parameter.type_str, first) for parameter in schema.outputs]
    return [
        y.cast(dtype) if isinstance(y, Tensor) and y.dtype == FLOAT32 else y
        for y, dtype in zip(results, chain(types, repeat(types[-1])))
    ]


def expansion(
    node: ir.Node, attributes: Mapping[str, ir.Attr], inputs: Sequence[object], opset: int
) -> tuple[ir.Function, dict[str, ir.Attr]]:
    """The function that a node stands for, and its attributes with the defaults filled in."""
    schema: Any = onnx.defs.get_schema(node.op_type, opset, node.domain)  # its stub lacks functions
    filled = {
        name: ir.serde.deserialize_attribute(attribute.default_value)
        for name, attribute in schema.attributes.items()
        if attribute.default_value.name
    } | dict(attributes)
    if schema.has_function:
        version = _newest(schema.function_opset_versions, opset)
        body = schema.get_function_with_opset_version(version)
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
        for graph in protos.subgraphs(call):
            _simplify_names(graph)
        version = _newest(schema.context_dependent_function_opset_versions, opset)
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                version, call.SerializeToString(), [_type_of(value) for value in inputs]
            )
        except (RuntimeError, InferenceError, ValidationError) as error:
            raise ModelError(f"is not valid: {printable(str(error))}") from error
    if not body:
        raise ModelError("has inputs or attributes for which ONNX defines no result")
    function = onnx.FunctionProto.FromString(body)
    # A body lists every output of the operator, and computes only those that the node asks for.
    computed = {name for inner in function.node for name in inner.output}
    while function.output and function.output[-1] not in computed:
        function.output.pop()
    return ir.serde.deserialize_function(function), filled
