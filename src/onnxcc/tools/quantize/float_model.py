"""The float model to quantize: loaded, simplified, and at an opset with per-channel scales."""

import re
from typing import NamedTuple

import onnx
import onnx_ir as ir

from onnxcc.base import sources
from onnxcc.base.errors import UnsupportedError, UsageError, printable, quote
from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.compiler import pipeline
from onnxcc.frontend import graph
from onnxcc.frontend.graph.editor import container_kind
from onnxcc.frontend.infer.tracer import origin_of
from onnxcc.frontend.simplify import simplify
from onnxcc.frontend.simplify.recurrent import RECURRENT
from onnxcc.tools.quantize import half_precision
from onnxcc.tools.quantize.carried import carried_values
from onnxcc.tools.quantize.layers import kind

OPSET, _IR_VERSION = 13, 7
_HOLD_LAYERS = (*RECURRENT, "Attention")  # --all-integer takes these apart
_QUANTIZED = re.compile(r"^Q[A-Z]|[Qq]uantize|Integer|NBits")


class FloatModel(NamedTuple):
    prepared: graph.Prepared
    earlier: ir.Model | None
    """If its opset had to be upgraded, the model before that."""
    half_ports: dict[str, ir.DataType] | None
    """If it computed in 16-bit floats, the types that its inputs and outputs had."""


def load(source: Source, options: Options, all_integer: bool) -> FloatModel:
    registry, earlier, half_ports = pipeline.registry(options), None, None
    with pipeline.compiling(source):
        prepared = pipeline.prepare(source, options)
        _refuse_quantized(prepared.model, source)
        _refuse_containers(prepared.model.graph)
        simplify(prepared, registry=registry)
        if half_precision.computes_in_half(prepared.model.graph):
            half_ports = half_precision.port_types(prepared.model.graph)
            half_precision.widen(prepared.model)
            simplify(prepared, registry=registry)
        if prepared.model.opset_imports.get("", OPSET) < OPSET:
            earlier = prepared.model
            prepared = graph.Prepared(_upgrade_opset(earlier), prepared.bounds, ())
            simplify(prepared, registry=registry)
        present = {kind(node) for node in prepared.model.graph.all_nodes()}
        if all_integer and (composite := present.intersection(_HOLD_LAYERS)):
            simplify(prepared, composite, registry=registry, strict=False)
        # The simplifier infers no types after a rank that is known only at run time.
        tensors = pipeline.trace(prepared, options).tensors
    for value in (value for node in prepared.model.graph for value in node.outputs):
        if value.type is None and value.name in tensors:
            value.dtype = ir.DataType.from_numpy(tensors[value.name].dtype)
    for carried in carried_values(prepared.model.graph):
        for value in (value for value in carried.results if value.type is None):
            value.type = next((x.type for x in carried.sources if x.type), None)
    return FloatModel(prepared, earlier, half_ports)


def _refuse_quantized(model: ir.Model, source: Source) -> None:
    for node in model.graph.all_nodes():
        if node.domain in ("", "com.microsoft") and _QUANTIZED.search(node.op_type):
            raise UsageError(
                f"{quote(source.label)} is already quantized: it has {origin_of(node)}. "
                "Run it as it is, or quantize the float model that it was made from."
            )


def _refuse_containers(main: ir.Graph) -> None:
    for value in (*main.inputs, *main.outputs):
        if any(container_kind(value)):
            raise UnsupportedError(
                f"{quote(value.name)} is a sequence or an optional value, and quantize measures "
                "only tensors. Cut it from the graph with --input or --output."
            )


def _upgrade_opset(model: ir.Model) -> ir.Model:
    try:
        proto = onnx.version_converter.convert_version(ir.to_proto(model), OPSET)
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
        raise opset_error(printable(str(error)[-300:])) from error
    proto.ir_version = max(proto.ir_version, _IR_VERSION)
    return graph.prepare(sources.resolve(proto), Options()).model


def nothing_to_quantize(model: ir.Model, label: str, all_integer: bool) -> UnsupportedError:
    remedy = "Give a model with constant weights, such as the one that this was made from."
    if not all_integer and any(kind(node) in RECURRENT for node in model.graph.all_nodes()):
        remedy = "--all-integer quantizes its recurrent layers."
    return UnsupportedError(
        f"{quote(label)} has nothing to quantize: it has no Conv, Gemm or MatMul with constant "
        f"weights. {remedy}"
    )


def opset_error(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"a scale for each channel needs opset {OPSET}, to which the model cannot be converted "
        f"({cause}). Export it again with opset {OPSET} or later."
    )
