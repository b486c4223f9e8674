"""In 16-bit floats, an operator that ONNX defines as a function is as exact as any other.

A node test of each is run in float16 and in float32, on inputs that both hold. A body that did its
steps in float16 would lose digits, overflow in a square, or mix in constants of float32.
"""

import numpy as np
import onnx
import pytest
from mutants import node_tests

import onnxcc
from onnxcc.frontend.ops import catalog

FLOAT, FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
FUNCTIONS = {entry.name for entry in catalog.supported() if entry.source == "function"}
NAMES = sorted(FUNCTIONS - {"Pack", "Unpack"})  # which work on integers


def halved(model):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for value in (*model.graph.input, *model.graph.output):
        if value.type.tensor_type.elem_type == FLOAT:
            value.type.tensor_type.elem_type = FLOAT16
    for node in model.graph.node:
        if node.op_type.endswith("Window"):
            node.attribute.append(onnx.helper.make_attribute("output_datatype", FLOAT16))
    return model


def cases_of(name):
    for case in node_tests():
        (node, *others), (inputs, outputs) = case.model.graph.node, case.data_sets[0]
        if node.op_type == name and not others and getattr(outputs[0], "dtype", None) == np.float32:
            yield case.model, dict(zip((x.name for x in case.model.graph.input), inputs))


@pytest.mark.parametrize("name", NAMES)
def test_float16(name):
    model, feed = next(cases_of(name))
    wide, narrow = onnxcc.compile(model), onnxcc.compile(halved(model))
    for scale in 1, 300:
        rounded = {
            key: (x * scale).astype(np.float16) if x.dtype == np.float32 else x
            for key, x in feed.items()
        }
        for actual, exact in zip(narrow.run(rounded).values(), wide.run(rounded).values()):
            with np.errstate(over="ignore"):
                expected = exact.astype(np.float16)
            np.testing.assert_allclose(actual, expected, 2e-3, 1e-6, strict=True)
