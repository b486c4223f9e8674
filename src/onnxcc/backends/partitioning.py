"""Cuts a model into as few pieces as its nodes' backends allow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from onnxcc.backends.assignment import Assignment
from onnxcc.backends.interface import model_of
from onnxcc.backends.selection import NATIVE, Choice, name_of
from onnxcc.frontend.graph import Prepared
from onnxcc.frontend.ops import Registry
from onnxcc.frontend.simplify.analysis import reads
from onnxcc.frontend.simplify.driver import remove_unused

_BEAM = 32  # orders that are followed at once; two backends never have more than two


@dataclass(frozen=True)
class Piece:
    """Nodes that one backend runs in one call. `refusals` has the earlier ones' reasons."""

    backend: Choice
    nodes: list[ir.Node]
    outputs: list[ir.Value]
    refusals: dict[ir.Node, dict[str, str]]

    @property
    def name(self) -> str:
        return name_of(self.backend)

    def model(self) -> onnx.ModelProto:
        return model_of(self.nodes, self.outputs)


def partition(prepared: Prepared, registry: Registry, choices: Sequence[Choice]) -> list[Piece]:
    """The pieces in the order in which they run. This drops dead nodes and writes the types."""
    remove_unused(prepared.model)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(prepared.model)
    assignment = Assignment(prepared, registry, choices)
    nodes = list(prepared.model.graph)
    while True:
        backends = {node: choices.index(assignment.backends[node]) for node in nodes}
        pieces = [_piece(group, assignment) for group in fewest_groups(backends)]
        if not (stranded := _stranded(pieces)):
            return pieces
        assignment.move_on(stranded, "it passes only tensors from piece to piece")


def _piece(nodes: list[ir.Node], assignment: Assignment) -> Piece:
    members = set(nodes)
    outer = (node for node in assignment.backends if node not in members)
    wanted = {value for node in outer for value in reads(node)}
    outputs = [v for node in nodes for v in node.outputs if v in wanted or v.is_graph_output()]
    refusals = {node: why for node in nodes if (why := assignment.refusals[node])}
    return Piece(assignment.backends[nodes[0]], nodes, outputs, refusals)


def _stranded(pieces: Sequence[Piece]) -> list[ir.Node]:
    """The native nodes at either end of a sequence, or the like, that leaves its piece."""
    crossing = {
        v for piece in pieces for v in piece.outputs if not isinstance(v.type, ir.TensorType)
    }
    return [
        node
        for piece in pieces
        if piece.backend == NATIVE
        for node in piece.nodes
        if not crossing.isdisjoint((*reads(node), *node.outputs))
    ]


def fewest_groups(colours: Mapping[ir.Node, int]) -> list[list[ir.Node]]:
    """Sorted nodes in the fewest groups of one colour that can run one after another.

    A group loses nothing by taking every node of its colour that is ready, so an order of colours
    decides everything, and the orders are searched breadth first. A set of nodes is a bit mask.
    """
    nodes = list(colours)
    bits = {node: 1 << position for position, node in enumerate(nodes)}
    producers = {
        node: {source for value in reads(node) if (source := value.producer())} for node in nodes
    }
    needs = {node: sum(bits[source] for source in producers[node]) for node in nodes}

    def after(done: int, colour: int) -> int:
        for node in nodes:
            if colours[node] == colour and needs[node] & done == needs[node]:
                done |= bits[node]
        return done

    everything, orders = sum(bits.values()), dict[int, list[tuple[int, int]]]({0: []})
    while everything not in orders:
        longer: dict[int, list[tuple[int, int]]] = {}
        for done, order in orders.items():
            for colour in sorted(set(colours.values())):
                if (more := after(done, colour)) != done:
                    longer.setdefault(more, [*order, (colour, more)])
        orders = {done: longer[done] for done in sorted(longer, key=int.bit_count)[-_BEAM:]}

    # Each node then waits for its first reader, which keeps sizes and weights beside their use.
    order = orders[everything]
    deadlines: dict[ir.Node, int] = {}
    groups: list[list[ir.Node]] = [[] for _ in order]
    for node in reversed(nodes):
        turns = [k for k, (c, done) in enumerate(order) if c == colours[node] and done & bits[node]]
        turn = max(k for k in turns if k <= deadlines.get(node, turns[0]))
        groups[turn].append(node)
        for source in producers[node]:
            deadlines[source] = min(deadlines.get(source, turn), turn)
    return [group[::-1] for group in groups if group]
