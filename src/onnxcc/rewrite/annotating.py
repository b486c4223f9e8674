"""Writes the inferred types and shapes into a model."""

from __future__ import annotations

from collections import Counter

import onnx_ir as ir

from onnxcc import symbolic
from onnxcc.graph.protos import Names
from onnxcc.rewrite.knowledge import Knowledge
from onnxcc.symbolic import Dim

_LONGEST_NAME = 48


def write_shapes(model: ir.Model, known: Knowledge) -> None:
    """Replace what the file stored. Two sizes get one name only if they are always equal."""
    names, taken = _declared_names(model.graph, known)

    def written(size: Dim) -> int | str:
        if isinstance(size, int):
            return size
        if size not in names:
            text = symbolic.show(size) if symbolic.weight(size) < _LONGEST_NAME else "size"
            names[size] = taken.fresh(text if len(text) <= _LONGEST_NAME else "size")
        return names[size]

    for node in model.graph.all_nodes():
        for value in node.outputs:
            if (tensor := known.tensor(value)) is not None:
                value.type = ir.TensorType(ir.DataType.from_numpy(tensor.dtype))
                value.shape = ir.Shape(map(written, tensor.shape))


def _declared_names(graph: ir.Graph, known: Knowledge) -> tuple[dict[Dim, str], Names]:
    """The names that the inputs and outputs give to sizes, where a name has one meaning."""
    pairs = {
        (size, dim.value): None
        for value in (*graph.inputs, *graph.outputs)
        for size, dim in zip(known.shape(value) or (), value.shape or ())
        if isinstance(dim, ir.SymbolicDim) and dim.value and not isinstance(size, int)
    }
    seen: Counter[str] = Counter()
    names: dict[Dim, str] = {}
    for size, name in pairs:
        seen[name] += 1
        if seen[name] == 1:
            names.setdefault(size, name)
    values = (*graph.inputs, *graph.outputs)
    dims = (dim for value in values for dim in value.shape or () if isinstance(dim, ir.SymbolicDim))
    return names, Names(dim.value for dim in dims if dim.value)
