"""Traces a whole model, and explains why it does not compile if it does not."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from onnxcc import symbolic
from onnxcc.base.errors import Error, ModelError, UnsupportedError, quote
from onnxcc.base.variant import Aspect, Variant
from onnxcc.frontend.graph import Prepared
from onnxcc.frontend.graph.port_scales import port_scales
from onnxcc.frontend.infer.facts import Facts, Specialize
from onnxcc.frontend.infer.ports import Inputs, collect_outputs
from onnxcc.frontend.infer.tracer import Tracer, UnknownOperator, live_nodes, origin_of, subgraphs
from onnxcc.frontend.ops import BUILT_IN, Registry
from onnxcc.loops import NeedsValue, Tensor
from onnxcc.loops.rewrite import loads
from onnxcc.loops.scope import FEW_TRIPS, Define, Scope, Size
from onnxcc.symbolic import Atom

_SMALL_INPUT = 1024  # the most elements of an input on whose value code is specialised
_RETRIES = 3  # how many of the last assumptions to try reversing when tracing fails


def infer(
    prepared: Prepared,
    variant: Variant | None = None,
    registry: Registry = BUILT_IN,
    dead_too: bool = False,
    most_unrolled: int = FEW_TRIPS,
) -> Facts:
    """Trace the model. `dead_too` also traces the nodes that no output needs, for reports."""
    variant = variant or Variant()
    attempt = partial(_attempt, prepared, registry, dead_too, most_unrolled)
    facts = attempt(variant)
    if isinstance(facts.error, ModelError) and not variant.flipped:
        for choice in facts.scope.choices[: -_RETRIES - 1 : -1]:
            if not (other := attempt(variant.flip(choice))).error:
                return other
    return facts


def _attempt(
    prepared: Prepared, registry: Registry, dead_too: bool, most_unrolled: int, variant: Variant
) -> Facts:
    graph = prepared.model.graph
    facts = Facts(Scope(variant.flipped, most_unrolled))
    tracer, live = Tracer(registry, prepared.model.opset_imports), live_nodes(graph)
    with facts.scope.active():
        try:
            Inputs(facts, prepared, variant).declare(tracer)
        except Error as error:
            facts.error = error
            return facts
        errors = list(_trace_all(tracer, live))
        if any(isinstance(error, UnknownOperator) for error in errors):
            facts.unknown = list(_unknown_nodes(tracer, live))
        if errors:
            facts.error = _explain(errors[0], facts)
        else:
            collect_outputs(facts, tracer, graph)
            facts.scales = port_scales(graph)
        if dead_too:
            with facts.scope.nested():
                reached = set(live)
                list(_trace_all(tracer, [node for node in graph if node not in reached]))
        for value in (value for node in graph for value in node.outputs if value in tracer.values):
            if value.name and isinstance(tensor := tracer.value(value), Tensor):
                facts.tensors[value.name] = tensor
        for tensor in facts.inputs.values():
            tensor.refresh(facts.scope)
    return facts


def _trace_all(tracer: Tracer, nodes: list[ir.Node]) -> Iterator[Error]:
    failed = False
    for node in nodes:
        try:
            if not failed or tracer.ready(node):
                tracer.trace(node)
        except Error as error:
            failed = True
            yield error


def _unknown_nodes(tracer: Tracer, nodes: list[ir.Node]) -> Iterator[ir.Node]:
    for node in nodes:
        if not tracer.knows(node):
            yield node
        for graph in subgraphs(node):
            yield from _unknown_nodes(tracer, live_nodes(graph))


def _explain(error: Error, facts: Facts) -> Error:
    if facts.unknown:
        return _unsupported(facts.unknown)
    if isinstance(error, NeedsValue) and (needs := _inputs_behind(error.tensor, facts)):
        return Specialize(str(error), needs)
    return error


def _unsupported(nodes: list[ir.Node]) -> UnsupportedError:
    kinds: dict[str, list[ir.Node]] = {}
    for node in nodes:
        kinds.setdefault(f"{node.domain}.{node.op_type}".lstrip("."), []).append(node)
    noun = "operator" if len(kinds) == 1 else "operators"
    lines = [f"the model uses {len(kinds)} unsupported {noun}"]
    for kind, (first, *others) in kinds.items():
        more = f" and {len(others)} more" if others else ""
        lines.append(f"  {quote(kind)[1:-1]}, in node {quote(origin_of(first).name)}{more}")
    lines.append("  Cut the graph short of them with --input and --output, or export without them.")
    return UnsupportedError("\n".join(lines))


def _inputs_behind(tensor: Tensor, facts: Facts) -> dict[str, Aspect]:
    """The inputs whose shapes or values would make a tensor constant, if there are such inputs."""
    definitions = {d.size: d.value for d in facts.scope.plan if isinstance(d, Define)}
    needs: dict[str, Aspect] = {}
    seen: set[Tensor | Atom] = set()
    pending: list[Tensor | Atom] = [tensor]
    while pending:
        if (item := pending.pop()) in seen:
            continue
        seen.add(item)
        if isinstance(item, Size):
            if item in facts.sizes and facts.inputs[facts.sizes[item][0]].is_input:
                needs.setdefault(facts.sizes[item][0], "shape")
            elif item in definitions:
                pending += [
                    *definitions[item].leaves,
                    *(x.detail for x in loads(definitions[item])),
                ]
            else:
                return {}
        elif isinstance(item, Tensor) and not item.foldable:
            if item.is_input and item.nominal_size <= _SMALL_INPUT:
                needs[item.name] = "value"
            elif item.body is None:
                return {}
            else:
                pending += [*item.sources, *item.body.leaves]
                pending += [leaf for size in item.shape for leaf in symbolic.leaves(size)]
    return needs
