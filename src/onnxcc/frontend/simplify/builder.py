"""The graph builder with which a rewrite rule makes the nodes that replace an old one."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxcc.base.dtypes import INT64, DType
from onnxcc.frontend.graph.editor import Editor, store
from onnxcc.frontend.infer.functions import schema_of
from onnxcc.frontend.simplify.analysis import Analysis
from onnxcc.frontend.simplify.matching import Declined, is_used, need, only_if

type Operand = ir.Value | Sequence[int] | None


@dataclass
class RewriteContext:
    """The model that is being rewritten, its analysis, and the operators to avoid."""

    editor: Editor
    known: Analysis
    avoid: Collection[str]

    @property
    def opset(self) -> int:
        return self.editor.model.opset_imports[""]

    def apply(self, rule: Rule, node: ir.Node) -> bool:
        """Replace a node by what a rule builds. If it raises `Declined`, nothing changes."""
        build = GraphBuilder(self, node)
        try:
            results = rule(node, build)
        except (LookupError, ValueError, TypeError, ArithmeticError) as error:
            # Rules assume a well-formed node, and only tracing verifies that.
            if self.known.has(node.outputs[0]):
                raise
            raise Declined("its inputs or attributes do not suit it") from error
        return build.commit([results] if isinstance(results, ir.Value) else results)

    def replace(self, old: ir.Value, new: ir.Value, fresh: bool = False) -> bool:
        self.known.inherit(new, old)
        return redirect(self.editor, old, new, fresh)


def redirect(editor: Editor, old: ir.Value, new: ir.Value, fresh: bool) -> bool:
    """Replace all uses of `old` with `new`, and return whether there were any.

    A `fresh` (newly built) value takes over the old name. Graph outputs always keep their names.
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


class GraphBuilder:
    """Builds nodes in the model's opset, without avoided operators. `commit` inserts them."""

    def __init__(self, context: RewriteContext, node: ir.Node) -> None:
        self.context, self.known, self.opset = context, context.known, context.opset
        self._node = node
        self._stem = node.name or node.outputs[0].name or node.op_type
        self._nodes: list[tuple[str, list[ir.Value | None], list[ir.Attr], list[ir.Value]]] = []
        self._constants: dict[ir.Value, np.ndarray] = {}
        self._name_sources: dict[ir.Value | None, ir.Node] = {}
        self._others: dict[ir.Node, ir.Value] = {}

    def constant(self, array: Any, dtype: DType | None = None) -> ir.Value:
        value = ir.Value()
        self._constants[value] = np.asarray(array, dtype, order="C")
        return value

    def allows(self, op_type: str) -> bool:
        schema = schema_of("", op_type, self.opset)
        return schema is not None and not schema.deprecated and op_type not in self.context.avoid

    def add(
        self, op_type: str, inputs: Sequence[ir.Value | None], attributes: Sequence[ir.Attr], n: int
    ) -> list[ir.Value]:
        """Add a node with `n` outputs, without checking that its operator is allowed."""
        outputs = [ir.Value() for _ in range(n)]
        self._nodes.append((op_type, list(inputs), list(attributes), outputs))
        return outputs

    def many(self, op_type: str, n: int, *inputs: Operand, **arguments: Any) -> list[ir.Value]:
        """Add a node with `n` outputs. The opset decides which keywords are attributes."""
        schema = need(schema_of("", op_type, self.opset), f"opset {self.opset} has no {op_type}")
        only_if(self.allows(op_type), f"that takes {op_type}, which is to be avoided too")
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
        """Add a node with one output, as in `build("ReduceSum", x, axes=[1])`."""
        return self.many(op_type, 1, *inputs, **arguments)[0]

    def clone(self, node: ir.Node, *inputs: ir.Value | None, **changed: Any) -> ir.Value:
        """Add a copy of a node, under its name, with other inputs and `changed` attributes."""
        attributes = [each for name, each in node.attributes.items() if name not in changed]
        attributes += ir.convenience.convert_attributes(changed)
        (result,) = self.add(node.op_type, inputs, attributes, 1)
        self._name_sources[result] = node
        return result

    def subgraph(self, inputs: int, body: Callable[..., Sequence[ir.Value]]) -> ir.Graph:
        """The graph of the nodes that `body` adds. It takes the inputs, and gives the outputs."""
        fresh, first = self.context.editor.names.fresh, len(self._nodes)
        formals = [ir.Value(name=fresh(f"{self._stem}/input")) for _ in range(inputs)]
        outputs = body(*formals)
        nodes = [self._made(*each) for each in self._nodes[first:]]
        del self._nodes[first:]
        return ir.Graph(formals, outputs, nodes=nodes, name=fresh(f"{self._stem}/body"))

    def _made(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Sequence[ir.Attr],
        outputs: Sequence[ir.Value],
        name: str | None = None,
    ) -> ir.Node:
        fresh = self.context.editor.names.fresh
        name = name or fresh(f"{self._stem}/{op_type}")
        for value in outputs:
            value.name = fresh(f"{self._stem}/{op_type}_output")
        return ir.Node("", op_type, inputs, attributes, outputs=outputs, name=name)

    def cast(self, value: ir.Value, dtype: DType) -> ir.Value:
        return self("Cast", value, to=onnx.helper.np_dtype_to_tensor_dtype(dtype))

    def also_replace(self, node: ir.Node, result: ir.Value) -> None:
        """Replace a second node too. New nodes may read only values that precede both."""
        if node is not self._node:
            self._others[node] = result

    def _operand(self, given: Operand) -> ir.Value | None:
        return given if isinstance(given, ir.Value | None) else self.constant(given, INT64)

    def commit(self, results: Sequence[ir.Value | None]) -> bool:
        """Insert the new nodes, and replace the old node's outputs with `results`."""
        old, names = self._node, self.context.editor.names
        assert isinstance(old.graph, ir.Graph)
        for value, array in self._constants.items():
            value.name = names.fresh(f"{self._stem}/constant")
            store(old.graph, value, array)
        made = set(self._constants)
        name_sources = {results[0]: old} | self._name_sources
        place = old
        if self._others:
            place = next(node for node in old.graph if node is old or node in self._others)
        for op_type, inputs, attributes, outputs in self._nodes:
            source = name_sources.get(outputs[0])
            made.update(outputs)
            node = self._made(op_type, inputs, attributes, outputs, source.name if source else None)
            old.graph.insert_before(place, node)
        changed = False
        others = [(node.outputs[0], result) for node, result in self._others.items()]
        for before, after in (*zip(old.outputs, results), *others):
            if after is not None and before.name:
                changed |= self.context.replace(before, after, fresh=after in made)
                made.discard(after)
        for node in (old, *self._others):
            remove_if_dead(node)
        return changed


type Rule = Callable[[ir.Node, GraphBuilder], ir.Value | Sequence[ir.Value | None]]
"""Returns the values that replace a node's outputs, or raises `Declined`."""


def remove_if_dead(node: ir.Node) -> None:
    """Remove a node whose outputs are unused, and then the producers that this leaves dead."""
    pending = [node]
    while pending:
        node = pending.pop()
        if node.graph is None or any(map(is_used, node.outputs)):
            continue
        for inner in list(ir.traversal.RecursiveGraphIterator([node])):  # type: ignore[arg-type]
            for position, value in enumerate(inner.inputs):
                inner.replace_input_with(position, None)
                if value is not None and (producer := value.producer()):
                    pending.append(producer)
        node.graph.remove(node)
