"""onnxruntime's fused operators, defined by their parts. The scheduler fuses those again."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from onnxcc.base.dtypes import FLOAT32, INT32, INT64
from onnxcc.frontend.ops.activations import activation_definition, gelu, named_activation, selu
from onnxcc.frontend.ops.arguments import dtype_of, expect_length, expect_rank, expect_shape
from onnxcc.frontend.ops.arithmetic import add_terms, clip, to_compute_type
from onnxcc.frontend.ops.blocks import triangle
from onnxcc.frontend.ops.convolution import conv
from onnxcc.frontend.ops.gathering import gather, gather_nd
from onnxcc.frontend.ops.linear import gemm, matrix_product, matrix_transpose
from onnxcc.frontend.ops.microsoft.domain import microsoft_op
from onnxcc.frontend.ops.movement import move_axis, reshape_to, split
from onnxcc.frontend.ops.normalization import (
    group_normalization,
    layer_normalization,
    root_mean_square,
)
from onnxcc.frontend.ops.reduction import reduce_axes
from onnxcc.frontend.ops.registry import op
from onnxcc.frontend.ops.sampling import grid_sample
from onnxcc.loops import Scalar, Tensor, elementwise

microsoft_op("GatherND")(gather_nd)
microsoft_op("GridSample")(grid_sample)
microsoft_op("Trilu")(triangle)


def channels_first(function: Callable[[Tensor], Tensor], x: Tensor, channels_last: int) -> Tensor:
    """Apply a function of [N, C, ...] to a tensor that may be [N, ..., C]."""
    return move_axis(function(move_axis(x, -1, 1)), 1, -1) if channels_last else function(x)


def _activated(x: Tensor, name: str | None, parameters: Sequence[float]) -> Tensor:
    if not name:
        return x
    if name == "Clip":
        expect_length(parameters, "limits for Clip", 2)
        return clip(x, *(Tensor.constant(limit, FLOAT32) for limit in parameters))
    return x.map(named_activation(name, iter(parameters[:1]), iter(parameters[1:])))


@microsoft_op("FusedConv")
def fused_conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    z: Tensor | None = None,
    *,
    activation: str | None = None,
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Tensor:
    return _activated(add_terms(conv(x, w, b, **geometry), z), activation, activation_params)


@microsoft_op("FusedGemm")
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str | None = None,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Tensor:
    y = gemm(a, b, c, **attributes)
    if activation == "Selu":
        given = {"alpha": activation_alpha, "gamma": activation_gamma}
        return selu(y, **{name: value for name, value in given.items() if value is not None})
    if not activation:
        return y
    return activation_definition(activation)(y, alpha=activation_alpha, beta=activation_beta)


@microsoft_op("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, batch: int, matrix: int) -> Tensor:
        x = move_axis(x, 0, -2) if batch else x
        return matrix_transpose(x) if matrix else x

    y = matrix_product(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return (y if alpha == 1 else y.map(lambda v: v * alpha)).cast(a.dtype)


@microsoft_op("Gelu", "BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(add_terms(to_compute_type(x), bias)).cast(x.dtype)


@microsoft_op("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(add_terms(to_compute_type(x), bias), approximate="tanh").cast(x.dtype)


microsoft_op("QuickGelu")(partial(activation_definition("Swish"), alpha=1.702))


@microsoft_op("BiasSplitGelu")
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    value, gate = split(add_terms(x, bias), axis=-1, outputs=2)
    return elementwise(Scalar.__mul__, value, gelu(gate))


@microsoft_op("BiasAdd")
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return add_terms(x, bias, skip)


@microsoft_op("GroupNorm")
def group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    normalize = partial(
        group_normalization, scale=gamma, bias=beta, num_groups=groups, epsilon=epsilon
    )
    return _activated(
        channels_first(normalize, x, channels_last), "Swish" if activation else None, ()
    )


@op("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    y, factor = root_mean_square(x, scale, axis, epsilon)
    return y, factor.cast(dtype_of(stash_type))


@microsoft_op("SkipLayerNormalization")
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = add_terms(to_compute_type(x), skip, bias)
    y, mean, factor = layer_normalization(total, gamma, beta, epsilon=epsilon)
    return [y.cast(x.dtype), mean, factor, total.cast(x.dtype)]


@microsoft_op("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    total = add_terms(to_compute_type(x), skip, bias)
    y, factor = simplified_layer_normalization(total, gamma, epsilon=epsilon)
    return [y, Tensor(factor.shape, factor.dtype, lambda _: 0), factor, total.cast(x.dtype)]


@microsoft_op("EmbedLayerNormalization")
def embed_layer_normalization(
    input_ids: Tensor,
    segment_ids: Tensor | None,
    word_embedding: Tensor,
    position_embedding: Tensor,
    segment_embedding: Tensor | None,
    gamma: Tensor,
    beta: Tensor | None = None,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    expect_rank(input_ids, "token ids", 2)
    positions = position_ids or Tensor(input_ids.shape[1:], INT64, lambda i: i[0])
    total = add_terms(
        to_compute_type(gather(word_embedding, input_ids)),
        gather(position_embedding, positions),
        segment_ids and segment_embedding and gather(segment_embedding, segment_ids),
    )
    if mask is None:
        lengths = Tensor(input_ids.shape[:1], INT32, lambda _: 0)
    else:
        expect_shape(mask, "a mask", input_ids.shape)
        lengths = reshape_to(
            reduce_axes(mask.map(lambda v: v.eq(1), INT32), "add", [1]), mask.shape[:1]
        )
    y = layer_normalization(total, gamma, beta, epsilon=epsilon)[0]
    return [y.cast(word_embedding.dtype), lengths, total.cast(word_embedding.dtype)]
