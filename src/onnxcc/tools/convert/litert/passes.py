"""The passes that optimize a translated network: CSE, fusion, int8 and weight compression."""

import logging
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from functools import partial, reduce

from onnxcc.base.dtypes import FLOAT16, FLOAT32
from onnxcc.tools.convert.litert import armnn
from onnxcc.tools.convert.litert.fusion import LAYERS, fuse, join_reshapes
from onnxcc.tools.convert.litert.int8 import QdqFusion, pack_weights
from onnxcc.tools.convert.litert.network import (
    Network,
    Node,
    NodeRewrite,
    all_nodes,
    constant,
    operator,
    rewritten,
)
from onnxcc.tools.convert.precision import halved

_log = logging.getLogger(__name__)


def _cse(seen: dict[Hashable, Node], node: Node, _: Counter[Node]) -> Node:
    """Common subexpression elimination, as of the same transpose for two consumers."""
    if node.op == "INPUT" or node.graphs or (node.array is not None and node.qparams):
        return node
    qparams = node.qparams and tuple(part.tobytes() for part in node.qparams)
    contents = repr(node.options) if node.array is None else node.array.tobytes()
    return seen.setdefault((node.op, node.inputs, node.shape, node.dtype, qparams, contents), node)


def _halve(node: Node, _: Counter[Node]) -> Node:
    if node.array is None or (half := halved(node.array)) is None:
        return node
    return operator("DEQUANTIZE", constant(half, FLOAT16), shape=node.shape, dtype=FLOAT32)


def warn_of_float_layers(network: Network) -> None:
    layers = [node for node in all_nodes(network) if node.op in LAYERS and _has_int8_weights(node)]
    if floating := sum(layer.dtype == FLOAT32 for layer in layers):
        _log.warning(
            "%d of %d quantized layers run in float, because LiteRT needs a fixed scale for a "
            "layer's result and no zero point for its weights. "
            "onnxcc quantize --all-integer writes such a model.",
            *(floating, len(layers)),
        )


def _has_int8_weights(layer: Node) -> bool:
    weights = layer.inputs[1]
    return bool((weights.inputs[0] if weights.op == "DEQUANTIZE" else weights).qparams)


def run_passes(network: Network, half_weights: bool, for_armnn: bool) -> Network:
    def in_subgraphs(node: Node, _: Counter[Node]) -> Node:
        graphs = tuple(run_passes(graph, half_weights, for_armnn) for graph in node.graphs)
        if node.op == "WHILE":  # What the body only passes on needs no copy.
            old, new = node.graphs[1], graphs[1]
            for (name, output), own in zip(old.outputs.items(), old.inputs.values()):
                if output is own:
                    new.outputs[name] = own
        return replace(node, graphs=graphs) if graphs else node

    int8: list[NodeRewrite] = [QdqFusion()]
    if for_armnn:
        int8 = [armnn.replace_operator, *int8, armnn.adapt_operands]
    passes: list[NodeRewrite] = [partial(_cse, {}), fuse, *int8, join_reshapes, partial(_cse, {})]
    outputs = reduce(rewritten, [*passes, in_subgraphs], network.ends)
    if not for_armnn:  # Arm NN's layers take only plain constants as weights.
        outputs = pack_weights(outputs)
    if half_weights:
        outputs = rewritten(outputs, _halve)
    own: list[Node] = []
    count = len(network.assertions)
    for node in outputs[count:]:  # Each output needs a tensor and an operator of its own.
        shared = not node.inputs or node.op == "RESULT" or node in own
        own.append(_copy(node) if shared else node)
    finished = Network(network.inputs, dict(zip(network.outputs, own)), outputs[:count])
    if for_armnn:
        armnn.require_supported(finished)
    return finished


def _copy(node: Node) -> Node:
    if node.varying:
        return replace(node)
    copy = operator("RESHAPE", node, constant(node.shape), shape=node.shape, newShape=node.shape)
    return replace(copy, qparams=None if node.dtype == FLOAT32 else node.qparams)
