"""A LiteRT graph as nodes of fixed shape. Operators and options have the schema's names."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from onnxcc.base.dtypes import INT32, Array, DType
from onnxcc.base.errors import UnsupportedError

Shape: TypeAlias = tuple[int, ...]

MOST_ELEMENTS = 1 << 29  # LiteRT counts a tensor's bytes in 32 bits


class Steps(NamedTuple):
    """The real value of an int8 is `scale * (value - zero)`. Both broadcast with the tensor."""

    scale: Array
    zero: Array

    def equals(self, other: Steps) -> bool:
        return all(map(np.array_equal, self, other))


@dataclass(eq=False)
class Node:
    """An operator with its first result. Three kinds are no operators of LiteRT's:

    INPUT     an input of the model
    CONSTANT  `array`, which with `steps` and a float type is known to lie on those steps
    SECOND    the second result of `inputs[0]`, whose shape and type are in that one's `second`
    """

    op: str
    inputs: tuple[Node, ...]
    shape: Shape
    dtype: DType
    options: dict[str, Any] = field(default_factory=dict)
    array: Array | None = None
    steps: Steps | None = None
    second: tuple[Shape, DType] | None = None
    varying: tuple[int, ...] = ()  # the axes on which `shape` is only a bound
    name: str = ""
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        self.depth = 1 + max((source.depth for source in self.inputs), default=0)
        check_size(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def number(self) -> float | None:
        """The value, if this is a constant of one element."""
        return self.array.item() if self.array is not None and self.size == 1 else None


class Network(NamedTuple):
    inputs: dict[str, Node]
    outputs: dict[str, Node]
    assertions: Sequence[Node] = ()  # operators that nothing reads, and that stop a bad run

    @property
    def ends(self) -> list[Node]:
        """The nodes for whose sake all others run."""
        return [*self.assertions, *self.outputs.values()]


Change: TypeAlias = Callable[[Node, Counter[Node]], Node]


def check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MOST_ELEMENTS:
        raise UnsupportedError(f"needs a tensor of {list(shape)}, which is too large for LiteRT")


def constant(values: Any, dtype: DType = INT32, steps: Steps | None = None) -> Node:
    array = np.asarray(values).astype(dtype, copy=False)
    return Node("CONSTANT", (), array.shape, dtype, array=array, steps=steps)


def operator(
    op: str, *inputs: Node, shape: Sequence[int], dtype: DType | None = None, **options: Any
) -> Node:
    """The type is the first input's unless it is given."""
    return Node(op, inputs, tuple(shape), dtype or inputs[0].dtype, options)


def with_second(node: Node, shape: Shape, dtype: DType) -> tuple[Node, Node]:
    """Both results of an operator that has two."""
    node.second = shape, dtype
    return node, operator("SECOND", node, shape=shape, dtype=dtype)


def ordered(outputs: Sequence[Node]) -> list[Node]:
    """The nodes that the outputs need, each after its inputs."""
    done: dict[Node, None] = {}
    pending = [(node, False) for node in reversed(outputs)]
    while pending:
        node, ready = pending.pop()
        if ready:
            done[node] = None
        elif node not in done:
            # The deepest input goes first, so that the short branches' results live briefly.
            sources = sorted(node.inputs, key=lambda source: source.depth)
            pending += [(node, True), *((source, False) for source in sources)]
    return list(done)


def rewritten(outputs: Sequence[Node], change: Change) -> list[Node]:
    """Put each node through `change`, inputs first. It is also told how often each is used."""
    nodes = ordered(outputs)
    old_uses = Counter([*outputs, *(source for node in nodes for source in node.inputs)])
    uses: Counter[Node] = Counter()
    new: dict[Node, Node] = {}
    for node in nodes:
        inputs = tuple(new[source] for source in node.inputs)
        new[node] = change(node if inputs == node.inputs else replace(node, inputs=inputs), uses)
        uses[new[node]] += old_uses[node]
    return [new[node] for node in outputs]
