"""Registration in the domain com.microsoft, and the conventions that its operators share."""

from functools import partial

from onnxcc.base.errors import UnsupportedError
from onnxcc.frontend.ops.arguments import expect_rank
from onnxcc.frontend.ops.movement import narrow, reshape_to
from onnxcc.frontend.ops.registry import op
from onnxcc.loops import Tensor, require
from onnxcc.symbolic import Dim

microsoft_op = partial(op, domain="com.microsoft")


def with_row_length(table: Tensor, name: str, length: Dim) -> Tensor:
    """Read a matrix as onnxruntime does: as contiguous rows of `length`, even if it is wider."""
    expect_rank(table, name, 2)
    rows, width = table.shape
    if width == length:
        return table
    require(length <= width, f"gets {name} with rows of {{}} and needs {{}}", width, length)
    return reshape_to(narrow(reshape_to(table, [table.size]), 0, 0, rows * length), (rows, length))


def refuse_used(**features: object) -> None:
    """Refuse a node that uses any of these inputs or attributes."""
    for name, value in features.items():
        if value:
            raise UnsupportedError(
                f"uses {name}, which onnxcc does not support; "
                "use the model as it was before onnxruntime optimized it"
            )
