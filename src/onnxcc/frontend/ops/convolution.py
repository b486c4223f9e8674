"""Conv, and ConvTranspose as a sub-pixel convolution: one output channel for each phase."""

import math
from collections.abc import Sequence

from onnxcc.base.dtypes import computed_as
from onnxcc.base.errors import ModelError, UnsupportedError
from onnxcc.frontend.ops.arguments import expect_rank, one_of
from onnxcc.frontend.ops.movement import in_bounds, with_size
from onnxcc.frontend.ops.registry import op
from onnxcc.frontend.ops.windows import Ints, per_axis, split_padding, windows
from onnxcc.loops import (
    Convolution,
    Index,
    NeedsValue,
    Scalar,
    Tensor,
    Window,
    flatten_index,
    fold,
    require,
    require_equal,
    unflatten_index,
    where,
)
from onnxcc.symbolic import Dim, all_of, ceil_div, equal, maximum


def filter_shape(x: Tensor, w: Tensor, kernel_shape: Ints, group: int) -> tuple[int, ...]:
    expect_rank(x, "an input", 3, 99)
    expect_rank(w, "weights", x.rank)
    if (shape := w.static_shape) is None:
        raise NeedsValue(Tensor.of(w.shape))
    if kernel_shape and tuple(kernel_shape) != shape[2:]:
        raise ModelError(f"has kernel_shape {list(kernel_shape)} and weights of {list(shape)}")
    if 0 in shape[:2]:
        raise UnsupportedError(f"has empty weights of {list(shape)}, which onnxcc does not support")
    if group < 1 or shape[0] % group or 0 in shape:
        raise ModelError(f"cannot divide weights of {list(shape)} into {group} groups")
    return shape


def convolve(x: Tensor, w: Tensor, geometry: Sequence[Window], groups: int) -> Tensor:
    """A convolution without bias. The result stays in the type in which arithmetic is done."""
    if x.dtype != w.dtype:
        raise ModelError(f"has an input of {x.dtype} and weights of {w.dtype}")
    x, w = (tensor.cast(computed_as(tensor.dtype)) for tensor in (x, w))
    require_equal(x.shape[1], w.shape[1] * groups, "would get {} channels and has weights for {}")
    return unchecked_convolution(with_size(x, 1, w.shape[1] * groups), w, geometry, groups)


def unchecked_convolution(
    x: Tensor, w: Tensor, geometry: Sequence[Window], groups: int, zero: int = 0
) -> Tensor:
    """The convolution of `x - zero` with `w`, in the type of `w`. The arguments are not checked."""
    filters, depth = w.shape[:2]

    def element(i: Index) -> Scalar:
        def term(k: Index) -> Scalar:
            place = [window.source(o, tap) for window, o, tap in zip(geometry, i[2:], k[1:])]
            value = x[(i[0], i[1] // (filters // groups) * depth + k[0], *place)].cast(w.dtype)
            return where(in_bounds(place, x.shape[2:]), value - zero, 0) * w[(i[1], *k)]

        return fold("add", w.shape[1:], term)

    shape = (x.shape[0], filters, *(window.count for window in geometry))
    return Tensor(shape, w.dtype, element, Convolution(x, w, tuple(geometry), groups, zero))


def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    expect_rank(bias, "a bias", 1)
    require_equal(bias.shape[0], y.shape[1], "has {} biases for {} channels")
    return Tensor(y.shape, y.dtype, lambda i: y[i] + bias[i[1]].cast(y.dtype))


@op("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    kernel = filter_shape(x, w, kernel_shape, group)[2:]
    geometry = windows(x.shape[2:], kernel, strides, dilations, pads, auto_pad)
    return add_bias(convolve(x, w, geometry, group), b).cast(x.dtype)


@op("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    one_of("auto_pad", auto_pad or "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    channels, width, *kernel = filter_shape(x, w, kernel_shape, group)
    rank = len(kernel)
    steps, gaps = per_axis(strides, "strides", rank, 1), per_axis(dilations, "dilations", rank, 1)
    extra = per_axis(output_padding, "output paddings", rank, 0)
    padding = per_axis(None if auto_pad == "VALID" else pads, "pads", 2 * rank, 0)
    wanted = output_shape and per_axis(output_shape[-rank:], "output sizes", rank, 1)
    geometry, offsets, sizes = [], [], []
    for axis, (size, step) in enumerate(zip(x.shape[2:], steps)):
        require(size >= 1, f"needs at least one element on axis {axis + 2}")
        span = (kernel[axis] - 1) * gaps[axis] + 1
        full = (size - 1) * step + span + extra[axis]
        before: Dim = padding[axis]
        length = full - before - padding[rank + axis]
        if wanted or auto_pad.startswith("SAME"):
            length = wanted[axis] if wanted else size * step
            before = split_padding(maximum(full - length, 0), auto_pad)[0]
        require(length >= 1, f"would get the size {{}} on axis {axis + 2}", length)
        # Output o is phase (o + before) % step of position (o + before) // step.
        taps, skipped = -(-span // step), before // step
        count = ceil_div(length + before, step) - skipped
        geometry.append(Window(size, taps, 1, 1, taps - 1 - skipped, 0, count))
        offsets.append(before - skipped * step)
        sizes.append(length)

    phases, depth = math.prod(steps), channels // group

    def phase_weight(i: Index) -> Scalar:
        which, *phase, column = unflatten_index(i[0], (group, *steps, width))
        reach = [p + (g.kernel - 1 - t) * s for p, g, t, s in zip(phase, geometry, i[2:], steps)]
        taps = [r // gap for r, gap in zip(reach, gaps)]
        exists = all_of(
            in_bounds(taps, kernel), *(equal(r % gap, 0) for r, gap in zip(reach, gaps))
        )
        return where(exists, w[(which * depth + i[1], column, *taps)], 0)

    shape = (group * phases * width, depth, *(window.kernel for window in geometry))
    phased = convolve(x, Tensor(shape, w.dtype, phase_weight), geometry, group)

    def element(i: Index) -> Scalar:
        places = [o + offset for o, offset in zip(i[2:], offsets)]
        phase = [place % step for place, step in zip(places, steps)]
        which, column = unflatten_index(i[1], (group, width))
        channel = flatten_index((which, *phase, column), (group, *steps, width))
        return phased[(i[0], channel, *(place // step for place, step in zip(places, steps)))]

    result = Tensor((x.shape[0], group * width, *sizes), phased.dtype, element)
    return add_bias(result, b).cast(x.dtype)
