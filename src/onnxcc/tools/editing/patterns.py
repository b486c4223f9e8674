"""Pattern matching with onnxscript's matcher, and replacement of the matches.

onnxscript's own rules rename a value that a replacement passes through, let initializers of one
name overwrite each other, and match their own results, so the replacing is done here.
"""

import inspect
import itertools
from annotationlib import Format
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxcc.base.errors import Error, UsageError, quote
from onnxcc.custom.validation import exception_text
from onnxcc.frontend.graph.editor import Editor
from onnxcc.frontend.simplify.builder import redirect, remove_if_dead

type Pattern = str | Callable[..., Any]
type Condition = Callable[..., object] | None

_EITHER_SIDE = ("Add", "Mul", "Min", "Max", "And", "Or")


@dataclass(frozen=True)
class Match:
    """The nodes in order, their results, and what each of the pattern's parameters stands for."""

    nodes: tuple[ir.Node, ...]
    outputs: tuple[ir.Value, ...]
    bindings: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.bindings[name]


def _chains(text: str) -> list[Callable[..., Any]]:
    """A pattern for each expansion of `Conv -> BatchNormalization? -> Relu|Clip`, longest first."""
    from onnxscript.rewriter.pattern import ANY_VALUE

    steps = []
    for step in map(str.strip, text.split("->")):
        names = [name.strip().rpartition(".") for name in step.removesuffix("?").split("|")]
        if not all(op_type.isidentifier() for _, _, op_type in names):
            raise UsageError(
                f"the pattern {quote(text)} has the step {quote(step)}. "
                'Write operators in a chain, as in "Conv -> BatchNormalization? -> Relu|Clip".'
            )
        forms = [(d, op, side) for d, _, op in names for side in range(1 + (op in _EITHER_SIDE))]
        steps.append([*forms, *[None] * step.endswith("?")])

    def function(chain: Sequence[tuple[str, str, int]]) -> Callable[..., Any]:
        def pattern(op: Any, x: Any) -> Any:
            for domain, op_type, side in chain:
                inputs = [*[ANY_VALUE] * side, x]
                x = getattr(op, op_type)(*inputs, _domain=domain, _allow_other_inputs=True)
            return x

        return pattern

    chains = (list(filter(None, chain)) for chain in itertools.product(*steps))
    return [function(chain) for chain in sorted(filter(None, chains), key=len, reverse=True)]


def _matchers(pattern: Pattern) -> Sequence[Any]:
    from onnxscript.rewriter.pattern import Pattern, RewriteRule

    if isinstance(pattern, str):
        return [Pattern(chain) for chain in _chains(pattern)]
    try:
        rule = RewriteRule(pattern, pattern)
    except Exception as error:
        raise UsageError(f"the pattern raised {exception_text(error)}") from error
    try:
        return rule.commute()
    except AssertionError:  # it has a Sum or the like of more than two inputs
        return [rule]


def _call(role: str, function: Callable[..., Any], match: Match, *first: object) -> Any:
    """Call a user's function with the bindings that it has parameters for, `match` included."""
    offered = {"match": match, **match.bindings}
    try:
        wanted = inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in wanted.values()):
            offered = {name: value for name, value in offered.items() if name in wanted}
        return function(*first, **offered)
    except Error:
        raise
    except Exception as error:
        place = quote(match.outputs[0].name)
        raise UsageError(f"at {place}, the {role} raised {exception_text(error)}") from error


def matches(model: ir.Model, pattern: Pattern, where: Condition) -> Iterator[Match]:
    """Each match in the order of its last node. The graph may be edited between two."""
    matchers = _matchers(pattern)
    order = {node: position for position, node in enumerate(model.graph.all_nodes())}
    for node in order:
        for matcher in matchers if node.graph else ():
            found = matcher.match(model, node.graph, node, check_nodes_are_removable=False)
            if not found or not all(n in order and n.graph is node.graph for n in found.nodes):
                continue
            nodes = tuple(sorted(set(found.nodes), key=order.__getitem__))
            match = Match(nodes, tuple(found.outputs), dict(found.bindings))
            if where is None or _call("condition", where, match):
                yield match
                break


def replace(editor: Editor, match: Match, replacement: Callable[..., Any]) -> bool:
    """Replace a match by the nodes that a function builds. False if that returns None."""
    from onnxscript import TapeBuilder

    builder, root = TapeBuilder(), match.nodes[-1]
    if (given := _call("replacement", replacement, match, builder)) is None:
        return False
    results = list(given) if isinstance(given, list | tuple) else [given]
    if len(results) != len(match.outputs) or not all(isinstance(v, ir.Value) for v in results):
        raise UsageError(
            f"at {quote(match.outputs[0].name)}, the replacement does not give the "
            f"{len(match.outputs)} values that the pattern does. Return what op's calls return."
        )
    graph, stem = root.graph, root.name or match.outputs[0].name
    assert isinstance(graph, ir.Graph)
    for value in builder.initializers:
        value.name = editor.names.fresh(f"{stem}/{value.name}")
        graph.register_initializer(value)
    for node in builder.nodes:
        node.name = editor.names.fresh(f"{stem}/{node.op_type}")
        editor.model.opset_imports.setdefault(node.domain, node.version or 1)
        for value in node.outputs:
            value.name = editor.names.fresh(f"{node.name}_output")
    graph.insert_after(root, builder.nodes)
    # A replacement may read the values that it replaces, as when it appends a node to a match.
    kept = [(u, old) for old in match.outputs for u in old.uses() if u.node in builder.nodes]
    for old, new in zip(match.outputs, results):
        if new is not old:
            redirect(editor, old, new, fresh=new.producer() in builder.nodes)
    for (reader, position), old in kept:
        reader.replace_input_with(position, old)
    for node in match.nodes:
        remove_if_dead(node)
    return True
