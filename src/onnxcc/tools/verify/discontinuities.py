"""Finds the discontinuous nodes: those where an input's last bit can change the result a lot."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxcc.base.arrays import kind_of
from onnxcc.frontend.infer.tracer import subgraphs
from onnxcc.frontend.simplify.analysis import reads


class Kind(enum.Enum):
    SELECTION = enum.auto()
    """Picks among elements, like TopK, or has a subgraph that contains a discontinuity."""
    STEP = enum.auto()
    """It rounds or compares each element."""
    QUANTIZER = enum.auto()
    """Quantizes. Engines fuse it with its producer, so its float input cannot be compared."""


# fmt: off
_SELECTIONS = {
    "ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "NonZero", "TopK", "Unique",
    # These round a coordinate or a count.
    "GridSample", "MaxRoiPool", "OneHot", "Range", "RoiAlign",
    # These give a label, or follow thresholds.
    "LinearClassifier", "SVMClassifier", "TreeEnsemble", "TreeEnsembleClassifier",
    "TreeEnsembleRegressor",
}
_STEPS = {
    "Binarizer", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual",
    "Mod", "Round", "Shrink", "Sign", "ThresholdedRelu",
}
_DYNAMIC_QUANTIZERS = {"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul"}
OUTPUT_SCALES = {  # the position of the result's scale among each quantizer's inputs
    "QuantizeLinear": 1, "QLinearConv": 6, "QLinearMatMul": 6, "QGemm": 7, "QLinearAdd": 6,
    "QLinearMul": 6, "QLinearAveragePool": 3, "QLinearGlobalAveragePool": 3, "QLinearConcat": 0,
    "QLinearLeakyRelu": 3, "QLinearReduceMean": 3, "QLinearSigmoid": 3, "QLinearSoftmax": 3,
    "QLinearWhere": 7,
}
# fmt: on


@dataclass(frozen=True, eq=False)
class Discontinuity:
    """A discontinuous node. `operands` and `results` name the tensors to compare around it."""

    node: ir.Node
    kind: Kind
    operands: list[str]
    results: list[str]


def find_discontinuities(
    graph: ir.Graph, dtypes: Mapping[str, np.dtype], quantizers: bool
) -> list[Discontinuity]:
    """The main graph's discontinuities in order. Without `quantizers`, those are left out.

    Nodes that depend only on shapes and constants agree in every engine, and are left out too.
    """

    def names(values: list[ir.Value], kinds: str) -> list[str]:
        found = dict.fromkeys(str(value.name) for value in values)
        return [name for name in found if name in dtypes and dtypes[name].kind in kinds]

    varying, discontinuities = set(graph.inputs), []
    for node in graph:
        read = [value for value in reads(node) if value in varying]
        if not read or node.op_type in ("Shape", "Size"):
            continue
        varying.update(node.outputs)
        if (kind := _kind(node, dtypes, quantizers)) is None:
            continue
        if kind is Kind.QUANTIZER:
            if results := names([*node.outputs], "iu"):
                discontinuities.append(Discontinuity(node, kind, [], results))
                continue
            kind = Kind.SELECTION  # NumPy lacks its result's type, such as int4.
        if names(read, "f") or node.op_type == "TopK" or any(subgraphs(node)):
            operands = names([value for value in read if value.producer()], "f")
            discontinuities.append(
                Discontinuity(node, kind, operands, names([*node.outputs], "fiub"))
            )
    return discontinuities


def _kind(node: ir.Node, dtypes: Mapping[str, np.dtype], quantizers: bool) -> Kind | None:
    if node.op_type in OUTPUT_SCALES:
        return Kind.QUANTIZER if quantizers else None
    rounds_rows = node.op_type == "MatMulNBits" and node.attributes.get_int("accuracy_level") == 4
    if node.op_type in _DYNAMIC_QUANTIZERS or rounds_rows:
        return Kind.SELECTION if quantizers else None
    if node.op_type in _STEPS or _narrows(node, dtypes):
        return Kind.STEP
    gives_indices = node.op_type == "MaxPool" and any(value.name for value in node.outputs[1:])
    holds_one = any(_kind(each, dtypes, quantizers) for body in subgraphs(node) for each in body)
    return Kind.SELECTION if node.op_type in _SELECTIONS or gives_indices or holds_one else None


def _narrows(node: ir.Node, dtypes: Mapping[str, np.dtype]) -> bool:
    """Whether it is a cast to anything but float32 or float64."""
    if node.op_type == "Cast":
        return node.attributes.get_int("to") not in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
    if node.op_type == "CastLike":
        dtype = dtypes.get(str(node.outputs[0].name))
        return dtype is None or kind_of(dtype) != "float" or dtype.itemsize < 4
    return False
