"""onnxruntime's fused forms of attention."""

from collections.abc import Sequence
from typing import Any

from onnxcc.base.dtypes import INT64
from onnxcc.frontend.ops.arguments import constant_size, expect_rank, expect_shape
from onnxcc.frontend.ops.arithmetic import add_terms
from onnxcc.frontend.ops.attention import (
    CausalMask,
    append_to_cache,
    attention_scores,
    merge_heads,
    rotary_embedding,
    split_heads,
    weighted_values,
)
from onnxcc.frontend.ops.linear import matmul
from onnxcc.frontend.ops.microsoft.domain import microsoft_op, refuse_used, with_row_length
from onnxcc.frontend.ops.microsoft.quantized import matmul_integer_to_float
from onnxcc.frontend.ops.movement import broadcast_to, index_axis, narrow, reshape_to, split, stack
from onnxcc.frontend.ops.normalization import softmax
from onnxcc.loops import (
    Index,
    Scalar,
    Tensor,
    cast,
    choose,
    require_broadcastable,
    where,
)
from onnxcc.symbolic import Dim, equal


def _padding(mask: Tensor, scores: Tensor, filler: float) -> Tensor:
    """The additive form of a padding mask, which holds either flags or each sample's end position.

    The ends may be followed by start positions, or by two lists of offsets, which are redundant.
    """
    batch, _, queries, keys = scores.shape
    refuse_used(**{"a mask of rank 4": mask.rank == 4})
    expect_rank(mask, "a mask", 1, 3)
    starts = False
    if mask.rank == 1 and mask.size != batch:
        if choose(equal(mask.size, 3 * batch + 2), "its mask holds offsets", False):
            mask = narrow(mask, 0, 0, batch)
        else:
            starts = choose(equal(mask.size, 2 * batch), "its mask holds starts", False)
    shapes = {1: (2 * batch if starts else batch,), 2: (batch, keys), 3: (batch, queries, keys)}
    require_broadcastable(mask.shape, shapes[mask.rank])
    flags = broadcast_to(mask, shapes[mask.rank])

    def element(i: Index) -> Scalar:
        if mask.rank == 1:
            seen = (flags[i[0]] > i[3]) & (flags[batch + i[0]] <= i[3] if starts else True)
        else:
            seen = flags[(i[0], i[3]) if mask.rank == 2 else (i[0], *i[2:])] > 0
        return where(seen, cast(0, scores.dtype), filler)

    return Tensor((batch, 1, queries if mask.rank == 3 else 1, keys), scores.dtype, element)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    past: Dim,
    *,
    mask_filter_value: float = -10000.0,
    scale: float | None = None,
    unidirectional: int = 0,
) -> Tensor:
    scores = attention_scores(q, k, scale or None)[0]
    queries, first = q.shape[2], cast(past, INT64)
    causal = CausalMask(lambda _: first, right=0 if unidirectional else -1).mask(scores)
    if (plain := causal) and past + queries != k.shape[2]:  # the last query sees any further keys
        causal = Tensor(plain.shape, plain.dtype, lambda i: where(i[2] < queries - 1, plain[i], 0))
    padding = mask and _padding(mask, scores, mask_filter_value)
    weights = softmax(add_terms(scores, bias, padding, causal), 3)
    return merge_heads(weighted_values(weights, v)).cast(q.dtype)


def _self_attention(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    refuse_used(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    parts = split(projected, Tensor.constant(qkv_hidden_sizes, INT64), axis=-1, outputs=3)
    q, k, v = (split_heads(part, num_heads) for part in parts)
    if past is not None:
        expect_shape(past, "a past", (2, *past.shape[1:5]))
        k, v = (
            append_to_cache(index_axis(past, 0, 0), k),
            append_to_cache(index_axis(past, 0, 1), v),
        )
    y = _attend(q, k, v, mask, bias, k.shape[2] - q.shape[2], **attributes)
    return [y, stack([k, v], 0)] if k.shape == v.shape else [y]


@microsoft_op("Attention")
def self_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    projected = add_terms(matmul(x, weights), bias)
    return _self_attention(projected, mask_index, past, attention_bias, **attributes)


@microsoft_op("QAttention")
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask_index: Tensor | None = None,
    x_zero_point: Tensor | None = None,
    weight_zero_point: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    projected = matmul_integer_to_float(
        x, weights, x_scale, weight_scale, x_zero_point, weight_zero_point, bias
    )
    return _self_attention(projected, mask_index, past, None, **attributes)


def _unpacked(x: Tensor, count: int) -> list[Tensor]:
    """[batch, length, heads, count, width] as `count` tensors of [batch, length, heads * width]."""
    expect_rank(x, "a packed input", 5)
    batch, length, heads, _, width = x.shape
    expect_shape(x, "a packed input", (batch, length, heads, count, width))
    return [reshape_to(index_axis(x, 3, k), (batch, length, heads * width)) for k in range(count)]


@microsoft_op("MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    outputs: int,
    **attributes: Any,
) -> list[Tensor]:
    refuse_used(**{"the output qk": outputs > 3})
    refuse_used(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if key is None:
        parts = _unpacked(query, 3)
    else:
        parts = [query, *(_unpacked(key, 2) if value is None else (key, value))]
    if bias is not None:
        width = parts[0].shape[-1]
        biases = split(bias, Tensor.of([width, width, bias.size - 2 * width]), outputs=3)
        # Keys and values that are already in heads come from a cache, and have their bias.
        parts = [add_terms(x, b) if x.rank == 3 else x for x, b in zip(parts, biases)]
    q, k, v = (x if x.rank == 4 else split_heads(x, num_heads) for x in parts)
    k, v = append_to_cache(past_key, k), append_to_cache(past_value, v)
    past = past_key.shape[2] if past_key else 0
    return [_attend(q, k, v, key_padding_mask, attention_bias, past, **attributes), k, v]


@microsoft_op("RotaryEmbedding")
def rotary_embedding_at_positions(
    x: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    refuse_used(is_packed_batching=is_packed_batching, scale=scale != 1)
    if position_ids.rank < 2:  # the first position alone
        first = position_ids.item()
        position_ids = Tensor((1, x.shape[-2]), INT64, lambda i: first + i[1])
    if half := rotary_embedding_dim // 2:
        cos_cache, sin_cache = (with_row_length(x, "a cache", half) for x in (cos_cache, sin_cache))
    return rotary_embedding(
        x,
        cos_cache,
        sin_cache,
        position_ids,
        interleaved=interleaved,
        num_heads=num_heads or constant_size(x.shape[-1] // (2 * cos_cache.shape[-1])),
        rotary_embedding_dim=rotary_embedding_dim,
    )
