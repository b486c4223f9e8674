"""Finds attention: two products of computed tensors, with only row-by-row work between them.

No operator is matched. Any scale, mask or softmax will do whose rows need only the same rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice, takewhile

from onnxcc.kernels.product import RuntimeProduct
from onnxcc.loops import Index, Scalar, Tensor
from onnxcc.loops.rewrite import loads
from onnxcc.loops.scope import Check, Define, is_early
from onnxcc.lower.copies import Work
from onnxcc.lower.fusion import Fusion, Stage
from onnxcc.streaming.layers import substituted

_FARTHEST = 64  # stages from the first product to the second


def row_of(stage: Stage) -> Index:
    """The variables that say which row of which matrix an element of the stage is in."""
    return (stage.claimed[1] if stage.claimed else stage.tensor.index)[:-1]


class Chains:
    """`values` has the fused expression of each stage."""

    def __init__(self, work: Work, fusion: Fusion, values: Mapping[Tensor, Scalar]) -> None:
        self._work, self._fusion, self._values = work, fusion, values
        lists = (block.items for block in {tensor.block for tensor in values})
        self._positions = {id(item): k for items in lists for k, item in enumerate(items)}
        self._readers: dict[Tensor, set[Tensor]] = {}
        for tensor in values:
            for source, _ in self._reads(fusion.stages[tensor]):
                self._readers.setdefault(source, set()).add(tensor)

    def _reads(self, stage: Stage) -> Iterator[tuple[Tensor, Index | None]]:
        """Each tensor that is read, with the row if that is known."""
        claimed, place = stage.claimed or (None, ())
        for load in loads(self._values[stage.tensor]):
            if load.detail is not claimed:
                yield load.detail, load.dims[:-1]
        for k, operand in enumerate(self._work.kernels[claimed].operands if claimed else ()):
            source = self._fusion.sources[operand]
            row = substituted(source.place[:-1], source.index[:-1], place)
            yield source.base, row if k == 0 else None

    def _is_product(self, stage: Stage) -> bool:
        kernel = stage.claimed and self._work.kernels[stage.claimed[0]]
        return isinstance(kernel, RuntimeProduct)

    def starting(self, first: Tensor) -> list[Stage]:
        """The stages of the chain that begins with a tensor, in order, or none."""
        if first not in self._values or not self._is_product(self._fusion.stages[first]):
            return []
        items, chain = first.block.items, [self._fusion.stages[first]]
        # The chain is done in the place of its last stage, so it must not pass a write of state.
        following = (items[k] for k in range(self._positions[id(first)] + 1, len(items)))
        later = takewhile(self._is_passable, following)
        stored = (item for item in later if isinstance(item, Tensor) and item in self._values)
        for stage in map(self._fusion.stages.__getitem__, islice(stored, _FARTHEST)):
            if any(stage.tensor in self._readers.get(each.tensor, ()) for each in chain):
                chain.append(stage)
                if stage.claimed:
                    return chain if self._is_product(stage) and self._holds(chain) else []
        return []

    def _is_passable(self, item: object) -> bool:
        if not isinstance(item, Tensor):
            return isinstance(item, Check | Define)
        return item not in self._work.parts or self._work.parts[item].axis is not None

    def _holds(self, chain: list[Stage]) -> bool:
        """Whether only the last stage's result is wanted, and all go along the same rows."""
        inner, rows = {stage.tensor for stage in chain[:-1]}, chain[0].tensor.shape[:-1]
        for tensor in inner:
            kept = tensor in self._fusion.pinned or tensor in self._work.required
            own = self._readers.get(tensor, set()) <= {*inner, chain[-1].tensor}
            plain = tensor.shape[:-1] == rows and all(map(is_early, tensor.shape))
            if kept or tensor in self._work.parts or not own or not plain or 0 in tensor.shape:
                return False
        last, _ = chain[-1].claimed or (chain[-1].tensor, ())
        return (
            last.shape[:-1] == rows
            and rows[-1] != 1
            and 0 not in last.shape
            and row_of(chain[0]) == chain[0].tensor.index[:-1]
            and all(
                row == row_of(stage)
                for stage in chain
                for source, row in self._reads(stage)
                if source in inner
            )
        )
