"""Adds the graph partitions of `--backends` to a report: which nodes go where, and why."""

import dataclasses

import onnx_ir as ir

from onnxcc import backends
from onnxcc.base.errors import UnsupportedError
from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.base.variant import Variant
from onnxcc.compiler import pipeline
from onnxcc.frontend.infer.tracer import origin_of
from onnxcc.runtime.builder import draft
from onnxcc.runtime.manifest_builder import stated
from onnxcc.runtime.model import Model
from onnxcc.runtime.partitioned import PartitionedModel
from onnxcc.tools.inspect.report import NodeFact, PartitionFact, Report, TensorFact


def add_partitions(report: Report, source: Source, options: Options, shapes_only: bool) -> None:
    """Update a report that was made as if for the native backend alone."""
    choices = backends.choose(options.backends)
    if choices[0] == backends.NATIVE and not report.problem:
        names = [node.name for node in report.nodes if node.status != "dead"]
        report.pieces = [
            PartitionFact(backends.NATIVE, names, [x.name for x in report.outputs], {})
        ]
        return
    report.problem = report.memory = report.measure_code = report.measured_code_bytes = None
    report.schedule = []
    try:
        with pipeline.compiling():
            prepared = pipeline.prepare(source, options)
            pieces = backends.partition(prepared, pipeline.registry(options), choices)
        _record(report, prepared.model.graph, pieces)
        if not shapes_only:
            PartitionedModel(source, options, choices, 1, _translate_only)
    except UnsupportedError as error:
        report.problem = str(error)


def _translate_only(source: Source, options: Options) -> backends.Run:
    """Check that a native partition compiles. Only a user's C needs the C compiler for that."""
    if draft(source, options, Variant()).c_calls:
        Model(source, options)
    return dict  # never run


def _record(report: Report, graph: ir.Graph, pieces: list[backends.Partition]) -> None:
    report.pieces = [
        PartitionFact(
            piece.name,
            [origin_of(node).name for node in piece.nodes],
            [str(value.name) for value in piece.outputs],
            {str(origin_of(node)): why for node, why in piece.refusals.items()},
        )
        for piece in pieces
    ]
    elsewhere = {
        value.name
        for piece in pieces
        for node in piece.nodes
        for value in node.outputs
        if piece.backend != backends.NATIVE
    }

    def placed(node: NodeFact) -> NodeFact:
        if node.status == "dead":
            return node
        native = elsewhere.isdisjoint(node.outputs)
        return dataclasses.replace(node, status="compiles" if native else "delegated")

    report.nodes = list(map(placed, report.nodes))
    for value in (value for node in graph for value in node.outputs if value.shape is not None):
        report.tensors.setdefault(str(value.name), TensorFact.of(stated(value)))
    known = {each.name: each for each in report.inputs} | report.tensors
    report.inputs = [
        known.get(str(value.name)) or TensorFact.of(stated(value)) for value in graph.inputs
    ]
    report.outputs = [
        known.get(str(value.name)) or TensorFact.of(stated(value)) for value in graph.outputs
    ]
