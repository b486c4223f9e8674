"""Writes the steps of a plan: whole layers as usual, and each region as a loop over its bands."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from onnxcc.emit import View
from onnxcc.frontend.infer import Facts
from onnxcc.loops import Scalar, Tensor, apply, const, replace
from onnxcc.loops.rewrite import Rewriter
from onnxcc.loops.scalar import Counter, Fold, identity_of
from onnxcc.loops.scope import Block
from onnxcc.lower import Program
from onnxcc.lower.fusion import Stage
from onnxcc.lower.program import Call, Step
from onnxcc.streaming.attention import Attending
from onnxcc.streaming.bands import Range, Ranges
from onnxcc.streaming.layers import Barrier, Cut, Describer, Layer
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


class _Streaming(Attending):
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
        stored &= tensor not in self._chains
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
                body += self._band(layer.stage, {**rounds.image(), cut.axis: rows})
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
