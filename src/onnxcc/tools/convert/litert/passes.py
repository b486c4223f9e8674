"""The passes from a translated network to the one that is written."""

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
from onnxcc.tools.convert.litert.int8 import Integers, pack_weights
from onnxcc.tools.convert.litert.network import (
    Change,
    Network,
    Node,
    constant,
    operator,
    ordered,
    rewritten,
)

_log = logging.getLogger(__name__)


class _Merger:
    """Makes equal operators on equal inputs one, such as the transposes for two readers."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, Node] = {}

    def __call__(self, node: Node, _: Counter[Node]) -> Node:
        if node.op == "INPUT" or (node.array is not None and node.steps):
            return node
        steps = node.steps and tuple(part.item() for part in node.steps)
        contents = repr(node.options) if node.array is None else node.array.tobytes()
        key = (node.op, node.inputs, node.shape, node.dtype, steps, contents)
        return self._seen.setdefault(key, node)


def _halve(node: Node, _: Counter[Node]) -> Node:
    if node.array is None or (half := halved(node.array)) is None:
        return node
    return operator("DEQUANTIZE", constant(half, FLOAT16), shape=node.shape, dtype=FLOAT32)


def finish(network: Network, half_weights: bool, for_armnn: bool) -> Network:
    changes: list[Change] = [_Merger(), fuse, Integers(), join_reshapes, _Merger()]
    if for_armnn:
        changes[2:3] = [armnn.replace_operator, Integers(), armnn.adapt_operands]
    outputs = reduce(rewritten, changes, network.ends)
    layers = [node for node in ordered(outputs) if node.op in LAYERS and node.inputs[1].steps]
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
    for node in outputs[count:]:  # An output is a named tensor that an operator of its own writes.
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
