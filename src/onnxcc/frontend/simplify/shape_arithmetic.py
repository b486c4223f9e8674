"""Rules that shorten the arithmetic on sizes which has to stay in the graph."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import INT64
from onnxcc.frontend.simplify.analysis import Knowledge
from onnxcc.frontend.simplify.builder import Declined, Draft, is_private, need, only_if
from onnxcc.symbolic import Dim

ARITHMETIC = ("Unsqueeze", "Squeeze", "Reshape", "Gather", "Slice", "Concat", "Cast", "Mul", "Div")


def _vectors(values: Sequence[ir.Value | None], known: Knowledge) -> dict[ir.Value, list[Dim]]:
    """The results of Shape from which these values are worked out, with their elements."""
    found, seen, pending = {}, set(), list(values)
    while pending:
        value = pending.pop()
        if value is None or value in seen or known.elements(value) is None:
            continue
        seen.add(value)
        if (node := value.producer()) and node.op_type == "Shape":
            found[value] = known.sizes(value) or []
        elif node:
            pending += node.inputs
    return found


def _picked(values: Sequence[ir.Value], shape: Sequence[int], draft: Draft) -> ir.Value:
    """The elements of these values, by one Gather from a shape that holds them all."""
    wanted = [size for value in values for size in need(draft.known.sizes(value))]
    for vector, sizes in _vectors(values, draft.known).items():
        if all(size in sizes for size in wanted):
            places = np.reshape([sizes.index(size) for size in wanted], shape)
            return draft("Gather", vector, draft.constant(places, INT64))
    raise Declined


def sizes_of_shape(node: ir.Node, draft: Draft) -> ir.Value:
    """A chain of nodes whose result is some sizes of one tensor."""
    result = need(draft.known.tensor(node.outputs[0]))
    producers = [value.producer() for value in node.inputs if value]
    direct = all(each is None or each.op_type == "Shape" for each in producers)
    only_if(result.dtype == INT64 and result.size != 0 and not direct)
    return _picked(node.outputs, need(result.static_shape), draft)


def runs_of_sizes(node: ir.Node, draft: Draft) -> ir.Value:
    """Neighbours in a Concat that are constants, or sizes of one tensor, come as one part."""
    known, parts = draft.known, list[ir.Value]()
    only_if(known.dtype(node.outputs[0]) == INT64 and len(need(known.shape(node.outputs[0]))) == 1)
    for stored, group in itertools.groupby(filter(None, node.inputs), ir.Value.is_initializer):
        run = list(group)
        try:
            only_if(len(run) > 1 and (stored or any(map(is_private, run))))
            sizes = [size for value in run for size in need(known.sizes(value))]
            parts.append(draft.constant(sizes, INT64) if stored else _picked(run, [-1], draft))
        except Declined:
            parts += run
    only_if(len(parts) < len(node.inputs))
    return draft.like(node, *parts)
