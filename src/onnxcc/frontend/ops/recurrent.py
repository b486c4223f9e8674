"""RNN, GRU and LSTM. The input projection for all time steps is one product before the loop."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from onnxcc.base.dtypes import INT64, computed_as
from onnxcc.frontend.ops.activations import Activation, clamp, named_activation
from onnxcc.frontend.ops.arguments import expect_length, expect_rank, expect_shape, one_of
from onnxcc.frontend.ops.linear import matrix_product
from onnxcc.frontend.ops.movement import flip, index_axis, move_axis, narrow, stack, transpose
from onnxcc.frontend.ops.registry import op
from onnxcc.frontend.ops.scanning import Results, scan_loop
from onnxcc.loops import (
    Index,
    Scalar,
    Tensor,
    cast,
    checked_indices,
    elementwise,
    where,
)
from onnxcc.symbolic import Dim

Projection = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Direction:
    """The parameters of one direction. Its gates are concatenated, each `width` wide."""

    index: int
    width: Dim
    recurrence: Tensor  # [width, gates * width]
    bias: Tensor  # of the hidden-state projection
    activations: Sequence[Activation]
    clip: float | None

    def gate(self, sums: Tensor, number: int, i: Index) -> Scalar:
        return sums[(*i[:-1], number * self.width + i[-1])]

    def activate(self, which: int, x: Scalar) -> Scalar:
        return self.activations[which](x if self.clip is None else clamp(x, -self.clip, self.clip))

    def projection(self, first: int, count: int) -> Projection:
        """The hidden-state projection for `count` gates. Create it before the loop."""
        weights = narrow(self.recurrence, 1, first * self.width, count * self.width).stored()
        bias = narrow(self.bias, 0, first * self.width, count * self.width)
        return lambda state: elementwise(Scalar.__add__, matrix_product(state, weights), bias)


# One time step: maps the input projection, [batch, gates * width], and the state to the next state.
Step = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]


def _recur(
    cell: Callable[[Direction], Step],
    gates: int,
    default_activations: Sequence[str],
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Tensor]:
    one_of("direction", direction, "forward", "reverse", "bidirectional")
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    for tensor, name in ((x, "an input"), (r, "recurrence weights")):
        expect_rank(tensor, name, 3)
    dtype, working = x.dtype, computed_as(x.dtype)
    x = move_axis(x, layout, 0).cast(working)
    (steps, batch, depth), width, ways = x.shape, hidden_size or r.shape[2], len(backwards)

    def given(tensor: Tensor | None, name: str, *shape: Dim) -> Tensor:
        if tensor is None:
            return Tensor(shape, working, lambda _: 0)
        expect_shape(tensor, name, shape)
        return tensor.cast(working)

    w = given(w, "weights", ways, gates * width, depth)
    r = given(r, "recurrence weights", ways, gates * width, width)
    b = given(b, "biases", ways, 2 * gates * width)
    starts = [
        given(state and move_axis(state, layout, 0), "an initial state", ways, batch, width)
        for state in initial
    ]
    if lengths is not None:
        expect_shape(lengths, "sequence lengths", [batch])
    read_length = lengths and checked_indices(lengths, steps + 1, negative=False)

    def while_running(t: Dim, value: Tensor, otherwise: Tensor | None = None) -> Tensor:
        if not read_length:
            return value
        return Tensor(
            value.shape,
            working,
            lambda i: where(
                cast(read_length(i[:1]), INT64) > t, value[i], otherwise[i] if otherwise else 0
            ),
        )

    each = len(default_activations)
    # Exporters often list the activations of two directions for one.
    names = (activations or [*default_activations] * ways)[: each * ways]
    expect_length(names, "activations", each * ways)
    alphas, betas = iter(activation_alpha), iter(activation_beta)
    functions = [named_activation(name, alphas, betas) for name in names]

    def run(d: int, backward: bool) -> Iterator[Tensor]:
        own, recurrent = (
            narrow(index_axis(b, 0, d), 0, half * gates * width, gates * width) for half in (0, 1)
        )
        shares = matrix_product(x, transpose(index_axis(w, 0, d)))
        shares = elementwise(Scalar.__add__, shares, own).stored()
        mine = functions[d * each : (d + 1) * each]
        advance = cell(Direction(d, width, transpose(index_axis(r, 0, d)), recurrent, mine, clip))

        def step(count: Dim, state: list[Tensor]) -> Results:
            t = steps - 1 - count if backward else count
            following = advance(index_axis(shares, 0, t), state)
            kept = [while_running(t, new, old) for new, old in zip(following, state)]
            return kept, [while_running(t, following[0])]

        final, (history,) = scan_loop(steps, [index_axis(start, 0, d) for start in starts], step)
        yield flip(history, 0) if backward else history
        yield from (while_running(0, state) for state in final)

    histories, *finals = zip(*(tuple(run(d, backward)) for d, backward in enumerate(backwards)))
    y = move_axis(stack(histories, 1), 2, 0) if layout else stack(histories, 1)
    return [result.cast(dtype) for result in (y, *(stack(final, layout) for final in finals))]


@op("RNN")
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    def cell(d: Direction) -> Step:
        project = d.projection(0, 1)
        return lambda share, state: [
            elementwise(lambda u, v: d.activate(0, u + v), share, project(state[0]))
        ]

    return _recur(cell, 1, ["Tanh"], x, w, r, b, sequence_lens, [initial_h], **attributes)


@op("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    def cell(d: Direction) -> Step:
        project = d.projection(0, 3 if linear_before_reset else 2)
        project_reset = None if linear_before_reset else d.projection(2, 1)

        def step(share: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
            (h,) = state
            sums = project(h)

            def gate(number: int, i: Index) -> Scalar:
                return d.activate(0, d.gate(share, number, i) + d.gate(sums, number, i))

            if project_reset:
                recalled = project_reset(Tensor(h.shape, h.dtype, lambda i: gate(1, i) * h[i]))
            else:
                recalled = Tensor(h.shape, h.dtype, lambda i: gate(1, i) * d.gate(sums, 2, i))

            def element(i: Index) -> Scalar:
                candidate, update = d.activate(1, d.gate(share, 2, i) + recalled[i]), gate(0, i)
                return (1 - update) * candidate + update * h[i]

            return [Tensor(h.shape, h.dtype, element)]

        return step

    defaults = ["Sigmoid", "Tanh"]
    return _recur(cell, 3, defaults, x, w, r, b, sequence_lens, [initial_h], **attributes)


@op("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    def cell(d: Direction) -> Step:
        project = d.projection(0, 4)
        if peepholes:
            expect_shape(peepholes, "peepholes", (w.shape[0], 3 * d.width))

        def step(share: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
            h, c = state
            sums = elementwise(Scalar.__add__, project(h), share)

            def gate(number: int, i: Index, memory: Tensor) -> Scalar:  # input, output, forget
                total = d.gate(sums, number, i)
                if peepholes:
                    total += d.gate(peepholes, number, (d.index, i[1])).cast(c.dtype) * memory[i]
                return d.activate(0, total)

            def remembered(i: Index) -> Scalar:
                forget = 1 - gate(0, i, c) if input_forget else gate(2, i, c)
                return forget * c[i] + gate(0, i, c) * d.activate(1, d.gate(sums, 3, i))

            memory = Tensor(c.shape, c.dtype, remembered)
            shown = Tensor(
                h.shape, h.dtype, lambda i: gate(1, i, memory) * d.activations[2](memory[i])
            )
            return [shown, memory]

        return step

    defaults, initial = ["Sigmoid", "Tanh", "Tanh"], [initial_h, initial_c]
    return _recur(cell, 4, defaults, x, w, r, b, sequence_lens, initial, **attributes)
