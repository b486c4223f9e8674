"""Rules that replace sequences of known length, and optional values, by their tensors.

Each node that makes such a sequence becomes a SequenceConstruct. Each node that reads one of those
then takes its tensors directly, which leaves the SequenceConstruct dead.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir

from onnxcc.base.dtypes import INT64
from onnxcc.frontend.graph.editor import copy_of_body, store, tensors_by_name
from onnxcc.frontend.infer.tracer import subgraphs
from onnxcc.frontend.ops.containers import MAX_LISTED
from onnxcc.frontend.simplify.analysis import MOST_UNROLLED
from onnxcc.frontend.simplify.builder import GraphBuilder, Rule
from onnxcc.frontend.simplify.control import always_goes_on, skip_identities
from onnxcc.frontend.simplify.matching import (
    Declined,
    attribute,
    need,
    only_if,
    operand,
    producer_of,
)

_UNKNOWN_LENGTH = "its sequence does not have a known length, or comes from outside the model"


def _tensors(sequence: ir.Value | None) -> list[ir.Value]:
    node = need(need(skip_identities(sequence)).producer(), _UNKNOWN_LENGTH)
    only_if(node.op_type in ("SequenceConstruct", "SequenceEmpty"), _UNKNOWN_LENGTH)
    return list(map(need, node.inputs))


def _constructed(tensors: Sequence[ir.Value], like: ir.Value, build: GraphBuilder) -> ir.Value:
    """This may bring in an avoided operator, which goes when its readers do."""
    if tensors:
        return build.add("SequenceConstruct", tensors, (), 1)[0]
    dtype = onnx.helper.np_dtype_to_tensor_dtype(need(build.known.sequence(like)).dtype)
    return build.add("SequenceEmpty", (), [ir.AttrInt64("dtype", dtype)], 1)[0]


def _position(value: ir.Value | None, length: int, last: int, build: GraphBuilder) -> int:
    """A constant position, counted from the front. It is `last` if the node leaves it out."""
    given = [last] if value is None else build.known.integers(value)
    (position,) = need(given, "its position is not constant")
    only_if(-length <= position <= last, "its position is out of range")
    return position + length * (position < 0)


def _stacked(tensors: Sequence[ir.Value], axis: int, build: GraphBuilder) -> ir.Value:
    return build("Concat", *(build("Unsqueeze", x, axes=[axis]) for x in tensors), axis=axis)


def _length(sequence: ir.Value, build: GraphBuilder) -> int:
    length = need(build.known.sequence(sequence), _UNKNOWN_LENGTH).length
    return need(length if isinstance(length, int) else None, _UNKNOWN_LENGTH)


def insert(node: ir.Node, build: GraphBuilder) -> ir.Value:
    tensors = _tensors(node.inputs[0])
    position = _position(operand(node, 2), len(tensors), len(tensors), build)
    tensors.insert(position, need(node.inputs[1]))
    return _constructed(tensors, node.outputs[0], build)


def erase(node: ir.Node, build: GraphBuilder) -> ir.Value:
    tensors = _tensors(node.inputs[0])
    del tensors[_position(operand(node, 1), len(tensors), len(tensors) - 1, build)]
    return _constructed(tensors, node.outputs[0], build)


def split(node: ir.Node, build: GraphBuilder) -> ir.Value:
    (result,), data, sizes = node.outputs, need(node.inputs[0]), operand(node, 1)
    length, shape = _length(result, build), need(build.known.shape(data))
    only_if(0 < length <= MAX_LISTED, "it makes too many tensors or none")
    only_if(result not in build.context.editor.graph.outputs, "its sequence is an output")
    axis = attribute(node, "axis", 0) % len(shape)
    if sizes is not None and build.known.shape(sizes) != ():
        wide = sizes if build.known.dtype(sizes) == INT64 else build.cast(sizes, INT64)
        given = build.known.integers(sizes) or wide
    else:
        (chunk,) = [1] if sizes is None else need(build.known.integers(sizes), _UNKNOWN_LENGTH)
        last = shape[axis] - chunk * (length - 1)
        given = [*[chunk] * (length - 1), need(last if isinstance(last, int) else None)]
    parts = build.many("Split", length, data, axis=axis, split=given)
    if sizes is None and not attribute(node, "keepdims", 1):
        parts = [build("Squeeze", part, axes=[axis]) for part in parts]
    return _constructed(parts, result, build)


def at(node: ir.Node, build: GraphBuilder) -> ir.Value:
    tensors, position = _tensors(node.inputs[0]), need(node.inputs[1])
    if build.known.integers(position):
        return tensors[_position(position, len(tensors), len(tensors) - 1, build)]
    shapes = {need(build.known.shape(tensor)) for tensor in tensors}
    only_if(len(shapes) == 1, "its position is not constant, and its tensors differ in shape")
    # In a loop, this would stack them in every trip.
    only_if(node.graph is need(node.inputs[0]).graph or not build.allows("SequenceAt"))
    index = position if build.known.shape(position) == () else build("Reshape", position, [])
    return build("Gather", _stacked(tensors, 0, build), index)


def at_of_split(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Take a part straight from the tensor that is split, whatever the number of parts."""
    source, position = producer_of(node.inputs[0], "SplitToSequence"), need(node.inputs[1])
    data, axis = need(source.inputs[0]), attribute(source, "axis", 0)
    axis %= len(need(build.known.shape(data)))
    if (sizes := operand(source, 1)) is None:
        shape = [1] if attribute(source, "keepdims", 1) else []
        fits = build.known.shape(position) == tuple(shape)
        return build(
            "Gather", data, position if fits else build("Reshape", position, shape), axis=axis
        )
    only_if(build.known.shape(sizes) == (), _UNKNOWN_LENGTH)
    (chunk,), (k,) = (need(build.known.integers(v), _UNKNOWN_LENGTH) for v in (sizes, position))
    only_if(k >= 0, _UNKNOWN_LENGTH)
    return build("Slice", data, starts=[k * chunk], ends=[(k + 1) * chunk], axes=[axis])


