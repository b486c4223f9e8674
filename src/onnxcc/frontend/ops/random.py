"""Random operators and Dropout.

The generator is counter-based: each number is a hash of the seed, the run count, the iteration of
each enclosing loop and the element's position. So results do not depend on threads or target.
"""

import hashlib
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import BOOL, FLOAT64, INT64, UINT64, computed_as
from onnxcc.frontend.ops.arguments import dtype_of, expect_rank
from onnxcc.frontend.ops.movement import reshape_to
from onnxcc.frontend.ops.reduction import arg_extreme
from onnxcc.frontend.ops.registry import op
from onnxcc.loops import (
    Index,
    Scalar,
    Tensor,
    apply,
    cast,
    const,
    elementwise,
    flatten_index,
    to_size,
    where,
)
from onnxcc.loops.control import Assign
from onnxcc.loops.scalar import is_const
from onnxcc.loops.scope import Block, current_scope
from onnxcc.symbolic import Dim

_MIXING = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))  # SplitMix64's


def _hashed(key: Scalar, counter: Scalar | Dim) -> Scalar:
    """Output number `counter` of a SplitMix64 generator seeded with `key`."""
    word = counter if isinstance(counter, Scalar) else cast(counter, INT64).cast(UINT64)
    bits = word * 0x9E3779B97F4A7C15 + key
    for shift, factor in _MIXING:
        bits = (bits ^ apply("shr", bits, shift)) * factor
    return bits


def _drawn_once(tensor: Tensor) -> Tensor:
    """Force the tensor into memory, so that it is neither constant-folded nor recomputed."""
    stored = Tensor(tensor.shape, tensor.dtype)
    current_scope().block.items.append(Assign(stored, tensor))
    return stored


def _key(seed: float | None) -> Scalar:
    """The generator's key for this evaluation of the node. A `seed` attribute takes precedence."""
    scope = current_scope()
    if scope.random is None:
        with scope.nested(scope.root):
            scope.random = Tensor([2], UINT64)
    name = scope.origin if seed is None else seed
    stream = repr((name, scope.count(("random", scope.origin)))).encode()
    key = const(int.from_bytes(hashlib.blake2b(stream, digest_size=8).digest(), "little"), UINT64)
    if seed is None:
        key = _hashed(key, scope.random[0])
    key = _hashed(key, scope.random[1])
    block: Block | None = scope.block
    while block is not None:
        if block.iteration is not None:
            key = _hashed(key, block.iteration.expr)
        block = block.parent
    return _drawn_once(Tensor((), UINT64, lambda _: key))[()]


def _uniform(shape: Sequence[Dim], seed: float | None) -> Callable[[Index], Scalar]:
    """For each index a float64 strictly between zero and one."""
    key = _key(seed)

    def draw(i: Index) -> Scalar:
        bits = _hashed(key, flatten_index(i, shape))
        return (apply("shr", bits, 12).cast(FLOAT64) + 0.5) * 2.0**-52

    return draw


@op("RandomUniform")
def random_uniform(
    *,
    shape: Sequence[Dim],
    dtype: int = 1,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Tensor:
    draw, kind = _uniform(shape, seed), dtype_of(dtype)
    # Rounding to the result's type must not reach `high`, which the range leaves out.
    top = float(np.nextafter(kind.type(high), kind.type(low))) if low < high else low
    return _drawn_once(
        Tensor(shape, kind, lambda i: apply("min", draw(i) * (high - low) + low, top))
    )


@op("RandomNormal")
def random_normal(
    *,
    shape: Sequence[Dim],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    draw = _uniform((*shape, 2), seed)

    def element(i: Index) -> Scalar:  # the Box-Muller transform
        radius = apply("sqrt", apply("log", draw((*i, 0))) * -2)
        return radius * apply("cos", draw((*i, 1)) * (2 * math.pi)) * scale + mean

    return _drawn_once(Tensor(shape, dtype_of(dtype), element))


def _like(definition: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def like(x: Tensor, *, dtype: int | None = None, **attributes: float) -> Tensor:
        return definition(
            shape=x.shape, dtype=dtype or ir.DataType.from_numpy(x.dtype), **attributes
        )

    return like


op("RandomUniformLike")(_like(random_uniform))
op("RandomNormalLike")(_like(random_normal))


@op("Bernoulli")
def bernoulli(x: Tensor, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    draw = _uniform(x.shape, seed)
    kind = dtype_of(dtype) if dtype else x.dtype
    return _drawn_once(Tensor(x.shape, kind, lambda i: draw(i) < x[i].cast(FLOAT64)))


@op("Multinomial")
def multinomial(
    x: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    """Sample by the Gumbel-max trick: the argmax of the log-probabilities plus Gumbel noise."""
    expect_rank(x, "an input", 2)
    shape = (x.shape[0], sample_size, x.shape[1])
    draw = _uniform(shape, seed)
    noisy = Tensor(
        shape, FLOAT64, lambda i: x[i[0], i[2]].cast(FLOAT64) - apply("log", -apply("log", draw(i)))
    )
    return _drawn_once(reshape_to(arg_extreme(noisy, "max", 2), shape[:2]).cast(dtype_of(dtype)))


@op("Dropout", since=10)
def dropout(
    data: Tensor,
    ratio: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    share = ratio.item().cast(FLOAT64) if ratio else const(0.5, FLOAT64)
    dropping = to_size(training_mode.item().cast(BOOL), "training") if training_mode else 0
    if dropping == 0 or is_const(share, 0):
        return data, Tensor(data.shape, BOOL, lambda _: True)
    draw, working = _uniform(data.shape, seed), computed_as(data.dtype)
    mask = _drawn_once(Tensor(data.shape, BOOL, lambda i: where(dropping, draw(i) > share, True)))
    gain = where(dropping, 1 / (1 - share.cast(working)), 1)
    return elementwise(lambda v, kept: v.cast(working) * where(kept, gain, 0), data, mask), mask


@op("Dropout")
def dropout_with_numeric_mask(data: Tensor, *, ratio: float = 0.5) -> tuple[Tensor, Tensor]:
    return data, dropout(data)[1].cast(data.dtype)
