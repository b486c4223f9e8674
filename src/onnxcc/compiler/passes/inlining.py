"""Substitutes the definitions of fused tensors for their loads, keeping each one's rounding."""

from onnxcc.base.dtypes import FLOATS, computed_as
from onnxcc.compiler.schedule import Schedule
from onnxcc.loops import Index, Scalar, Tensor, apply
from onnxcc.loops.rewrite import Rewriter

_TRANSPARENT = ("neg", "abs", "select", "guard", "cast")  # a C compiler may contract through them
_ADDING = ("add", "sub", "reduce", "sin", "cos")


def inline(schedule: Schedule, value: Scalar) -> Scalar:
    """A tensor that ends in a product is marked `rounded` where another adds to it.

    Otherwise the C compiler could fuse the two, and `x * k - max(x * k)` would not reach zero.
    """
    done: dict[Scalar, Scalar] = {}

    def load(old: Scalar, index: Index) -> Scalar:
        tensor: Tensor = old.detail
        element = tensor[index]
        if element.op != "load" or tensor not in schedule.inlined or tensor.body is None:
            return element
        if element not in done:
            body = _Inliner(tensor.bindings(element.dims), load)(tensor.body)
            if schedule.inlined[tensor]:
                body = body.cast(computed_as(tensor.dtype)).cast(tensor.dtype)
            done[element] = apply("rounded", body) if _ends_in_product(body) else body
        return done[element]

    return _unmarked(_Inliner({}, load)(value))


def _ends_in_product(node: Scalar) -> bool:
    if node.dtype not in FLOATS or (node.op == "cast" and computed_as(node.dtype) != node.dtype):
        return False
    return node.op == "mul" or (node.op in _TRANSPARENT and any(map(_ends_in_product, node.args)))


def _unmarked(node: Scalar) -> Scalar:
    return node.args[0] if node.op == "rounded" else node


class _Inliner(Rewriter):
    """Drops the marks that are read by something which cannot be contracted."""

    def rebuild(self, node: Scalar) -> Scalar:
        node = super().rebuild(node)
        if node.op in _ADDING or not any(arg.op == "rounded" for arg in node.args):
            return node
        return Scalar(node.op, node.dtype, tuple(map(_unmarked, node.args)), node.dims, node.detail)
