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
    constant,
    operator,
    rewritten,
    topological,
)
from onnxcc.tools.convert.precision import halved

_log = logging.getLogger(__name__)


def _cse(seen: dict[Hashable, Node], node: Node, _: Counter[Node]) -> Node:
    """Common subexpression elimination, as of the same transpose for two consumers."""
    if node.op == "INPUT" or (node.array is not None and node.qparams):
        return node
    qparams = node.qparams and tuple(part.tobytes() for part in node.qparams)
    contents = repr(node.options) if node.array is None else node.array.tobytes()
    return seen.setdefault((node.op, node.inputs, node.shape, node.dtype, qparams, contents), node)


def _halve(node: Node, _: Counter[Node]) -> Node:
    if node.array is None or (half := halved(node.array)) is None:
        return node
    return operator("DEQUANTIZE", constant(half, FLOAT16), shape=node.shape, dtype=FLOAT32)


def run_passes(network: Network, half_weights: bool, for_armnn: bool) -> Network:
    int8: list[NodeRewrite] = [QdqFusion()]
    if for_armnn:
        int8 = [armnn.replace_operator, *int8, armnn.adapt_operands]
    passes: list[NodeRewrite] = [partial(_cse, {}), fuse, *int8, join_reshapes, partial(_cse, {})]
    outputs = reduce(rewritten, passes, network.ends)
    layers = [node for node in topological(outputs) if node.op in LAYERS and node.inputs[1].qparams]
    if floating := sum(layer.dtype == FLOAT32 for layer in layers):
        _log.warning(
            "%d of %d quantized layers run in float, because LiteRT needs a fixed scale for a "
            "layer's result and no zero point for its weights. "
            "onnxcc quantize --all-integer writes such a model.",
            *(floating, len(layers)),
        )
    if not for_armnn:  # Arm NN's layers take only plain constants as weights.
        outputs = pack_weights(outputs)
    if half_weights:
        outputs = rewritten(outputs, _halve)
    own: list[Node] = []
    count = len(network.assertions)
    for node in outputs[count:]:  # Each output needs a tensor and an operator of its own.
        shared = not node.inputs or node.op == "SECOND" or node in own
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
