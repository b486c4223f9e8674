"""The graph IR for LiteRT, with fixed shapes. Operators and options have the schema's names."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from onnxcc.base.dtypes import BOOL, FLOAT32, FLOATS, INT32, INT64, UINT32, UINT64, Array, DType
from onnxcc.base.errors import UnsupportedError

type Shape = tuple[int, ...]

MAX_ELEMENTS = 1 << 29  # LiteRT counts a tensor's bytes in 32 bits


class QParams(NamedTuple):
    """Quantization parameters: real = scale * (int8 - zero). Both broadcast with the tensor."""

    scale: Array
    zero: Array

    def equals(self, other: QParams) -> bool:
        return all(map(np.array_equal, self, other))


@dataclass(eq=False)
class Node:
    """An operator with its first result. Three kinds are pseudo-operators:

    INPUT     an input of the model
    CONSTANT  `array`, which with `qparams` and a float type holds dequantized values
    RESULT    a later result of `inputs[0]`: the one like its `others[options["number"]]`
    """

    op: str
    inputs: tuple[Node, ...]
    shape: Shape
    dtype: DType
    options: dict[str, Any] = field(default_factory=dict)
    array: Array | None = None
    qparams: QParams | None = None
    others: tuple[Node, ...] = ()  # their shapes and types are those of the later results
    graphs: tuple[Network, ...] = ()  # the arms of an IF, or the condition and the body of a WHILE
    varying: tuple[int, ...] = ()  # the axes on which `shape` is only a bound or an example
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
    assertions: Sequence[Node] = ()  # operators without consumers that stop a bad run

    @property
    def ends(self) -> list[Node]:
        """The roots of the graph: the assertions and the outputs."""
        return [*self.assertions, *self.outputs.values()]


type NodeRewrite = Callable[[Node, Counter[Node]], Node]


def compute_type(dtype: DType) -> DType:
    """The LiteRT type in which values of an ONNX type are computed."""
    if dtype == UINT64:
        raise UnsupportedError("computes in uint64, which LiteRT cannot")
    if dtype in FLOATS:
        return FLOAT32
    return BOOL if dtype == BOOL else INT64 if dtype in (INT64, UINT32) else INT32


def check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_ELEMENTS:
        raise UnsupportedError(f"needs a tensor of {list(shape)}, which is too large for LiteRT")


def constant(values: Any, dtype: DType = INT32, qparams: QParams | None = None) -> Node:
    array = np.asarray(values).astype(dtype, copy=False)
    return Node("CONSTANT", (), array.shape, dtype, array=array, qparams=qparams)


def operator(
    op: str, *inputs: Node, shape: Sequence[int], dtype: DType | None = None, **options: Any
) -> Node:
    """Make a node. Its type is the first input's, unless it is given."""
    return Node(op, inputs, tuple(shape), dtype or inputs[0].dtype, options)


def with_results(node: Node, others: Sequence[Node]) -> list[Node]:
    """All results of an operator, whose later ones have the shapes and types of `others`."""
    node.others = tuple(others)
    later = (
        replace(x, op="RESULT", inputs=(node,), options={"number": k}) for k, x in enumerate(others)
    )
    return [node, *later]


def with_second(node: Node, shape: Shape, dtype: DType) -> tuple[Node, Node]:
    """Both results of an operator that has two."""
    first, second = with_results(node, [Node("RESULT", (), shape, dtype)])
    return first, second


def topological(outputs: Sequence[Node], known: Collection[Node] = ()) -> list[Node]:
    """The nodes that the outputs need, each after its inputs, but for those `known`."""
    done: dict[Node, None] = {}
    pending = [(node, False) for node in reversed(outputs)]
    while pending:
        node, ready = pending.pop()
        if ready:
            done[node] = None
        elif node not in done and node not in known:
            # The deepest input goes first, so that the short branches' results live briefly.
            sources = sorted(node.inputs, key=lambda source: source.depth)
            pending += [(node, True), *((source, False) for source in sources)]
    return list(done)


def all_nodes(network: Network) -> Iterator[Node]:
    """The nodes of a network and of its subgraphs."""
    for node in topological(network.ends):
        yield node
        for graph in node.graphs:
            yield from all_nodes(graph)


def rewritten(
    outputs: Sequence[Node], change: NodeRewrite, replaced: Mapping[Node, Node] | None = None
) -> list[Node]:
    """Rewrite each node in topological order. `change` also gets the nodes' use counts."""
    new = dict(replaced or {})
    nodes = topological(outputs, new)
    old_uses = Counter([*outputs, *(source for node in nodes for source in node.inputs)])
    uses: Counter[Node] = Counter()
    for node in nodes:
        inputs = tuple(new[source] for source in node.inputs)
        new[node] = change(node if inputs == node.inputs else replace(node, inputs=inputs), uses)
        uses[new[node]] += old_uses[node]
    return [new[node] for node in outputs]
