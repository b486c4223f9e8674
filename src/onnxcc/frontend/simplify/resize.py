"""Upsample and Resize, written with other operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

import onnx_ir as ir

from onnxcc.base import limits
from onnxcc.base.dtypes import FLOAT32, FLOATS, DType
from onnxcc.frontend.simplify.builder import GraphBuilder, attribute, need, only_if, operand

_LARGEST_FACTOR = 32
_HALF = Fraction(1, 2)
# With a factor of n, the offset of output i * n + k from input i, in input pixels.
_OFFSETS: dict[str, Callable[[int, int], Fraction]] = {
    "asymmetric": lambda k, n: Fraction(k, n),
    "tf_half_pixel_for_nn": lambda k, n: (k + _HALF) / n,
    **dict.fromkeys(
        ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"),
        lambda k, n: (k + _HALF) / n - _HALF,
    ),
}
_ROUNDINGS: dict[str, Callable[[Fraction], int]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda x: math.ceil(x - _HALF),
    "round_prefer_ceil": lambda x: math.floor(x + _HALF),
}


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
    modern = node.op_type == "Resize" and build.opset >= 11
    transform = attribute(
        node, "coordinate_transformation_mode", "half_pixel" if modern else "asymmetric"
    )
    rounding = attribute(node, "nearest_mode", "round_prefer_floor" if modern else "floor")
    only_if(transform in _OFFSETS, f"with {transform} its weights change with the size")
    blends = mode in ("linear", "bilinear") and dtype in FLOATS
    only_if(mode == "nearest" or blends, f"it is in mode {mode} on {dtype}")
    for axis, factor in enumerate(factors):
        if factor == 1:
            continue
        offsets = [_OFFSETS[transform](k, factor) for k in range(factor)]
        if not blends:
            offsets = [Fraction(_ROUNDINGS[rounding](offset)) for offset in offsets]
        phases = {
            offset: build("Unsqueeze", _blend(result, axis, offset, dtype, build), axes=[axis + 1])
            for offset in dict.fromkeys(offsets)
        }
        joined = build("Concat", *(phases[offset] for offset in offsets), axis=axis + 1)
        growth = [factor if each == axis else 1 for each in range(len(factors))]
        result = build("Reshape", joined, build("Mul", build("Shape", result), growth))
    return result


def _blend(x: ir.Value, axis: int, offset: Fraction, dtype: DType, build: GraphBuilder) -> ir.Value:
    """`x` interpolated at an offset of at most one pixel along an axis, with clamped edges."""
    if offset == 0:
        return x
    end = limits.MAX_SIZE
    runs = ((1, end), (-1, end)) if offset > 0 else ((0, 1), (0, -1))
    parts = (build("Slice", x, starts=[start], ends=[stop], axes=[axis]) for start, stop in runs)
    neighbour = build("Concat", *parts, axis=axis)
    if abs(offset) == 1:
        return neighbour
    near, far = (build.constant(float(share), dtype) for share in (1 - abs(offset), abs(offset)))
    return build("Add", build("Mul", x, near), build("Mul", neighbour, far))
