"""Sees through tensors that only rearrange another, so that they can be strided views of it."""

from collections.abc import Sequence

from onnxcc import symbolic
from onnxcc.compiler.ir.buffers import Buffer, View
from onnxcc.compiler.ir.loop_transforms import counters, loops_over
from onnxcc.compiler.kernels import Operand
from onnxcc.compiler.kernels.kernel import is_merged
from onnxcc.compiler.schedule import Source
from onnxcc.loops import Tensor
from onnxcc.symbolic import Dim, Expr

_LONGEST = 16  # rearrangements in a row that are looked through


def is_movement(tensor: Tensor) -> bool:
    body = tensor.body
    plain = body is not None and body.op == "load" and not body.children
    return plain and not tensor.is_constant and tensor.structure is None


def source_of(tensor: Tensor, through: bool = True) -> Source:
    index = counters(tensor.shape)
    base, place = tensor, index
    for _ in range(_LONGEST * through):
        if not is_movement(base) or (element := base.at(place)).op != "load":
            break
        base, place = element.detail, element.dims
    return Source(index, base, place)


def order_for(source: Source, order: Sequence[int]) -> tuple[int, ...]:
    """The layout of the base under which the tensor has the given one, as far as any does."""
    depth = {i.atom: order.index(axis) for axis, i in enumerate(source.at) if isinstance(i, Expr)}

    def innermost(axis: int) -> int:
        return max(
            (depth.get(leaf, -1) for leaf in symbolic.leaves(source.place[axis])), default=-1
        )

    return tuple(sorted(range(source.base.rank), key=innermost))


def view_for(operand: Operand, source: Source, base: View) -> View | None:
    """The operand as a view into its base, if there is one of the kind that it asks for."""
    shape, offset = operand.shape, base.address(source.place)
    variables = {loop.variable for loop in loops_over(source.at, shape)}
    strides: list[Dim] = []
    for i in source.at:
        line = (
            symbolic.split_linear(offset, i.atom) if isinstance(i, Expr) and i.atom else (0, offset)
        )
        if line is None or not variables.isdisjoint(symbolic.leaves(line[0])):
            return None
        strides.append(line[0])
        offset = line[1]
    if operand.order and shape[operand.order[-1]] != 1 and strides[operand.order[-1]] != 1:
        return None
    if not is_merged(strides, shape, operand.merged):
        return None
    return View(base.buffer, offset, tuple(strides))


def trial_view(tensor: Tensor, order: Sequence[int]) -> View:
    """A dense view with no memory behind it, for asking what addresses a layout would give."""
    return View.dense(Buffer(tensor.name, tensor.dtype, tensor.shape), tensor.shape, order)
