"""Makes WHILE and IF operators.

A body is built like any other part of the network, and may read nodes from outside. LiteRT's
subgraphs cannot, so those nodes become further operands (closure conversion).
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from onnxcc.base.dtypes import FLOAT32
from onnxcc.tools.convert.litert.int8 import MOVING
from onnxcc.tools.convert.litert.network import Network, Node, rewritten, topological, with_results


def parameter(like: Node) -> Node:
    """An input of a subgraph."""
    qparams = None if like.dtype == FLOAT32 else like.qparams
    return Node("INPUT", (), like.shape, like.dtype, qparams=qparams, varying=like.varying)


def while_loop(
    initial: Sequence[Node], state: Sequence[Node], condition: Node, following: Sequence[Node]
) -> list[Node]:
    """The last state. `condition` and `following` are computed from the parameters in `state`.

    What does not depend on the state is computed once, before the loop.
    """
    ends = [condition, *following]
    captured = _captured(ends, set(topological(ends)) - _dependent(ends, state))
    inputs = [*state, *captured]
    graphs = _closed(inputs, [condition]), _closed(inputs, [*following, *captured])
    first, *others = inputs
    loop = replace(parameter(first), op="WHILE", inputs=(*initial, *captured), graphs=graphs)
    return with_results(loop, [parameter(each) for each in others])[: len(state)]


def if_else(condition: Node, arms: Sequence[Sequence[Node]], earlier: Sequence[Node]) -> list[Node]:
    """The results of one of two arms. `earlier` and their sources are computed in any case."""
    ends = [node for arm in arms for node in arm]
    inputs = [node for node in topological(ends) if node.op == "INPUT"]
    captured = _captured(ends, set(topological([*earlier, *inputs])))
    # LiteRT computes what follows from constants when it prepares a graph, and its IF loses a
    # result that was made so. Such a result passes through the arm instead.
    varying = _dependent(ends, captured)
    captured += dict.fromkeys(node for node in ends if node not in varying)
    graphs = tuple(_closed(captured, arm) for arm in arms)
    first, *others = map(parameter, arms[0])
    return with_results(
        replace(first, op="IF", inputs=(condition, *captured), graphs=graphs), others
    )


def _dependent(ends: Sequence[Node], sources: Sequence[Node]) -> set[Node]:
    """The sources, and the nodes between them and the ends."""
    found = set(sources)
    for node in topological(ends):
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def _captured(ends: Sequence[Node], outside: Collection[Node]) -> list[Node]:
    """The nodes outside that a subgraph reads. It gets its own constants and DEQUANTIZE."""
    inner = set[Node]()
    for node in (nodes := topological(ends)):
        follows_integers = node.op in MOVING and node.dtype == FLOAT32 and node.inputs[0] in inner
        if node in outside and (node.op in ("CONSTANT", "DEQUANTIZE") or follows_integers):
            inner.add(node)
    needed, captured = set(ends), []
    for node in reversed(nodes):
        if node in needed and node in outside and node not in inner:
            captured.append(node)
        elif node in needed:
            needed.update(node.inputs)
    return captured


def _closed(inputs: Sequence[Node], outputs: Sequence[Node]) -> Network:
    """The subgraph that computes `outputs` from parameters in the place of `inputs`."""
    own = {node: parameter(node) for node in inputs}
    results = rewritten(outputs, lambda node, _: node, own)
    return Network(
        {f"input_{k}": node for k, node in enumerate(own.values())},
        {f"output_{k}": node for k, node in enumerate(results)},
    )
