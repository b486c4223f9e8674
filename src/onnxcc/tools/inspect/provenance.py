"""Traces each size of each tensor back to the nodes that set it, for `inspect --why`."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir

from onnxcc import symbolic
from onnxcc.base.dtypes import INT64
from onnxcc.base.errors import quote
from onnxcc.frontend.infer.tracer import origin_of
from onnxcc.loops import Tensor
from onnxcc.symbolic import Dim, show, show_shape

_ATTRIBUTES = ("kernel_shape", "strides", "pads", "dilations", "axis", "axes", "perm")
_WEIGHTS_AXIS = {"Conv": 1, "ConvTranspose": 1, "Gemm": 1}  # this output axis is the weights'
_SHOWN = 8  # the most inputs, and the most elements of one, that are printed


class Reason(NamedTuple):
    """Where an axis gets its size: `source` is a (tensor, axis), and `text` is empty for a copy."""

    size: str
    text: str
    source: tuple[str, int] | None
    symbols: list[str]


def reasons(graph: ir.Graph, tensors: Mapping[str, Tensor]) -> dict[str, list[Reason]]:
    """A reason for every axis of the inputs and node outputs that are among `tensors`."""
    found = {}
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        if (tensor := tensors.get(name := value.name or "")) is None:
            continue
        node = value.producer()
        found[name] = [
            Reason(
                show(dim),
                *(
                    _step(node, tensor, axis, tensors)
                    if node
                    else (f"is axis {axis} of input {quote(name)}", None)
                ),
                sorted(show(leaf.expr) for leaf in symbolic.leaves(dim)),
            )
            for axis, dim in enumerate(tensor.shape)
        ]
    return found


def chain(all_reasons: Mapping[str, list[Reason]], name: str, axis: int) -> Iterator[Reason]:
    """Follow an axis back through the nodes that changed its size, the last one first."""
    place: tuple[str, int] | None = (name, axis)
    while place:
        reason = all_reasons[place[0]][place[1]]
        if reason.text:
            yield reason
        place = reason.source


def _step(
    node: ir.Node, result: Tensor, axis: int, tensors: Mapping[str, Tensor]
) -> tuple[str, tuple[str, int] | None]:
    dim = result.shape[axis]
    axes = [
        (value.name, at, size, at - tensor.rank == axis - result.rank)
        for value in node.inputs
        if value and value.name and (tensor := tensors.get(value.name)) is not None
        for at, size in enumerate(tensor.shape)
    ]
    axes.sort(key=lambda entry: not entry[3])
    # Equal symbolic sizes are related. Equal numbers may be a coincidence unless the axes align.
    for name, at, size, aligned in axes:
        if size == dim and (aligned or not isinstance(dim, int)):
            return "", (name, at)
    related = ((name, at) for name, at, size, aligned in axes if _share(size, dim, aligned))
    operands = [_operand(value, tensors) for value in node.inputs[:_SHOWN] if value]
    operands += [f"{k}={a.value}" for k, a in node.attributes.items() if k in _ATTRIBUTES]
    given = f" from {', '.join(operands)}" if operands else ""
    from_weights = _WEIGHTS_AXIS.get(node.op_type) == axis
    return f"is set by {origin_of(node)}{given}", None if from_weights else next(related, None)


def _share(earlier: Dim, dim: Dim, aligned: bool) -> bool:
    if isinstance(dim, int):
        return aligned and isinstance(earlier, int) and earlier % max(dim, 1) == 0 and dim > 1
    return bool(symbolic.leaves(earlier) & symbolic.leaves(dim))


def _operand(value: ir.Value, tensors: Mapping[str, Tensor]) -> str:
    """Describe an input: by its values if it is short, like a shape, and else by its shape."""
    tensor = tensors.get(value.name or "")
    if tensor is None:
        stored = value.const_value
        if stored is not None and stored.size <= _SHOWN and len(stored.shape) < 2:
            return f"values {stored.numpy().tolist()}"
        return f"shape {list(stored.shape) if stored is not None else 'unknown'}"
    short = tensor.rank < 2 and isinstance(tensor.size, int) and tensor.size <= _SHOWN
    if short and tensor.is_constant:
        return f"values {tensor.numpy().tolist()}"
    if short and tensor.dtype == INT64:
        items = tensor.items()
        if all(item.op in ("index", "const") for item in items):
            return f"values {show_shape(i.dims[0] if i.dims else int(i.detail) for i in items)}"
    return f"shape {show_shape(tensor.shape)}"
