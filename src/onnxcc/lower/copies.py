"""Makes every write to a given place, such as a part of a Concat or an output, a tensor of its own.

Such a copy is then fused like any other tensor. If all that remains of it is a copy, its source is
computed in that place to begin with.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from onnxcc.frontend.infer import Facts
from onnxcc.kernels import Kernel, choose_kernel
from onnxcc.kernels.traffic import Traffic
from onnxcc.loops import Concatenation, Tensor, replace
from onnxcc.loops.control import Assign
from onnxcc.loops.scope import Block, is_early
from onnxcc.loops.tensor import SMALL
from onnxcc.lower.blocks import blocks_of, follow, items_of
from onnxcc.lower.convolutions import recast_convolutions
from onnxcc.lower.depths import cut_depths
from onnxcc.lower.integers import use_integers
from onnxcc.lower.movement import source_of
from onnxcc.symbolic import Dim
from onnxcc.target import Target


@dataclass(frozen=True)
class Part:
    """A place from `start` along an axis of a tensor. Without an axis: all of it, or one row."""

    parent: Tensor
    axis: int | None
    start: Dim | None


@dataclass
class Work:
    """The traced model with its copies made explicit and its kernels chosen."""

    traffic: Traffic
    kernels: dict[Tensor, Kernel] = field(default_factory=dict)
    parts: dict[Tensor, Part] = field(default_factory=dict)  # by copy
    joined: dict[Tensor, list[Tensor]] = field(default_factory=dict)  # each Concat's copies
    outputs: list[Tensor] = field(default_factory=list)
    required: set[Tensor] = field(default_factory=set)
    movable: set[Tensor] = field(default_factory=set)  # copies whose place exists early enough


def prepare_work(facts: Facts, target: Target) -> Work:
    scope = facts.scope
    tensors = [item for item in items_of(scope.root) if isinstance(item, Tensor)]
    for tensor in tensors:
        tensor.refresh(scope)
    weights = sum(t.nominal_size * t.dtype.itemsize for t in tensors if t.is_constant and t.name)
    work = Work(Traffic(target, weights))
    with scope.active():
        use_integers(scope)
        recast_convolutions(scope, target)
        cut_depths(scope, work.traffic)
        _Preparer(facts, work).rewrite(scope.root)
    return work


class _Preparer:
    def __init__(self, facts: Facts, work: Work) -> None:
        self._facts, self._scope, self._work = facts, facts.scope, work
        self._followers: dict[object, list[Tensor]] = {}

    def rewrite(self, block: Block) -> None:
        items, block.items = block.items, []
        with self._scope.nested(block):
            for item in items:
                for inner in blocks_of(item):
                    self.rewrite(inner)
                if isinstance(item, Tensor):
                    self._scope.origin = item.origin
                    self._tensor(item)
                if isinstance(item, Assign):
                    copy = self._copy(item.source)
                    self._work.parts[copy] = Part(item.target, None, item.row)
                    self._work.required.add(copy)
                else:
                    block.items.append(item)
            for _, tensor in self._facts.outputs if block is self._scope.root else ():
                self._work.outputs.append(self._copy(tensor, movable=True))
        self._work.required.update(self._work.outputs)
        follow(block, self._followers)

    def _copy(self, source: Tensor, movable: bool = False, made: Tensor | None = None) -> Tensor:
        """`made` is the copy, if the caller has built it."""
        self._scope.origin = source.origin
        copy = made or source.map(lambda value: value)
        copy.name, copy.is_constant = source.name, False
        if movable and source.block is copy.block and source.body is not None:
            # Right behind its source, where that source's inputs are still in the cache.
            copy.block.items.pop()
            self._followers.setdefault(source, []).append(copy)
            self._work.movable.add(copy)
        return copy

    def _tensor(self, tensor: Tensor) -> None:
        if kernel := choose_kernel(tensor, self._work.traffic):
            self._work.kernels[tensor] = kernel
        form = tensor.structure
        small = tensor.static_shape is not None and tensor.nominal_size <= SMALL
        if not isinstance(form, Concatenation) or tensor.is_constant or small or not tensor.sources:
            return
        # A part may be written early only if no check on the way could have refused its place.
        settled = tensor.static_shape or (
            tensor.block is self._scope.root and all(map(is_early, tensor.shape))
        )
        # An early part keeps the whole alive from then on, and its rows could not be streamed.
        early = bool(settled) and not self._work.traffic.target.lean
        start: Dim = 0
        copies = self._work.joined[tensor] = []
        for part in _rejoined(form):
            shape = replace(tensor.shape, form.axis, part.shape[form.axis])
            made = Tensor(shape, part.dtype, part.__getitem__)
            copies.append(self._copy(part, early and shape == part.shape, made))
            self._work.parts[made] = Part(tensor, form.axis, start)
            start += shape[form.axis]


def _rejoined(form: Concatenation) -> list[Tensor]:
    """The parts, with a tensor that was split and is joined again in order taken whole."""
    parts: list[Tensor] = []
    run, covered = 0, 0  # how many of the last parts are consecutive slices of `whole`, to where
    whole = None
    for part in form.parts:
        source = source_of(part)
        index, base, place = source.index, source.base, source.place
        size = part.shape[form.axis]
        if base is not whole or place != replace(index, form.axis, index[form.axis] + covered):
            whole, run, covered = base, 0, 0
        parts.append(part)
        if isinstance(size, int) and place == replace(index, form.axis, index[form.axis] + covered):
            run, covered = run + 1, covered + size
            if base.shape == replace(part.shape, form.axis, covered):
                parts[-run:], whole = [base], None
        else:
            whole = None
    return parts
