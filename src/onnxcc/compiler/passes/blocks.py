"""Walks and revises a traced block, with the branches and loops inside it."""

from collections.abc import Callable, Iterator

from onnxcc.loops import Index, Routine, Scalar, Tensor
from onnxcc.loops.control import Repeat, blocks_of, items_of
from onnxcc.loops.rewrite import loads
from onnxcc.loops.routine import Store
from onnxcc.loops.scalar import from_dim
from onnxcc.loops.scope import Block, Define, Scope


def computed_tensors(block: Block) -> list[Tensor]:
    return [item for item in items_of(block) if isinstance(item, Tensor) and not item.is_constant]


def expressions_of(item: object) -> Iterator[Scalar]:
    """Those that an item other than a tensor evaluates."""
    if isinstance(item, Define):
        yield item.value
    elif isinstance(item, Repeat) and item.condition is not None:
        yield item.condition
    elif isinstance(item, Routine):
        for statement in item.statements():
            yield statement.value
            if isinstance(statement, Store):
                yield from map(from_dim, statement.index)


def revise(scope: Scope, block: Block, visit: Callable[[Tensor], None]) -> None:
    """Visit each tensor that a run computes. Those that a visit makes go just before it."""
    items, block.items = block.items, []
    with scope.active(), scope.nested(block):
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
