"""onnxruntime's GroupQueryAttention, which keeps a cache of keys and values between runs."""

import math
from typing import NamedTuple

from onnxcc.base.dtypes import INT8, INT64
from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops.arguments import expect_shape, one_of
from onnxcc.frontend.ops.arithmetic import add_terms
from onnxcc.frontend.ops.attention import (
    CausalMask,
    apply_rotary,
    attention_scores,
    attention_weights,
    merge_heads,
    split_heads,
    weighted_values,
)
from onnxcc.frontend.ops.gathering import gather
from onnxcc.frontend.ops.microsoft.domain import microsoft_op, refuse_used, with_row_length
from onnxcc.frontend.ops.movement import concat, in_bounds, narrow, reshape, scalar, split
from onnxcc.frontend.ops.normalization import softmax
from onnxcc.frontend.ops.quantization import dequantize, quantize
from onnxcc.loops import (
    Index,
    Scalar,
    Tensor,
    cast,
    checked_indices,
    replace,
    require,
    to_size,
    where,
)
from onnxcc.loops.scope import once
from onnxcc.loops.structures import Appended
from onnxcc.symbolic import Dim, any_of, equal, maximum


class _Cache(NamedTuple):
    """One half of the KV cache, and how it is quantized."""

    past: Tensor | None
    quantization: str
    scale: Tensor | None

    def extended(self, new: Tensor, kept: Tensor, total: Dim) -> tuple[Tensor, Tensor]:
        """Append `new` after each sample's `kept` rows.

        Returns the new cache, and its first `total` rows dequantized.
        """
        past, scale = self.past, self._scale_for(new)
        if scale:
            new = quantize(new, scale, Tensor.constant(0, INT8))
        if past:
            expect_shape(past, "a past", replace(new.shape, 2, *past.shape[2:3]))
        rows = past.shape[2] if past else 0
        kept_of = checked_indices(kept, rows + 1, negative=False)

        def element(i: Index) -> Scalar:
            step = i[2] - kept_of(i[:1])
            old = where(step < 0, past[i], 0) if past else cast(0, new.dtype)
            return where(in_bounds([step], [new.shape[2]]), new[replace(i, 2, step)], old)

        shape = replace(new.shape, 2, maximum(total, rows))
        form = past and Appended(
            past, 2, new.shape[2], lambda i: cast(kept_of(i[:1]), INT64) + i[2]
        )
        present = Tensor(shape, new.dtype, element, form).stored()
        used = narrow(present, 2, 0, total)
        return present, dequantize(used, scale) if scale else used

    def _scale_for(self, x: Tensor) -> Tensor | None:
        one_of("a quantization type", self.quantization, "NONE", "PER_TENSOR", "PER_CHANNEL")
        if self.quantization == "NONE":
            return None
        if self.scale is None:
            raise ModelError("has a quantized cache and lacks its scale")
        if self.quantization == "PER_TENSOR":
            return scalar(self.scale)
        return reshape(self.scale, Tensor.of([x.shape[1], 1, x.shape[3]]), allowzero=1)


def _spans(lasts: Tensor, batch: Dim, length: Dim, total: Dim) -> tuple[Tensor, Tensor]:
    """Where each sample's new tokens start and end.

    The first prompt starts at zero and may be padded. Later tokens end at their sample's length.
    """
    lasts = reshape(lasts, Tensor.of([batch]), allowzero=1)
    checked_indices(lasts, total, negative=False)
    ends = lasts.map(lambda last: last.cast(INT64) + 1, INT64)
    return ends.map(lambda end: where(equal(length, total), 0, end - length)), ends


def _positions(given: Tensor | None, starts: Tensor, length: Dim, first_prompt: Dim) -> Tensor:
    """The position of each token. In a first prompt they count up from the first one given."""
    shape = (starts.size, length)
    if given is None:
        return Tensor(shape, INT64, lambda i: starts[i[0]] + i[1])
    table = with_row_length(given, "positions", length).cast(INT64)
    expect_shape(table, "positions", shape)
    return Tensor(shape, INT64, lambda i: where(first_prompt, table[0, 0] + i[1], table[i]))


def _weights_beside_sink(scores: Tensor, sink: Tensor | None) -> Tensor:
    """Softmax with an attention sink: an extra score for each head, whose weight is discarded."""
    if sink:
        expect_shape(sink, "head sinks", scores.shape[1:2])
    extra = Tensor((*scores.shape[:3], 1), scores.dtype, lambda i: sink[i[1]] if sink else 0)
    return narrow(softmax(concat(scores, extra, axis=3), 3), 3, 0, scores.shape[3])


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
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_seqlens: Tensor | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float | None = None,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
    **others: object,
) -> list[Tensor]:
    refuse_used(q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight)
    refuse_used(**{name: given for name, given in others.items() if "epsilon" not in name})
    refuse_used(query_seqlens=query_seqlens, **{"a 4-bit cache": kv_cache_bit_width == 4})
    refuse_used(**{"a window of no keys": local_window_size == 0})
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if key and value:
        q, k, v = map(split_heads, (query, key, value), counts)
    else:
        q, k, v = split(split_heads(query, sum(counts)), Tensor.constant(counts), axis=1, outputs=3)
    batch, length, added = q.shape[0], q.shape[2], k.shape[2]
    expect_shape(k, "keys", (batch, *k.shape[1:]))
    expect_shape(v, "values", (*k.shape[:3], v.shape[3]))
    shared = equal(added, 0)  # another layer has put these tokens in the cache already
    require(any_of(equal(added, length), shared), "gets {} queries and {} keys", length, added)
    total = to_size(total_sequence_length.item(), "total")
    require(length <= total, "gets {} tokens and a total length of {}", length, total)
    # Every layer of a decoder has the same spans and angles.
    starts, ends = once(_spans, seqlens_k, batch, length, total)
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ModelError("has do_rotary and lacks cos_cache or sin_cache")
        places = once(_positions, position_ids, starts, length, equal(length, total))
        cos, sin = once(gather, cos_cache, places), once(gather, sin_cache, places)
        q = apply_rotary(q, cos, sin, rotary_interleaved)
        k = apply_rotary(k, narrow(cos, 1, 0, added), narrow(sin, 1, 0, added), rotary_interleaved)
    kept = starts
    if added != length:
        kept = Tensor([batch], INT64, lambda i: where(shared, ends[i], starts[i]))
    present_key, k = _Cache(past_key, k_quant_type, k_scale).extended(k, kept, total)
    present_value, v = _Cache(past_value, v_quant_type, v_scale).extended(v, kept, total)
    scores = attention_scores(q, k, scale or None, softcap)[1]
    left = max(local_window_size - 1, -1)
    mask = CausalMask(starts.__getitem__, left, 0 if causal else -1, ends.__getitem__).mask(scores)
    biased = add_terms(scores, attention_bias, mask)
    if head_sink or smooth_softmax == 1:
        weights = _weights_beside_sink(biased, head_sink)
    else:
        weights = attention_weights(biased, mask)
    results = [
        merge_heads(weighted_values(weights, v)).cast(query.dtype),
        present_key,
        present_value,
    ]
    if qk_output:
        shown = biased.map(lambda s: where(s.eq(-math.inf), 0, s)) if qk_output == 1 else weights
        results.append(shown.cast(query.dtype))
    return results
