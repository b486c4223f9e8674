"""Exports small models without the check, and runs and reads the .tflite files."""

import logging
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from ai_edge_litert.interpreter import Interpreter
from text_models import floats, run

import onnxcc


class Lite:
    """A model in LiteRT, with the inputs fixed at the shapes in `feed`."""

    def __init__(self, model, feed, **options):
        shapes = ",".join(f"{name}{list(x.shape)}" for name, x in feed.items())
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.tflite")
            self.report = onnxcc.export(model, path, check=False, **{"input": shapes, **options})
            self.data = path.read_bytes()
        self.model, self.operators = model, Counter(self.report.operators)
        self.interpreter = Interpreter(model_content=self.data, num_threads=1)
        self._runner = self.interpreter.get_signature_runner()

    def run(self, **feed):
        results = self._runner(**{name: x.astype(x.dtype.name) for name, x in feed.items()})
        return [results[value.name] for value in self.model.graph.output]

    def assert_right(self, tolerance=1e-5, **feed):
        """Compare with onnxruntime, and return the results."""
        actual = self.run(**feed)
        for mine, theirs in zip(actual, run(self.model, **feed), strict=True):
            assert_close(mine, theirs, tolerance)
        return actual

    def plan(self):
        """The steps that give the outputs, where each of XNNPACK's partitions is a DELEGATE."""
        steps = self.interpreter._get_ops_details()
        makers = {tensor: step for step in steps for tensor in step["outputs"]}
        pending, found = [each["index"] for each in self.interpreter.get_output_details()], {}
        while pending:
            if (step := makers.get(pending.pop())) and step["index"] not in found:
                found[step["index"]] = step["op_name"]
                pending.extend(step["inputs"])
        return list(found.values())

    def types_of(self, op):
        """The type of each such operator's first result."""
        tensors = {each["index"]: each["dtype"] for each in self.interpreter.get_tensor_details()}
        steps = self.interpreter._get_ops_details()
        return [tensors[step["outputs"][0]] for step in steps if step["op_name"] == op]


def assert_close(actual, expected, tolerance):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        scale = np.abs(expected).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
    else:
        np.testing.assert_array_equal(actual, expected)


def random_feed(model):
    return {
        value.name: floats(*(dim.dim_value for dim in value.type.tensor_type.shape.dim), seed=seed)
        for seed, value in enumerate(model.graph.input)
    }


def checked(model, feed=None, tolerance=1e-5, **options):
    """The model in LiteRT, once it has given onnxruntime's results."""
    feed = feed or random_feed(model)
    lite = Lite(model, feed, **options)
    lite.assert_right(tolerance, **feed)
    return lite


def quantized(model, feed, **settings):
    """As a QDQ model, by onnxruntime's quantizer."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([feed])

        def get_next(self):
            return next(self.feeds, None)

    with tempfile.TemporaryDirectory() as folder:
        original, path = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, original)
        logging.getLogger().addHandler(quiet := logging.NullHandler())  # or it adds one to stderr
        quantization.quantize_static(original, path, Reader(), **settings)
        logging.getLogger().removeHandler(quiet)
        return onnx.load(path)
