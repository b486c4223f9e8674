"""Rules for If and Loop."""

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import INT32, INT64
from onnxcc.frontend.simplify.analysis import Analysis
from onnxcc.frontend.simplify.builder import GraphBuilder
from onnxcc.frontend.simplify.matching import (
    attribute,
    is_used,
    need,
    only_if,
    operand,
    producer_of,
)
from onnxcc.loops import holds

_LONGEST_STORED = 1 << 16


def constant_if(node: ir.Node, build: GraphBuilder) -> list[ir.Value]:
    """Replace an If whose condition is constant by the branch that it takes."""
    (condition,) = need(build.known.integers(node.inputs[0]))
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


def skip_identities(value: ir.Value | None) -> ir.Value | None:
    while value and (node := value.producer()) and node.op_type == "Identity":
        value = node.inputs[0]
    return value


def always_goes_on(loop: ir.Node, known: Analysis) -> bool:
    """Whether a Loop's trip count alone ends it."""
    body, condition = attribute(loop, "body"), operand(loop, 1)
    goes_on = skip_identities(body.outputs[0])
    starts = condition is None or known.integers(condition) == [1]
    return starts and (goes_on is body.inputs[1] or known.integers(goes_on) == [1])


def arange_loop(node: ir.Node, build: GraphBuilder) -> list[ir.Value | None]:
    """Replace a Loop that only counts, which is how exporters wrote Range before opset 11."""
    known, body = build.known, attribute(node, "body")
    only_if(len(node.inputs) == 3 and len(body.outputs) == 3 and len(node.outputs) == 2)
    only_if(not is_used(node.outputs[0]))
    (trips, _, start), (_, _, counter) = node.inputs, body.inputs
    _, following, row = map(skip_identities, body.outputs)
    only_if(row is counter and always_goes_on(node, known))
    terms = list(map(skip_identities, producer_of(following, "Add").inputs))
    only_if(counter in terms)
    step = need(known.stored(terms[1 - terms.index(counter)]))
    first, trips = need(known.stored(start)), need(trips)
    # Repeated addition and multiplication round alike only for whole numbers.
    only_if(first.shape == step.shape == () and first % 1 == step % 1 == 0 and step != 0)
    only_if(first.dtype.itemsize >= 4)
    counts = known.integers(trips)
    if counts and counts[0] <= _LONGEST_STORED:
        return [None, build.constant(first + np.arange(counts[0]) * step, first.dtype)]
    positions = _positions(trips, build)
    result = positions if first.dtype == INT64 else build.cast(positions, first.dtype)
    if step != 1:
        result = build("Mul", result, build.constant(step))
    return [None, build("Add", result, build.constant(first)) if first else result]


def _positions(count: ir.Value, build: GraphBuilder) -> ir.Value:
    known = build.known
    if build.allows("Range"):
        scalar = count if known.shape(count) == () else build("Reshape", count, [])
        return build("Range", build.constant(0, INT64), scalar, build.constant(1, INT64))
    # Without Range, count by taking NonZero of a vector of ones.
    (size,) = need(known.sizes(count))
    only_if(holds(size >= 0))
    length = count if known.shape(count) == (1,) else build("Reshape", count, [1])
    places = build("NonZero", build("ConstantOfShape", length, value=ir.tensor(np.ones(1, INT32))))
    if not holds(size >= 1):  # In Reshape, a size of 0 copies the input's first axis.
        places = build("Transpose", places, perm=[1, 0])
    return build("Reshape", places, length)  # Unlike Squeeze, this shows other tools the size.
