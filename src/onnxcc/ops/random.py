"""Random operators and Dropout.

Generated code keeps no state, so a number is a hash of the node's seed and the element's position,
and every run draws the same ones.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxcc.dtypes import BOOL, FLOAT64, INT64, UINT64
from onnxcc.errors import UnsupportedError
from onnxcc.loops import (
    Index,
    Scalar,
    Tensor,
    apply,
    cast,
    flatten_index,
    require,
    to_size,
)
from onnxcc.loops.scope import current_scope
from onnxcc.ops.arguments import dtype_of, expect_rank
from onnxcc.ops.movement import reshaped
from onnxcc.ops.reduction import arg_extreme
from onnxcc.ops.registry import op
from onnxcc.symbolic import Dim, equal

_MIXING = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))  # SplitMix64's


def _uniform(shape: Sequence[Dim], seed: float | None) -> Callable[[Index], Scalar]:
    """For each index a float64 strictly between zero and one."""
    scope = current_scope()
    if scope.block is not scope.root:
        raise UnsupportedError(
            "draws random numbers inside a Loop or an If; pass them to the model as an input"
        )
    name = scope.origin if seed is None else seed
    stream = repr((name, scope.count(("random", scope.origin)))).encode()
    key = int.from_bytes(hashlib.blake2b(stream, digest_size=8).digest(), "little")

    def draw(i: Index) -> Scalar:
        bits = cast(flatten_index(i, shape), INT64).cast(UINT64) * 0x9E3779B97F4A7C15 + key
        for shift, factor in _MIXING:
            bits = (bits ^ apply("shr", bits, shift)) * factor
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
    draw = _uniform(shape, seed)
    return Tensor(shape, dtype_of(dtype), lambda i: draw(i) * (high - low) + low)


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

    return Tensor(shape, dtype_of(dtype), element)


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
    return Tensor(x.shape, kind, lambda i: draw(i) < x[i].cast(FLOAT64))


@op("Multinomial")
def multinomial(
    x: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    """The class whose log-probability is greatest once Gumbel noise is added."""
    expect_rank(x, "an input", 2)
    shape = (x.shape[0], sample_size, x.shape[1])
    draw = _uniform(shape, seed)
    noisy = Tensor(
        shape, FLOAT64, lambda i: x[i[0], i[2]].cast(FLOAT64) - apply("log", -apply("log", draw(i)))
    )
    return reshaped(arg_extreme(noisy, "max", 2), shape[:2]).cast(dtype_of(dtype))


@op("Dropout", since=10)
def dropout(
    data: Tensor,
    ratio: Tensor | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    if training_mode is not None:
        drops = training_mode.item().cast(BOOL) & (ratio.item() > 0 if ratio else True)
        message = "is in training mode; export the model for inference"
        if (dropping := to_size(drops, "training")) == 1:
            raise UnsupportedError(message)
        require(equal(dropping, 0), message)
    return data, Tensor(data.shape, BOOL, lambda _: True)


@op("Dropout")
def dropout_with_numeric_mask(data: Tensor, *, ratio: float = 0.5) -> tuple[Tensor, Tensor]:
    return data, dropout(data)[1].cast(data.dtype)
