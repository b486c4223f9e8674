"""Experimental operators that ONNX dropped in opset 10, and that old files still hold."""

from collections.abc import Sequence

from onnxcc.base.dtypes import FLOAT32
from onnxcc.frontend.ops.arguments import expect_length, expect_rank
from onnxcc.frontend.ops.convolution import add_bias
from onnxcc.frontend.ops.movement import narrow, slice_
from onnxcc.frontend.ops.registry import op
from onnxcc.frontend.ops.windows import per_axis
from onnxcc.loops import Tensor, require

op("DynamicSlice")(slice_)


@op("Scale")
def scale_(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return x.map(lambda v: v * scale)


@op("ImageScaler")
def image_scaler(x: Tensor, *, bias: Sequence[float] = (), scale: float = 1.0) -> Tensor:
    expect_rank(x, "an input", 4)
    return add_bias(scale_(x, scale=scale), Tensor.constant(bias, FLOAT32) if bias else None)


@op("Crop")
def crop(x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    expect_rank(x, "an input", 4)
    left, top, right, bottom = per_axis(border, "borders", 4, 0)
    sizes = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    expect_length(sizes, "sizes", 2)
    for axis, start, size in zip((2, 3), (top, left), sizes):
        require(start + size <= x.shape[axis], "crops beyond a size of {}", x.shape[axis])
        x = narrow(x, axis, start, size)
    return x
