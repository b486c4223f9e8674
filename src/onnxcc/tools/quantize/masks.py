"""Attention masks: values such as -inf or -10000 that make a Softmax ignore some of its scores.

No 8-bit range can hold such a fill beside the scores. But a Softmax also ignores any score that is
a little below the best in its row, so the fill is left out of the statistics, and each tensor on
its way gets a range that reaches just far enough.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import Array
from onnxcc.tools.quantize.dataflow import downstream
from onnxcc.tools.quantize.layers import LAYER_TYPES, constant_array, is_float, kind
from onnxcc.tools.quantize.scale_groups import MOVES

LEAST_FILL = 1000.0  # the least magnitude that counts as a fill
_PASS_FIRST_INPUT = {*MOVES, "Cast", "Trilu", "Pad", "Clip"} - {"Concat"}
_PASS_ANY_INPUT = {"Where", "Concat", "Min", "Max"}


class _Step(NamedTuple):
    """A fill in `operand` reaches `result` times `gain`, after `other` is added to it."""

    result: ir.Value
    operand: ir.Value
    gain: float = 1.0
    other: ir.Value | None = None


class Masks:
    """The tensors through which a fill can reach a Softmax."""

    def __init__(self, graph: ir.Graph) -> None:
        self.signs: dict[str, float] = {}
        """For each such tensor, the sign of its fill."""
        self._steps: list[_Step] = []  # operands before results
        products = (node for node in graph.all_nodes() if kind(node) in (*LAYER_TYPES, "Einsum"))
        self._scores = downstream(graph, (str(node.outputs[0].name) for node in products))
        self._holds_fill = functools.cache(self._search)
        for node in graph.all_nodes():
            if kind(node) == "Softmax" and node.inputs[0] and is_float(node.inputs[0]):
                self._holds_fill(node.inputs[0], -1.0)

    def _search(self, value: ir.Value, sign: float) -> bool:
        node, array = value.producer(), constant_array(value)
        if kind(node) == "ConstantOfShape" and node and "value" in node.attributes:
            array = node.attributes["value"].as_tensor().numpy()
        if array is not None:
            found = bool((array * sign >= LEAST_FILL).any())
        elif node is None:
            found = is_float(value)  # An input may be a mask.
        else:
            steps = [
                step
                for step in self._steps_to(value, node, sign)
                if self._holds_fill(step.operand, math.copysign(1, sign * step.gain))
            ]
            self._steps += steps
            found = bool(steps)
        if found:
            self.signs[str(value.name)] = sign
        return found

    def _steps_to(self, result: ir.Value, node: ir.Node, sign: float) -> Iterator[_Step]:
        op_type, inputs = kind(node), [value for value in node.inputs if value]
        if op_type in _PASS_ANY_INPUT or op_type in _PASS_FIRST_INPUT:
            passed = inputs[: None if op_type in _PASS_ANY_INPUT else 1]
            yield from (_Step(result, value) for value in passed if is_float(value))
        elif op_type == "Neg":
            yield _Step(result, inputs[0], -1.0)
        elif op_type in ("Add", "Sub"):
            yield _Step(result, inputs[0], 1.0, inputs[1])
            yield _Step(result, inputs[1], 1.0 if op_type == "Add" else -1.0, inputs[0])
        elif op_type in ("Mul", "Div"):
            for x, factor in (inputs, inputs[::-1])[: 1 + (op_type == "Mul")]:
                array = constant_array(factor)
                if array is None or array.size != 1 or not (number := float(array.item())):
                    continue
                if op_type == "Div" or abs(number) < LEAST_FILL:
                    yield _Step(result, x, number if op_type == "Mul" else 1 / number)
                elif x.name not in self._scores:  # `x` is 0, or else 1 or -1.
                    yield _Step(result, factor, math.copysign(1, number * sign))

    def without_fill(self, name: str, array: Array) -> Array:
        """A tensor's values, with 0 for each fill."""
        if name not in self.signs:
            return array
        return np.where(array * self.signs[name] >= LEAST_FILL, 0, array)

    def reaches(
        self, floors: dict[str, float], largest: Callable[[str], float]
    ) -> dict[str, float]:
        """The value that stands for the fill in each tensor.

        `floors` has, for the input of each Softmax, a value that it ignores. `largest` bounds
        the magnitude of a tensor's other values.
        """
        depths = {name: max(-floor, 1.0) for name, floor in floors.items() if name in self.signs}
        for result, operand, gain, other in reversed(self._steps):
            if result.name in depths:
                array = constant_array(other)
                if array is not None:
                    margin = float(
                        np.abs(self.without_fill(str(other and other.name), array)).max()
                    )
                else:
                    margin = largest(str(other.name)) if other else 0.0
                depth = (depths[result.name] + margin) / abs(gain)
                depths[str(operand.name)] = max(depth, depths.get(str(operand.name), 0))
        return {name: depth * self.signs[name] for name, depth in depths.items()}
