"""Walks and revises a traced block, with the branches and loops inside it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from onnxcc.loops import Index, Scalar, Tensor
from onnxcc.loops.control import Branch, Repeat
from onnxcc.loops.rewrite import loads
from onnxcc.loops.scope import Block, Scope


def blocks_of(item: object) -> tuple[Block, ...]:
    if isinstance(item, Branch):
        return item.arms
    return (item.body,) if isinstance(item, Repeat) else ()


def items_of(block: Block) -> Iterator[object]:
    for item in block.items:
        yield item
        for inner in blocks_of(item):
            yield from items_of(inner)


def revise(scope: Scope, block: Block, visit: Callable[[Tensor], None]) -> None:
    """Visit each tensor that a run computes. Those that a visit makes go just before it."""
    items, block.items = block.items, []
    with scope.nested(block):
        for item in items:
            for inner in blocks_of(item):
                revise(scope, inner, visit)
            if isinstance(item, Tensor) and not item.is_constant and 0 not in item.shape:
                scope.origin = item.origin
                visit(item)
            block.items.append(item)


def redefine(tensor: Tensor, element: Callable[[Index], Scalar]) -> None:
    """Give a tensor another definition of the same values, which its readers then use."""
    tensor.body, tensor.structure = element(tensor.index), None
    tensor.sources = tuple(dict.fromkeys(load.detail for load in loads(tensor.body)))


def follow(block: Block, followers: dict[object, list[Tensor]]) -> None:
    """Put tensors that are in no block behind the items that they are listed under."""
    block.items = [x for item in block.items for x in (item, *followers.pop(item, ()))]
