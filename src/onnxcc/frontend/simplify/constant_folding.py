"""Constant folding, within a budget that keeps the file from growing."""

import heapq

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import Array
from onnxcc.frontend.graph.editor import store
from onnxcc.frontend.simplify.analysis import Analysis
from onnxcc.frontend.simplify.builder import RewriteContext, remove_if_dead

_TINY_BYTES = 64  # no more than a node takes in the file


def fold_constants(context: RewriteContext, graph: ir.Graph, grow: bool) -> bool:
    """Replace constant nodes by initializers. With `grow`, even if the file gets larger."""
    known = context.known
    folded: dict[ir.Node, None] = {}
    expanded: set[ir.Value | None] = set()
    for node in graph:
        reads_expanded = node.op_type != "Shape" and not expanded.isdisjoint(node.inputs)
        if _decompresses(node) or reads_expanded:
            expanded.update(node.outputs)
        elif _is_constant(node, known):
            folded[node] = None
    if not grow:
        _keep_within_budget(folded, known)
    changed = False
    for value in [v for node in folded for v in node.outputs if _is_read(v, folded)]:
        constant = ir.Value(name=context.editor.names.fresh("folded"))
        store(graph, constant, np.asarray(_contents(value, known), order="C"))
        changed |= context.replace(value, constant, fresh=True)
    for node in folded:
        remove_if_dead(node)
    return changed


def _decompresses(node: ir.Node) -> bool:
    """Whether a node widens quantized or 16-bit weights, which are to stay compact."""
    source = node.inputs[0] if node.inputs else None
    if node.op_type == "Cast" and source is not None and (weights := source.const_value):
        half = weights.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
        return half and weights.nbytes > _TINY_BYTES
    return node.op_type == "DequantizeLinear"


def _is_constant(node: ir.Node, known: Analysis) -> bool:
    first = node.inputs[0] if node.inputs else None
    if node.op_type == "Identity" and first is not None and first.is_initializer():
        return False  # This is how a constant becomes a graph output.

    def constant(value: ir.Value) -> bool:
        if (tensor := known.tensor(value)) is None:
            return False
        if tensor.is_constant:
            return True
        elements = known.elements(value)
        return elements is not None and all(item.op == "const" for item in elements)

    return all(constant(value) for value in node.outputs if value.name)


def _contents(value: ir.Value, known: Analysis) -> Array:
    tensor = known.tensor(value)
    assert tensor is not None and tensor.static_shape is not None
    if tensor.is_constant:
        return tensor.numpy()
    elements = [item.detail for item in known.elements(value) or ()]
    return np.array(elements, tensor.dtype).reshape(tensor.static_shape)


def _is_read(value: ir.Value, folded: dict[ir.Node, None]) -> bool:
    return value.is_graph_output() or any(node not in folded for node in value.consumers())


def _bytes(value: ir.Value, known: Analysis) -> int:
    tensor = known.tensor(value)
    return 0 if tensor is None else tensor.nominal_size * tensor.dtype.itemsize


def _node_bytes(node: ir.Node, known: Analysis) -> int:
    """A lower bound on the bytes that a node takes in the file."""
    names = [node.name, node.op_type, *(value.name for value in node.inputs if value)]
    held = _bytes(node.outputs[0], known) if node.op_type == "Constant" else 0
    return held + sum(len(name or "") for name in names)


def _keep_within_budget(folded: dict[ir.Node, None], known: Analysis) -> None:
    """Drop from `folded` the nodes that grow their inputs most, until the file is no larger."""
    origin: dict[ir.Value | None, int] = {}  # for each result, the stored bytes it comes from
    for node in folded:
        own = _bytes(node.outputs[0], known) if node.op_type == "Constant" else 0
        read = (
            _bytes(value, known) if value.is_initializer() else origin.get(value, 0)
            for value in node.inputs
            if value
        )
        origin |= dict.fromkeys(node.outputs, own + max(read, default=0))
    position = {node: place for place, node in enumerate(folded)}
    queue: list[tuple[int, int, int]] = []
    costs: dict[ir.Value, int] = {}

    def account(value: ir.Value) -> int:
        """Update the bytes that a value adds to the file, and return the difference."""
        cost, read, producer = 0, _is_read(value, folded), value.producer()
        if producer in folded and read:
            cost = _bytes(value, known)
            if producer and producer.op_type != "Constant" and cost > _TINY_BYTES:
                heapq.heappush(queue, (origin[value] - cost, -cost, position[producer]))
        elif value.is_initializer() and not read:
            cost = -_bytes(value, known)
        change, costs[value] = cost - costs.get(value, 0), cost
        return change

    def touched(node: ir.Node) -> list[ir.Value]:
        return [value for value in (*node.inputs, *node.outputs) if value]

    nodes = list(folded)
    growth = sum(sum(map(account, touched(node))) - _node_bytes(node, known) for node in nodes)
    while growth > 0 and queue:
        node = nodes[heapq.heappop(queue)[2]]
        if node in folded:
            del folded[node]
            growth += _node_bytes(node, known) + sum(map(account, touched(node)))
