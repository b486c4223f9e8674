"""The float model to quantize: loaded, simplified, and at an opset with per-channel scales."""

import re

import onnx
import onnx_ir as ir

from onnxcc.base import sources
from onnxcc.base.errors import UnsupportedError, UsageError, printable, quote
from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.compiler import pipeline
from onnxcc.frontend import graph
from onnxcc.frontend.infer.tracer import origin_of
from onnxcc.frontend.simplify import simplify
from onnxcc.tools.quantize.layers import LAYER_TYPES

OPSET, _IR_VERSION = 13, 7
_QUANTIZED = re.compile(r"^Q[A-Z]|[Qq]uantize|Integer|NBits")


def load(source: Source, options: Options) -> tuple[graph.Prepared, ir.Model | None]:
    """The prepared model and, if its opset had to be upgraded, the model before that."""
    registry, earlier = pipeline.registry(options), None
    with pipeline.compiling(source):
        prepared = pipeline.prepare(source, options)
        _refuse_quantized(prepared.model, source)
        simplify(prepared, registry=registry)
        if prepared.model.opset_imports.get("", OPSET) < OPSET:
            earlier = prepared.model
            prepared = graph.Prepared(_upgrade_opset(earlier), prepared.bounds, ())
            simplify(prepared, registry=registry)
        # The simplifier infers no types after a rank that is known only at run time.
        tensors = pipeline.trace(prepared, options).tensors
    for value in (value for node in prepared.model.graph for value in node.outputs):
        if value.type is None and value.name in tensors:
            value.dtype = ir.DataType.from_numpy(tensors[value.name].dtype)
    return prepared, earlier


def _refuse_quantized(model: ir.Model, source: Source) -> None:
    for node in model.graph.all_nodes():
        if node.domain in ("", "com.microsoft") and _QUANTIZED.search(node.op_type):
            raise UsageError(
                f"{quote(source.label)} is already quantized: it has {origin_of(node)}. "
                "Run it as it is, or quantize the float model that it was made from."
            )


def _upgrade_opset(model: ir.Model) -> ir.Model:
    try:
        proto = onnx.version_converter.convert_version(ir.to_proto(model), OPSET)
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
        raise opset_error(printable(str(error)[-300:])) from error
    proto.ir_version = max(proto.ir_version, _IR_VERSION)
    return graph.prepare(sources.resolve(proto), Options()).model


def nothing_to_quantize(model: ir.Model, label: str) -> UnsupportedError:
    inner = (node for graph in model.graph.subgraphs() for node in graph)
    remedy = "Give a model with float32 weights, such as the one that this was made from."
    if any(node.op_type in LAYER_TYPES for node in inner):
        remedy = (
            "Those inside If, Loop and Scan stay in float. If an input decides an If, freeze it "
            'with --input "NAME->VALUE".'
        )
    return UnsupportedError(
        f"{quote(label)} has nothing to quantize: its main graph has no Conv, Gemm or MatMul with "
        f"constant float32 weights. {remedy}"
    )


def opset_error(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"a scale for each channel needs opset {OPSET}, to which the model cannot be converted "
        f"({cause}). Export it again with opset {OPSET} or later."
    )
