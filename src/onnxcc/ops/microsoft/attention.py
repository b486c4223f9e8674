"""onnxruntime's fused forms of attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxcc.dtypes import INT64
from onnxcc.errors import ModelError, UnsupportedError
from onnxcc.loops import (
    Index,
    Scalar,
    Tensor,
    cast,
    checked_indices,
    choose,
    replace,
    require,
    require_broadcastable,
    to_size,
    where,
)
from onnxcc.ops.arguments import constant_size, expect_rank, expect_shape
from onnxcc.ops.arithmetic import summed
from onnxcc.ops.attention import (
    Visibility,
    after_past,
    attention_weights,
    merge_heads,
    rotary_embedding,
    rotated,
    scores_of,
    split_heads,
    weighted_values,
)
from onnxcc.ops.gathering import gather
from onnxcc.ops.linear import matmul
from onnxcc.ops.microsoft.domain import microsoft_op, refuse_used
from onnxcc.ops.microsoft.quantized import matmul_integer_to_float
from onnxcc.ops.movement import expanded, inside, narrowed, picked, reshape, split, stacked
from onnxcc.ops.normalization import softmax
from onnxcc.symbolic import equal, maximum


def _padding(mask: Tensor, scores: Tensor, filler: float) -> Tensor:
    """What a mask adds to the scores. It holds flags, or ends and then perhaps starts."""
    batch, _, queries, keys = scores.shape
    expect_rank(mask, "a mask", 1, 3)
    starts = (
        mask.rank == 1
        and mask.size != batch
        and choose(equal(mask.size, 2 * batch), "its mask holds starts", False)
    )
    shapes = {1: (batch * (1 + starts),), 2: (batch, keys), 3: (batch, queries, keys)}
    require_broadcastable(mask.shape, shapes[mask.rank])
    flags = expanded(mask, shapes[mask.rank])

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
    *,
    mask_filter_value: float = -10000.0,
    scale: float | None = None,
    unidirectional: int = 0,
) -> Tensor:
    scores = scores_of(q, k, scale or None)[0]
    past = cast(k.shape[2] - q.shape[2], INT64)
    causal = Visibility(lambda _: past, right=0 if unidirectional else -1).mask(scores)
    padding = mask and _padding(mask, scores, mask_filter_value)
    weights = softmax(summed(scores, bias, padding, causal), 3)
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
        k, v = after_past(picked(past, 0, 0), k), after_past(picked(past, 0, 1), v)
    y = _attend(q, k, v, mask, bias, **attributes)
    return [y, stacked([k, v], 0)] if k.shape == v.shape else [y]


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
    projected = summed(matmul(x, weights), bias)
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
    **attributes: Any,
) -> list[Tensor]:
    refuse_used(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if key is None or value is None:
        raise UnsupportedError("has packed keys and values, which onnxcc does not support")
    parts = [query, key, value]
    if bias is not None:
        width = query.shape[-1]
        biases = split(bias, Tensor.of([width, width, bias.size - 2 * width]), outputs=3)
        # Keys and values that are already in heads come from a cache, and have their bias.
        parts = [summed(x, b) if x.rank == 3 else x for x, b in zip(parts, biases)]
    q, k, v = (x if x.rank == 4 else split_heads(x, num_heads) for x in parts)
    k, v = after_past(past_key, k), after_past(past_value, v)
    return [_attend(q, k, v, key_padding_mask, attention_bias, **attributes), k, v]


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
    return rotary_embedding(
        x,
        cos_cache,
        sin_cache,
        position_ids,
        interleaved=interleaved,
        num_heads=num_heads or constant_size(x.shape[-1] // (2 * cos_cache.shape[-1])),
        rotary_embedding_dim=rotary_embedding_dim,
    )


@microsoft_op("GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Tensor,
    cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float | None = None,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    **others: Any,
) -> list[Tensor]:
    used = {name: v for name, v in others.items() if v != "NONE" and "epsilon" not in name}
    refuse_used(head_sink=head_sink, smooth_softmax=smooth_softmax == 1, **used)
    refuse_used(**{"causal=0": not causal})
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if key and value:
        q, k, v = map(split_heads, (query, key, value), counts)
    else:
        q, k, v = split(split_heads(query, sum(counts)), Tensor.constant(counts), axis=1, outputs=3)
    batch, length = q.shape[0], q.shape[2]
    total = to_size(total_sequence_length.item(), "total")
    require(length <= total, "gets {} tokens and a total length of {}", length, total)
    lasts = reshape(seqlens_k, Tensor.of([batch]), allowzero=1)
    checked_indices(lasts, total, negative=False)
    # The first prompt starts at zero and may be padded. Later tokens end at their sample's length.
    starts = Tensor(
        [batch], INT64, lambda i: where(equal(length, total), 0, lasts[i].cast(INT64) + 1 - length)
    )
    start_of = checked_indices(starts, (past_key.shape[2] if past_key else 0) + 1, negative=False)
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ModelError("has do_rotary and lacks cos_cache or sin_cache")
        places = position_ids or Tensor((batch, length), INT64, lambda i: starts[i[0]] + i[1])
        cos, sin = gather(cos_cache, places), gather(sin_cache, places)
        q, k = (rotated(x, cos, sin, rotary_interleaved) for x in (q, k))

    def cached(past: Tensor | None, new: Tensor) -> Tensor:
        if past is not None:
            expect_shape(past, "a past", replace(new.shape, 2, *past.shape[2:3]))
        room = maximum(total, past.shape[2]) if past else total

        def element(i: Index) -> Scalar:
            step = i[2] - start_of(i[:1])
            old = where(step < 0, past[i], 0) if past else cast(0, new.dtype)
            return where(inside([step], [length]), new[replace(i, 2, step)], old)

        return Tensor(replace(new.shape, 2, room), new.dtype, element)

    k, v = cached(past_key, k), cached(past_value, v)
    scores = scores_of(q, narrowed(k, 2, 0, total), scale or None, softcap)[1]
    left = local_window_size - 1 if local_window_size > 0 else -1
    view = Visibility(starts.__getitem__, left, 0, lambda b: lasts[b].cast(INT64) + 1)
    mask = view.mask(scores)
    weights = attention_weights(summed(scores, attention_bias, mask), mask)
    return [merge_heads(weighted_values(weights, narrowed(v, 2, 0, total))).cast(query.dtype), k, v]
