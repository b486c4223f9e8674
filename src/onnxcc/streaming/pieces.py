"""Writes the steps for a band of a stage, with the code that writes them for a whole one."""

from __future__ import annotations

from onnxcc.emit import View
from onnxcc.kernels import choose_kernel
from onnxcc.loops import Index, Scalar, Shape, Tensor
from onnxcc.loops.rewrite import Rewriter
from onnxcc.loops.scalar import Counter
from onnxcc.lower.fusion import Stage
from onnxcc.lower.movement import Source, source_of
from onnxcc.lower.program import Call
from onnxcc.lower.steps import Lowering
from onnxcc.streaming import bands
from onnxcc.streaming.bands import Ranges
from onnxcc.streaming.layers import substituted


class Piecewise(Lowering):
    def _new_stage(self, like: Tensor, shape: Shape, view: View) -> Stage:
        """One that goes under the name of a tensor of the model."""
        tensor = Tensor(shape, view.buffer.dtype)
        tensor.name, tensor.origin = like.name, like.origin
        tensor.index = tuple(0 if size == 1 else Counter(size).expr for size in tensor.shape)
        self._layout.move(tensor, view)
        return Stage(tensor)

    def _piece(self, tensor: Tensor, ranges: Ranges) -> tuple[Stage, Index]:
        """A stage that writes some ranges of a tensor, and the index that it has in that tensor."""
        view = bands.view_of(self._layout.view(tensor), ranges)
        stage = self._new_stage(tensor, bands.narrowed(tensor.shape, ranges), view)
        return stage, bands.shifted(stage.tensor.index, ranges)

    def _computed(self, stage: Stage, value: Scalar) -> list[Call]:
        self._values[stage.tensor] = value
        return list(self._stage(stage))

    def _band(self, whole: Stage, ranges: Ranges) -> list[Call]:
        tensor, value = whole.tensor, self._values[whole.tensor]
        stage, index = self._piece(tensor, ranges)
        rewriter = Rewriter(tensor.bindings(index))
        if not whole.claimed:
            return self._computed(stage, rewriter(value))
        claimed, place = whole.claimed
        band = self._claimed(claimed, {place.index(tensor.index[k]): r for k, r in ranges.items()})
        stage.claimed = band, substituted(place, tensor.index, stage.tensor.index)
        rewriter.replace(claimed[place], band[stage.claimed[1]])
        return self._computed(stage, rewriter(value))

    def _claimed(self, tensor: Tensor, ranges: Ranges) -> Tensor:
        """A band of a kernel's tensor, with a kernel of its own that reads the same memory."""
        band, read = bands.structured(tensor, ranges)
        kernel = choose_kernel(band, self._work.traffic)
        assert kernel is not None
        self._work.kernels[band] = kernel
        for whole, piece, own in zip(self._work.kernels[tensor].operands, kernel.operands, read):
            source, index = self._fusion.sources[whole], source_of(piece.tensor, False).index
            place = substituted(source.place, source.index, bands.shifted(index, own))
            self._fusion.sources[piece] = Source(index, source.base, place)
        return band
