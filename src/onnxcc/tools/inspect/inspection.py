"""Runs the compiler's stages on a model, as far as they succeed, and builds the report."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnxcc import custom, symbolic
from onnxcc.base import limits
from onnxcc.base.errors import Error, InputError, UnsupportedError
from onnxcc.base.options import NATIVE, Options
from onnxcc.base.sources import Source
from onnxcc.compiler import pipeline
from onnxcc.compiler.codegen import Generated
from onnxcc.frontend.infer import Facts, Specialize
from onnxcc.frontend.infer.solving import Sizes
from onnxcc.frontend.infer.tracer import live_nodes, origin_of, subgraphs
from onnxcc.loops.scope import Size
from onnxcc.runtime.manifest import Layer
from onnxcc.runtime.manifest_builder import port
from onnxcc.runtime.model import Model, suggesting_backends
from onnxcc.symbolic import Atom
from onnxcc.targets import find_target
from onnxcc.tools.data.files import Feed
from onnxcc.tools.data.samples import Data, samples
from onnxcc.tools.data.shapes import declared_inputs, trace_at_bounds, trace_for
from onnxcc.tools.export.code_size import code_bytes
from onnxcc.tools.inspect import schedule
from onnxcc.tools.inspect.partitions import add_partitions
from onnxcc.tools.inspect.profiler import timed
from onnxcc.tools.inspect.provenance import reasons
from onnxcc.tools.inspect.report import NodeFact, Report, Status, SymbolFact, TensorFact
from onnxcc.tools.inspect.requirements import in_words, requirements


def inspect(
    source: Source, options: Options, data: Sequence[Data], shapes_only: bool, code_size: bool
) -> Report:
    target = find_target(options.target)
    with pipeline.compiling(source):
        prepared = pipeline.prepare(source, options)
        if data:
            feed = next(samples(source, options, data, declared_inputs(prepared)))
            facts, sizes = trace_for(prepared, options, feed)
            if (failed := sizes.failed) is not None:
                wanted = in_words(failed.condition)
                raise InputError(f"the data does not suit {failed.origin}: it needs that {wanted}.")
        else:
            facts, sizes = trace_at_bounds(prepared, options)
        graph, tensors = prepared.model.graph, facts.inputs | facts.tensors
        with facts.scope.active(), facts.scope.nested():
            explained = reasons(graph, tensors)
        outputs = facts.outputs or [
            (v.name, tensors[v.name]) for v in graph.outputs if v.name in tensors
        ]
        report = Report(
            model=source.label,
            target=target.name,
            opset=prepared.model.opset_imports.get(""),
            inputs=[TensorFact.of(port(*pair)) for pair in facts.inputs.items()],
            outputs=[TensorFact.of(port(*pair)) for pair in outputs],
            tensors={name: TensorFact.of(port(name, x)) for name, x in facts.tensors.items()},
            symbols=_symbols(facts, sizes),
            requirements=requirements(facts),
            nodes=list(_nodes(graph, facts)),
            parameters=_parameters(prepared.model),
            reasons=explained,
            problem=str(facts.error) if facts.error else None,
        )
        if not (facts.error or shapes_only):
            try:
                _compile(report, facts, sizes, options, code_size or target.isa.bare)
            except Error as error:
                report.problem = str(error)
    blamed = any(node.status in ("unsupported", "fails") for node in report.nodes)
    if not report.memory and (shapes_only or not blamed):
        report.nodes = [
            dataclasses.replace(node, status="unchecked") if node.status == "compiles" else node
            for node in report.nodes
        ]
    if options.backends != NATIVE:
        add_partitions(report, source, options, shapes_only)
    elif isinstance(facts.error, UnsupportedError) and not isinstance(facts.error, Specialize):
        report.problem = suggesting_backends(facts.error)
    return report


def add_times(
    report: Report, source: Source, options: Options, data: Sequence[Data], seconds: float
) -> None:
    """Run the model at the report's sizes, and record each step's time in the schedule."""
    model = Model(source, options)
    values = {name: each.value for name, each in report.symbols.items() if each.value is not None}
    ports = [
        each._replace(shape=tuple(values.get(str(size), size) for size in fact.shape))
        for each, fact in zip(model.inputs, report.inputs)
    ]
    feed = next(samples(source, options, data, model.inputs if data else ports))
    report.schedule = timed(report.schedule, model, feed, seconds)


def planned_layers(source: Source, options: Options, feed: Feed) -> list[Layer]:
    """Only the schedule, with each layer's FLOPs for these inputs."""
    with pipeline.compiling(source):
        facts, sizes = trace_for(pipeline.prepare(source, options), options, feed)
        if facts.error and options.backends != NATIVE:  # it runs as partitions
            return []
        return schedule.layers(_generated(facts, options), sizes)


