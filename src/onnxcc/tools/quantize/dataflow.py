"""Dataflow analysis: which tensors are activations, rather than shapes, indices or settings."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnxcc.frontend.graph.editor import tensors_by_name
from onnxcc.frontend.infer.tracer import subgraphs
from onnxcc.tools.quantize.layers import kind

_READS_SIZES = {"Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike"}
# How many of an operator's first inputs are data. The rest are settings, and stay exact.
_DATA_INPUTS = {
    **dict.fromkeys((*_READS_SIZES, "Range", "OneHot"), 0),
    **dict.fromkeys(("Resize", "Upsample", "Clip", "Pad", "Pow", "Dropout", "RoiAlign"), 1),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization", "LayerNormalization"), 1),
    "NonMaxSuppression": 2,
}


def data_inputs(node: ir.Node) -> Iterator[tuple[int, ir.Value]]:
    """The inputs that are data, with their positions."""
    inputs = node.inputs[: _DATA_INPUTS.get(kind(node))]
    return ((position, value) for position, value in enumerate(inputs) if value is not None)


def reads(node: ir.Node) -> list[ir.Value]:
    """The tensors whose values a node uses, in its subgraphs too."""
    return [] if kind(node) in _READS_SIZES else [*filter(None, node.inputs), *_read_inside(node)]


def _read_inside(node: ir.Node) -> Iterator[ir.Value]:
    return (value for graph in subgraphs(node) for inner in graph for value in reads(inner))


def downstream(graph: ir.Graph, starts: Iterable[str]) -> set[str]:
    """These tensors, and all whose values depend on them."""
    reached = set(starts)
    for node in graph:
        if any(value.name in reached for value in reads(node)):
            reached.update(str(value.name) for value in node.outputs)
    return reached


def activations(graph: ir.Graph) -> set[str]:
    """The float32 tensors that carry data from the inputs to the outputs."""
    carrying = {value.name for value in graph.outputs}
    for node in reversed(graph):
        if any(value.name in carrying for value in node.outputs):
            carrying.update(value.name for _, value in data_inputs(node))
            carrying.update(value.name for value in _read_inside(node))
    varying = downstream(graph, (str(value.name) for value in graph.inputs))
    floats = {n for n, value in tensors_by_name(graph).items() if value.dtype == ir.DataType.FLOAT}
    return floats & varying & carrying
