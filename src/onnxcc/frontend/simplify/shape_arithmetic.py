"""Rewrite rules that shorten the shape computations which cannot be folded to constants."""

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import INT64
from onnxcc.frontend.simplify.analysis import Analysis
from onnxcc.frontend.simplify.builder import GraphBuilder
from onnxcc.frontend.simplify.matching import (
    Declined,
    has_one_use,
    need,
    only_if,
)
from onnxcc.symbolic import Dim

ARITHMETIC = ("Unsqueeze", "Squeeze", "Reshape", "Gather", "Slice", "Concat", "Cast", "Mul", "Div")


def _source_shapes(values: Sequence[ir.Value | None], known: Analysis) -> dict[ir.Value, list[Dim]]:
    """The outputs of Shape nodes that these values depend on, with their elements."""
    found, seen, pending = {}, set(), list(values)
    while pending:
        value = pending.pop()
        if value is None or value in seen or known.elements(value) is None:
            continue
        seen.add(value)
        if (node := value.producer()) and node.op_type == "Shape":
            found[value] = known.sizes(value) or []
        elif node:
            pending += node.inputs
    return found


def _gather_sizes(
    values: Sequence[ir.Value], shape: Sequence[int], build: GraphBuilder
) -> ir.Value:
    """Compute these values with one Gather from a shape that holds all their elements."""
    wanted = [size for value in values for size in need(build.known.sizes(value))]
    for vector, sizes in _source_shapes(values, build.known).items():
        if all(size in sizes for size in wanted):
            places = np.reshape([sizes.index(size) for size in wanted], shape)
            return build("Gather", vector, build.constant(places, INT64))
    raise Declined


def gather_from_shape(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Replace a chain of nodes that only picks sizes of one tensor by a Gather."""
    result = need(build.known.tensor(node.outputs[0]))
    producers = [value.producer() for value in node.inputs if value]
    direct = all(each is None or each.op_type == "Shape" for each in producers)
    only_if(result.dtype == INT64 and result.size != 0 and not direct)
    return _gather_sizes(node.outputs, need(result.static_shape), build)


def merge_concat_inputs(node: ir.Node, build: GraphBuilder) -> ir.Value:
    """Merge adjacent Concat inputs that are all constants, or all sizes of one tensor."""
    known, parts = build.known, list[ir.Value]()
    only_if(known.dtype(node.outputs[0]) == INT64 and len(need(known.shape(node.outputs[0]))) == 1)
    for stored, group in itertools.groupby(filter(None, node.inputs), ir.Value.is_initializer):
        run = list(group)
        try:
            only_if(len(run) > 1 and (stored or any(map(has_one_use, run))))
            sizes = [size for value in run for size in need(known.sizes(value))]
            parts += [build.constant(sizes, INT64) if stored else _gather_sizes(run, [-1], build)]
        except Declined:
            parts += run
    only_if(len(parts) < len(node.inputs))
    return build.clone(node, *parts)
