"""GridSample, DeformConv and the RoI operators, which sample an image at computed coordinates.

No coordinate is an error, not even NaN: each is mapped to indices inside the image.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from onnxcc.base.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType, computed_as
from onnxcc.base.errors import ModelError, UnsupportedError
from onnxcc.frontend.ops.activations import clamp
from onnxcc.frontend.ops.arguments import expect_length, expect_rank, expect_shape, one_of
from onnxcc.frontend.ops.convolution import add_bias, filter_shape
from onnxcc.frontend.ops.linear import matrix_product
from onnxcc.frontend.ops.movement import reshape_to
from onnxcc.frontend.ops.reduction import reduce_axes
from onnxcc.frontend.ops.registry import op
from onnxcc.frontend.ops.resize import cubic_weight
from onnxcc.frontend.ops.windows import Ints, windows
from onnxcc.loops import (
    Index,
    Scalar,
    Shape,
    Tensor,
    apply,
    cast,
    checked_indices,
    fold,
    require,
    require_equal,
    to_size,
    unflatten_index,
    where,
)
from onnxcc.symbolic import Dim, product

_MAX_AXES = 5  # each multiplies the number of corners around a point
_MAX_SAMPLES = 1 << 14  # along one side of one bin of a region


class Tap(NamedTuple):
    """One interpolation neighbour along an axis. `place` is its index, or -1 if out of range."""

    place: Scalar
    weight: Scalar


def _place(position: Scalar, size: Dim) -> Scalar:
    within = where((position >= 0) & (position < size), position, -1)
    return apply("min", within.cast(INT32), cast(size - 1, INT32))


def _neighbours(coordinate: Scalar, mode: str) -> list[tuple[Scalar, Scalar]]:
    if mode == "nearest":
        return [(apply("round", coordinate), cast(1, coordinate.dtype))]
    low = apply("floor", coordinate)
    fraction = coordinate - low
    if mode == "linear":
        return [(low, 1 - fraction), (low + 1, fraction)]
    return [(low + k, cubic_weight(abs(fraction - k), -0.75)) for k in (-1, 0, 1, 2)]


def _tabulated(
    shape: Shape, dtype: DType, taps: Callable[[Index], list[Tap]]
) -> Callable[[Index], list[Tap]]:
    """Precompute the taps into tables, so that all channels share them."""

    def table(k: int, field: int) -> Tensor:
        return Tensor(shape, (INT32, dtype)[field], lambda i: taps(i)[k][field])

    tables = [(table(k, 0), table(k, 1)) for k in range(len(taps((0,) * len(shape))))]
    return lambda i: [Tap(places[i], weights[i]) for places, weights in tables]


def _terms(x: Tensor, plane: Index, axes: Sequence[Sequence[Tap]]) -> list[Scalar]:
    """The terms of an interpolation in one (image, channel) plane: each corner times its weight."""
    terms = []
    for corner in itertools.product(*axes):
        weight = reduce(Scalar.__mul__, (tap.weight for tap in corner))
        value = x[(*plane, *(apply("max", tap.place, 0).index(0) for tap in corner))]
        present = reduce(Scalar.__and__, (tap.place >= 0 for tap in corner))
        terms.append(where(present, value.cast(weight.dtype), 0) * weight)
    return terms


def _expect_image(x: Tensor) -> None:
    expect_rank(x, "an input", 3, 99)
    if x.rank - 2 > _MAX_AXES:
        raise UnsupportedError(f"samples along {x.rank - 2} axes, and the limit is {_MAX_AXES}")
    for axis, size in enumerate(x.shape[2:], 2):
        require(size >= 1, f"needs at least one element on axis {axis}")


def _near(coordinate: Scalar, size: Dim) -> Scalar:
    """Clamp a coordinate to just beyond the reach of any tap, so that it is safe to cast."""
    return clamp(coordinate, -3, size + 2)


def _reflected(position: Scalar, size: Dim, align_corners: int) -> Scalar:
    repeated = 0 if align_corners else 1  # whether the edge appears twice
    period = apply("max", cast(2 * (size - 1 + repeated), position.dtype), 1)
    phase = apply("fmod", where(position < 0, -position - repeated, position), period)
    return apply("min", phase, period - repeated - phase)


@op("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode = mode.removeprefix("bi")  # as opset 16 spells them
    one_of("mode", mode, "nearest", "linear", "cubic")
    one_of("padding_mode", padding_mode, "zeros", "border", "reflection")
    _expect_image(x)
    expect_shape(grid, "a grid", (x.shape[0], *grid.shape[1 : x.rank - 1], x.rank - 2))
    working = FLOAT64 if FLOAT64 in (x.dtype, grid.dtype) else FLOAT32

    def along(axis: int, size: Dim) -> Callable[[Index], list[Tap]]:
        def taps(i: Index) -> list[Tap]:
            unit = grid[(*i, x.rank - 3 - axis)].cast(working) + 1
            point = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
            if padding_mode == "reflection":
                return [
                    Tap(_place(_reflected(position, size, align_corners), size), weight)
                    for position, weight in _neighbours(point, mode)
                ]
            return [
                Tap(_place(p if padding_mode == "zeros" else clamp(p, 0, size - 1), size), weight)
                for p, weight in _neighbours(_near(point, size), mode)
            ]

        return _tabulated(grid.shape[:-1], working, taps)

    axes = [along(axis, size) for axis, size in enumerate(x.shape[2:])]
    return Tensor(
        (*x.shape[:2], *grid.shape[1:-1]),
        x.dtype,
        lambda i: reduce(Scalar.__add__, _terms(x, i[:2], [taps((i[0], *i[2:])) for taps in axes])),
    )


@op("DeformConv")
def deformable_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    b: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    filters, depth, *kernel = filter_shape(x, w, kernel_shape, group)
    _expect_image(x)
    channels, rank, area = depth * group, len(kernel), product(kernel)
    require_equal(x.shape[1], channels, "would get {} channels and has weights for {}")
    if offset_group < 1 or channels % offset_group:
        raise ModelError(f"cannot divide {channels} channels into {offset_group} offset groups")
    geometry = windows(x.shape[2:], kernel, strides, dilations, pads)
    batch, sizes, working = x.shape[0], [g.count for g in geometry], computed_as(x.dtype)
    points = (batch, offset_group * area, *sizes)
    expect_shape(offset, "offsets", (batch, offset_group * area * rank, *sizes))
    if mask is not None:
        expect_shape(mask, "a mask", points)

    def along(axis: int) -> Callable[[Index], list[Tap]]:
        def taps(i: Index) -> list[Tap]:
            window, tap = geometry[axis], unflatten_index(i[1] % area, kernel)[axis]
            shift = offset[(i[0], i[1] * rank + axis, *i[2:])].cast(working)
            point = _near(shift + window.source(i[2 + axis], tap), window.size)
            return [Tap(_place(p, window.size), share) for p, share in _neighbours(point, "linear")]

        return _tabulated(points, working, taps)

    axes = [along(axis) for axis in range(rank)]

    def sample(i: Index) -> Scalar:
        point = (i[0], i[1] // (channels // offset_group) * area + i[2], *i[3:])
        value = reduce(Scalar.__add__, _terms(x, i[:2], [taps(point) for taps in axes]))
        return value * mask[point].cast(working) if mask else value

    samples = Tensor((batch, channels, area, *sizes), working, sample).stored()
    sums = matrix_product(
        reshape_to(w, (group, filters // group, depth * area)).cast(working),
        reshape_to(samples, (batch, group, depth * area, product(sizes))),
    )
    return add_bias(reshape_to(sums, (batch, filters, *sizes)), b).cast(x.dtype)


@op("RoiAlign", since=16)
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    transform = coordinate_transformation_mode
    one_of("coordinate_transformation_mode", transform, "half_pixel", "output_half_pixel")
    one_of("mode", mode, "avg", "max")
    expect_rank(x, "an input", 4)
    _expect_image(x)
    if sampling_ratio > _MAX_SAMPLES:
        raise UnsupportedError(f"takes over {_MAX_SAMPLES:,} samples to a bin, which is the limit")
    expect_rank(batch_indices, "batch indices", 1)
    expect_shape(rois, "regions", (batch_indices.size, 4))
    image_of = checked_indices(batch_indices, x.shape[0], negative=False)
    bins, working = (output_height, output_width), computed_as(x.dtype)

    def span(region: Dim, axis: int) -> tuple[Scalar, Scalar]:
        """Where a region starts, and the size of its bins."""
        shift = 0.5 if transform == "half_pixel" else 0
        start, end = (rois[region, k - axis].cast(working) * spatial_scale - shift for k in (1, 3))
        return start, (end - start if shift else apply("max", end - start, 1)) / bins[axis]

    def sample_counts(axis: int) -> Tensor:
        def count(i: Index) -> Scalar:
            wanted = apply("ceil", span(i[0], axis)[1])
            return where(wanted > 0, apply("min", wanted, _MAX_SAMPLES + 1), 0)

        counts = Tensor(
            rois.shape[:1], INT32, count if sampling_ratio <= 0 else lambda _: sampling_ratio
        )
        most = to_size(reduce_axes(counts.stored(), "max", [0]).item(), "samples")
        require(most <= _MAX_SAMPLES, f"gets a region of over {_MAX_SAMPLES:,} samples to a bin")
        return counts

    counts = [sample_counts(axis) for axis in (0, 1)]

    def element(i: Index) -> Scalar:
        def taps(axis: int, k: Dim) -> list[Tap]:
            (start, width), size = span(i[0], axis), x.shape[2 + axis]
            within = (cast(k, working) + 0.5) * width / counts[axis][i[0]].cast(working)
            point = start + width * i[2 + axis] + within
            outside = (point < -1) | (point > size)
            return [
                Tap(where(outside, -1, _place(apply("min", p, size - 1), size)), weight)
                for p, weight in _neighbours(clamp(point, 0, size - 1), "linear")
            ]

        def sample(k: Index) -> Scalar:
            terms = _terms(x, (image_of(i[:1]), i[1]), [taps(0, k[0]), taps(1, k[1])])
            return reduce(lambda a, b: apply(primitive, a, b), terms)

        primitive = "add" if mode == "avg" else "max"
        extents = [count[i[0]].index(0, _MAX_SAMPLES) for count in counts]
        total, number = fold(primitive, extents, sample), counts[0][i[0]] * counts[1][i[0]]
        return where(number > 0, total / number.cast(working) if mode == "avg" else total, 0)

    return Tensor((rois.shape[0], x.shape[1], *bins), x.dtype, element)


op("RoiAlign")(partial(roi_align, coordinate_transformation_mode="output_half_pixel"))


@op("MaxRoiPool")
def max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    expect_rank(x, "an input", 4)
    expect_shape(rois, "regions", (*rois.shape[:1], 5))
    expect_length(pooled_shape, "pooled sizes", 2)
    images = Tensor(rois.shape[:1], INT64, lambda i: rois[i[0], 0])
    image_of, working = checked_indices(images, x.shape[0], negative=False), computed_as(x.dtype)

    def edges(axis: int, upper: int) -> Tensor:
        def corner(region: Dim, column: int) -> Scalar:  # halves round away from zero
            scaled = rois[region, column].cast(working) * spatial_scale
            return where(scaled < 0, apply("ceil", scaled - 0.5), apply("floor", scaled + 0.5))

        def element(i: Index) -> Scalar:
            start, end = corner(i[0], 2 - axis), corner(i[0], 4 - axis)
            offset = apply("max", end - start + 1, 1) / pooled_shape[axis] * (i[1] + upper)
            edge, size = apply("ceil" if upper else "floor", offset) + start, x.shape[2 + axis]
            return apply("max", _place(clamp(edge, 0, size), size + 1), 0)

        return Tensor((rois.shape[0], pooled_shape[axis]), INT32, element).stored()

    bounds = [(edges(axis, 0), edges(axis, 1)) for axis in (0, 1)]

    def element(i: Index) -> Scalar:
        starts = [low[i[0], j] for (low, _), j in zip(bounds, i[2:])]
        lengths = [
            apply("max", high[i[0], j] - low[i[0], j], 0) for (low, high), j in zip(bounds, i[2:])
        ]

        def value(k: Index) -> Scalar:
            place = (start.index(0) + step for start, step in zip(starts, k))
            return x[(image_of(i[:1]), i[1], *place)].cast(working)

        peak = fold("max", [length.index(0) for length in lengths], value)
        return where((lengths[0] > 0) & (lengths[1] > 0), peak, 0)

    return Tensor((rois.shape[0], x.shape[1], *pooled_shape), x.dtype, element)
