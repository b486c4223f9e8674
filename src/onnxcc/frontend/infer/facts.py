"""Traces a whole model, and explains why it does not compile if it does not."""

import keyword
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import onnx_ir as ir

from onnxcc import symbolic
from onnxcc.base import limits
from onnxcc.base.dtypes import INT64
from onnxcc.base.errors import Error, ModelError, UnsupportedError, quote
from onnxcc.base.labels import Labels
from onnxcc.base.variant import Aspect, Variant
from onnxcc.frontend.graph import Prepared
from onnxcc.frontend.graph.port_scales import PortScale, port_scales
from onnxcc.frontend.infer.tracer import Tracer, UnknownOperator, live_nodes, origin_of, subgraphs
from onnxcc.frontend.ops import BUILT_IN, Registry
from onnxcc.frontend.ops.arguments import dtype_of
from onnxcc.frontend.ops.strings import Maps, Strings
from onnxcc.loops import NeedsValue, Tensor, require
from onnxcc.loops.rewrite import loads
from onnxcc.loops.scope import FEW_TRIPS, Define, Origin, Scope, Size
from onnxcc.symbolic import Atom, Dim

_SMALL_INPUT = 1024  # the most elements of an input on whose value code is specialised
_RETRIES = 3  # how many of the last assumptions to try reversing when tracing fails


class Specialize(UnsupportedError):
    """The model compiles only once more is known of some inputs: their rank, shape or value."""

    def __init__(self, reason: str, needs: dict[str, Aspect]) -> None:
        remedies = {"value": "{}->VALUE", "shape": "{}[SIZES]", "rank": "{}[?,?,...]"}
        flag = ",".join(remedies[aspect].format(name) for name, aspect in needs.items())
        super().__init__(f"{reason}.\n  Fix it with --input {quote(flag)}.")
        self.needs = needs


@dataclass
class Facts:
    """The result of tracing a model. If `error` is set, it does not compile and lacks tensors."""

    scope: Scope
    inputs: dict[str, Tensor] = field(default_factory=dict)
    sizes: dict[Size, tuple[str, int]] = field(default_factory=dict)  # the input and axis of each
    declared: dict[str, tuple[Dim, ...]] = field(default_factory=dict)  # input shapes in `sizes`
    outputs: list[tuple[str, Tensor]] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    scales: dict[str, PortScale] = field(default_factory=dict)  # of quantized inputs and outputs
    labels: Labels = field(default_factory=Labels)
    unknown: list[ir.Node] = field(default_factory=list)
    error: Error | None = None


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
            _declare_inputs(facts, tracer, prepared, variant)
        except Error as error:
            facts.error = error
            return facts
        errors = list(_trace_all(tracer, live))
        if any(isinstance(error, UnknownOperator) for error in errors):
            facts.unknown = list(_unknown_nodes(tracer, live))
        if errors:
            facts.error = _explain(errors[0], facts)
        else:
            _collect_outputs(facts, tracer, graph)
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


def _identifier(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:40]
    plain = name[:1].isalpha() and not keyword.iskeyword(name) and name not in ("min", "max")
    return name if plain else f"size_{name}"


def _declare_inputs(facts: Facts, tracer: Tracer, prepared: Prepared, variant: Variant) -> None:
    inputs, scope = prepared.model.graph.inputs, facts.scope
    shapes = {name: ir.Shape(shape) for name, shape in variant.shapes}
    if vague := [v.name or "" for v in inputs if v.shape is None and v.name not in shapes]:
        raise Specialize(f"input {quote(vague[0])} has no rank", dict.fromkeys(vague, "rank"))
    hints: Counter[str] = Counter()
    for value in inputs:
        name, shape = value.name or "", list[Dim]()
        scope.origin = Origin("input", name)
        declared = shapes.get(name, value.shape or ())
        for axis, dim in enumerate(declared):
            if isinstance(dim, int):
                shape.append(dim)
                continue
            hint = _identifier(dim.value or f"{name}_{axis}")
            hints[hint] += 1
            # Cost models take a first axis for a batch, and the last axes of four for an image's.
            typical = 1 if axis == 0 else 640 if len(declared) == 4 and axis > 1 else 128
            low, high = prepared.bounds.get((name, axis), (0, None))
            size = scope.size(
                hint if hints[hint] == 1 else _identifier(f"{name}_{hint}"),
                f"axis {axis} of input {quote(name)}",
                plan_time=True,
                low=0,
                limit=limits.MAX_SIZE,
                nominal=min(max(typical, low), high or limits.MAX_SIZE),
            )
            facts.sizes[size] = (name, axis)
            shape.append(size.expr)
            bound = f"was compiled for sizes from {low} to {high or 'any'} on axis {axis}"
            require(size.expr >= low, bound)
            require(size.expr <= (high or limits.MAX_SIZE), bound)
        try:
            if not isinstance(value.type, ir.TensorType):
                raise UnsupportedError("is not a tensor; onnxcc takes and gives tensors only")
            is_text = value.type.dtype == ir.DataType.STRING
            tensor = Tensor(shape, INT64 if is_text else dtype_of(value.type.dtype))
        except Error as error:
            raise type(error)(f"input {quote(name)} {error}") from None
        tensor.name, tensor.is_input = name, True
        facts.inputs[name], facts.declared[name] = tensor, tuple(shape)
        frozen = variant.value_of(name, tensor.dtype)
        tracer.values[value] = tensor if frozen is None else Tensor.constant(frozen)
        if is_text:
            tracer.values[value] = Strings(tensor)
            facts.labels.strings.append(name)


def _collect_outputs(facts: Facts, tracer: Tracer, graph: ir.Graph) -> None:
    for value in graph.outputs:
        try:
            if not isinstance(tensor := _as_numbers(facts, tracer, value), Tensor):
                raise UnsupportedError("is not a tensor; onnxcc takes and gives tensors only")
        except Error as error:
            facts.error = type(error)(f"output {quote(value.name)} {error}")
            return
        facts.outputs.append((value.name or "", tensor))


def _as_numbers(facts: Facts, tracer: Tracer, output: ir.Value) -> object:
    """An output's value. Strings and maps become tensors, and `facts.labels` tells how."""
    value = tracer.value(output)
    facts.labels.vocabulary = list(facts.scope.vocabulary)
    if isinstance(value, Strings):
        facts.labels.strings.append(output.name or "")
        value = value.codes
    elif isinstance(value, Maps):
        facts.labels.maps[output.name or ""] = value.keys
        value = value.values
    if isinstance(value, Tensor):
        value.refresh(facts.scope)
    return value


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
            if item in facts.sizes:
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
