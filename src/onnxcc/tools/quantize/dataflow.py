"""Dataflow analysis: which tensors are activations, rather than shapes, indices or settings."""

from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from onnxcc.frontend.infer.tracer import subgraphs
from onnxcc.tools.quantize.carried import carried_values
from onnxcc.tools.quantize.layers import all_tensors, is_float, kind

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


def _edges(
    graph: ir.Graph, sources: Callable[[ir.Node], Iterable[ir.Value]]
) -> Iterator[tuple[str, str]]:
    """Each pair of a tensor and one that is made from it, in subgraphs and across their borders."""
    steps = [(list(sources(node)), node.outputs) for node in graph.all_nodes()]
    for before, after in (*steps, *((x.sources, x.results) for x in carried_values(graph))):
        yield from ((a.name, b.name) for a in before for b in after if a.name and b.name)


def _reached(starts: Iterable[str], edges: Iterable[tuple[str, str]]) -> set[str]:
    following: dict[str, list[str]] = {}
    for name, other in edges:
        following.setdefault(name, []).append(other)
    reached, pending = set(), list(starts)
    while pending:
        if (name := pending.pop()) not in reached:
            reached.add(name)
            pending += following.get(name, ())
    return reached


def downstream(graph: ir.Graph, starts: Iterable[str]) -> set[str]:
    """These tensors, and all whose values depend on them."""
    return _reached(starts, _edges(graph, reads))


def upstream(graph: ir.Graph, ends: Iterable[str]) -> set[str]:
    """These tensors, and all whose data flows into them."""

    def sources(node: ir.Node) -> Iterator[ir.Value]:
        yield from (value for _, value in data_inputs(node))
        if kind(node) == "Loop":  # its condition
            yield from (body.outputs[0] for body in subgraphs(node))

    return _reached(ends, ((after, before) for before, after in _edges(graph, sources)))


def activations(graph: ir.Graph) -> set[str]:
    """The float32 tensors that carry data from the inputs to the outputs."""
    carrying = upstream(graph, (str(value.name) for value in graph.outputs))
    varying = downstream(graph, (str(value.name) for value in graph.inputs))
    floats = {name for name, value in all_tensors(graph).items() if is_float(value)}
    return floats & varying & carrying
