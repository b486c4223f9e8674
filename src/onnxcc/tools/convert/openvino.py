"""OpenVINO's IR, through its own ONNX reader and its own writer.

Its `convert_model` is not used, because that reports to Intel in a program that has already
imported the telemetry package.
"""

from collections import Counter
from pathlib import Path
from typing import Any

from onnxcc.base.options import Options
from onnxcc.compiler import pipeline
from onnxcc.extras import import_openvino, require_extra
from onnxcc.frontend import graph
from onnxcc.targets import find_target
from onnxcc.tools.convert.openvino_differences import adapt
from onnxcc.tools.convert.precision import halved
from onnxcc.tools.verify.peers import refusals

_NO_OPERATORS = ("Parameter", "Constant", "Result")


def write(prepared: graph.Prepared, options: Options, path: Path) -> dict[str, int]:
    """Write `path` and its .bin, in a temporary folder. Returns the count of each operator."""
    openvino = import_openvino()
    transformations = require_extra("openvino._offline_transformations", "openvino")
    adapt(prepared, pipeline.registry(options))
    graph.save(prepared.model, original := path.with_name("simplified.onnx"))
    with refusals("openvino"):
        model = openvino.Core().read_model(original)
        shapes: dict[str, Any] = {}
        for (name, axis), (low, high) in prepared.bounds.items():
            shape = shapes.setdefault(name, model.input(name).get_partial_shape())
            shape[axis] = openvino.Dimension(low, -1 if high is None else high)
        if shapes:
            model.reshape(shapes)
        for node in model.get_ops():
            if node.get_type_name() == "TopK" and node.get_attributes()["sort"] != "none":
                node.set_attribute("stable", True)  # Of equal elements, ONNX takes the first.
        transformations.apply_moc_transformations(model, False)  # Model Optimizer's clean-up
        target = find_target(options.target)
        if target.isa.machine == "x86_64" and "+vnni" not in target.name:
            _round_in_float(openvino.opset13, model)
        kinds = Counter(node.get_type_name() for node in model.get_ops())
        if options.half_weights():
            _halve_weights(openvino, model)
        # OpenVINO's own compression would also round thresholds and anchors.
        openvino.save_model(model, path, compress_to_fp16=False)
    return {kind: count for kind, count in kinds.most_common() if kind not in _NO_OPERATORS}


def _round_in_float(ops: Any, model: Any) -> None:
    """Decompose each FakeQuantize, so that the CPU plug-in runs the next layers in float.

    Without VNNI, its int8 layers add pairs of products in 16 bits, which overflow on large values.
    """
    for node in model.get_ops():
        if node.get_type_name() != "FakeQuantize":
            continue
        x, low, high, first, last = node.input_values()
        count = ops.constant(node.get_attributes()["levels"] - 1, x.get_element_type())
        above = ops.subtract(ops.minimum(ops.maximum(x, low), high), low)
        steps = ops.multiply(above, ops.divide(count, ops.subtract(high, low)))
        step = ops.divide(ops.subtract(last, first), count)
        rounded = ops.add(ops.multiply(ops.round(steps, "half_to_even"), step), first)
        node.output(0).replace(rounded.output(0))


def _halve_weights(openvino: Any, model: Any) -> None:
    for node in model.get_ops():
        if node.get_type_name() == "Constant" and (half := halved(node.data)) is not None:
            widened = openvino.opset13.convert(openvino.op.Constant(half), "f32")
            for reader in node.output(0).get_target_inputs():
                reader.replace_source_output(widened.output(0))
