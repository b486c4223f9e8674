"""Writes a network as a .tflite file, with the schema that ai-edge-litert ships."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxcc.base.dtypes import BOOL, FLOAT16, INT4, INT8, INT16, INT64, UINT4
from onnxcc.base.errors import UnsupportedError, quote
from onnxcc.extras import require_extra
from onnxcc.tools.convert.litert.network import Network, Node, topological

SIGNATURE = "serving_default"
_MAX_BYTES = 2**31 - 2**26  # a flatbuffer's limit, less room for the operators
_ALIGNMENT = 16
_MAX_RANK = 8

# An operator's options are its name in CamelCase, except for these.
_OPTIONS = {
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("SUM", "MEAN", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"), "Reducer"),
    "BATCH_MATMUL": "BatchMatMul",
}
_ENUMERATIONS = {
    "padding": "Padding",
    "fusedActivationFunction": "ActivationFunctionType",
    "outputType": "TensorType",
    "outType": "TensorType",
}
_SUBGRAPH_OPTIONS = {
    "IF": ("thenSubgraphIndex", "elseSubgraphIndex"),
    "WHILE": ("condSubgraphIndex", "bodySubgraphIndex"),
}
_INT8_VERSIONS = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), 3),
    **dict.fromkeys(
        (
            "QUANTIZE",
            "RESHAPE",
            "HARD_SWISH",
            "LEAKY_RELU",
            "CAST",
            "SHAPE",
            "DYNAMIC_UPDATE_SLICE",
        ),
        1,
    ),
    "FULLY_CONNECTED": 4,
}
_INT16_VERSIONS = {
    **dict.fromkeys(("RESHAPE", "QUANTIZE", "CAST", "SHAPE", "DYNAMIC_UPDATE_SLICE"), 1),
    **dict.fromkeys(("PAD", "PADV2", "LEAKY_RELU", "STRIDED_SLICE"), 2),
    **dict.fromkeys(("CONV_2D", "MUL", "MAXIMUM", "MINIMUM", "GATHER"), 4),
    **dict.fromkeys(("DEPTHWISE_CONV_2D", "TRANSPOSE"), 5),
    "FULLY_CONNECTED": 7,
}


def _version(node: Node) -> int:
    """The lowest version of the operator with the features used. Older runtimes check it."""
    options, source = node.options, node.inputs[0]
    dilated = max(options.get("dilationHFactor", 1), options.get("dilationWFactor", 1)) > 1
    needs = [
        (_INT8_VERSIONS.get(node.op, 2), source.dtype == INT8 and source.qparams),
        (_INT16_VERSIONS.get(node.op, 3), source.dtype == INT16 and source.qparams),
        (3, node.op == "QUANTIZE" and node.qparams and node.qparams.scale.ndim),
        (2, node.op == "DEPTHWISE_CONV_2D" and dilated),
        (3, node.op == "TRANSPOSE_CONV" or options.get("halfPixelCenters")),
        (3, node.op == "DEQUANTIZE" and source.dtype == FLOAT16),
        (5, node.op == "DEQUANTIZE" and source.qparams and source.qparams.scale.ndim),
        (2, node.op == "FILL" and node.dtype == BOOL),
        (3, node.op == "FILL" and node.qparams),
        (2, node.op == "DYNAMIC_UPDATE_SLICE" and node.dtype == INT64),
        (6, is_grouped(node)),
    ]
    return max((version for version, needed in needs if needed), default=1)


def is_grouped(node: Node) -> bool:
    return node.op == "CONV_2D" and node.inputs[0].shape[3] != node.inputs[1].shape[3]


class _Buffer:
    """Replaces the schema's BufferT, whose Python version does not align the data."""

    def __init__(self, schema: Any, data: bytes) -> None:
        self._schema, self._data = schema, data

    def Pack(self, builder: Any) -> Any:
        builder.Prep(_ALIGNMENT, len(self._data))
        data = builder.CreateByteVector(self._data)
        self._schema.BufferStart(builder)
        self._schema.BufferAddData(builder, data)
        return self._schema.BufferEnd(builder)


