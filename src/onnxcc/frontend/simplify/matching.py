"""Helpers with which a rewrite rule matches its pattern. They raise `Declined` on a mismatch."""

from typing import Any

import onnx_ir as ir


class Declined(Exception):
    """A rule does not apply. The text, if there is one, says why."""


def need[Known](fact: Known | None, reason: str = "its shape is not known") -> Known:
    """Return `fact`, or decline the rule if it is None."""
    if fact is None:
        raise Declined(reason)
    return fact


def only_if(condition: object, reason: str = "") -> None:
    if not condition:
        raise Declined(reason)


def operand(node: ir.Node, position: int) -> ir.Value | None:
    """The input at a position, or None if it is left out."""
    return node.inputs[position] if position < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def producer_of(value: ir.Value | None, *op_types: str) -> ir.Node:
    """The node that produces a value. Declines unless it is one of these ONNX operators."""
    node = need(need(value).producer())
    only_if(not node.domain and node.op_type in op_types)
    return node


def has_one_use(value: ir.Value | None) -> bool:
    """Whether a value has one consumer, so that its producer dies with that consumer."""
    return value is not None and len(value.uses()) == 1 and not value.is_graph_output()


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()
