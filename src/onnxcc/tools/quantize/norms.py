"""Finds the roots of sums of squares, as in a spectrum's magnitude or a hand-written LayerNorm.

Squaring doubles the bits that a range needs, so in 8 bits all but the largest values would be 0.
Such a chain counts as one operator, with no rounding inside.
"""

from collections.abc import Iterator

import onnx_ir as ir

from onnxcc.tools.quantize.dataflow import data_inputs
from onnxcc.tools.quantize.layers import kind, only_reader

_SUMS = {"Add", "Sum", "ReduceSum", "ReduceMean", "Max", "Clip", "Mul", "Div"}


def inside_norms(graph: ir.Graph) -> Iterator[str]:
    """The squares and their sums, and each root that only divides."""
    for node in graph.all_nodes():
        if kind(node) == "Sqrt" and node.inputs[0] and (chain := _squares(node.inputs[0])):
            root = node.outputs[0]
            reader = only_reader(root, "Div", "Reciprocal")
            if reader and reader.inputs[-1] is root:
                chain.append(root)
            yield from (str(value.name) for value in chain)


def _squares(value: ir.Value) -> list[ir.Value]:
    """A value and those before it back to the squares, if it is made of squares and constants."""
    if (node := value.producer()) is None or len(value.consumers()) > 1:
        return []
    if kind(node) == "Pow":
        exponent = node.inputs[1].const_value if node.inputs[1] else None
        return [value] if exponent is not None and (exponent.numpy() == 2).all() else []
    if kind(node) == "ReduceSumSquare" or (kind(node) == "Mul" and len(set(node.inputs)) == 1):
        return [value]
    if kind(node) not in _SUMS:
        return []
    terms = [_squares(x) for _, x in data_inputs(node) if not x.is_initializer()]
    return [value, *(x for term in terms for x in term)] if terms and all(terms) else []
