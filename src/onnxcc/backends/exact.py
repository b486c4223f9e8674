"""Makes onnxruntime's integer products exact on every processor.

On x86 without VNNI it multiplies uint8 by int8 with an instruction that adds pairs of products in
16 bits, and saturates. Its products of uint8 by uint8 are exact everywhere. Adding 128 to the
weights and to their zero point turns the one into the other, and leaves the meaning as it was.
"""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from onnxcc.extras import import_onnxruntime, onnxruntime_options
from onnxcc.frontend.graph.protos import all_graphs

CPU = "CPUExecutionProvider"


class _Operands(NamedTuple):
    """Indices into a node's inputs. The activations are always at 0."""

    zero_point: int | None  # of the activations, unless the node quantizes them itself
    weights: dict[int, int]  # the index of each weight, and that of its zero point


_PRODUCTS = {
    "ConvInteger": _Operands(2, {1: 3}),
    "MatMulInteger": _Operands(2, {1: 3}),
    "QLinearConv": _Operands(2, {3: 5}),
    "QLinearMatMul": _Operands(2, {3: 5}),
    "DynamicQuantizeLSTM": _Operands(None, {1: 9, 2: 11}),
    "DynamicQuantizeMatMul": _Operands(None, {1: 3}),
    "MatMulIntegerToFloat": _Operands(4, {1: 5}),
    "QAttention": _Operands(6, {1: 7}),
    "QGemm": _Operands(2, {3: 5}),
}


@cache
def saturates() -> bool:
    """Whether onnxruntime needs `exact_session` on this processor."""
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 13]>
        g (uint8[2, 4] x, int8[4, 2] w) => (int32[2, 2] y) { y = MatMulInteger(x, w) }"""
    )
    runtime, settings = import_onnxruntime(), onnxruntime_options(1)
    session = runtime.InferenceSession(model.SerializeToString(), settings, providers=[CPU])
    feed = {"x": np.full((2, 4), 255, np.uint8), "w": np.full((4, 2), 127, np.int8)}
    return bool((session.run(None, feed)[0] != 4 * 255 * 127).any())


def exact_session(model: onnx.ModelProto | Path, settings: Any, **arguments: Any) -> Any:
    """An `InferenceSession` whose integer products do not saturate. It adds to `settings`."""
    # Otherwise its optimizer fuses QuantizeLinear and DequantizeLinear into more such products.
    settings.add_session_config_entry("session.disable_quant_qdq", "1")
    if isinstance(model, Path):
        folder = os.fspath(model.parent)
        settings.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", folder
        )
        model = onnx.load(model, "protobuf", load_external_data=False)
    data = with_unsigned_weights(model).SerializeToString()
    return import_onnxruntime().InferenceSession(data, settings, **arguments)


def reference_session(model: onnx.ModelProto | Path) -> Any:
    """The reference that onnxcc is compared with: no graph optimizations, on one CPU thread."""
    runtime, settings = import_onnxruntime(), onnxruntime_options(1)
    settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return exact_session(model, settings, providers=[CPU])


def with_unsigned_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """An equivalent model that multiplies no uint8 by int8. The given one is not changed."""
    if not any(_operands(node) for graph in all_graphs(model.graph) for node in graph.node):
        return model
    signed = {
        name
        for graph in all_graphs(onnx.shape_inference.infer_shapes(model).graph)
        for name, dtype in _types(graph)
        if dtype == TensorProto.INT8
    }
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for number, graph in enumerate(list(all_graphs(copy.graph))):
        for position in reversed(range(len(graph.node))):
            stem = f"onnxcc.unsigned.{number}.{position}"
            for added in reversed(_unsign(graph.node[position], signed, stem)):
                graph.node.insert(position, added)
    return copy


def _operands(node: onnx.NodeProto) -> _Operands | None:
    return _PRODUCTS.get(node.op_type) if node.domain in ("", "ai.onnx", "com.microsoft") else None


def _types(graph: onnx.GraphProto) -> Iterator[tuple[str, int]]:
    yield from ((tensor.name, tensor.data_type) for tensor in graph.initializer)
    for value in (*graph.input, *graph.value_info, *graph.output):
        yield value.name, value.type.tensor_type.elem_type


def _unsign(node: onnx.NodeProto, signed: set[str], stem: str) -> list[onnx.NodeProto]:
    """Make a node read uint8 weights, and return the new nodes that compute them."""
    if (operands := _operands(node)) is None:
        return []
    names: dict[int | None, str] = dict(enumerate(node.input))

    def is_signed(*positions: int | None) -> bool:
        # ONNX cannot infer the type of a contrib operator's result, but its zero point shows it.
        return any(names.get(position) in signed for position in positions)

    if is_signed(0, operands.zero_point):  # Its products of int8 by int8 are exact.
        return []
    added = []
    for pair in (pair for pair in operands.weights.items() if is_signed(*pair)):
        node.input.extend([""] * (max(pair) + 1 - len(node.input)))
        for position in pair:
            added += _plus_128(node.input[position], f"{stem}.{position}")
            node.input[position] = f"{stem}.{position}"
    return added


def _plus_128(name: str, result: str) -> list[onnx.NodeProto]:
    """Nodes that compute an int8 tensor plus 128, as uint8. An omitted tensor counts as 0."""
    offset = helper.make_tensor("", TensorProto.INT32 if name else TensorProto.UINT8, [], [128])
    if not name:
        return [helper.make_node("Constant", [], [result], value=offset)]
    return [
        helper.make_node("Constant", [], [f"{result}.offset"], value=offset),
        helper.make_node("Cast", [name], [f"{result}.wide"], to=TensorProto.INT32),
        helper.make_node("Add", [f"{result}.wide", f"{result}.offset"], [f"{result}.sum"]),
        helper.make_node("Cast", [f"{result}.sum"], [result], to=TensorProto.UINT8),
    ]
