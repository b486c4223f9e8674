"""Loads bytes as a valid onnx_ir model, repairing the common defects of real files."""

import re

import onnx
import onnx_ir as ir

from onnxcc.base.errors import ModelError, UnsupportedError, printable, quote
from onnxcc.base.limits import FIRST_OPSET, LAST_OPSET
from onnxcc.frontend.graph import protos, weights
from onnxcc.frontend.graph.inliner import inline_functions
from onnxcc.frontend.graph.parser import parse
from onnxcc.frontend.graph.toposort import sort_nodes

SPELLINGS = "spellings"
"""The key in an input's or output's `meta` for the file's names of its sizes, placeholders too."""

_PLACEHOLDER_NAME = re.compile(
    r"(?i)\W*\d*|none|null|unk(nown)?_*\d*|dyn(amic)?|(p2o\.)?DynamicDimension\.\d+|n/a"
)
_PLACEHOLDER_SIZES = (2**31 - 1, 2**32 - 1, 2**63 - 1)
_ATTRIBUTE_TYPES = {
    "f": "FLOAT", "i": "INT", "s": "STRING", "t": "TENSOR", "g": "GRAPH",
    "floats": "FLOATS", "ints": "INTS", "strings": "STRINGS",
}  # fmt: skip
# The opset for nodes that options add to a model that has no standard operator.
_OPSET_WHEN_UNUSED = 17
# Before this version, every initializer had to be an input as well.
_LOWEST_IR_VERSION = 4


def load(data: bytes, external: weights.ExternalData) -> tuple[ir.Model, list[ir.Value]]:
    """Decode, check and normalise a model.

    An input that has a default becomes a constant. The returned list has a detached Value for each,
    with its declared type and shape, and the default as its `const_value`.
    """
    proto = parse(data)
    opsets = _read_opsets(proto)
    inline_functions(proto, opsets)
    _write_opsets(proto, opsets)
    _check_versions(proto.graph, opsets[""])
    spellings = {
        value.name: [dim.dim_param or None for dim in value.type.tensor_type.shape.dim]
        for value in (*proto.graph.output, *proto.graph.input)
    }
    for graph in protos.all_graphs(proto.graph):
        _repair_initializers(graph, external)
        for node in graph.node:
            _repair_attributes(node, external)
        for value in (*graph.input, *graph.output, *graph.value_info):
            _repair_type(value)
    optional = _repair_interface(proto.graph)
    sort_nodes(proto.graph)
    proto.ir_version = max(proto.ir_version, _LOWEST_IR_VERSION)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelError(
            f"the file is damaged ({printable(str(cause)[:200])}). Download or export it again."
        ) from error
    _attach_weights(model, external)
    for port in (*model.graph.inputs, *model.graph.outputs):
        port.meta[SPELLINGS] = spellings.get(port.name or "", [])
    return model, [_with_default(each, model.graph.initializers[each.name]) for each in optional]


def _with_default(declared: onnx.ValueInfoProto, default: ir.Value) -> ir.Value:
    shape = ir.serde.deserialize_type_proto_for_shape(declared.type)
    return ir.Value(
        name=default.name, type=default.type, shape=shape, const_value=default.const_value
    )


def _read_opsets(model: onnx.ModelProto) -> dict[str, int]:
    """Spell the default domain as "" everywhere, and give the model's version of each domain."""
    holders: list[onnx.NodeProto | onnx.OperatorSetIdProto | onnx.FunctionProto]
    holders = [*model.opset_import, *protos.all_nodes(model.graph.node)]
    for function in model.functions:
        holders += [function, *function.opset_import, *protos.all_nodes(function.node)]
    for holder in holders:
        if holder.domain == "ai.onnx":
            holder.domain = ""
    imports = sorted(model.opset_import, key=lambda opset: opset.version)
    return {opset.domain: opset.version for opset in imports if 0 < opset.version < 2**31}


def _write_opsets(model: onnx.ModelProto, opsets: dict[str, int]) -> None:
    if not 0 < opsets.get("", 0) < 2**31:
        if not opsets or any(not node.domain for node in protos.all_nodes(model.graph.node)):
            raise ModelError(
                "the model declares no opset for ONNX's operators, so their meaning is unknown. "
                "The file may be truncated: download or export it again."
            )
        opsets[""] = _OPSET_WHEN_UNUSED
    del model.opset_import[:]
    model.opset_import.extend(onnx.helper.make_opsetid(*each) for each in opsets.items())


def _check_versions(graph: onnx.GraphProto, opset: int) -> None:
    """Outside the known opsets, refuse each operator that may mean something else there."""
    known = min(max(opset, FIRST_OPSET), LAST_OPSET)
    if opset == known:
        return
    unseen = opset > onnx.defs.onnx_opset_version()
    changed = {
        node.op_type: None
        for node in protos.all_nodes(graph.node)
        if not node.domain
        and (
            unseen
            or protos.since_version(node, opset) not in (None, protos.since_version(node, known))
        )
    }
    if changed:
        raise UnsupportedError(
            f"the model is of opset {opset}, and onnxcc knows opsets {FIRST_OPSET} to {LAST_OPSET},"
            f" in which {printable(', '.join(changed))} may mean something else. "
            "Export it with an opset in that range, or convert it with onnx.version_converter."
        )


