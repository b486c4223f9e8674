"""The passes that optimize a translated network: CSE, fusion, int8 and weight compression."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from functools import reduce

from onnxcc.base.dtypes import FLOAT16, FLOAT32
from onnxcc.tools.convert.halving import halved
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

_log = logging.getLogger(__name__)


class _Cse:
    """Common subexpression elimination, as of the same transpose for two consumers."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, Node] = {}

    def __call__(self, node: Node, _: Counter[Node]) -> Node:
        if node.op == "INPUT" or (node.array is not None and node.qparams):
            return node
        qparams = node.qparams and tuple(part.item() for part in node.qparams)
        contents = repr(node.options) if node.array is None else node.array.tobytes()
        key = (node.op, node.inputs, node.shape, node.dtype, qparams, contents)
        return self._seen.setdefault(key, node)


def _halve(node: Node, _: Counter[Node]) -> Node:
    if node.array is None or (half := halved(node.array)) is None:
        return node
    return operator("DEQUANTIZE", constant(half, FLOAT16), shape=node.shape, dtype=FLOAT32)


def run_passes(network: Network, half_weights: bool, for_armnn: bool) -> Network:
    changes: list[NodeRewrite] = [_Cse(), fuse, QdqFusion(), join_reshapes, _Cse()]
    if for_armnn:
        changes[2:3] = [armnn.replace_operator, QdqFusion(), armnn.adapt_operands]
    outputs = reduce(rewritten, changes, network.ends)
    layers = [node for node in topological(outputs) if node.op in LAYERS and node.inputs[1].qparams]
    if floating := sum(layer.dtype == FLOAT32 for layer in layers):
        _log.warning(
            "%d of %d quantized layers run in float, because LiteRT needs a fixed scale for a "
            "layer's result and no zero point for its weights. "
            "onnxcc quantize --all-integer writes such a model.",
            *(floating, len(layers)),
        )
    if not for_armnn:  # Its layers take only plain constants for weights.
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
    return operator("RESHAPE", node, constant(node.shape), shape=node.shape, newShape=node.shape)
