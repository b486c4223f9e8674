"""Small models written in ONNX's text form, prepared by onnxcc and run by onnxruntime."""

import os

import numpy as np
import onnx
import onnx_ir as ir

from onnxcc.backends.exact import reference_session
from onnxcc.base import sources
from onnxcc.base.options import Options
from onnxcc.frontend import graph

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def parse(text, opset=13, **weights):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}, "local": 1]>\n{text}'
    )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return model


def prepare(model, describe=None, **options):
    return graph.prepare(sources.resolve(model), Options(**options), describe)


def session(model):
    if isinstance(model, graph.Prepared):
        model = ir.to_proto(model.model)
    return reference_session(model)


def run(model, **feed):
    return session(model).run(None, feed)


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def op_types(prepared):
    return [node.op_type for node in prepared.model.graph]


def input_shapes(prepared):
    return {
        value.name: None
        if value.shape is None
        else [size if isinstance(size, int) else size.value for size in value.shape]
        for value in prepared.model.graph.inputs
    }
