"""Cuts very long sums into parts, whose rows and weights then stay in the cache together."""

from __future__ import annotations

from itertools import pairwise

from onnxcc.base.dtypes import FLOAT32
from onnxcc.frontend.ops.convolution import convolved
from onnxcc.frontend.ops.linear import multiplied
from onnxcc.frontend.ops.movement import narrowed
from onnxcc.kernels import choose_kernel
from onnxcc.kernels.interface import round_up, typical
from onnxcc.kernels.traffic import Traffic
from onnxcc.kernels.winograd import Winograd
from onnxcc.loops import Convolution, Product, Tensor
from onnxcc.loops.scope import Scope
from onnxcc.lower.blocks import redefine, revise
from onnxcc.lower.convolutions import windows_of

_LINES = 256  # of the full depth that must fit: a block of rows, two panels, and room to spare
_MOST_PARTS = 16  # each of which has its sums stored
_FEWEST_ROWS = 16  # with fewer, the time goes on fetching each weight once in any case


def cut_depths(scope: Scope, traffic: Traffic) -> None:
    if not traffic.target.lean:
        revise(scope, scope.root, lambda tensor: _cut(tensor, traffic))


def _cut(tensor: Tensor, traffic: Traffic) -> None:
    form, target = tensor.structure, traffic.target
    if tensor.dtype != FLOAT32:
        return
    if isinstance(form, Product) and form.right.foldable and form.right.rank == 2:
        depth, columns = map(typical, form.right.shape)
        channels = depth
    elif isinstance(form, Convolution) and form.weights.foldable and form.groups == 1:
        columns, channels = map(typical, form.weights.shape[:2])
        depth = form.weights.nominal_size // columns
    else:
        return
    if not depth:
        return
    parts = min(-(-4 * depth * _LINES // target.l2), _MOST_PARTS)
    step = round_up(-(-channels // parts), 4 * target.lanes)
    if step >= channels or tensor.nominal_size < _FEWEST_ROWS * columns:
        return
    if channels < depth and isinstance(choose_kernel(tensor, traffic), Winograd):
        return  # its sums are short already

    def part(start: int, length: int) -> Tensor:
        if isinstance(form, Product):
            left = narrowed(form.left, form.left.rank - 1, start, length)
            return multiplied(left, Tensor.constant(form.right.numpy()[start:][:length]), length)
        weights = Tensor.constant(form.weights.numpy()[:, start : start + length])
        return convolved(
            narrowed(form.input, 1, start, length), weights, windows_of(tensor, form), 1
        )

    first, *others = [part(a, b - a) for a, b in pairwise([*range(0, channels, step), channels])]
    redefine(tensor, lambda i: sum((each[i] for each in others), first[i]))
