"""Rules for If and Loop."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import INT32, INT64
from onnxcc.frontend.simplify.analysis import Knowledge
from onnxcc.frontend.simplify.builder import Draft, attribute, made_by, need, only_if

_LONGEST_STORED = 1 << 16


def decided_if(node: ir.Node, draft: Draft) -> list[ir.Value]:
    """An If that always takes one branch is that branch."""
    (condition,) = need(draft.known.integers(node.inputs[0]))
    return hoist_branch(node, bool(condition))


def hoist_branch(node: ir.Node, condition: bool) -> list[ir.Value]:
    """Move one branch of an If to just before it, and return that branch's results."""
    branch: ir.Graph = attribute(node, "then_branch" if condition else "else_branch")
    results, nodes, graph = list(branch.outputs), list(branch), need(node.graph)
    branch.outputs.clear()
    for name in list(branch.initializers):
        graph.register_initializer(branch.initializers.pop(name))
    branch.remove(nodes)
    graph.insert_before(node, nodes)
    return results


def _original(value: ir.Value | None) -> ir.Value | None:
    while value and (node := value.producer()) and node.op_type == "Identity":
        value = node.inputs[0]
    return value


def _always_true(value: ir.Value | None, known: Knowledge) -> bool:
    return known.integers(value) == [1]


def arange_loop(node: ir.Node, draft: Draft) -> list[ir.Value | None]:
    """A Loop that only counts, which is how exporters wrote Range before ONNX had it."""
    known, body = draft.known, attribute(node, "body")
    only_if(len(node.inputs) == 3 and len(body.outputs) == 3 and len(node.outputs) == 2)
    only_if(not node.outputs[0].uses() and not node.outputs[0].is_graph_output())
    (trips, condition, start), (_, going, counter) = node.inputs, body.inputs
    goes_on, following, row = map(_original, body.outputs)
    only_if(condition is None or _always_true(condition, known))
    only_if(row is counter and (goes_on is going or _always_true(goes_on, known)))
    terms = list(map(_original, made_by(following, "Add").inputs))
    only_if(counter in terms)
    step = need(known.stored(terms[1 - terms.index(counter)]))
    first, trips = need(known.stored(start)), need(trips)
    # Repeated addition rounds otherwise than a product does, unless the numbers are whole.
    only_if(first.shape == step.shape == () and first % 1 == step % 1 == 0 and step != 0)
    only_if(first.dtype.itemsize >= 4)
    counts = known.integers(trips)
    if counts and counts[0] <= _LONGEST_STORED:
        return [None, draft.constant(first + np.arange(counts[0]) * step, first.dtype)]
    positions = _positions(trips, draft)
    result = positions if first.dtype == INT64 else draft.cast(positions, first.dtype)
    if step != 1:
        result = draft("Mul", result, draft.constant(step))
    return [None, draft("Add", result, draft.constant(first)) if first else result]


def _positions(count: ir.Value, draft: Draft) -> ir.Value:
    known = draft.known
    if draft.offers("Range"):
        scalar = count if known.shape(count) == () else draft("Reshape", count, [])
        return draft("Range", draft.constant(0, INT64), scalar, draft.constant(1, INT64))
    # Before opset 11, the only way to count is by the places in a vector of ones.
    (size,) = need(known.sizes(count))
    only_if(known.proves(size >= 0))
    length = count if known.shape(count) == (1,) else draft("Reshape", count, [1])
    places = draft("NonZero", draft("ConstantOfShape", length, value=ir.tensor(np.ones(1, INT32))))
    if not known.proves(size >= 1):  # Reshape takes a zero to mean the size of the first axis
        places = draft("Transpose", places, perm=[1, 0])
    return draft("Reshape", places, length)  # unlike Squeeze, it tells other tools the size
