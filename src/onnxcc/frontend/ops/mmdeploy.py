"""The operators that mmdeploy and mmcv export in place of DeformConv and GridSample."""

from collections.abc import Sequence
from typing import Any

from onnxcc.frontend.ops.arguments import one_of
from onnxcc.frontend.ops.registry import op
from onnxcc.frontend.ops.sampling import deformable_conv, grid_sample
from onnxcc.loops import Tensor


def _pair(sizes: Sequence[int] | int) -> list[int]:
    return [sizes, sizes] if isinstance(sizes, int) else list(sizes)


def modulated_deformable_conv(
    x: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    b: Tensor | None = None,
    *,
    stride: Sequence[int] | int = 1,
    padding: Sequence[int] | int = 0,
    dilation: Sequence[int] | int = 1,
    groups: int = 1,
    deform_groups: int = 1,
    **other_spellings: int,
) -> Tensor:
    """`padding` has one entry for each axis, or else the two ends of each axis in turn."""
    pads = _pair(padding)
    offset_groups = [other_spellings.get(f"deformable_{name}") for name in ("group", "groups")]
    return deformable_conv(
        *(x, weight, offset, b, mask),
        strides=_pair(stride),
        pads=pads * 2 if len(pads) == 2 else pads[::2] + pads[1::2],
        dilations=_pair(dilation),
        group=other_spellings.get("group", groups),
        offset_group=next(filter(None, offset_groups), deform_groups),
    )


def plain_deformable_conv(x: Tensor, offset: Tensor, weight: Tensor, **attributes: Any) -> Tensor:
    return modulated_deformable_conv(x, offset, None, weight, **attributes)


def grid_sampler(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    interpolation_mode: int = 0,
    padding_mode: int = 0,
) -> Tensor:
    one_of("interpolation_mode", interpolation_mode, 0, 1, 2)
    one_of("padding_mode", padding_mode, 0, 1, 2)
    mode = ("linear", "nearest", "cubic")[interpolation_mode]
    padding = ("zeros", "border", "reflection")[padding_mode]
    return grid_sample(x, grid, align_corners=align_corners, mode=mode, padding_mode=padding)


for _domain in ("mmdeploy", "mmcv"):
    op("MMCVModulatedDeformConv2d", domain=_domain)(modulated_deformable_conv)
    op("MMCVDeformConv2d", domain=_domain)(plain_deformable_conv)
    op("grid_sampler", domain=_domain)(grid_sampler)
