"""Matrix products."""

from onnxcc.base.dtypes import FLOAT64, INT64, computed_as
from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops.arguments import expect_rank
from onnxcc.frontend.ops.movement import broadcast_to, move_axis, reshape_to, with_size
from onnxcc.frontend.ops.registry import op
from onnxcc.loops import (
    Index,
    Product,
    Routine,
    Scalar,
    Tensor,
    broadcast_shapes,
    elementwise,
    fold,
    require_broadcastable,
    require_equal,
)
from onnxcc.symbolic import Dim


def matrix_product(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's matmul. The result stays in the type in which arithmetic is done."""
    if a.dtype != b.dtype or not a.rank or not b.rank:
        raise ModelError(
            f"cannot multiply {a.dtype} of rank {a.rank} by {b.dtype} of rank {b.rank}"
        )
    left = reshape_to(a, (1, *a.shape) if a.rank == 1 else a.shape).cast(computed_as(a.dtype))
    right = reshape_to(b, (*b.shape, 1) if b.rank == 1 else b.shape).cast(left.dtype)
    message = "multiplies rows of length {} by columns of length {}"
    depth = require_equal(left.shape[-1], right.shape[-2], message)
    left = with_size(left, left.rank - 1, depth)
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left = broadcast_to(left, (*batch, *left.shape[-2:]))
    shared = all(size == 1 for size in right.shape[:-2])
    right = (
        reshape_to(right, right.shape[-2:])
        if shared
        else broadcast_to(right, batch + right.shape[-2:])
    )
    rows, columns = left.shape[-2], right.shape[-1]
    kept = [size for size, operand in ((rows, a), (columns, b)) if operand.rank > 1]
    return reshape_to(unchecked_product(left, right, depth), (*batch, *kept))


def unchecked_product(left: Tensor, right: Tensor, depth: Dim, zero: int = 0) -> Tensor:
    """`(left - zero) @ right` in the type of `right`: a matrix, or one with the same batch axes."""

    def element(i: Index) -> Scalar:
        def term(k: Index) -> Scalar:
            value = left[(*i[:-1], *k)].cast(right.dtype) - zero
            return value * right[(*i[: right.rank - 2], *k, i[-1])]

        return fold("add", [depth], term)

    shape = (*left.shape[:-1], right.shape[-1])
    return Tensor(shape, right.dtype, element, Product(left, right, zero))


def matrix_transpose(x: Tensor) -> Tensor:
    """Swap the last two axes. A vector is returned unchanged."""
    return x if x.rank < 2 else move_axis(x, -1, -2)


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
    expect_rank(b, "a matrix", 2)
    result = matrix_product(
        matrix_transpose(a) if transA else a, matrix_transpose(b) if transB else b
    )
    if alpha != 1:
        result = result.map(lambda v: v * alpha)
    if c is not None and beta != 0:
        require_broadcastable(c.shape, result.shape)
        result = elementwise(lambda v, w: v + w.cast(v.dtype) * beta, result, c)
    return result.cast(a.dtype)


@op("Det")
def determinant(x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting."""
    expect_rank(x, "matrices", 2, 99)
    n = require_equal(x.shape[-2], x.shape[-1], "needs square matrices and gets {} by {}")
    with Routine() as routine:
        result, work = routine.tensor(x.shape[:-2], x.dtype), routine.tensor((n, n), FLOAT64)
        with routine.loops(x.shape[:-2]) as batch:
            with routine.loops((n, n)) as i:
                routine.store(work, i, x[(*batch, *i)])
            total = routine.local(1, FLOAT64)
            with routine.loop(n) as k:
                best = routine.local(k, INT64)
                with routine.loop(n - k) as j:
                    rival = work[k + j, k]
                    with routine.when((abs(rival) > abs(work[best.index, k])) | ~rival.eq(rival)):
                        best.set(k + j)
                with routine.when(best.value > k), routine.loop(n) as j:  # swap, negating one row
                    held = routine.local(work[k, j])
                    routine.store(work, (k, j), work[best.index, j])
                    routine.store(work, (best.index, j), -held.value)
                total.set(total.value * work[k, k])
                with routine.when(~work[k, k].eq(0)), routine.loop(n - k - 1) as row:
                    factor = routine.local(work[k + 1 + row, k] / work[k, k])
                    with routine.loop(n - k) as j:
                        place = (k + 1 + row, k + j)
                        routine.store(work, place, work[place] - factor.value * work[k, k + j])
            routine.store(result, batch, total.value)
    return result
