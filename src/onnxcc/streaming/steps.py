"""Writes the steps of a plan: whole layers as usual, and each region as a loop over its bands."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from onnxcc.emit import View
from onnxcc.infer import Facts
from onnxcc.kernels import choose_kernel
from onnxcc.loops import Index, Scalar, Shape, Tensor, apply, const, replace
from onnxcc.loops.rewrite import Rewriter
from onnxcc.loops.scalar import Counter, Fold, identity_of
from onnxcc.loops.scope import Block
from onnxcc.lower import Program
from onnxcc.lower.fusion import Stage
from onnxcc.lower.movement import Source, source_of
from onnxcc.lower.program import Call, Step
from onnxcc.lower.steps import Lowering
from onnxcc.streaming import bands
from onnxcc.streaming.bands import Range, Ranges
from onnxcc.streaming.layers import Barrier, Cut, Describer, Layer, substituted
from onnxcc.streaming.planning import Item, homes, plan
from onnxcc.streaming.regions import Region
from onnxcc.streaming.rounds import Rounds
from onnxcc.symbolic import Dim
from onnxcc.target import Target


def lower_for_memory(facts: Facts, target: Target) -> Program:
    """This uses up the facts: their blocks are rewritten."""
    # Kernels size their scratch by the caches, so they are told of the smallest only.
    small = dataclasses.replace(target, l2=min(target.l1, target.l2))
    return dataclasses.replace(_Streaming(facts, small).program(), target=target)


class _Streaming(Lowering):
    def _steps(self, block: Block) -> Iterator[Step]:
        scope, steps = self._facts.scope, list[Step]()
        outputs = [self._layout.view(tensor).buffer for tensor in self._work.outputs]
        way = plan(list(self._items(block)), outputs if block is scope.root else [])
        home = homes(way)
        with scope.active(), scope.nested():  # a block to take the tensors that bands are made of
            for choice in way:
                if isinstance(choice, Region):
                    steps += self._region(choice)
                elif isinstance(item := choice.item, Barrier):
                    steps += item.steps
                else:
                    if item.buffer in home:
                        strides = self._layout.view(item.whole).strides
                        self._layout.move(item.whole, View(home[item.buffer], 0, strides))
                    steps += self._stage(item.stage)
        return iter(steps)

    def _items(self, block: Block) -> Iterator[Item]:
        describer = Describer(self._work, self._fusion, self._layout)
        for item in block.items:
            if isinstance(item, Tensor) and self._is_layer(item):
                stage = self._fusion.stages[item]
                yield describer.layer(stage, self._values[item], self._copied(stage))
            elif steps := list(super()._steps(Block(block, [item]))):
                yield Barrier(steps)

    def _is_layer(self, tensor: Tensor) -> bool:
        """Whether it has a step, and one that writes no state of a loop or a branch."""
        part = self._work.parts.get(tensor)
        stored = tensor in self._values and tensor not in self._layout.elided
        return stored and 0 not in tensor.shape and not (part and part.axis is None)

    def _copied(self, stage: Stage) -> int:
        operands = self._work.kernels[stage.claimed[0]].operands if stage.claimed else ()
        copies = (call for operand in operands for call in self._operand(operand, []))
        return sum(buffer.nominal_bytes for call in copies for buffer in call.written)

    def _region(self, region: Region) -> Iterator[Step]:
        rounds, body, finish = Rounds(self._facts.scope, region), list[Step](), list[Call]()
        for window in region.windows.values():
            tensor = window.tensor
            view, gone, kept = rounds.window(window, self._layout.order(tensor))
            self._move(tensor, view)
            if window.demand.kept:
                # Besides giving the first slide something to move, this keeps the window alive.
                flat = View(view.buffer, 0, (1,))
                zeros = self._new_stage(tensor, (gone + kept,), flat)
                yield from self._computed(zeros, const(0, tensor.dtype))
                body.append(self._slide(tensor, view, gone, kept))
        for member in region.members:
            layer, cut, rows = member.layer, member.cut, rounds.rows(member)
            if cut.axis is not None:
                body += self._band(layer, {**rounds.image(), cut.axis: rows})
                if layer.stage.claimed and isinstance(call := body[-1], Call):
                    call.flops = rounds.share_of(self._work.kernels[layer.stage.claimed[0]].flops)
            else:
                start, advance, finish = self._running(layer, cut, rounds.image(), rows)
                body += advance
                yield from start
        yield from (rounds.loop(body), *finish)

    def _move(self, tensor: Tensor, view: View) -> None:
        self._layout.move(tensor, view)
        for copy in self._work.joined.get(tensor, ()):
            part = self._work.parts[copy]
            assert part.axis is not None and part.start is not None
            self._layout.move(copy, view.shifted(part.axis, part.start))

    def _slide(self, tensor: Tensor, view: View, gone: Dim, kept: Dim) -> Call:
        out = self._function()
        start, rest = out.pointer(view.buffer, write=True), out.pointer(view.buffer, gone)
        out.line(f"memmove({start}, {rest}, (size_t)({out.dim(kept * tensor.dtype.itemsize)}));")
        return self._call(out, tensor.origin, "slide", repr(tensor))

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

    def _band(self, layer: Layer, ranges: Ranges) -> list[Call]:
        tensor = layer.stage.tensor
        stage, index = self._piece(tensor, ranges)
        rewriter = Rewriter(tensor.bindings(index))
        if not layer.stage.claimed:
            return self._computed(stage, rewriter(layer.value))
        claimed, place = layer.stage.claimed
        band = self._claimed(claimed, {place.index(tensor.index[k]): r for k, r in ranges.items()})
        stage.claimed = band, substituted(place, tensor.index, stage.tensor.index)
        rewriter.replace(claimed[place], band[stage.claimed[1]])
        return self._computed(stage, rewriter(layer.value))

    def _claimed(self, tensor: Tensor, ranges: Ranges) -> Tensor:
        """A band of a kernel's tensor, with a kernel of its own that reads the same memory."""
        band, read = bands.structured(tensor, ranges)
        kernel = choose_kernel(band, self._work.traffic)
        assert kernel is not None
        self._work.kernels[band] = kernel
        (whole,), (piece,) = self._work.kernels[tensor].operands, kernel.operands
        source, index = self._fusion.sources[whole], source_of(piece.tensor).index
        place = substituted(source.place, source.index, bands.shifted(index, read))
        self._fusion.sources[piece] = Source(index, source.base, place)
        return band

    def _running(self, layer: Layer, cut: Cut, image: Ranges, rows: Range) -> list[list[Call]]:
        """A reduction over the rows: the steps that start its total, add a band, and finish."""
        tensor, total = layer.stage.tensor, cut.total
        assert total is not None
        op, variables = total.detail
        running = Tensor(tensor.shape, total.dtype)
        running.name, running.origin = tensor.name, tensor.origin
        start = self._computed(self._piece(running, {})[0], identity_of(op, total.dtype))

        (stage, index), row = self._piece(running, image), Counter(rows.length, "k")
        rewriter = Rewriter({**tensor.bindings(index), cut.row: rows.start + row.expr})
        fold = Fold(op, tuple(row if variable is cut.row else variable for variable in variables))
        extents = replace(total.dims, variables.index(cut.row), rows.length)
        term = rewriter(total.args[0])
        added = Scalar("reduce", total.dtype, (term,), tuple(map(rewriter.dim, extents)), fold)
        advance = self._computed(stage, apply(op, running[index], added))

        rewriter = Rewriter({})
        rewriter.replace(total, running[tensor.index])
        return [start, advance, self._computed(layer.stage, rewriter(layer.value))]
