"""Groups the tensors that share a scale, because one is only moved into another (as by Concat)."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import Array
from onnxcc.tools.quantize.carried import carried_values
from onnxcc.tools.quantize.dataflow import activations
from onnxcc.tools.quantize.layers import LinearLayer, all_tensors, kind, only_reader

_KEEPS_CHANNELS = {"MaxPool", "Resize", "Concat", "Split"}
_MIXES_CHANNELS = {
    "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Gather", "Expand", "Tile",
    "DepthToSpace", "SpaceToDepth", "Identity",
}  # fmt: skip
MOVES = _KEEPS_CHANNELS | _MIXES_CHANNELS
# f(x / s) = f(x) / s for s > 0
_HOMOGENEOUS = {"Relu", "LeakyRelu"}


@dataclass(eq=False)
class ScaleGroup:
    """`sources` are computed and quantized. The nodes in `moves` make the other members."""

    sources: list[str] = field(default_factory=list)
    moves: list[ir.Node] = field(default_factory=list)
    readers: list[LinearLayer] = field(default_factory=list)
    axis: int | None = None
    """The channel axis, or None if channels cannot be tracked and count as one."""
    channels: dict[str, Array] = field(default_factory=dict)
    """For each member, its channels' positions among those of all sources, concatenated."""
    producers: dict[str, LinearLayer] = field(default_factory=dict)
    """The layer behind each source, if equalization can be folded into weights."""
    side_outputs: list[str] = field(default_factory=list)
    """The members that other operators read too, such as a residual Add."""
    shiftable: bool = False
    """Whether a constant may be subtracted from each channel. Zero padding forbids it."""


def find_groups(
    graph: ir.Graph,
    layers: Sequence[LinearLayer],
    all_integer: bool,
    ports: Collection[str],
    unscaled: Collection[str] = (),
) -> list[ScaleGroup]:
    """Group the layers' inputs and their sources, or with `all_integer` all activations.

    `ports` become integers too, and are never equalized. The tensors in `unscaled` join no group.
    """
    data = activations(graph).difference(unscaled) | {layer.input for layer in layers}
    plain = data.intersection(ports)
    held, linked = {layer.input for layer in layers} | plain, []
    if all_integer:
        held = data - set(_fused_intermediates(graph, layers))
        linked = [held.intersection(each.names) for each in carried_values(graph)]
    moves = []
    for node in reversed(list(graph.all_nodes())):
        wanted = any(value.name in held for value in node.outputs)
        to_port = any(value.name in plain for value in node.outputs)
        if (
            wanted
            and _only_moves(node, all_integer or to_port)
            and data.issuperset(moved_inputs(node))
        ):
            moves.append(node)
            held.update(_sides(node))
            plain.update(_sides(node) * to_port)
    values = all_tensors(graph)
    groups = _connected([name for name in values if name in held], moves[::-1], linked)
    by_output = {layer.output: layer for layer in layers}
    for group in groups:
        members = {*group.sources, *(name for node in group.moves for name in _sides(node))}
        group.readers = [layer for layer in layers if layer.input in members]
        inside = {*group.moves, *(layer.node for layer in group.readers)}
        group.side_outputs = [
            name
            for name in sorted(members)
            if any(n not in inside and kind(n) != "Shape" for n in values[name].consumers())
        ]
        if _number_channels(group, values):
            _find_producers(group, values, by_output)
        fixed = any(not members.isdisjoint(names) for names in (plain, *linked))
        if group.axis is None or fixed or (all_integer and not group.producers):
            group.producers = {}
            group.axis, group.shiftable = None, False
            group.channels = {name: np.zeros(1, int) for name in members}
    return groups


def moved_inputs(node: ir.Node) -> list[str]:
    """The data inputs of a node that only moves elements."""
    return [str(v.name) for v in node.inputs[: None if node.op_type == "Concat" else 1] if v]


def _sides(node: ir.Node) -> list[str]:
    return [*moved_inputs(node), *(value.name for value in node.outputs if value.name)]


