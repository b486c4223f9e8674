"""DepthToSpace, SpaceToDepth, Col2Im and Trilu."""

import math

from onnxcc.base import limits
from onnxcc.base.dtypes import computed_as
from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops.arguments import expect_rank, one_of
from onnxcc.frontend.ops.movement import in_bounds
from onnxcc.frontend.ops.registry import op
from onnxcc.frontend.ops.windows import Ints, windows
from onnxcc.loops import (
    Index,
    Scalar,
    Tensor,
    flatten_index,
    fold,
    require,
    require_equal,
    to_size,
    unflatten_index,
    where,
)
from onnxcc.symbolic import Dim, all_of, clamp, equal, product


def _quotient(size: Dim, divisor: int, what: str) -> Dim:
    require(equal(size % divisor, 0), f"needs {what} that {divisor} divides and gets {{}}", size)
    return size // divisor


def _check_blocks(x: Tensor, blocksize: int, mode: str) -> None:
    expect_rank(x, "an input", 4)
    one_of("mode", mode, "DCR", "CRD")
    if blocksize < 1:
        raise ModelError(f"needs a blocksize of at least 1 and has {blocksize}")


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    b, depth = blocksize, _quotient(x.shape[1], blocksize**2, "a number of channels")

    def element(i: Index) -> Scalar:
        cell = i[2] % b * b + i[3] % b
        channel = cell * depth + i[1] if mode == "DCR" else i[1] * b * b + cell
        return x[i[0], channel, i[2] // b, i[3] // b]

    return Tensor((x.shape[0], depth, x.shape[2] * b, x.shape[3] * b), x.dtype, element)


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    b, depth = blocksize, x.shape[1]
    sizes = _quotient(x.shape[2], b, "a height"), _quotient(x.shape[3], b, "a width")

    def element(i: Index) -> Scalar:
        if mode == "DCR":
            row, column, channel = unflatten_index(i[1], (b, b, depth))
        else:
            channel, row, column = unflatten_index(i[1], (depth, b, b))
        return x[i[0], channel, i[2] * b + row, i[3] * b + column]

    return Tensor((x.shape[0], depth * b * b, *sizes), x.dtype, element)


@op("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    expect_rank(x, "an input", 3)
    sizes, block = image_shape.ints(), block_shape.constant_ints()
    geometry = windows(sizes, block, strides, dilations, pads)
    counts = [window.count for window in geometry]
    channels = _quotient(x.shape[1], math.prod(block), "a number of rows")
    require_equal(x.shape[2], product(counts), "has {} blocks for an image that holds {}")
    working = computed_as(x.dtype)

    def element(i: Index) -> Scalar:
        def term(k: Index) -> Scalar:
            reach = [j - window.source(0, tap) for window, j, tap in zip(geometry, i[2:], k)]
            place = [r // window.stride for window, r in zip(geometry, reach)]
            aligned = (equal(r % window.stride, 0) for window, r in zip(geometry, reach))
            row = flatten_index((i[1], *k), (channels, *block))
            value = x[i[0], row, flatten_index(place, counts)].cast(working)
            return where(all_of(in_bounds(place, counts), *aligned), value, 0)

        return fold("add", block, term)

    return Tensor((x.shape[0], channels, *sizes), x.dtype, element)


@op("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    expect_rank(x, "matrices", 2, 99)
    diagonal = clamp(to_size(k.item(), "k"), -limits.MAX_SIZE, limits.MAX_SIZE) if k else 0

    def element(i: Index) -> Scalar:
        above = i[-1] - i[-2]
        return where(above >= diagonal if upper else above <= diagonal, x[i], 0)

    return Tensor(x.shape, x.dtype, element)
