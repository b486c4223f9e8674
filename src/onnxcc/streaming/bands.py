"""Makes the tensors that stand for one band of a layer, so that its usual kernel can compute it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from onnxcc import symbolic
from onnxcc.emit import View
from onnxcc.loops import Convolution, Index, Product, Shape, Tensor, replace
from onnxcc.symbolic import Dim


class Range(NamedTuple):
    start: Dim
    length: Dim


Ranges: TypeAlias = Mapping[int, Range]  # by axis; the others are whole


def narrowed(shape: Shape, ranges: Ranges) -> Shape:
    return tuple(ranges[axis].length if axis in ranges else n for axis, n in enumerate(shape))


def shifted(index: Index, ranges: Ranges) -> Index:
    """The index in the whole of an index in the band."""
    return tuple(i + ranges[axis].start if axis in ranges else i for axis, i in enumerate(index))


def view_of(view: View, ranges: Ranges) -> View:
    for axis, (start, _) in ranges.items():
        view = view.shifted(axis, start)
    return view


def structured(tensor: Tensor, ranges: Ranges) -> tuple[Tensor, tuple[Ranges, Ranges]]:
    """A band of a convolution or product, and the ranges that it reads of each factor."""
    form, read, matrices = tensor.structure, dict(ranges), dict[int, Range]()
    if isinstance(form, Product):
        matrices = {axis: each for axis, each in ranges.items() if axis < form.right.rank - 2}
        right = _piece(form.right, matrices) if matrices else form.right
        form = dataclasses.replace(form, left=_piece(form.left, read), right=right)
    else:
        assert isinstance(form, Convolution)
        pads = form.pads
        for axis in ranges.keys() - {0}:
            read[axis], pad = _input_rows(tensor, form, axis, ranges[axis])
            pads = replace(pads, axis - 2, pad)
        form = dataclasses.replace(form, input=_piece(form.input, read), pads=pads)
    band = Tensor(narrowed(tensor.shape, ranges), tensor.dtype, structure=form)
    band.origin = tensor.origin
    return band, (read, matrices)


def _piece(tensor: Tensor, ranges: Ranges) -> Tensor:
    return Tensor(narrowed(tensor.shape, ranges), tensor.dtype)


def _input_rows(result: Tensor, form: Convolution, axis: int, rows: Range) -> tuple[Range, Dim]:
    """The rows of the input that lie under a band's filters, and the padding left above them."""
    stride, pad, height = form.strides[axis - 2], form.pads[axis - 2], form.input.shape[axis]
    span = (form.weights.shape[axis] - 1) * form.dilations[axis - 2] + 1
    if (span, stride, pad, height) == (1, 1, 0, result.shape[axis]):
        return rows, 0  # spelt so that the band is still seen to be pointwise
    top, length = rows.start * stride - pad, (rows.length - 1) * stride + span
    above, below = symbolic.maximum(-top, 0), symbolic.maximum(top + length - height, 0)
    # Written as a difference, the length has an evident bound whatever the height.
    return Range(symbolic.maximum(top, 0), symbolic.maximum(length - above - below, 0)), above
