"""Small models written in ONNX's text form, prepared by onnxcc and run by onnxruntime."""

import os

import numpy as np
import onnx
import onnx_ir as ir

from onnxcc import graph, sources
from onnxcc.options import Options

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
    import onnxruntime

    if isinstance(model, graph.Prepared):
        model = ir.to_proto(model.model)
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.intra_op_num_threads = 1
    settings.log_severity_level = 4  # a failure is raised, and need not be logged as well
    return onnxruntime.InferenceSession(model.SerializeToString(), settings)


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
