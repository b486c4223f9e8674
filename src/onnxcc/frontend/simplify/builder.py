"""New nodes that replace an old one, in the model's opset and without the avoided operators."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx
import onnx_ir as ir

from onnxcc.base.dtypes import INT64, DType
from onnxcc.frontend.graph.editor import Editor, store
from onnxcc.frontend.infer.functions import schema_of
from onnxcc.frontend.simplify.analysis import Knowledge

Known = TypeVar("Known")
Operand: TypeAlias = ir.Value | Sequence[int] | None


class Declined(Exception):
    """A rule does not apply. The text, if there is one, says why."""


def need(fact: Known | None, reason: str = "its shape is not known") -> Known:
    """A fact without which a rule does not apply."""
    if fact is None:
        raise Declined(reason)
    return fact


def only_if(condition: object, reason: str = "") -> None:
    if not condition:
        raise Declined(reason)


def operand(node: ir.Node, position: int) -> ir.Value | None:
    """An input that may have been left out."""
    return node.inputs[position] if position < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node:
    """The standard node that makes a value."""
    node = need(need(value).producer())
    only_if(not node.domain and node.op_type in op_types)
    return node


def is_private(value: ir.Value | None) -> bool:
    """Whether one node alone reads a value, so that its producer goes when that node does."""
    return value is not None and len(value.uses()) == 1 and not value.is_graph_output()


@dataclass
class Workspace:
    """A model that is being rewritten."""

    editor: Editor
    known: Knowledge
    avoid: Collection[str]

    @property
    def opset(self) -> int:
        return self.editor.model.opset_imports[""]

    def apply(self, rule: Rule, node: ir.Node) -> bool:
        """Replace a node by what a rule drafts. Raises `Declined` and changes nothing otherwise."""
        draft = Draft(self, node)
        try:
            results = rule(node, draft)
        except (LookupError, ValueError, TypeError, ArithmeticError) as error:
            # Rules take a node to be well formed, which only tracing it shows.
            if self.known.has(node.outputs[0]):
                raise
            raise Declined("its inputs or attributes do not suit it") from error
        return draft.commit([results] if isinstance(results, ir.Value) else results)

    def replace(self, old: ir.Value, new: ir.Value, fresh: bool = False) -> bool:
        self.known.inherit(new, old)
        return redirect(self.editor, old, new, fresh)


def redirect(editor: Editor, old: ir.Value, new: ir.Value, fresh: bool) -> bool:
    """Have all that reads a node's result read another value, and tell whether anything did.

    A `fresh` value takes the old one's name. An output of the graph always keeps its own.
    """
    graph, producer, name = old.graph, old.producer(), old.name
    assert isinstance(graph, ir.Graph) and producer is not None
    changed = bool(old.uses())
    for reader, position in tuple(old.uses()):
        reader.replace_input_with(position, new)
    if old.is_graph_output():
        if new.producer() is None or new.graph is not graph or new.is_graph_output():
            if producer.op_type == "Identity" and producer.inputs[0] is new:
                return changed
            copy = editor.node("Identity", [new], str(name))
            graph.insert_before(producer, copy)
            new = copy.outputs[0]
        new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        changed = fresh = True
    if fresh:
        old.name = editor.names.fresh(f"{name}/replaced")
        new.name = name
    return changed


class Draft:
    """Collects nodes and constants, none of which touches the graph before `commit`."""

    def __init__(self, workspace: Workspace, node: ir.Node) -> None:
        self.workspace, self.known, self.opset = workspace, workspace.known, workspace.opset
        self._node = node
        self._stem = node.name or node.outputs[0].name or node.op_type
        self._nodes: list[tuple[str, list[ir.Value | None], list[ir.Attr], list[ir.Value]]] = []
        self._constants: dict[ir.Value, np.ndarray] = {}
        self._namesakes: dict[ir.Value | None, ir.Node] = {}
        self._others: dict[ir.Node, ir.Value] = {}

    def constant(self, array: Any, dtype: DType | None = None) -> ir.Value:
        value = ir.Value()
        self._constants[value] = np.asarray(array, dtype, order="C")
        return value

    def offers(self, op_type: str) -> bool:
        schema = schema_of("", op_type, self.opset)
        return schema is not None and not schema.deprecated and op_type not in self.workspace.avoid

    def add(
        self, op_type: str, inputs: Sequence[ir.Value | None], attributes: Sequence[ir.Attr], n: int
    ) -> list[ir.Value]:
        """A node with `n` outputs, whether or not its operator is to be avoided."""
        outputs = [ir.Value() for _ in range(n)]
        self._nodes.append((op_type, list(inputs), list(attributes), outputs))
        return outputs

    def many(self, op_type: str, n: int, *inputs: Operand, **arguments: Any) -> list[ir.Value]:
        """A node with `n` outputs. An argument is an input or an attribute, as the opset has it."""
        schema = need(schema_of("", op_type, self.opset), f"opset {self.opset} has no {op_type}")
        only_if(self.offers(op_type), f"that takes {op_type}, which is to be avoided too")
        operands = [self._operand(each) for each in inputs]
        positions = {formal.name: position for position, formal in enumerate(schema.inputs)}
        attributes = {}
        for name, argument in arguments.items():
            if argument is None:
                continue
            if name in schema.attributes:
                only_if(not isinstance(argument, ir.Value), f"{op_type} needs a constant {name}")
                attributes[name] = argument
            else:
                position = need(positions.get(name), f"{op_type} has no {name} in this opset")
                operands += [None] * (position + 1 - len(operands))
                operands[position] = self._operand(argument)
        return self.add(op_type, operands, ir.convenience.convert_attributes(attributes), n)

    def __call__(self, op_type: str, *inputs: Operand, **arguments: Any) -> ir.Value:
        """A node with one output."""
        return self.many(op_type, 1, *inputs, **arguments)[0]

    def like(self, node: ir.Node, *inputs: ir.Value | None, **changed: Any) -> ir.Value:
        """A copy, with other inputs and perhaps attributes, of a node that the draft replaces."""
        attributes = [each for name, each in node.attributes.items() if name not in changed]
        attributes += ir.convenience.convert_attributes(changed)
        (result,) = self.add(node.op_type, inputs, attributes, 1)
        self._namesakes[result] = node
        return result

    def cast(self, value: ir.Value, dtype: DType) -> ir.Value:
        return self("Cast", value, to=onnx.helper.np_dtype_to_tensor_dtype(dtype))

    def also_replace(self, node: ir.Node, result: ir.Value) -> None:
        """Replace another node of the graph too. The draft must read only what both can."""
        if node is not self._node:
            self._others[node] = result

    def _operand(self, given: Operand) -> ir.Value | None:
        return given if isinstance(given, ir.Value | None) else self.constant(given, INT64)

    def commit(self, results: Sequence[ir.Value | None]) -> bool:
        """Put the draft before the old node, and its results in the place of that node's."""
        old, names = self._node, self.workspace.editor.names
        assert isinstance(old.graph, ir.Graph)
        for value, array in self._constants.items():
            value.name = names.fresh(f"{self._stem}/constant")
            store(old.graph, value, array)
        made = set(self._constants)
        namesakes = {results[0]: old} | self._namesakes
        place = old
        if self._others:
            place = next(node for node in old.graph if node is old or node in self._others)
        for op_type, inputs, attributes, outputs in self._nodes:
            source = namesakes.get(outputs[0])
            name = (source and source.name) or names.fresh(f"{self._stem}/{op_type}")
            for value in outputs:
                value.name = names.fresh(f"{self._stem}/{op_type}_output")
            made.update(outputs)
            node = ir.Node("", op_type, inputs, attributes, outputs=outputs, name=name)
            old.graph.insert_before(place, node)
        changed = False
        others = [(node.outputs[0], result) for node, result in self._others.items()]
        for before, after in (*zip(old.outputs, results), *others):
            if after is not None and before.name:
                changed |= self.workspace.replace(before, after, fresh=after in made)
                made.discard(after)
        for node in (old, *self._others):
            discard(node)
        return changed


Rule: TypeAlias = Callable[[ir.Node, Draft], ir.Value | Sequence[ir.Value | None]]
"""Gives the values that replace a node's outputs, or raises `Declined`."""


def discard(node: ir.Node) -> None:
    """Remove a node if nothing reads its results, and then the nodes that only it needed."""
    pending = [node]
    while pending:
        node = pending.pop()
        if node.graph is None or any(v.uses() or v.is_graph_output() for v in node.outputs):
            continue
        for inner in list(ir.traversal.RecursiveGraphIterator([node])):  # type: ignore[arg-type]
            for position, value in enumerate(inner.inputs):
                inner.replace_input_with(position, None)
                if value is not None and (producer := value.producer()):
                    pending.append(producer)
        node.graph.remove(node)
