"""TfIdfVectorizer, on integer tokens."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from onnxcc.base.dtypes import BOOL, FLOAT32, INT64, Array
from onnxcc.base.errors import ModelError, UnsupportedError
from onnxcc.frontend.ops.arguments import expect_length, expect_rank, one_of
from onnxcc.frontend.ops.registry import op
from onnxcc.loops import Routine, Scalar, Tensor, apply, cast, elementwise, where
from onnxcc.symbolic import maximum, minimum


def _count(routine: Routine, counts: Tensor, x: Tensor, grams: Array, skips: int) -> None:
    """Count by binary search. Each row of `grams` holds tokens, then their place in `counts`."""
    pool = Tensor.constant(grams[np.lexsort(grams.T[::-1])])
    size, n, length = len(grams), grams.shape[1] - 1, x.shape[-1]
    with (
        routine.loops(x.shape[:-1]) as row,
        routine.loop(minimum(skips + 1, length) if n > 1 else 1) as skip,
        routine.loop(maximum(length - (n - 1) * (skip + 1), 0)) as start,
    ):
        tokens = [x[(*row, start + k * (skip + 1))].cast(INT64) for k in range(n)]
        low, high = routine.local(0), routine.local(size - 1)
        with routine.repeat_while(low.value < high.value):
            middle, below = routine.local((low.value + high.value) / 2), cast(False, BOOL)
            for k in reversed(range(n)):
                entry = pool[middle.index, k]
                below = (entry < tokens[k]) | (entry.eq(tokens[k]) & below)
            verdict = routine.local(below)
            low.set(where(verdict.value, middle.value + 1, low.value))
            high.set(where(verdict.value, high.value, middle.value))
        matches = (pool[low.index, k].eq(token) for k, token in enumerate(tokens))
        with routine.when(reduce(Scalar.__and__, matches)):
            place = (*row, pool[low.index, n].index(0))
            routine.store(counts, place, counts[place] + 1)


@op("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    if pool_strings:
        raise UnsupportedError("works on strings, which onnxcc does not support")
    one_of("mode", mode, "TF", "IDF", "TFIDF")
    expect_rank(x, "tokens", 1, 2)
    if min(ngram_indexes) < 0:
        raise ModelError("has a negative entry in ngram_indexes")
    levels = np.split(np.array(pool_int64s, INT64), ngram_counts)[1:]
    pools = [level.reshape(-1, n) for n, level in enumerate(levels, 1)]
    expect_length(ngram_indexes, "ngram_indexes", sum(map(len, pools)))
    places = np.split(np.array(ngram_indexes), np.cumsum([len(pool) for pool in pools]))
    with Routine() as routine:
        counts = routine.tensor((*x.shape[:-1], max(ngram_indexes) + 1), FLOAT32)
        with routine.loops(counts.shape) as i:
            routine.store(counts, i, 0)
        for n, (pool, place) in enumerate(zip(pools, places), 1):
            if min_gram_length <= n <= max_gram_length and len(pool):
                _count(routine, counts, x, np.column_stack([pool, place]), max_skip_count)
    if mode == "TF":
        return counts
    factors = np.ones(max(ngram_indexes) + 1, FLOAT32)
    factors[: len(weights)] = (
        weights  # by output position, as onnxruntime and onnx.reference read it
    )
    counts = counts.map(lambda v: apply("min", v, 1)) if mode == "IDF" else counts
    return elementwise(Scalar.__mul__, counts, Tensor.constant(factors))
