"""Gives every stored tensor an order of axes and a place: its own buffer, or part of another's."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onnxcc import symbolic
from onnxcc.emit import Buffer, Space, View
from onnxcc.emit.axes import Loop, typical_stride
from onnxcc.loops import Scalar, Tensor
from onnxcc.loops.rewrite import loads
from onnxcc.loops.scope import is_early
from onnxcc.lower.copies import Work
from onnxcc.lower.fusion import Fusion, Stage
from onnxcc.lower.movement import trial_view
from onnxcc.symbolic import Expr
from onnxcc.target import Target

Order = tuple[int, ...]


def _innermost(tensor: Tensor, order: Order) -> int | None:
    return next((axis for axis in reversed(order) if tensor.shape[axis] != 1), None)


class Layout:
    """`values` has the fused expression of each stage. Stages in `elided` need no step."""

    def __init__(
        self, target: Target, work: Work, fusion: Fusion, values: Mapping[Tensor, Scalar]
    ) -> None:
        self._target, self._work, self._fusion, self._values = target, work, fusion, values
        self._orders: dict[Tensor, Order] = {}
        self._views: dict[Tensor, View] = {}
        self._constants: dict[tuple[Tensor, Order], View] = {}
        self.elided: set[Tensor] = set()
        for tensor, stage in reversed(fusion.stages.items()):
            self._orders[tensor] = fusion.demands.get(tensor) or self._preferred(stage)
        for position, tensor in enumerate(work.outputs):
            space = Space.OUTPUT if all(map(is_early, tensor.shape)) else Space.ARENA
            self.place(tensor, Buffer(tensor.name, tensor.dtype, tensor.shape, space, position))
        for (
            tensor
        ) in fusion.stages:  # from last to first, so that a whole is placed before its parts
            self._elide(tensor)

    def order(self, tensor: Tensor) -> Order:
        """From the outermost axis to the innermost, once the tensor is placed."""
        strides = self.view(tensor).strides
        return tuple(sorted(range(tensor.rank), key=lambda axis: -symbolic.nominal(strides[axis])))

    def _preferred(self, stage: Stage) -> Order:
        tensor, plain = stage.tensor, tuple(range(stage.tensor.rank))
        if tensor in self._work.joined:
            return self._orders[max(self._work.joined[tensor], key=lambda part: part.nominal_size)]
        if stage.claimed:
            claimed, index = stage.claimed
            depth = {index[axis]: k for k, axis in enumerate(self._work.kernels[claimed].order)}
            order = tuple(sorted(plain, key=lambda axis: depth.get(tensor.index[axis], -1)))
        else:
            order = self._inherited(tensor)
        inner = _innermost(tensor, order)
        # A few channels side by side would leave most lanes of every vector idle.
        short = (
            inner is not None and 2 * symbolic.nominal(tensor.shape[inner]) <= self._target.lanes
        )
        return plain if short else order

    def _inherited(self, tensor: Tensor) -> Order:
        """The order in which the largest thing that the tensor reads lies in memory."""
        plain = tuple(range(tensor.rank))
        reads = [load for load in loads(self._values[tensor]) if not load.detail.is_constant]
        if not reads:
            return plain
        largest = max(reads, key=lambda load: load.detail.nominal_size)
        source = largest.detail
        address = trial_view(source, self._orders.get(source, range(source.rank))).address(
            largest.dims
        )

        def stride(axis: int) -> float:
            i = tensor.index[axis]
            moves = (
                isinstance(i, Expr)
                and i.atom
                and typical_stride(address, Loop(i.atom, tensor.shape[axis]))
            )
            return moves or float("inf")

        return tuple(sorted(plain, key=lambda axis: -stride(axis)))

    def _elide(self, copy: Tensor) -> None:
        value = self._values.get(copy)
        if copy not in self._work.movable or value is None or value.op != "load":
            return
        source: Tensor = value.detail
        if (value.dims, source.shape, source.block) != (copy.index, copy.shape, copy.block):
            return
        wanted = self._fusion.demands.get(source)
        suits = wanted is None or _innermost(source, wanted) == _innermost(copy, self.order(copy))
        if suits and source in self._fusion.stages and source not in self._views:
            self._views[source] = self.view(copy)
            self.elided.add(copy)

    def place(self, tensor: Tensor, buffer: Buffer, order: Order | None = None) -> View:
        self._views[tensor] = View.dense(buffer, tensor.shape, order or range(tensor.rank))
        return self._views[tensor]

    def move(self, tensor: Tensor, view: View) -> None:
        """Give a tensor another place, before any step that uses it is written."""
        self._views[tensor] = view

    def view(self, tensor: Tensor) -> View:
        if tensor in self._views:
            return self._views[tensor]
        if tensor.is_constant:
            return self.constant(tensor, tuple(range(tensor.rank)))
        if (part := self._work.parts.get(tensor)) is None:
            return self.place(
                tensor, Buffer(tensor.name, tensor.dtype, tensor.shape), self._orders.get(tensor)
            )
        view = self.view(part.parent)
        if part.start is not None:
            view = view.shifted(part.axis or 0, part.start)
        self._views[tensor] = View(
            view.buffer, view.offset, view.strides[len(view.strides) - tensor.rank :]
        )
        return self._views[tensor]

    def constant(self, tensor: Tensor, order: Order) -> View:
        """A constant among the weights, in whichever layout its reader likes."""
        if (tensor, order) not in self._constants:
            buffer = Buffer(tensor.name, tensor.dtype, tensor.shape, Space.WEIGHTS)
            buffer.content = lambda: np.transpose(tensor.numpy(), order)
            self._constants[tensor, order] = View.dense(buffer, tensor.shape, order)
        return self._constants[tensor, order]