def _repair_initializers(graph: onnx.GraphProto, external: weights.ExternalData) -> None:
    for sparse in graph.sparse_initializer:
        owner = f"tensor {quote(sparse.values.name)}"
        graph.initializer.append(weights.densify(sparse, external, owner))
    del graph.sparse_initializer[:]
    seen: dict[str, onnx.TensorProto] = {}
    for position, tensor in reversed(list(enumerate(graph.initializer))):
        weights.check_tensor(tensor, f"tensor {quote(tensor.name)}")
        if tensor.name and tensor.name not in seen:
            seen[tensor.name] = tensor
        elif not tensor.name or external.equal(seen[tensor.name], tensor):
            del graph.initializer[position]
        else:
            raise ModelError(
                f"initializer {quote(tensor.name)} is defined twice, with different values. "
                "Remove one of the two."
            )


def _repair_attributes(node: onnx.NodeProto, external: weights.ExternalData) -> None:
    for attribute in node.attribute:
        if not attribute.type:  # The earliest writers left it out.
            for field, _ in attribute.ListFields():
                if field.name in _ATTRIBUTE_TYPES:
                    attribute.type = getattr(attribute, _ATTRIBUTE_TYPES[field.name])
        holds_tensor = attribute.type in (attribute.TENSOR, attribute.SPARSE_TENSOR)
        damaged = not attribute.type or attribute.ref_attr_name
        if attribute.type == attribute.GRAPH and not attribute.HasField("g"):
            damaged = True
        if not node.domain and not _is_text(attribute.s):  # Only custom operators store blobs.
            damaged = True
        if not (damaged or holds_tensor or attribute.tensors):
            continue
        owner = f"attribute {quote(attribute.name)} of {protos.node_label(node)}"
        if damaged:
            raise ModelError(f"{owner} has no valid value. Export the model again.")
        if attribute.type == attribute.SPARSE_TENSOR:
            dense = weights.densify(attribute.sparse_tensor, external, owner)
            name = attribute.name.removeprefix("sparse_")
            attribute.CopyFrom(onnx.helper.make_attribute(name, dense))
        for tensor in [attribute.t] if holds_tensor else attribute.tensors:
            weights.check_tensor(tensor, owner)


def _is_text(data: bytes) -> bool:
    return data.decode(errors="replace").encode() == data


def _repair_type(value: onnx.ValueInfoProto) -> None:
    """Clear the placeholders for unknown sizes, and the types that onnx_ir cannot hold."""
    inner = value.type
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if kind != "tensor_type":
        value.ClearField("type")
    for dim in inner.tensor_type.shape.dim:
        if dim.HasField("dim_param"):
            unknown = bool(_PLACEHOLDER_NAME.fullmatch(dim.dim_param))
        else:
            unknown = dim.dim_value < 0 or dim.dim_value in _PLACEHOLDER_SIZES
        if unknown:
            dim.ClearField("value")


def _repair_interface(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Check the inputs and outputs. Inputs that have a default are removed and returned."""
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in constants]
    optional = {value.name: value for value in graph.input if value.name in constants}
    for value in inputs:
        owner = f"input {quote(value.name)}"
        if not value.name:
            raise ModelError("an input has no name. Export the model again.")
        inner = value.type
        for wrapper in ("optional_type", "sequence_type"):
            inner = getattr(inner, wrapper).elem_type if inner.HasField(wrapper) else inner
        if not inner.HasField("tensor_type"):
            raise UnsupportedError(
                f"{owner} is not declared as a tensor, a sequence of tensors or an optional one of "
                "those; other inputs are not supported. Export the model with such inputs."
            )
        weights.element_type(inner.tensor_type.elem_type, owner)
        weights.check_rank(len(inner.tensor_type.shape.dim), owner)
    del graph.input[:]
    graph.input.extend(inputs)
    if not graph.output:
        raise ModelError("the graph has no outputs. Export the model again.")
    # onnx_ir lets an output's declaration overwrite that of the input with the same name.
    types = {value.name: value.type for value in inputs}
    for output in graph.output:
        if output.name in types:
            output.type.CopyFrom(types[output.name])
    return list(optional.values())


def _attach_weights(model: ir.Model, external: weights.ExternalData) -> None:
    for graph in model.graphs():
        for value in graph.initializers.values():
            assert value.const_value is not None
            tensor = value.const_value = external.load(value.const_value)
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, external.load(attribute.value))
                elif attribute.type == ir.AttributeType.TENSORS:
                    tensors = [external.load(tensor) for tensor in attribute.value]
                    node.attributes[name] = ir.AttrTensors(name, tensors)
