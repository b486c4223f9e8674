"""The tensors after a model's last layers that no single scale suits.

A detector joins boxes in hundreds of pixels to scores below 1, which on one scale would all be 0.
The parts keep their own scales instead, and what holds both is not rounded again.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxcc.frontend.graph.editor import fixed_sizes
from onnxcc.tools.quantize.dataflow import data_inputs, upstream
from onnxcc.tools.quantize.layers import LinearLayer, all_tensors, is_float, kind
from onnxcc.tools.quantize.scale_groups import MOVES

_UNEVEN = 8  # the ratio of two ranges at which the smaller would lose three bits
_CAN_SEPARATE = {"Slice", "Split", "Gather"}


class Joined(NamedTuple):
    """A tensor that has parts of very different ranges along an axis of this `length`."""

    length: int | None
    parts: tuple[tuple[int, frozenset[str]], ...] = ()
    """If it holds their values unchanged: each part's length, and the tensors behind it."""


def head_tensors(graph: ir.Graph, layers: Sequence[LinearLayer]) -> set[str]:
    """The tensors on which no layer depends."""
    return all_tensors(graph).keys() - upstream(graph, (layer.input for layer in layers))


def joined_tensors(
    graph: ir.Graph, head: set[str], width: Callable[[str], float]
) -> dict[str, Joined]:
    """The uneven Concats in the head, and what is made of them until their parts are separated.

    `width` gives the size of a tensor's range, or 0 if that is not known.
    """
    found: dict[str, Joined] = {}
    for node in graph.all_nodes():
        inputs = [value for _, value in data_inputs(node)]
        given = [found[value.name] for value in inputs if value.name in found]
        for value in (value for value in node.outputs if value.name in head and is_float(value)):
            widths = [size for each in inputs if (size := width(str(each.name)))]
            if given:
                joined = _passed_on(node, value, given)
            elif kind(node) == "Concat" and widths and max(widths) > _UNEVEN * min(widths):
                joined = _concatenated(node, inputs)
            else:
                joined = None
            if joined:
                found[str(value.name)] = joined
    return found


def _concatenated(node: ir.Node, inputs: Sequence[ir.Value]) -> Joined:
    axis = node.attributes.get_int("axis", 0)
    sizes = [fixed_sizes(value)[axis] if value.shape else None for value in inputs]
    parts = [(n, frozenset([str(x.name)])) for n, x in zip(sizes, inputs) if n is not None]
    if len(parts) < len(inputs):
        return Joined(None)
    return Joined(sum(size for size, _ in parts), tuple(parts))


def _passed_on(node: ir.Node, result: ir.Value, given: Sequence[Joined]) -> Joined | None:
    length, moves = given[0].length, kind(node) in MOVES
    if length is None or length not in fixed_sizes(result):
        return Joined(None) if moves and kind(node) not in _CAN_SEPARATE else None
    alike = len({tuple(size for size, _ in each.parts) for each in given}) == 1
    if not (moves and alike) or (kind(node) == "Concat" and len(given) < len(node.inputs)):
        return Joined(length)
    columns = zip(*(each.parts for each in given))
    parts = ((same[0][0], frozenset[str]().union(*(x for _, x in same))) for same in columns)
    return Joined(length, tuple(parts))