class _Writer:
    """Collects the tables of a file. The main graph is the first of `graphs`."""

    def __init__(self) -> None:
        self.schema = require_extra("ai_edge_litert.schema_py_generated", "litert")
        self.graphs: list[Any] = []
        self.codes: dict[tuple[str, int], int] = {}
        self.buffers: dict[bytes, int] = {}  # to each its index; buffer 0 is empty
        self._names: set[str] = set()

    def make(self, table: str, **fields: Any) -> Any:
        made = getattr(self.schema, f"{table}T")()
        for name, value in fields.items():
            setattr(made, name, value)
        return made

    def add(self, network: Network, name: str) -> int:
        """Add a graph and its subgraphs, and give its index."""
        graph = self.make("SubGraph", name=name, tensors=[], operators=[])
        index, places = len(self.graphs), dict[Node, int]()
        self.graphs.append(graph)
        sides = network.inputs, network.outputs
        names = {} if index else {node: name for side in sides for name, node in side.items()}
        self._names.update(names.values())
        for node in topological([*network.inputs.values(), *network.ends]):
            if node.op == "RESULT":
                places[node] = places[node.inputs[0]] + 1 + node.options["number"]
                continue
            places[node] = first = len(graph.tensors)
            stem = names.get(node) or self._fresh(node.name or node.op.lower())
            graph.tensors.append(self._tensor(stem, node))
            graph.tensors += [self._tensor(self._fresh(stem), other) for other in node.others]
            if node.inputs:
                inputs = [places[source] for source in node.inputs]
                outputs = list(range(first, len(graph.tensors)))
                graph.operators.append(self._operator(node, inputs, outputs))
        graph.inputs, graph.outputs = ([places[x] for x in side.values()] for side in sides)
        return index

    def _fresh(self, stem: str) -> str:
        name = stem
        while name in self._names:
            name = f"{name}_{len(self._names)}"
        self._names.add(name)
        return name

    def _tensor(self, name: str, node: Node) -> Any:
        kind = getattr(self.schema.TensorType, node.dtype.name.upper(), None)
        if kind is None or node.dtype in (INT4, UINT4):
            raise UnsupportedError(
                f"{quote(name)} is {node.dtype}, which LiteRT cannot take or give. "
                "Cut the graph short of it with --input or --output."
            )
        if node.rank > _MAX_RANK:
            raise UnsupportedError(
                f"{quote(name)} needs {node.rank} axes, and LiteRT has at most {_MAX_RANK}. "
                "Cut the graph short of it with --input or --output."
            )
        tensor = self.make("Tensor", name=name, shape=node.shape, type=kind, hasRank=True)
        if node.varying:
            tensor.shapeSignature = [
                -1 if a in node.varying else n for a, n in enumerate(node.shape)
            ]
        if node.qparams and node.dtype.kind in "iu":
            scale, zero = node.qparams
            tensor.quantization = self.make(
                "QuantizationParameters",
                scale=scale.ravel(),
                zeroPoint=zero.ravel().astype(np.int64),
                quantizedDimension=int(np.argmax(scale.shape)) if scale.ndim else 0,
            )
        if node.array is not None:
            tensor.buffer = self.buffers.setdefault(node.array.tobytes(), len(self.buffers) + 1)
        return tensor

    def _operator(self, node: Node, inputs: list[int], outputs: list[int]) -> Any:
        code = self.codes.setdefault(
            (node.op, 1 if node.graphs else _version(node)), len(self.codes)
        )
        made = self.make("Operator", opcodeIndex=code, inputs=inputs, outputs=outputs)
        table = _OPTIONS.get(node.op, node.op.title().replace("_", "")) + "Options"
        if hasattr(self.schema.BuiltinOptions, table):
            made.builtinOptionsType = getattr(self.schema.BuiltinOptions, table)
            made.builtinOptions = self.make(table, **dict(self._options(node)))
        return made

    def _options(self, node: Node) -> Iterator[tuple[str, Any]]:
        for name, value in node.options.items():
            kind = _ENUMERATIONS.get(name)
            yield name, getattr(getattr(self.schema, kind), value) if kind else value
        for name, graph in zip(_SUBGRAPH_OPTIONS.get(node.op, ()), node.graphs):
            yield name, self.add(graph, self._fresh(name.removesuffix("SubgraphIndex")))

    def code(self, op: str, version: int) -> Any:
        number = getattr(self.schema.BuiltinOperator, op)
        short = min(number, self.schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
        # Readers from before 2021, such as Debian's Arm NN, know only the one-byte field.
        return self.make(
            "OperatorCode", builtinCode=number, deprecatedBuiltinCode=short, version=version
        )


def serialize(network: Network) -> bytes:
    """The bytes of the file. Each input and output must be a distinct node."""
    writer = _Writer()
    main = writer.graphs[writer.add(network, "main")]
    if (size := sum(map(len, writer.buffers))) > _MAX_BYTES:
        raise UnsupportedError(
            f"the weights take {size:,} bytes, and a .tflite file holds 2 GB. "
            "Quantize the model, or use --compress_to_fp16."
        )
    inputs, outputs = (
        [writer.make("TensorMap", name=name, tensorIndex=place) for name, place in zip(*side)]
        for side in ((network.inputs, main.inputs), (network.outputs, main.outputs))
    )
    signature = writer.make("SignatureDef", signatureKey=SIGNATURE, inputs=inputs, outputs=outputs)
    model = writer.make(
        "Model",
        version=3,
        description="Written by onnxcc",
        operatorCodes=[writer.code(*key) for key in writer.codes],
        subgraphs=writer.graphs,
        buffers=[writer.make("Buffer"), *(_Buffer(writer.schema, data) for data in writer.buffers)],
        signatureDefs=[signature],
    )
    builder = require_extra("flatbuffers", "litert").Builder(
        size + 512 * sum(len(graph.tensors) for graph in writer.graphs)
    )
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
