"""Replaces random operators by fixed noise, so that two engines can be compared on a model.

No two engines generate the same random numbers. The noise is a constant table, indexed by the
element's position and the iteration counts of enclosing loops, so that a loop which waits for a
certain value still ends.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxcc.frontend.graph import Prepared
from onnxcc.frontend.graph.editor import Editor
from onnxcc.frontend.infer.tracer import subgraphs
from onnxcc.frontend.ops import Registry
from onnxcc.frontend.simplify.analysis import Analysis, may_drop

_SHAPED = ("RandomUniform", "RandomNormal")
_OPERATORS = (*_SHAPED, "RandomUniformLike", "RandomNormalLike", "Bernoulli", "Multinomial")
_TABLE = 16381  # entries; a prime, so that the table's period fits no tensor's rows
_STRIDE = 6007  # the offset into the table from one loop iteration to the next
_FIRST_OPSET = 9  # the first with NonZero


def replace_random_operators(prepared: Prepared, registry: Registry) -> bool:
    """Edit the model in place, and return whether it had a random operator."""
    model = prepared.model
    if not any(map(_is_random, model.graph.all_nodes())) or model.opset_imports[""] < _FIRST_OPSET:
        return False
    known = Analysis(prepared, registry)
    known.trace_graph(model.graph)
    _Replacer(Editor(model), known).fix(model.graph, ())
    return True


def _is_random(node: ir.Node) -> bool:
    return not node.domain and (node.op_type in _OPERATORS or may_drop(node))


class _Replacer:
    def __init__(self, editor: Editor, known: Analysis) -> None:
        self._editor, self._known = editor, known
        self._generator = np.random.default_rng(0)
        self._nodes: list[ir.Node] = []  # those of the replacement under construction

    def fix(self, graph: ir.Graph, iterations: tuple[ir.Value, ...]) -> None:
        for node in list(graph):
            for inner in subgraphs(node):
                self.fix(inner, (*iterations, *inner.inputs[: int(node.op_type == "Loop")]))
            if _is_random(node):
                self._nodes = []
                if node.op_type == "Dropout":
                    new = self._dropped(node, iterations)[: len(node.outputs)]
                else:
                    new = [self._like(node.outputs[0], self._draw(node, iterations))]
                ir.convenience.replace_nodes_and_values(
                    graph, node, [node], self._nodes, node.outputs, new
                )

    def _like(self, old: ir.Value, new: ir.Value) -> ir.Value:
        return self._add("Cast", new, to=_code(self._known.dtype(old) or np.float32))

    def _dropped(self, node: ir.Node, iterations: tuple[ir.Value, ...]) -> list[ir.Value]:
        """Dropout's result and its mask."""
        add, real = self._add, _code(np.float32)
        data, ratio, training = node.inputs
        assert data is not None and training is not None
        share = add("Cast", ratio or np.array(0.5), to=real)
        share = add("Mul", share, add("Cast", training, to=real))
        noise = self._noise(self._generator.random(_TABLE), add("Shape", data), iterations)
        mask = add("Not", add("Less", noise, share))
        gain = add("Div", add("Cast", mask, to=real), add("Sub", np.ones((), np.float32), share))
        return [add("Mul", data, self._like(data, gain)), mask]

    def _add(self, op_type: str, *inputs: ir.Value | np.ndarray, **attributes: Any) -> ir.Value:
        values = [
            each if isinstance(each, ir.Value) else self._add("Constant", value=ir.tensor(each))
            for each in inputs
        ]
        self._nodes.append(self._editor.node(op_type, values, "noise", **attributes))
        return self._nodes[-1].outputs[0]

    def _draw(self, node: ir.Node, iterations: tuple[ir.Value, ...]) -> ir.Value:
        add, generator, number = self._add, self._generator, node.attributes.get_float
        if node.op_type in _SHAPED:
            shape = add("Identity", np.array(node.attributes["shape"].as_ints(), np.int64))
        else:
            assert node.inputs[0] is not None
            x = add("Cast", node.inputs[0], to=_code(np.float32))
            shape = add("Shape", x)
        if node.op_type == "Bernoulli":
            return add("Less", self._noise(generator.random(_TABLE), shape, iterations), x)
        if node.op_type == "Multinomial":  # sampled with the Gumbel-max trick
            samples = np.array([node.attributes.get_int("sample_size", 1)])
            shape = add("Concat", samples, shape, axis=0)
            noisy = add("Add", self._noise(generator.gumbel(size=_TABLE), shape, iterations), x)
            return add("Transpose", add("ArgMax", noisy, axis=2, keepdims=0))
        if node.op_type.startswith("RandomNormal"):
            table = generator.normal(size=_TABLE) * number("scale", 1.0) + number("mean", 0.0)
        else:
            low = number("low", 0.0)
            table = generator.random(_TABLE) * (number("high", 1.0) - low) + low
        return self._noise(table, shape, iterations)

    def _noise(
        self, table: np.ndarray, shape: ir.Value, iterations: tuple[ir.Value, ...]
    ) -> ir.Value:
        add, one = self._add, ir.tensor(np.ones(1, np.float32))
        ones = add("Reshape", add("ConstantOfShape", shape, value=one), np.array([-1]))
        position = add("NonZero", ones)  # an arange that works in opsets without Range
        for depth, iteration in enumerate(iterations, 1):
            position = add(
                "Add", position, add("Mul", iteration, np.array(_STRIDE**depth % _TABLE))
            )
        size = np.array(_TABLE)
        position = add("Sub", position, add("Mul", add("Div", position, size), size))
        return add("Reshape", add("Gather", table.astype(np.float32), position), shape)


def _code(dtype: Any) -> int:
    return int(ir.DataType.from_numpy(np.dtype(dtype)))