def length(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Constant folding does this too, but only where the tensors' shapes are known."""
    return build.constant(len(_tensors(node.inputs[0])), INT64)


def concat(node: ir.Node, build: GraphBuilder) -> ir.Value:
    tensors, axis = _tensors(node.inputs[0]), attribute(node, "axis")
    only_if(tensors, "its sequence is empty")
    stacks = attribute(node, "new_axis")
    return _stacked(tensors, axis, build) if stacks else build("Concat", *tensors, axis=axis)


def optional_element(node: ir.Node, build: GraphBuilder) -> ir.Value:
    return need(operand(producer_of(node.inputs[0], "Optional"), 0))


def _inlined(node: ir.Node, arguments: Sequence[ir.Value], build: GraphBuilder) -> list[ir.Value]:
    """Put a copy of the node's body before it, under new names, and give the copy's results."""
    graph, names = need(node.graph), build.context.editor.names
    results, nodes, weights = copy_of_body(need(attribute(node, "body")), arguments)
    inner = list(ir.traversal.RecursiveGraphIterator(nodes))  # type: ignore[arg-type]
    graphs = [each for part in inner for each in subgraphs(part)]
    values = [*weights, *(v for part in nodes for v in part.outputs)]
    values += (value for each in graphs for value in tensors_by_name(each).values())
    named: list[ir.Node | ir.Value] = [*inner, *values]
    for each in named:
        each.name = each.name and names.fresh(each.name)
    for value in weights:
        graph.register_initializer(value)
    graph.insert_before(node, nodes)
    return results


def _may_repeat(count: int, build: GraphBuilder) -> None:
    insisted = any("Sequence" in op_type for op_type in build.context.avoid)
    only_if(
        0 < count <= (MAX_LISTED if insisted else MOST_UNROLLED), "it repeats too often or never"
    )


def unroll_map(node: ir.Node, build: GraphBuilder) -> list[ir.Value]:
    known, count = build.known, len(_tensors(node.inputs[0]))
    _may_repeat(count, build)
    columns = [[need(v)] * count if known.tensor(v) else _tensors(v) for v in node.inputs]
    only_if(all(len(column) == count for column in columns))
    rows = [_inlined(node, arguments, build) for arguments in zip(*columns)]
    return [_constructed(*pair, build) for pair in zip(zip(*rows), node.outputs)]


def unroll_loop(node: ir.Node, build: GraphBuilder) -> list[ir.Value]:
    """Unroll a Loop that makes sequences of known length, for the other rules to reach them."""
    known, body = build.known, attribute(node, "body")
    sequences = [value for value in node.outputs if known.sequence(value)]
    only_if(sequences and all(_length(value, build) <= MAX_LISTED for value in sequences))
    only_if(not set(sequences) <= set(build.context.editor.graph.outputs))
    (trips,), state = need(known.integers(node.inputs[0])), list(map(need, node.inputs[2:]))
    only_if(always_goes_on(node, known))
    only_if(len(node.outputs) == len(state) or all(map(build.allows, ("Unsqueeze", "Concat"))))
    _may_repeat(trips, build)
    rows = []
    for trip in range(trips):
        # The body may declare these as scalars or as vectors of one.
        given = [np.full([1] * len(v.shape or ()), x) for v, x in zip(body.inputs, (trip, True))]
        constants = [ir.Value(name=build.context.editor.names.fresh("unrolled")) for _ in given]
        for value, array in zip(constants, given):
            store(need(node.graph), value, array)
        _, *results = _inlined(node, [*constants, *state], build)
        rows.append(results[len(state) :])
        state = results[: len(state)]
    return [*state, *(_stacked(column, 0, build) for column in zip(*rows))]


def branches_of_tensors(node: ir.Node, build: GraphBuilder) -> list[ir.Value]:
    """Have an If give the tensors of a sequence that has one length in both branches."""
    names, counts = ("then_branch", "else_branch"), {}
    for k, result in enumerate(node.outputs):
        with suppress(Declined):
            lists = (_tensors(need(attribute(node, name)).outputs[k]) for name in names)
            first, second = ([len(need(build.known.shape(x))) for x in each] for each in lists)
            only_if(first and first == second and result.uses())
            counts[k] = len(first)
    position, count = need(next(iter(counts.items()), None))
    branches = []
    for name in names:
        branch = attribute(node, name).clone(allow_outer_scope_values=True)
        outputs, editor = list(branch.outputs), build.context.editor
        copies = [editor.node("Identity", [x], str(x.name)) for x in _tensors(outputs[position])]
        branch.extend(copies)
        outputs[position : position + 1] = [copy.outputs[0] for copy in copies]
        branch.outputs.clear()
        branch.outputs.extend(outputs)
        branches.append(ir.AttrGraph(name, branch))
    results = build.add("If", node.inputs, branches, len(node.outputs) + count - 1)
    sequence = _constructed(results[position : position + count], node.outputs[position], build)
    return [*results[:position], sequence, *results[position + count :]]


RULES: dict[str, tuple[Rule, ...]] = {
    "SequenceInsert": (insert,),
    "SequenceErase": (erase,),
    "SplitToSequence": (split,),
    "SequenceAt": (at, at_of_split),
    "SequenceLength": (length,),
    "ConcatFromSequence": (concat,),
    "SequenceMap": (unroll_map,),
    "OptionalGetElement": (optional_element,),
    "Loop": (unroll_loop,),
    "If": (branches_of_tensors,),
}
