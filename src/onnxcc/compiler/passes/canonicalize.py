"""Canonicalization: convolutions that suit no kernel, or would waste one, become ones that do."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from onnxcc.base.dtypes import FLOAT32, INT32
from onnxcc.compiler.passes.blocks import redefine, revise
from onnxcc.compiler.schedule import Schedule
from onnxcc.frontend.ops.convolution import unchecked_convolution
from onnxcc.frontend.ops.linear import unchecked_product
from onnxcc.frontend.ops.movement import in_bounds
from onnxcc.loops import (
    Convolution,
    Index,
    Scalar,
    Tensor,
    Window,
    flatten_index,
    fold,
    replace,
    unflatten_index,
    where,
)
from onnxcc.loops.control import items_of
from onnxcc.symbolic import Dim, nominal, proved
from onnxcc.targets import Target

Element = Callable[[Index], Scalar]
Recast = Callable[[Tensor, Convolution, Target], Element | None]

_WIDE = 5  # taps across, from which few filters are better off side by side with them


def refresh_shapes(schedule: Schedule) -> None:
    """Give every tensor what tracing learnt of its sizes after it was made."""
    scope = schedule.facts.scope
    for item in items_of(scope.root):
        if isinstance(item, Tensor):
            item.refresh(scope)


def recast_convolutions(schedule: Schedule) -> None:
    scope, target = schedule.facts.scope, schedule.target

    def visit(recast: Recast, tensor: Tensor) -> None:
        form = tensor.structure
        if isinstance(form, Convolution) and (element := recast(tensor, form, target)):
            redefine(tensor, element)

    for recast in (_trimmed, _recast):
        revise(scope, scope.root, partial(visit, recast))


def _trimmed(tensor: Tensor, form: Convolution, _: Target) -> Element | None:
    """Without the taps that only ever meet padding, as with a wide dilation on a small map."""
    if not form.weights.foldable:
        return None
    weights, geometry = form.weights.numpy(), form.windows_of(tensor)
    for axis, window in enumerate(geometry):
        last = window.count - 1
        outside = (
            proved(window.source(last, tap) < 0) or proved(window.source(0, tap) >= window.size)
            for tap in range(window.kernel if window.before != 0 else 0)
        )
        if taps := [tap for tap, idle in enumerate(outside) if not idle]:
            before = window.before - taps[0] * window.dilation
            dilation = window.dilation if len(taps) > 1 else 1
            if len(taps) < window.kernel and proved(before >= 0):
                weights = weights.take(taps, axis + 2)
                changes = {"kernel": len(taps), "dilation": dilation}
                geometry[axis] = dataclasses.replace(window, before=before, **changes)
    if weights.shape == form.weights.shape or not np.isfinite(form.weights.numpy()).all():
        return None
    return unchecked_convolution(
        form.input, Tensor.constant(weights), geometry, form.groups, form.zero
    ).__getitem__


def _recast(tensor: Tensor, form: Convolution, target: Target) -> Element | None:
    filters, channels, *kernel = map(nominal, form.weights.shape)
    geometry, each = form.windows_of(tensor), filters // form.groups
    if form.input.dtype != FLOAT32 and form.input.dtype.itemsize > 1:
        return None
    if not form.weights.foldable:
        wide = form.groups == 1 or 2 * each >= target.lanes
        return _as_product(form, geometry) if wide and tensor.dtype == FLOAT32 else None
    if tensor.rank == 5 and any(w.kernel * w.stride > 1 for w in geometry):
        return _as_planes(form, geometry)
    few = 2 * filters <= target.lanes <= 2 * channels and form.groups == 1
    if few and kernel[-1] >= _WIDE and geometry[-1].stride == 1 and tensor.dtype == FLOAT32:
        return _as_columns(form, geometry)
    narrow = 4 * max(each, channels) <= target.lanes <= filters and each * channels > 1
    return _as_depthwise(form, geometry) if narrow and tensor.rank < 5 else None


def _as_product(form: Convolution, geometry: list[Window]) -> Element:
    """For weights that are computed: every patch of a group becomes a row."""
    x, w = form.input, form.weights
    taps, counts = (*w.shape[2:], w.shape[1]), [window.count for window in geometry]
    depth = math.prod(map(nominal, taps))

    each = w.shape[0] // form.groups

    def patch(i: Index) -> Scalar:
        *tap, channel = unflatten_index(i[-1], taps)
        place = [window.source(o, t) for window, o, t in zip(geometry, i[2:], tap)]
        value = x[(i[1], i[0] * w.shape[1] + channel, *place)]
        return where(in_bounds(place, x.shape[2:]), value, 0)

    def weight(i: Index) -> Scalar:
        *tap, channel = unflatten_index(i[1], taps)
        return w[(i[0] * each + i[2], channel, *tap)]

    patches = Tensor((form.groups, x.shape[0], *counts, depth), x.dtype, patch)
    sums = unchecked_product(patches, Tensor((form.groups, depth, each), w.dtype, weight), depth)

    def element(i: Index) -> Scalar:
        group, column = unflatten_index(i[1], (form.groups, each))
        return sums[(group, i[0], *i[2:], column)]

    return element


def _as_planes(form: Convolution, geometry: list[Window]) -> Element:
    """For three axes: each output plane is an image, with the planes that it reads as channels."""
    x, weights, (deep, *flat) = form.input, form.weights.numpy(), geometry
    images, channels = (x.shape[0], deep.count), (form.groups, deep.kernel, weights.shape[1])

    def element(i: Index) -> Scalar:
        (image, plane), (group, tap, channel) = map(unflatten_index, i, (images, channels))
        place = deep.source(plane, tap)
        value = x[(image, group * channels[2] + channel, place, *i[2:])]
        return where(in_bounds([place], [deep.size]), value, form.zero)

    stack = Tensor((images[0] * images[1], math.prod(channels), *x.shape[3:]), x.dtype, element)
    merged = weights.swapaxes(1, 2).reshape(len(weights), -1, *weights.shape[3:])
    sums = unchecked_convolution(stack, Tensor.constant(merged), flat, form.groups, form.zero)
    return lambda i: sums[(flatten_index((i[0], i[2]), images), i[1], *i[3:])]


def _as_columns(form: Convolution, geometry: list[Window]) -> Element | None:
    """For too few filters to fill a vector: each column of each is a filter, and they add up."""
    x, weights, (*others, across) = form.input, form.weights.numpy(), geometry
    if not np.isfinite(weights).all():  # padding would then count
        return None
    columns = Tensor.constant(np.moveaxis(weights, -1, 0).reshape(-1, *weights.shape[1:-1], 1))
    sums = unchecked_convolution(
        x, columns, [*others, Window(across.size, 1, 1, 1, 0, 0, across.size)], 1
    )

    def term(i: Index, tap: Dim) -> Scalar:
        place = across.source(i[-1], tap)
        value = sums[(i[0], tap * len(weights) + i[1], *i[2:-1], place)]
        return where(in_bounds([place], [across.size]), value, 0)

    return lambda i: fold("add", [across.kernel], lambda k: term(i, k[0]))


def _as_depthwise(form: Convolution, geometry: list[Window]) -> Element:
    """For groups far narrower than a vector: each filter gets its own copy of what it reads."""
    x, weights = form.input, form.weights.numpy()
    filters, channels = weights.shape[:2]
    firsts = np.arange(filters) // (filters // form.groups) * channels
    sources = Tensor.constant((np.arange(channels)[:, None] + firsts).ravel(), INT32)

    def element(i: Index) -> Scalar:
        return x[replace(i, 1, sources[i[1]].index(0, nominal(x.shape[1]) - 1))]

    copies = Tensor(replace(x.shape, 1, channels * filters), x.dtype, element)
    own = Tensor.constant(weights.swapaxes(0, 1).reshape(-1, 1, *weights.shape[2:]))
    sums = unchecked_convolution(copies, own, geometry, channels * filters, form.zero)
    return lambda i: fold("add", [channels], lambda k: sums[replace(i, 1, k[0] * filters + i[1])])
