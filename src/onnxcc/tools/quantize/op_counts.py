"""Counts the multiply-accumulates (MACs) of every matrix-like node, in subgraphs too.

Only some of these nodes can be quantized, but the report accounts for all of them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxcc import symbolic
from onnxcc.base.arrays import kind_of
from onnxcc.frontend import graph
from onnxcc.frontend.graph.editor import store
from onnxcc.frontend.infer.tracer import subgraphs
from onnxcc.frontend.ops import Registry
from onnxcc.frontend.simplify.analysis import Analysis
from onnxcc.tools.data.files import Feed
from onnxcc.tools.quantize.layers import LAYER_TYPES

_MAX_TRIPS = 10**6  # A larger count means "no limit": the loop ends by its condition.

Shape = Sequence[int]


class MacCount(NamedTuple):
    """`multiplications` is for one run, or None if the sizes are unknown."""

    node: ir.Node
    multiplications: int | None


def count_macs(model: ir.Model, registry: Registry, sample: Feed) -> list[MacCount]:
    """The count for each node, in graph order, at the sizes of this sample."""
    copy = model.clone()
    for value in list(copy.graph.inputs):
        array = sample[str(value.name)]
        value.shape = ir.Shape(array.shape)
        if array.size == 1 and kind_of(array.dtype) != "float":  # It may steer an If or a Loop.
            copy.graph.inputs.remove(value)
            store(copy.graph, value, array)
    known = Analysis(graph.Prepared(copy, {}, ()), registry)
    known.trace_graph(copy.graph)
    originals = dict(zip(copy.graph.all_nodes(), model.graph.all_nodes()))
    return [MacCount(originals[node], count) for node, count in _walk(copy.graph, known, 1)]


def why_not_a_layer(node: ir.Node) -> str:
    """Why `find_layers` skips a node."""
    if node.op_type not in LAYER_TYPES:
        return f"{node.op_type} is not quantized"
    weights = node.inputs[1]
    if weights is not None and weights.is_initializer():
        return "its weights, bias or layout do not suit int8"
    return "its second input is not constant"


def _walk(body: ir.Graph, known: Analysis, runs: int) -> Iterator[tuple[ir.Node, int | None]]:
    for node in body:
        for inner in subgraphs(node):
            yield from _walk(inner, known, runs * _runs(node, inner, known))
        formula = _formula(node)
        dtype = known.dtype(node.inputs[0]) if formula else None
        if formula is None or (dtype is not None and kind_of(dtype) != "float"):
            continue
        result = next((value for value in node.outputs if value.name), None)
        shapes = [_shape(value, known) for value in (result, *filter(None, node.inputs))]
        certain = [shape for shape in shapes if shape is not None]
        yield node, runs * formula(node, *certain) if len(certain) == len(shapes) else None


def _shape(value: ir.Value | None, known: Analysis) -> Shape | None:
    shape = known.shape(value)
    return None if shape is None else [symbolic.nominal(size) for size in shape]


def _runs(node: ir.Node, body: ir.Graph, known: Analysis) -> int:
    """How often a node runs a subgraph. If that depends on the data, it counts as once."""
    if node.op_type == "Scan":
        first = len(node.inputs) - node.attributes.get_int("num_scan_inputs", 1)
        shape, axes = _shape(node.inputs[first], known), node.attributes.get_ints("scan_input_axes")
        return shape[axes[0] if axes else 0] if shape else 1
    given = known.tensor(node.inputs[0])
    if given is None or not given.foldable or node.op_type not in ("If", "Loop"):
        return 1
    number = int(given.numpy().item())
    if node.op_type == "If":
        return int(body is node.attributes["then_branch" if number else "else_branch"].as_graph())
    return max(number, 0) if number <= _MAX_TRIPS else 1


def _formula(node: ir.Node) -> Callable[..., int] | None:
    """A function of the node, its result's shape and its inputs' shapes."""
    if node.op_type == "Einsum" and len(node.inputs) < 2:
        return None
    if node.domain in ("", "com.microsoft"):
        return _FORMULAS.get(node.op_type)
    stored = (value.const_value for value in node.inputs[1:] if value is not None)
    return _with_weights if any(x is not None and len(x.shape) > 1 for x in stored) else None


def _convolution(node: ir.Node, y: Shape, x: Shape, w: Shape, *_: Shape) -> int:
    return math.prod(x if node.op_type == "ConvTranspose" else y) * math.prod(w[1:])


def _matrix_product(node: ir.Node, y: Shape, a: Shape, *_: Shape) -> int:
    return math.prod(y) * a[-2 if node.attributes.get_int("transA") and len(a) > 1 else -1]


def _with_weights(node: ir.Node, y: Shape, x: Shape, *others: Shape) -> int:
    """Each row of the input is multiplied by each weight once."""
    return math.prod(x[:-1]) * sum(math.prod(shape) for shape in others if len(shape) > 1)


def _recurrent(node: ir.Node, y: Shape, x: Shape, w: Shape, r: Shape, *_: Shape) -> int:
    return _with_weights(node, y, x, w, r)


def _attention(node: ir.Node, y: Shape, x: Shape, second: Shape = (), *_: Shape) -> int:
    """Two products for each result element and key. Cached keys are left out."""
    projects = node.domain and node.op_type == "Attention"
    keys = (x if projects or len(second) < 3 else second)[-2]
    return 2 * math.prod(y) * keys + (_with_weights(node, y, x, second) if projects else 0)


def _einsum(node: ir.Node, y: Shape, *operands: Shape) -> int:
    """The result's size, times that of each axis that is summed over."""
    left, arrow, right = node.attributes.get_string("equation", "").replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for term, shape in zip(left.split(","), operands):
        before, _, after = term.partition("...")
        sizes |= dict(zip(before, shape)) | dict(zip(after[::-1], shape[::-1]))
    summed = (n for k, n in sizes.items() if (k not in right if arrow else left.count(k) > 1))
    return math.prod(y) * math.prod(summed)


_FORMULAS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "DeformConv", "FusedConv"), _convolution),
    **dict.fromkeys(
        ("Gemm", "MatMul", "FusedGemm", "FusedMatMul", "TransposeMatMul"), _matrix_product
    ),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
    **dict.fromkeys(("Attention", "GroupQueryAttention", "MultiHeadAttention"), _attention),
    "Einsum": _einsum,
}
