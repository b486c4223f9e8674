"""Walks a traced block, with the branches and loops inside it."""

from __future__ import annotations

from collections.abc import Iterator

from onnxcc.loops.control import Branch, Repeat
from onnxcc.loops.scope import Block


def blocks_of(item: object) -> tuple[Block, ...]:
    if isinstance(item, Branch):
        return item.arms
    return (item.body,) if isinstance(item, Repeat) else ()


def items_of(block: Block) -> Iterator[object]:
    for item in block.items:
        yield item
        for inner in blocks_of(item):
            yield from items_of(inner)
