"""Writes the inferred types and shapes into a model."""

from collections import Counter

import onnx_ir as ir

from onnxcc import symbolic
from onnxcc.frontend.graph.protos import Names
from onnxcc.frontend.simplify.analysis import Analysis
from onnxcc.symbolic import Dim

_LONGEST_NAME = 48


class ShapeWriter:
    """Overwrites the file's types and shapes. Sizes share a name only if proved equal."""

    def __init__(self, graph: ir.Graph, known: Analysis) -> None:
        self._known = known
        self._names, self._taken = _declared_names(graph, known)
        dims = (dim for value in graph.inputs for dim in value.shape or ())
        uses = Counter(dim.value for dim in dims if isinstance(dim, ir.SymbolicDim))
        self._shared = {name for name, count in uses.items() if count > 1}

    def meanings(self) -> dict[str, Dim]:
        """The symbolic size of each name, except names that several input axes share."""
        return {name: size for size, name in self._names.items() if name not in self._shared}

    def write(self, node: ir.Node) -> None:
        for value in node.outputs:
            if (tensor := self._known.tensor(value)) is not None:
                value.type = ir.TensorType(ir.DataType.from_numpy(tensor.dtype))
                value.shape = ir.Shape(map(self._written, tensor.shape))

    def _written(self, size: Dim) -> int | str:
        if isinstance(size, int):
            return size
        if size not in self._names:
            text = symbolic.show(size) if symbolic.weight(size) < _LONGEST_NAME else "size"
            self._names[size] = self._taken.fresh(text if len(text) <= _LONGEST_NAME else "size")
        return self._names[size]


def write_shapes(model: ir.Model, known: Analysis) -> None:
    writer = ShapeWriter(model.graph, known)
    for node in model.graph.all_nodes():
        writer.write(node)


def _declared_names(graph: ir.Graph, known: Analysis) -> tuple[dict[Dim, str], Names]:
    """The names that inputs and outputs give to sizes, and all names that are in use."""
    values = (*graph.inputs, *graph.outputs)
    meanings: dict[str, Dim] = {}  # A name that is given to different sizes stays with the first.
    for value in values:
        for size, dim in zip(known.shape(value) or (), value.shape or ()):
            if isinstance(dim, ir.SymbolicDim) and dim.value and not isinstance(size, int):
                meanings.setdefault(dim.value, size)
    names = {size: name for name, size in reversed(meanings.items())}
    dims = (dim for value in values for dim in value.shape or () if isinstance(dim, ir.SymbolicDim))
    return names, Names(dim.value for dim in dims if dim.value)
