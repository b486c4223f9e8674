"""Rewrites or refuses the nodes that OpenVINO silently computes differently from ONNX.

The export's check is not enough for these, because many differ only on some inputs.
"""

from contextlib import suppress

import onnx_ir as ir
from onnx_ir.passes.common import AddDefaultAttributesPass

from onnxcc.base.dtypes import FLOAT32, INTEGERS
from onnxcc.base.errors import UnsupportedError
from onnxcc.frontend.graph import Prepared
from onnxcc.frontend.graph.editor import Editor
from onnxcc.frontend.infer.tracer import origin_of
from onnxcc.frontend.ops import Registry
from onnxcc.frontend.simplify.analysis import Analysis
from onnxcc.frontend.simplify.builder import GraphBuilder, RewriteContext, Rule
from onnxcc.frontend.simplify.driver import remove_unused
from onnxcc.frontend.simplify.exactness import must_be_exact
from onnxcc.frontend.simplify.matching import (
    Declined,
    attribute,
    need,
    only_if,
    operand,
)

_LSTMS = ("LSTM", "DynamicQuantizeLSTM")
_PEEPHOLES = 7  # the position of that input of an LSTM
_OVERLAP = 3  # the position of the threshold among NonMaxSuppression's inputs
# For some attributes, the only value that OpenVINO computes as ONNX does.
_ONLY_VALUES: dict[str, dict[str, object]] = {
    **{name: {"input_forget": 0} for name in _LSTMS},
    "Resize": {"antialias": 0, "keep_aspect_ratio_policy": "stretch"},
    "RoiAlign": {"mode": "avg"},
    "SpaceToDepth": {"mode": "DCR"},
}


def adapt(prepared: Prepared, registry: Registry) -> None:
    model = prepared.model
    editor, known = Editor(model), Analysis(prepared, registry)
    known.trace_graph(model.graph)
    with known.active():
        for node in list(model.graph.all_nodes()):
            if feature := _miscomputed(node, known):
                raise UnsupportedError(
                    f"{origin_of(node)} has {feature}, which OpenVINO computes otherwise than "
                    "ONNX.\n  Export the rest by cutting it off with --input or --output."
                )
            if node.op_type in ("LSTM", "GRU", "RNN"):
                _dequantize_weights(node, editor, known)
            elif node.op_type in _RULES and not node.domain:
                with suppress(Declined):
                    RewriteContext(editor, known, frozenset()).apply(_RULES[node.op_type], node)
    remove_unused(model)
    AddDefaultAttributesPass()(model)  # OpenVINO's defaults differ, as for RoiAlign.


def _miscomputed(node: ir.Node, known: Analysis) -> str | None:
    given = {name: attribute.value for name, attribute in node.attributes.items()}
    for name, value in _ONLY_VALUES.get(node.op_type, {}).items():
        if given.get(name, value) != value:
            return f"{name}={given[name]!r}"
    if node.op_type == "Resize" and given.get("mode") == "cubic" and given.get("exclude_outside"):
        return "exclude_outside=1"
    if node.op_type in _LSTMS and (peepholes := operand(node, _PEEPHOLES)) is not None:
        tensor = known.tensor(peepholes)
        if tensor is None or not tensor.is_constant or tensor.numpy().any():
            return "peepholes"
    if node.op_type in ("MatMul", "Gemm", "Einsum") and known.dtype(node.inputs[0]) in INTEGERS:
        return "integer operands"
    return None


def _dequantize_weights(node: ir.Node, editor: Editor, known: Analysis) -> None:
    """Fold a recurrent layer's quantized weights, which the CPU plug-in gets wrong."""
    for position, value in enumerate(node.inputs):
        tensor = known.tensor(value) if value is not None and value.producer() else None
        if tensor is not None and tensor.is_constant:
            node.replace_input_with(position, editor.constant("weights", tensor.numpy()))


def _raise_threshold(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """OpenVINO suppresses at an overlap equal to the threshold too, and ONNX only above it."""
    threshold = operand(node, _OVERLAP) or build.constant([0], FLOAT32)
    scaled = build("Mul", threshold, build.constant([1 + 2**-23], FLOAT32))
    inputs = [operand(node, position) for position in range(max(len(node.inputs), _OVERLAP + 1))]
    inputs[_OVERLAP] = build("Max", scaled, build.constant([1e-30], FLOAT32))
    return build.clone(node, *inputs)


def _zero_for_empty_boxes(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """A box without area gets no samples, whose mean is 0 in ONNX and NaN in OpenVINO."""
    x, boxes, images = map(need, node.inputs)
    half_pixel = attribute(node, "coordinate_transformation_mode", "half_pixel") == "half_pixel"
    only_if(build.opset >= 16 and half_pixel and not attribute(node, "sampling_ratio", 0))
    left, top, right, bottom = (build("Gather", boxes, [k], axis=1) for k in range(4))
    filled = build("And", build("Less", left, right), build("Less", top, bottom))
    (means,) = build.add("RoiAlign", [x, boxes, images], list(node.attributes.values()), 1)
    zero = build.constant(0, need(build.known.dtype(x)))
    return build("Where", build("Unsqueeze", filled, axes=[2, 3]), means, zero)


def _exact_quotient(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Div and Mean, for which OpenVINO multiplies by a reciprocal and may be one bit off.

    The quotient is rounded to 22 bits by Veltkamp's splitting, and that is taken if it is exact.
    """
    only_if(build.opset >= 7 and build.known.dtype(node.inputs[0]) == FLOAT32)
    only_if(must_be_exact(node, build.context.editor.graph))
    if node.op_type == "Mean":
        a, b = build("Sum", *node.inputs), build.constant(len(node.inputs), FLOAT32)
    else:
        a, b = map(need, node.inputs)
    quotient = build("Div", a, b)
    scaled = build("Mul", quotient, build.constant(2**2 + 1, FLOAT32))
    rounded = build("Sub", scaled, build("Sub", scaled, quotient))
    is_exact = build("Equal", build("Mul", rounded, b), a)
    # OpenVINO has it in any opset.
    return build.add("Where", [is_exact, rounded, quotient], [], 1)[0]


_RULES: dict[str, Rule] = {
    "NonMaxSuppression": _raise_threshold,
    "RoiAlign": _zero_for_empty_boxes,
    "Div": _exact_quotient,
    "Mean": _exact_quotient,
}