def _generated(facts: Facts, options: Options) -> Generated:
    custom.connect(facts)
    return pipeline.translate(facts, options, serial=pipeline.exported_threads(options) == 1)


def _compile(report: Report, facts: Facts, sizes: Sizes, options: Options, measure: bool) -> None:
    """Add the schedule and memory. The C compiler runs only to `measure`, or to check users' C."""
    measure = measure or bool(custom.c_calls(facts))
    generated = _generated(facts, options)
    sizes.values[generated.tables.schedule.threads] = options.threads or 1
    report.schedule = schedule.layers(generated, sizes)
    measure_code = functools.partial(code_bytes, generated)
    report.measured_code_bytes = measure_code() if measure else None
    report.measure_code = measure_code
    report.memory = schedule.memory(generated, sizes)


def _symbols(facts: Facts, sizes: Sizes) -> dict[str, SymbolFact]:
    dims = [dim for tensor in facts.tensors.values() for dim in tensor.shape]
    pending: list[Atom] = [*sizes.values, *(leaf for d in dims for leaf in symbolic.leaves(d))]
    found: dict[Size, SymbolFact] = {}
    while pending:
        if isinstance(size := pending.pop(), Size) and size not in found:
            limit = size.limit if size.limit is not None else limits.MAX_SIZE
            bound = int(min(limit, size.high)) if isinstance(limit, int) else symbolic.show(limit)
            found[size] = SymbolFact(size.meaning, int(size.low), bound, sizes.values.get(size))
            pending += symbolic.leaves(limit)
    return {size.name: found[size] for size in sorted(found, key=lambda size: size.serial)}


def _within(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for graph in subgraphs(node):
        yield from graph.all_nodes()


def _nodes(graph: ir.Graph, facts: Facts) -> Iterator[NodeFact]:
    live, unknown = set(live_nodes(graph)), set(facts.unknown)
    statuses: dict[ir.Node | None, Status] = {}
    for node in graph:
        inner = list(_within(node))
        used = [v for each in inner for v in each.inputs if v is not None and v.graph is graph]
        results = [facts.tensors.get(value.name or "") for value in node.outputs]
        status: Status = "compiles"
        if node not in live:
            status = "dead"
        elif not unknown.isdisjoint(inner):
            status = "unsupported"
        elif facts.error and all(tensor is None for tensor in results):
            ready = all(statuses.get(v.producer(), "compiles") == "compiles" for v in used)
            status = "fails" if ready and len(facts.inputs) == len(graph.inputs) else "unchecked"
        statuses[node] = status
        yield NodeFact(
            origin_of(node).name,
            f"{node.domain}.{node.op_type}".lstrip("."),
            list(dict.fromkeys(str(value.name) for value in used)),
            [value.name for value in node.outputs if value.name],
            status,
            any(tensor is not None and tensor.is_constant for tensor in results),
            [str(origin_of(each)) for each in inner[1:] if each.op_type != "Constant"],
        )


def _parameters(model: ir.Model) -> int:
    """The number of elements in stored tensors, except int64 ones, which hold shapes."""
    stored = [v.const_value for graph in model.graphs() for v in graph.initializers.values()]
    stored += [
        attribute.as_tensor()
        for node in model.graph.all_nodes()
        for attribute in node.attributes.values()
        if attribute.type == ir.AttributeType.TENSOR
    ]
    return sum(t.size for t in stored if t is not None and t.dtype != ir.DataType.INT64)
