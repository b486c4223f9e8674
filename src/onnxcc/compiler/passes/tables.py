"""Keeps compact tables compact: a lookup converts the rows that it takes, and not all of them."""

from onnxcc.compiler.kernels.stored_weights import unfolded
from onnxcc.compiler.passes.blocks import computed_tensors, redefine
from onnxcc.compiler.schedule import Schedule
from onnxcc.loops import Scalar, Tensor
from onnxcc.loops.rewrite import Rewriter, loads
from onnxcc.loops.scalar import Opaque
from onnxcc.symbolic import leaves

_LEAST_SAVING = 1 << 14  # bytes


def look_up_stored_tables(schedule: Schedule) -> None:
    for tensor in computed_tensors(schedule.facts.scope.root):
        if tensor.body is not None and tensor.body.op == "load":
            _unfold(tensor, tensor.body)


def _unfold(tensor: Tensor, lookup: Scalar) -> None:
    table: Tensor = lookup.detail
    by_data = any(isinstance(leaf, Opaque) for dim in lookup.dims for leaf in leaves(dim))
    if not by_data or table.body is None or _bytes(table) < _LEAST_SAVING:
        return
    element = unfolded(table[table.index])
    stored = {load.detail for load in loads(element)}
    saving = _bytes(table) - sum(map(_bytes, stored))
    if saving >= _LEAST_SAVING and all(each.is_constant for each in stored):
        redefine(tensor, lambda _: Rewriter(table.bindings(lookup.dims))(element))


def _bytes(tensor: Tensor) -> int:
    return tensor.nominal_size * tensor.dtype.itemsize
