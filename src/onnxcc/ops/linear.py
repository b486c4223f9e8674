"""Matrix products."""

from __future__ import annotations

from onnxcc.dtypes import computed_as
from onnxcc.errors import ModelError
from onnxcc.loops import (
    Index,
    Product,
    Scalar,
    Tensor,
    broadcast_shapes,
    elementwise,
    fold,
    require_broadcastable,
    require_equal,
)
from onnxcc.ops.arguments import expect_rank
from onnxcc.ops.movement import expanded, reshaped, transpose
from onnxcc.ops.registry import op


def matrix_product(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's matmul, left in the type that it is computed in."""
    if a.dtype != b.dtype or not a.rank or not b.rank:
        raise ModelError(
            f"cannot multiply {a.dtype} of rank {a.rank} by {b.dtype} of rank {b.rank}"
        )
    left = reshaped(a, (1, *a.shape) if a.rank == 1 else a.shape).cast(computed_as(a.dtype))
    right = reshaped(b, (*b.shape, 1) if b.rank == 1 else b.shape).cast(left.dtype)
    message = "multiplies rows of length {} by columns of length {}"
    depth = require_equal(left.shape[-1], right.shape[-2], message)
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left = expanded(left, (*batch, *left.shape[-2:]))
    shared = all(size == 1 for size in right.shape[:-2])
    right = (
        reshaped(right, right.shape[-2:]) if shared else expanded(right, batch + right.shape[-2:])
    )

    def element(i: Index) -> Scalar:
        outer = () if shared else i[:-2]
        return fold("add", [depth], lambda k: left[(*i[:-1], *k)] * right[(*outer, *k, i[-1])])

    rows, columns = left.shape[-2], right.shape[-1]
    result = Tensor((*batch, rows, columns), left.dtype, element, Product(left, right))
    return reshaped(result, (*batch, *[rows] * (a.rank > 1), *[columns] * (b.rank > 1)))


@op("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return matrix_product(a, b).cast(a.dtype)


@op("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    for matrix in (a, b):
        expect_rank(matrix, "matrices", 2)
    result = matrix_product(transpose(a) if transA else a, transpose(b) if transB else b)
    if alpha != 1:
        result = result.map(lambda v: v * alpha)
    if c is not None and beta != 0:
        require_broadcastable(c.shape, result.shape)
        result = elementwise(lambda v, w: v + w.cast(v.dtype) * beta, result, c)
    return result.cast(a.dtype)
