"""The geometry of a window that slides over spatial axes, for convolution and pooling."""

from collections.abc import Sequence

from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops.arguments import expect_length, one_of
from onnxcc.loops import Window, require
from onnxcc.loops.scope import require_unless_waived
from onnxcc.symbolic import Dim, all_of, ceil_div, maximum, minimum

Ints = Sequence[int] | None


def per_axis(values: Ints, name: str, rank: int, least: int) -> list[int]:
    """An attribute with an entry for each spatial axis, which are all `least` by default."""
    listed = list(values or [least] * rank)
    expect_length(listed, name, rank)
    if min(listed, default=least) < least:
        raise ModelError(f"needs {name} of at least {least} and has {listed}")
    return listed


def split_padding(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def windows(
    sizes: Sequence[Dim],
    kernel: Sequence[int],
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    overhang: bool = False,
) -> list[Window]:
    """With `overhang`, a window that is too long by less than its stride has one position.

    ONNX's shape inference and onnxruntime round that way when pooling.
    """
    rank, result = len(sizes), []
    one_of("auto_pad", auto_pad or "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    padding = per_axis(None if auto_pad == "VALID" else pads, "pads", 2 * rank, 0)
    for axis, (size, length, stride, dilation) in enumerate(
        zip(
            sizes,
            per_axis(kernel, "kernel sizes", rank, 1),
            per_axis(strides, "strides", rank, 1),
            per_axis(dilations, "dilations", rank, 1),
        )
    ):
        span = (length - 1) * dilation + 1
        message = f"has a window of {span} on axis {axis + 2}, whose size would be only {{}}"
        before: Dim = padding[axis]
        after: Dim = padding[rank + axis]
        if auto_pad.startswith("SAME"):
            count = ceil_div(size, stride)
            before, after = split_padding(maximum((count - 1) * stride + span - size, 0), auto_pad)
        else:
            room = before + size + after - span
            if ceil_mode:  # a last window that would start in the padding is dropped
                count = minimum(ceil_div(room, stride) + 1, ceil_div(before + size, stride))
            else:
                count = room // stride + 1
                may_overhang = overhang and stride > 1
                if may_overhang and not require_unless_waived(
                    "overhang", count >= 1, message, size
                ):
                    require(all_of(room > -stride, size >= 1), message, size)
                    count = maximum(count, 1)
        require(count >= 1, message, size)
        result.append(Window(size, length, stride, dilation, before, after, count))
    return result
