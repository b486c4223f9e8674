"""Graph partitioning: splits a model into as few single-backend subgraphs as possible."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from onnxcc.backends.assignment import Assignment
from onnxcc.backends.interface import extract_model
from onnxcc.backends.selection import NATIVE, Choice, name_of
from onnxcc.frontend.graph import Prepared
from onnxcc.frontend.ops import Registry
from onnxcc.frontend.simplify.analysis import reads
from onnxcc.frontend.simplify.driver import remove_unused

_BEAM = 32  # the width of the beam search, which is exact for two backends


@dataclass(frozen=True)
class Partition:
    """Nodes that one backend runs in one call. Messages and reports call this a "piece"."""

    backend: Choice
    nodes: list[ir.Node]
    outputs: list[ir.Value]
    refusals: dict[ir.Node, dict[str, str]]

    @property
    def name(self) -> str:
        return name_of(self.backend)

    def model(self) -> onnx.ModelProto:
        return extract_model(self.nodes, self.outputs)


def partition(prepared: Prepared, registry: Registry, choices: Sequence[Choice]) -> list[Partition]:
    """The partitions in execution order. This removes dead nodes and annotates types in place."""
    remove_unused(prepared.model)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(prepared.model)
    assignment = Assignment(prepared, registry, choices)
    nodes = list(prepared.model.graph)
    while True:
        backends = {node: choices.index(assignment.backends[node]) for node in nodes}
        pieces = [_piece(group, assignment) for group in fewest_groups(backends)]
        if not (stranded := _at_non_tensor_edges(pieces)):
            return pieces
        assignment.reassign(stranded, "it passes only tensors from piece to piece")


def _piece(nodes: list[ir.Node], assignment: Assignment) -> Partition:
    members = set(nodes)
    outer = (node for node in assignment.backends if node not in members)
    wanted = {value for node in outer for value in reads(node)}
    outputs = [v for node in nodes for v in node.outputs if v in wanted or v.is_graph_output()]
    refusals = {node: why for node in nodes if (why := assignment.refusals[node])}
    return Partition(assignment.backends[nodes[0]], nodes, outputs, refusals)


def _at_non_tensor_edges(pieces: Sequence[Partition]) -> list[ir.Node]:
    """The native nodes that would pass a non-tensor, such as a sequence, between partitions."""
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
    """Split topologically sorted nodes into the fewest one-colour groups that can run in order.

    A group may as well take every ready node of its colour, so a sequence of colours determines the
    split. Those sequences are explored by beam search. Sets of nodes are bit masks.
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

    # Schedule each node as late as possible, which keeps sizes and weights beside their use.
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
