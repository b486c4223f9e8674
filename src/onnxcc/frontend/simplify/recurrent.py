"""Decomposes RNN, GRU and LSTM into matrix products and arithmetic, with a Scan over time."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import INT64, Array
from onnxcc.frontend.simplify.builder import GraphBuilder
from onnxcc.frontend.simplify.matching import attribute, need, only_if, operand

type Values = Sequence[ir.Value]

_DEFAULT_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}
# The activations that are operators too, and which of alpha and beta each takes.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
}
RECURRENT = tuple(_DEFAULT_ACTIVATIONS)


def as_scan(node: ir.Node, build: GraphBuilder) -> list[ir.Value]:
    """The input's share of every time step is one product, and the rest is in the Scan's body."""
    only_if(build.opset >= 10, "that takes a Scan of opset 10 or later")
    only_if(build.allows("Scan"), "that takes Scan, which is to be avoided too")
    direction, batch_first = attribute(node, "direction", "forward"), attribute(node, "layout", 0)
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    functions = _activations(node, build, len(backwards))
    cells = [_Cell(node, build, way, each) for way, each in enumerate(functions)]

    def time_first(value: ir.Value) -> ir.Value:
        return build("Transpose", value, perm=[1, 0, 2]) if batch_first else value

    def initial(position: int, way: int) -> ir.Value:
        if (given := operand(node, position)) is not None:
            return build("Gather", given, build.constant(way, INT64), axis=batch_first)
        shape = build("Concat", build("Gather", build("Shape", x), [1]), [cells[0].width], axis=0)
        return build("ConstantOfShape", shape, value=ir.tensor(np.zeros(1, cells[0].dtype)))

    def joined(values: Values, axis: int) -> ir.Value:
        parts = [build("Unsqueeze", value, axes=[axis]) for value in values]
        return build("Concat", *parts, axis=axis) if len(parts) > 1 else parts[0]

    x, lengths = time_first(need(node.inputs[0])), operand(node, 4)
    shape = build.known.shape(node.inputs[0])
    running = [] if lengths is None else [_running(build, x, lengths)]
    results = []
    for way, (cell, backward) in enumerate(zip(cells, backwards)):
        state = [initial(position, way) for position in (5, 6)[: 1 + (node.op_type == "LSTM")]]
        sequences = [cell.project_input(x), *running]
        if shape and shape[batch_first] == 1:
            rows = [build("Squeeze", each, axes=[0]) for each in sequences]
            *last, row = cell.step(*state, *rows)
            history = build("Unsqueeze", row, axes=[0])
        else:
            *last, history = build.many(
                "Scan",
                len(state) + 1,
                *state,
                *sequences,
                body=build.subgraph(len(state) + len(sequences), cell.step),
                num_scan_inputs=len(sequences),
                scan_input_directions=[int(backward)] * len(sequences),
                scan_output_directions=[int(backward)],
            )
        if running:  # An empty sequence gives zeros.
            started = build("Gather", running[0], build.constant(0, INT64))
            last = [build("Where", started, each, cell.number(0)) for each in last]
        results.append([history, *last])
    histories, *finals = zip(*results)
    y = build("Transpose", joined(histories, 1), perm=[2, 0, 1, 3]) if batch_first else None
    return [y or joined(histories, 1), *(joined(each, batch_first) for each in finals)]


def _running(build: GraphBuilder, x: ir.Value, lengths: ir.Value) -> ir.Value:
    """[time, batch, 1]: whether each sequence has this time step."""
    zero, one = build.constant(0, INT64), build.constant(1, INT64)
    times = build("Range", zero, build("Gather", build("Shape", x), zero), one)
    ends = build("Unsqueeze", build.cast(lengths, INT64), axes=[1])
    return build("Less", build("Unsqueeze", times, axes=[1, 2]), ends)


def _activations(
    node: ir.Node, build: GraphBuilder, ways: int
) -> list[list[Callable[[ir.Value], ir.Value]]]:
    """The activation functions of each direction."""
    defaults = _DEFAULT_ACTIVATIONS[node.op_type]
    given = {key: iter(attribute(node, f"activation_{key}", ())) for key in ("alpha", "beta")}
    operators = {name.lower(): name for name in _ACTIVATIONS}
    functions: list[Callable[[ir.Value], ir.Value]] = []
    for name in attribute(node, "activations", None) or defaults * ways:
        op_type = need(operators.get(name.lower()), f"its activation {name} is no operator")
        only_if(build.allows(op_type), f"that takes {op_type}, which is to be avoided too")
        parameters = {key: next(given[key], None) for key in _ACTIVATIONS[op_type]}
        functions.append(partial(build, op_type, **parameters))
    return [functions[way * len(defaults) : (way + 1) * len(defaults)] for way in range(ways)]


class _Cell:
    """One direction of a recurrent node. Gates are in ONNX's order: iofc, or zrh for a GRU."""

    def __init__(
        self,
        node: ir.Node,
        build: GraphBuilder,
        way: int,
        functions: Sequence[Callable[[ir.Value], ir.Value]],
    ) -> None:
        def stored(position: int) -> Array | None:
            if (value := operand(node, position)) is None:
                return None
            tensor = need(build.known.tensor(value))
            only_if(tensor.foldable, "its weights are not constant")
            return np.asarray(tensor.numpy()[way])

        self._node, self._build, self._functions = node, build, functions
        self._weights, self._recurrence = need(stored(1)).T, need(stored(2)).T
        self.width, self.dtype = len(self._recurrence), self._recurrence.dtype
        biases, self._peepholes = stored(3), stored(7)
        zeros = np.zeros((2, self._weights.shape[1]), self.dtype)
        halves: Array = zeros if biases is None else biases.reshape(2, -1)
        self._bias, self._recurrent_bias = halves[0], halves[1]

    def number(self, value: float | Array) -> ir.Value:
        return self._build.constant(value, self.dtype)

    def _linear(self, x: ir.Value, weights: Array, bias: Array) -> ir.Value:
        product = self._build("MatMul", x, self.number(weights))
        return self._build("Add", product, self.number(bias)) if bias.any() else product

    def project_input(self, x: ir.Value) -> ir.Value:
        return self._linear(x, self._weights, self._bias)

    def _project(self, h: ir.Value, first: int, count: int) -> ir.Value:
        """The hidden state's share of some gates."""
        gates = slice(first * self.width, (first + count) * self.width)
        return self._linear(h, self._recurrence[:, gates], self._recurrent_bias[gates])

    def _split(self, sums: ir.Value, *counts: int) -> Values:
        sizes = [count * self.width for count in counts]
        return self._build.many("Split", len(sizes), sums, split=sizes, axis=1)

    def _activate(self, which: int, x: ir.Value) -> ir.Value:
        if (limit := attribute(self._node, "clip")) is not None:
            x = self._build("Min", self._build("Max", x, self.number(-limit)), self.number(limit))
        return self._functions[which](x)

    def step(self, *inputs: ir.Value) -> Values:
        """From the state, the input's share and any mask, to the next state and the output."""
        build, count = self._build, 1 + (self._node.op_type == "LSTM")
        state, (share, *running) = inputs[:count], inputs[count:]
        steps: dict[str, Callable[..., Values]] = {"GRU": self._gru, "LSTM": self._lstm}
        following = steps.get(self._node.op_type, self._rnn)(share, *state)
        if not running:
            return [*following, build("Identity", following[0])]
        kept = [build("Where", running[0], new, old) for new, old in zip(following, state)]
        return [*kept, build("Where", running[0], following[0], self.number(0))]

    def _rnn(self, share: ir.Value, h: ir.Value) -> Values:
        return [self._activate(0, self._build("Add", share, self._project(h, 0, 1)))]

    def _gru(self, share: ir.Value, h: ir.Value) -> Values:
        build = self._build
        for_gates, for_candidate = self._split(share, 2, 1)
        gates = self._activate(0, build("Add", for_gates, self._project(h, 0, 2)))
        update, reset = self._split(gates, 1, 1)
        if attribute(self._node, "linear_before_reset"):
            recalled = build("Mul", reset, self._project(h, 2, 1))
        else:
            recalled = self._project(build("Mul", reset, h), 2, 1)
        candidate = self._activate(1, build("Add", for_candidate, recalled))
        return [build("Add", candidate, build("Mul", update, build("Sub", h, candidate)))]

    def _lstm(self, share: ir.Value, h: ir.Value, c: ir.Value) -> Values:
        build = self._build
        sums = self._split(build("Add", share, self._project(h, 0, 4)), 1, 1, 1, 1)

        def gate(number: int, memory: ir.Value) -> ir.Value:
            if self._peepholes is None:
                return self._activate(0, sums[number])
            seen = build("Mul", memory, self.number(self._peepholes.reshape(3, -1)[number]))
            return self._activate(0, build("Add", sums[number], seen))

        admit, coupled = gate(0, c), attribute(self._node, "input_forget")
        forget = build("Sub", self.number(1), admit) if coupled else gate(2, c)
        added = build("Mul", admit, self._activate(1, sums[3]))
        memory = build("Add", build("Mul", forget, c), added)
        return [build("Mul", gate(1, memory), self._functions[2](memory)), memory]
