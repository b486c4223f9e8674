"""Upsample and Resize, written with other operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

import onnx_ir as ir

from onnxcc.base import limits
from onnxcc.base.dtypes import FLOAT32, FLOATS, DType
from onnxcc.frontend.simplify.builder import Draft, attribute, need, only_if, operand

_LARGEST_FACTOR = 32
_HALF = Fraction(1, 2)
# Where the element k of each group of n results lies, from the input element that it comes of.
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


def upsample_as_resize(node: ir.Node, draft: Draft) -> ir.Value:
    """From opset 10, Upsample is no longer valid."""
    scales = operand(node, 1) or draft.constant(need(attribute(node, "scales")), FLOAT32)
    mode = attribute(node, "mode", "nearest")
    if draft.opset < 11:
        return draft("Resize", node.inputs[0], scales, mode=mode)
    old = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return draft("Resize", node.inputs[0], draft.constant([], FLOAT32), scales, mode=mode, **old)


def _factors(node: ir.Node, draft: Draft) -> list[int]:
    reason = "only an enlargement by constant whole factors has another form"
    known, wholes = draft.known, range(1, _LARGEST_FACTOR + 1)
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


def resize_by_parts(node: ir.Node, draft: Draft) -> ir.Value:
    """Enlarging an axis n times interleaves n blends of the input with its neighbours."""
    factors, result = _factors(node, draft), need(node.inputs[0])
    dtype, mode = need(draft.known.dtype(result)), attribute(node, "mode", "nearest")
    modern = node.op_type == "Resize" and draft.opset >= 11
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
            offset: draft("Unsqueeze", _blend(result, axis, offset, dtype, draft), axes=[axis + 1])
            for offset in dict.fromkeys(offsets)
        }
        joined = draft("Concat", *(phases[offset] for offset in offsets), axis=axis + 1)
        growth = [factor if each == axis else 1 for each in range(len(factors))]
        result = draft("Reshape", joined, draft("Mul", draft("Shape", result), growth))
    return result


def _blend(x: ir.Value, axis: int, offset: Fraction, dtype: DType, draft: Draft) -> ir.Value:
    """The values at most one place further along an axis. The ends repeat."""
    if offset == 0:
        return x
    end = limits.MAX_SIZE
    runs = ((1, end), (-1, end)) if offset > 0 else ((0, 1), (0, -1))
    parts = (draft("Slice", x, starts=[start], ends=[stop], axes=[axis]) for start, stop in runs)
    neighbour = draft("Concat", *parts, axis=axis)
    if abs(offset) == 1:
        return neighbour
    near, far = (draft.constant(float(share), dtype) for share in (1 - abs(offset), abs(offset)))
    return draft("Add", draft("Mul", x, near), draft("Mul", neighbour, far))
