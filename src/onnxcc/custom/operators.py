"""A user's set of operators, and the registry that overlays such sets on the built-in one."""

import inspect
import textwrap
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import onnx_ir as ir

from onnxcc.base.errors import ModelError, UnsupportedError, UsageError, nearest, quote
from onnxcc.base.variant import Kinds
from onnxcc.custom import functions, numpy_ops, validation
from onnxcc.custom.skeleton import skeleton
from onnxcc.frontend.infer import Facts
from onnxcc.frontend.infer.tracer import origin_of
from onnxcc.frontend.ops import BUILT_IN, Definition, Registry
from onnxcc.frontend.ops.registry import Decorator
from onnxcc.loops.scope import Origin


class Rule(NamedTuple):
    """How to compile an operator: for every node, or for those with one of the `nodes` names."""

    domain: str
    name: str
    since: int
    nodes: tuple[str, ...] | None
    form: Literal["tensors", "function", "numpy"]
    body: Any
    shape: Callable[..., Any] | None = None


class Operators:
    """Custom operators, for `compile(model, plugin=operators)`. No other model is affected.

    Each method takes the operator's `domain`, the opset `since` which it applies, and a `node`'s
    name, or several, to which alone it applies. A built-in operator's name replaces that operator.
    """

    def __init__(self) -> None:
        self.rules: list[Rule] = []

    def op(
        self, *names: str, since: int = 1, domain: str = "", node: str | Iterable[str] | None = None
    ) -> Decorator:
        """Register a definition over lazy tensors, as `Registry.op` does for the built-in ones."""
        return self._decorator(names, Rule(domain, "", since, _listed(node), "tensors", None))

    def numpy(
        self,
        *names: str,
        shape: Callable[..., Any] | None = None,
        since: int = 1,
        domain: str = "",
        node: str | Iterable[str] | None = None,
    ) -> Decorator:
        """Register a function of arrays. `shape` takes the same as tensors, and gives Results."""
        if shape is not None:
            _check_signature(shape)
        return self._decorator(names, Rule(domain, "", since, _listed(node), "numpy", None, shape))

    def function(
        self,
        source: object,
        *,
        name: str | None = None,
        since: int = 1,
        domain: str | None = None,
        node: str | Iterable[str] | None = None,
    ) -> None:
        """Register an ONNX function, by default under its own name and domain."""
        body = functions.read_function(source)
        domain = body.domain if domain is None else domain
        self._add(Rule(domain, name or body.name, since, _listed(node), "function", body))

    def _decorator(self, names: Sequence[str], rule: Rule) -> Decorator:
        if not names or not all(isinstance(name, str) for name in names):
            raise UsageError('a custom operator needs its name, as in @operators.op("Reorg").')

        def register[F: Callable[..., Any]](function: F) -> F:
            _check_signature(function)
            for name in names:
                self._add(rule._replace(name=name, body=function))
            return function

        return register

    def _add(self, rule: Rule) -> None:
        self.rules.append(rule._replace(domain="" if rule.domain == "ai.onnx" else rule.domain))


def _listed(node: str | Iterable[str] | None) -> tuple[str, ...] | None:
    return None if node is None else (node,) if isinstance(node, str) else tuple(node)


def _check_signature(function: Callable[..., Any]) -> None:
    try:
        inspect.signature(function, annotation_format=Format.FORWARDREF)
    except TypeError, ValueError:
        raise UsageError(
            f"{quote(function)} has no parameters that can be read. Wrap it in a def or a lambda."
        ) from None


def _check_nodes(rule: Rule, model: ir.Model) -> None:
    names = [
        origin_of(node).name
        for node in model.graph.all_nodes()
        if (node.domain, node.op_type) == (rule.domain, rule.name)
    ]
    for name in rule.nodes or ():
        if name not in names:
            remedy = nearest(name, names) or " A node without a name goes by its first output's."
            raise UsageError(
                f"a plug-in replaces {Origin(rule.name, name)}, which the model lacks.{remedy}"
            )


@dataclass(frozen=True)
class _Custom(Definition):
    """A definition whose function takes the raw inputs, attributes and number of outputs."""

    def call(self, inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int) -> list[Any]:
        return list(self.function(inputs, attributes, outputs))


class Extended(Registry):
    """The built-in operators overlaid with users' rules, for one trace of one model.

    A rule for a named node has priority, then the newest opset, then the last one registered.
    """

    def __init__(self, rules: Sequence[Rule], seen: Mapping[str, Kinds]) -> None:
        super().__init__()
        self.rules, self._seen = rules, seen
        self.guessed: list[Origin] = []  # NumPy operators whose results' ranks are a guess

    def find(self, domain: str, name: str, opset: int, node: str = "") -> Definition | None:
        matches = [
            (rule.nodes is not None, rule.since, position)
            for position, rule in enumerate(self.rules)
            if (rule.domain, rule.name) == (domain, name)
            and rule.since <= opset
            and (rule.nodes is None or node in rule.nodes)
        ]
        return self._definition(max(matches)[2]) if matches else BUILT_IN.find(domain, name, opset)

    def __iter__(self) -> Iterator[Definition]:
        yield from BUILT_IN
        yield from map(self._definition, range(len(self.rules)))

    def review(self, model: ir.Model, facts: Facts) -> None:
        """Refuse rules for missing nodes, and add advice on plug-ins to any error of the trace."""
        for rule in self.rules:
            if rule.nodes is not None:
                _check_nodes(rule, model)
        if not facts.error:
            return
        note = ""
        if facts.unknown and isinstance(facts.error, UnsupportedError):
            file = textwrap.indent(skeleton(facts.unknown).rstrip(), "    ")
            note = f"\n  Or fill in this file, and pass it with --plugin:\n\n{file}"
            facts.error.skeleton = note
        elif self.guessed and isinstance(facts.error, ModelError):
            note = (
                f"\n  {self.guessed[0]} could not be tried on sample inputs, so its results were "
                "taken to have the type and rank of its first input. Give it a shape function."
            )
        facts.error.args = (f"{facts.error}{note}",)

    def _definition(self, position: int) -> Definition:
        rule = self.rules[position]

        def call(inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int) -> list[Any]:
            if rule.form == "tensors":
                return validation.define(rule.body, inputs, attributes, outputs)
            if rule.form == "numpy":
                return numpy_ops.define(
                    rule.body, rule.shape, self._seen, self.guessed, inputs, attributes, outputs
                )
            # A function sees only the rules before it, so it may use the operator it replaces.
            earlier = Extended(self.rules[:position], self._seen)
            earlier.guessed = self.guessed
            return functions.expand(rule.body, earlier, inputs, attributes)

        return _Custom(rule.domain, rule.name, rule.since, call)
