"""Upsample and Resize, written with other operators."""

import onnx_ir as ir

from onnxcc.base import limits
from onnxcc.base.dtypes import FLOAT32, FLOAT64, FLOATS, DType
from onnxcc.frontend.ops import BUILT_IN
from onnxcc.frontend.simplify.builder import GraphBuilder
from onnxcc.frontend.simplify.matching import (
    attribute,
    need,
    only_if,
    operand,
)
from onnxcc.loops import Tensor
from onnxcc.loops.scope import Scope

_LARGEST_FACTOR = 32
_SIZE_DEPENDENT = ("align_corners", "tf_crop_and_resize")
_SAMPLING = ("mode", "coordinate_transformation_mode", "nearest_mode")


def upsample_as_resize(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Replace Upsample, which is not valid from opset 10 on, by Resize."""
    scales = operand(node, 1) or build.constant(need(attribute(node, "scales")), FLOAT32)
    mode = attribute(node, "mode", "nearest")
    if build.opset < 11:
        return build("Resize", node.inputs[0], scales, mode=mode)
    old = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return build("Resize", node.inputs[0], build.constant([], FLOAT32), scales, mode=mode, **old)


def _factors(node: ir.Node, build: GraphBuilder) -> list[int]:
    reason = "only an enlargement by constant whole factors has another form"
    known, wholes = build.known, range(1, _LARGEST_FACTOR + 1)
    source, target = (need(known.shape(value)) for value in (node.inputs[0], node.outputs[0]))
    if operand(node, 3) is not None:
        only_if(attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch", reason)
        return [
            need(next((n for n in wholes if new == known.scope.canonical(n * old)), None), reason)
            for old, new in zip(source, target)
        ]
    scales = attribute(node, "scales") or need(known.stored(node.inputs[-1]), reason).tolist()
    only_if(all(scale in wholes for scale in scales), reason)
    axes = [axis % len(source) for axis in attribute(node, "axes") or range(len(source))]
    return [int(scales[axes.index(axis)]) if axis in axes else 1 for axis in range(len(source))]


def resize_by_interleaving(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Upsample each axis n times by interleaving n shifted or blended copies of the input."""
    factors, result = _factors(node, build), need(node.inputs[0])
    dtype, mode = need(build.known.dtype(result)), attribute(node, "mode", "nearest")
    transform = attribute(node, "coordinate_transformation_mode")
    only_if(transform not in _SIZE_DEPENDENT, f"with {transform} its weights change with the size")
    blends = mode in ("linear", "bilinear") and dtype in FLOATS
    only_if(mode == "nearest" or blends, f"it is in mode {mode} on {dtype}")
    for axis, factor in enumerate(factors):
        if factor == 1:
            continue
        offsets = _offsets(node, factor, build.opset)
        phases = {
            offset: build("Unsqueeze", _blend(result, axis, offset, dtype, build), axes=[axis + 1])
            for offset in dict.fromkeys(offsets)
        }
        joined = build("Concat", *(phases[offset] for offset in offsets), axis=axis + 1)
        growth = [factor if each == axis else 1 for each in range(len(factors))]
        result = build("Reshape", joined, build("Mul", build("Shape", result), growth))
    return result


def _offsets(node: ir.Node, factor: int, opset: int) -> list[float]:
    """Where a pixel's `factor` results sample, relative to it. Resizing a ramp shows that."""
    given = {name: attribute(node, name) for name in _SAMPLING if name in node.attributes}
    has_roi = node.op_type == "Resize" and opset >= 11
    with Scope().active():
        ramp, scales = Tensor.constant([-1, 0, 1], FLOAT64), Tensor.constant([factor], FLOAT32)
        inputs = [ramp, None, scales] if has_roi else [ramp, scales]
        (result,) = need(BUILT_IN.find("", node.op_type, opset)).call(inputs, given, 1)
        return list(result.numpy()[factor : 2 * factor])


def _blend(x: ir.Value, axis: int, offset: float, dtype: DType, build: GraphBuilder) -> ir.Value:
    """`x` interpolated at an offset of at most one pixel along an axis, with clamped edges."""
    if offset == 0:
        return x
    end = limits.MAX_SIZE
    runs = ((1, end), (-1, end)) if offset > 0 else ((0, 1), (0, -1))
    parts = (build("Slice", x, starts=[start], ends=[stop], axes=[axis]) for start, stop in runs)
    neighbour = build("Concat", *parts, axis=axis)
    if abs(offset) == 1:
        return neighbour
    near, far = (build.constant(share, dtype) for share in (1 - abs(offset), abs(offset)))
    return build("Add", build("Mul", x, near), build("Mul", neighbour, far))
