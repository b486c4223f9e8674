"""Scaled dot-product attention and rotary position embeddings."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from onnxcc.base import limits
from onnxcc.base.dtypes import BOOL, FLOAT64, INT32, INT64, DType, computed_as
from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops.activations import clamp
from onnxcc.frontend.ops.arguments import dtype_of, expect_rank, expect_shape, one_of
from onnxcc.frontend.ops.arithmetic import add_terms
from onnxcc.frontend.ops.gathering import gather
from onnxcc.frontend.ops.linear import matrix_product, matrix_transpose
from onnxcc.frontend.ops.movement import broadcast_to, concat, move_axis, pad_with, reshape_to
from onnxcc.frontend.ops.normalization import softmax
from onnxcc.frontend.ops.reduction import reduce_axes
from onnxcc.frontend.ops.registry import op
from onnxcc.loops import (
    Index,
    Scalar,
    Tensor,
    apply,
    broadcast_index,
    cast,
    elementwise,
    replace,
    require,
    require_broadcastable,
    require_equal,
    where,
)
from onnxcc.loops.scope import assume
from onnxcc.symbolic import Dim, all_of, equal, maximum, select


def split_heads(x: Tensor, heads: int | None) -> Tensor:
    """[batch, length, heads * width] as [batch, heads, length, width]."""
    expect_rank(x, "an input", 3)
    if not heads or heads < 0:
        raise ModelError("needs the number of heads for an input of rank 3")
    require(equal(x.shape[2] % heads, 0), f"cannot divide {{}} into {heads} heads", x.shape[2])
    return move_axis(reshape_to(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def merge_heads(x: Tensor) -> Tensor:
    return reshape_to(move_axis(x, 1, 2), (x.shape[0], x.shape[2], x.shape[1] * x.shape[3]))


def append_to_cache(past: Tensor | None, x: Tensor) -> Tensor:
    """Append keys or values to the KV cache, if there is one."""
    return x if past is None else concat(past, x, axis=2)


def attention_scores(q: Tensor, k: Tensor, scale: float | None, softcap: float = 0) -> list[Tensor]:
    """The attention scores `scale * Q K^T`, before and after soft-capping."""
    expect_shape(k, "keys", (q.shape[0], *k.shape[1:3], q.shape[3]))
    working = computed_as(q.dtype)
    factor = 1 / apply("sqrt", cast(q.shape[3], FLOAT64)) if scale is None else cast(scale, FLOAT64)
    products = matrix_product(
        q.cast(working), matrix_transpose(_repeat_kv_heads(k, q.shape[1]).cast(working))
    )
    raw = products.map(lambda v: v * factor.cast(working))
    return [raw, raw.map(lambda v: apply("tanh", v / softcap) * softcap) if softcap > 0 else raw]


def weighted_values(weights: Tensor, v: Tensor) -> Tensor:
    expect_shape(v, "values", (weights.shape[0], v.shape[1], weights.shape[3], v.shape[-1]))
    return matrix_product(weights, _repeat_kv_heads(v, weights.shape[1]).cast(weights.dtype))


def _repeat_kv_heads(x: Tensor, heads: Dim) -> Tensor:
    """Repeat each key or value head for the query heads that share it (grouped-query attention)."""
    if x.shape[1] == heads:
        return x
    require(x.shape[1] >= 1, "needs at least one head")
    fits = equal(heads % x.shape[1], 0)
    require(fits, "cannot share {} heads among {} query heads", x.shape[1], heads)
    sharers = maximum(heads // x.shape[1], 1)
    return Tensor(replace(x.shape, 1, heads), x.dtype, lambda i: x[replace(i, 1, i[1] // sharers)])


class CausalMask(NamedTuple):
    """A causal or sliding-window mask: a query sees `left` keys before it and `right` after it.

    A negative count means no limit. Given a batch index, `offset` returns the first query's
    position and `end` the number of valid keys.
    """

    offset: Callable[[Dim], Scalar]
    left: int = -1
    right: int = -1
    end: Callable[[Dim], Scalar] | None = None

    def mask(self, scores: Tensor, filler: float = -math.inf) -> Tensor | None:
        """The additive mask for the scores, or None if no key is masked."""
        if self.left < 0 and self.right < 0 and self.end is None:
            return None

        def element(i: Index) -> Scalar:
            def limit(position: Scalar) -> Scalar:
                """In 32 bits, which hold any size, so that keys are compared by the vector."""
                return clamp(position.cast(INT64), -1, limits.MAX_SIZE).cast(INT32)

            key, query = cast(i[3], INT32), self.offset(i[0]) + i[2]
            seen = key < limit(self.end(i[0])) if self.end else cast(True, BOOL)
            if self.left >= 0:
                seen &= key >= limit(query - self.left)
            if self.right >= 0:
                seen &= key <= limit(query + self.right)
            return where(seen, cast(0, scores.dtype), filler)

        batch = scores.shape[0] if self.end else 1
        return Tensor((batch, 1, *scores.shape[2:]), scores.dtype, element)


def attention_weights(scores: Tensor, mask: Tensor | None) -> Tensor:
    """The softmax of the scores, with zeros for a query whose keys are all masked."""
    weights = softmax(scores, 3)
    if mask is None:
        return weights
    best = reduce_axes(mask, "max", [mask.rank - 1])
    return elementwise(lambda w, top: where(top.eq(-math.inf), 0, w), weights, best)


def _additive(mask: Tensor, dtype: DType, keys: Dim) -> Tensor:
    expect_rank(mask, "a mask", 0, 4)
    mask = mask if mask.rank else broadcast_to(mask, [keys])
    if mask.dtype == BOOL:
        mask = mask.map(lambda seen: where(seen, cast(0, dtype), -math.inf), dtype)
    require(mask.shape[-1] <= keys, "has a mask for {} keys and gets {}", mask.shape[-1], keys)
    none: list[Dim] = [0] * mask.rank
    return pad_with(
        mask.cast(dtype), none, [*none[1:], keys - mask.shape[-1]], "constant", -math.inf
    )


@op("Attention", since=24)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> list[Tensor]:
    one_of("qk_matmul_output_mode", qk_matmul_output_mode, 0, 1, 2, 3)
    expect_rank(q, "queries", 3, 4)
    if (past_key is None) != (past_value is None) or (past_key and nonpad_kv_seqlen):
        raise ModelError("needs both past_key and past_value, or else nonpad_kv_seqlen, or none")
    if flat := q.rank == 3:
        q, k, v = map(split_heads, (q, k, v), (q_num_heads, kv_num_heads, kv_num_heads))
    k, v = append_to_cache(past_key, k), append_to_cache(past_value, v)
    raw, capped = attention_scores(q, k, scale, softcap)

    right = 0 if is_causal else right_window_size
    if (lengths := nonpad_kv_seqlen) is not None:
        expect_shape(lengths, "key lengths", q.shape[:1])
        view = CausalMask(
            lambda b: lengths[b] - q.shape[2], left_window_size, right, lengths.__getitem__
        )
    else:
        past = cast(past_key.shape[2] if past_key else 0, INT64)
        view = CausalMask(lambda _: past, left_window_size, right)
    given = attn_mask and _additive(attn_mask, raw.dtype, k.shape[2])
    own = view.mask(raw)
    bias = elementwise(Scalar.__add__, given, own) if given and own else given or own
    biased = add_terms(capped, bias)

    precise = biased.cast(dtype_of(softmax_precision)) if softmax_precision else biased
    # Under a plain causal mask every query sees the first key.
    weights = attention_weights(
        precise, bias if given or lengths or left_window_size >= 0 else None
    )
    y = weighted_values(weights.cast(raw.dtype), v).cast(q.dtype)
    shown = (raw, capped, biased, weights)[qk_matmul_output_mode]
    return [merge_heads(y) if flat else y, k, v, shown.cast(q.dtype)]


@op("Attention", since=23)
def attention_without_padding(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    """A mask for one key is broadcast here, where later versions pad it."""
    if attn_mask and attn_mask.rank:
        keys = k.shape[-2] + (past_key.shape[2] if past_key else 0)
        length = attn_mask.shape[-1]
        single = all_of(equal(length, 1), 1 - equal(keys, 1))
        if length == 1 or not assume(1 - single, "its mask is not broadcast over the keys"):
            length = select(equal(length, 1), keys, length)
            attn_mask = broadcast_to(attn_mask, (*attn_mask.shape[:-1], length))
    return attention(q, k, v, attn_mask, past_key, past_value, **attributes)


def apply_rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Rotary position embedding (RoPE) of `x`, which is [batch, heads, length, width].

    `cos` and `sin` are [batch, length, n], and the first 2n values of each head are rotated.
    """
    expect_rank(cos, "cosines", 3)
    expect_shape(sin, "sines", cos.shape)
    half, working = cos.shape[2], computed_as(x.dtype)
    require(2 * half <= x.shape[3], "turns {} values of heads of {}", 2 * half, x.shape[3])
    require_broadcastable(cos.shape[:2], (x.shape[0], x.shape[2]))

    def element(i: Index) -> Scalar:
        def turned(pair: Dim, partner: Dim, sign: int) -> Scalar:
            angle = (*broadcast_index((i[0], i[2]), cos.shape[:2]), pair)
            across = x[(*i[:3], partner)].cast(working) * sin[angle].cast(working)
            along = x[i].cast(working) * cos[angle].cast(working)
            return along + across if sign > 0 else along - across

        j = i[3]
        if interleaved:
            value = where(j % 2, turned(j // 2, j - 1, 1), turned(j // 2, j + 1, -1))
        else:
            value = where(j < half, turned(j, j + half, -1), turned(j - half, j - half, 1))
        return where(j < 2 * half, value, x[i].cast(working))

    return Tensor(x.shape, x.dtype, element)


@op("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = x if x.rank == 4 else split_heads(x, num_heads)
    cos, sin = (gather(t, position_ids) if position_ids else t for t in (cos_cache, sin_cache))
    turned = rotary_embedding_dim or heads.shape[3]
    require_equal(2 * cos.shape[-1], turned, "has angles for {} values and turns {}")
    y = apply_rotary(heads, cos, sin, interleaved)
    return y if x.rank == 4 else merge_heads(y)