def _fused_intermediates(graph: ir.Graph, layers: Sequence[LinearLayer]) -> Iterator[str]:
    """The tensors inside what integer runtimes fuse into one operator, as Conv and Relu."""
    yield from (layer.product for layer in layers if layer.product != layer.output)
    for node in graph.all_nodes():
        if kind(node) in ("Conv", "ConvTranspose", "Gemm", "MatMul", "Add"):
            yield from (str(v.name) for v in node.outputs if only_reader(v, "Relu", "Clip"))


def _only_moves(node: ir.Node, across_channels: bool) -> bool:
    if kind(node) == "Resize":
        nearest = node.attributes.get_string("mode", "nearest") == "nearest"
        mode = node.attributes.get_string("coordinate_transformation_mode")
        return nearest and mode != "tf_crop_and_resize"
    if kind(node) == "MaxPool":
        return len(node.outputs) == 1
    return kind(node) in (MOVES if across_channels else _KEEPS_CHANNELS)


def _connected(
    names: Sequence[str], moves: Sequence[ir.Node], linked: Sequence[set[str]]
) -> list[ScaleGroup]:
    """The connected components. `names`, `moves` and each group are in graph order."""
    together = {name: {name} for name in names}
    for sharing in (*map(_sides, moves), *linked):
        joined = set[str]().union(*(together[name] for name in sharing))
        together.update(dict.fromkeys(joined, joined))
    made = {value.name for node in moves for value in node.outputs}
    groups: dict[int, ScaleGroup] = {}
    for name in names:
        if name not in made:
            groups.setdefault(id(together[name]), ScaleGroup()).sources.append(name)
    for node in moves:
        groups[id(together[moved_inputs(node)[0]])].moves.append(node)
    return list(groups.values())


def _number_channels(group: ScaleGroup, values: Mapping[str, ir.Value]) -> bool:
    """Track each source's channels through the moves. Returns whether that is possible."""
    axes = {layer.axis for layer in group.readers}
    if len(axes) != 1 or any(node.op_type not in _KEEPS_CHANNELS for node in group.moves):
        return False
    axis, channels, total = axes.pop(), group.channels, 0
    read = {x.input: x.weights.shape[0] * x.weights.shape[2] for x in group.readers}

    def count_of(name: str) -> int | None:
        size = shape[axis] if (shape := values[name].shape) else None
        return size if isinstance(size, int) else read.get(name)

    for name in group.sources:
        if not (count := count_of(name)):
            return False
        channels[name], total = np.arange(total, total + count), total + count
    for node in group.moves:
        given = [channels[name] for name in moved_inputs(node)]
        if not (rank := len(node.outputs[0].shape or ())):
            return False
        if node.op_type in ("Concat", "Split"):
            along = node.attributes.get_int("axis", 0) % rank == axis % rank
            if not along and len(given) > 1:
                return False
        elif axis % rank != 1:
            return False
        row, start = np.concatenate(given), 0
        for name in _sides(node)[len(given) :]:
            count = count_of(name)
            if not count or (node.op_type != "Split" and count != len(row)):
                return False
            channels[name] = row[start : start + count]
            start = (start + count) % len(row)
    group.axis = axis
    group.shiftable = not any(any(layer.pads) for layer in group.readers)
    return True


def _find_producers(
    group: ScaleGroup, values: Mapping[str, ir.Value], by_output: Mapping[str, LinearLayer]
) -> None:
    if group.side_outputs or any(values[name].is_graph_output() for name in group.channels):
        return
    producers, linear = {}, True
    for name in group.sources:
        value, node = values[name], values[name].producer()
        before = node.inputs[0] if node is not None and node.inputs else None
        if before and only_reader(before, *_HOMOGENEOUS):
            value, linear = before, False
        layer = by_output.get(str(value.name))
        if layer is None or layer.axis != group.axis:
            return
        producers[name] = layer
    group.producers, group.shiftable = producers, group.shiftable and linear
