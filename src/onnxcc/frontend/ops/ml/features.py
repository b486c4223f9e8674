"""The operators that prepare features and translate labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxcc.base.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, INT64, Array
from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops.arguments import expect_length, expect_rank, one_of
from onnxcc.frontend.ops.ml.domain import ml_op, required, samples
from onnxcc.frontend.ops.movement import concat, reshape_to
from onnxcc.frontend.ops.reduction import lp_norm, reduce_axes
from onnxcc.frontend.ops.refusals import Refusal
from onnxcc.frontend.ops.strings import Maps, Strings, coded, decoded, is_text
from onnxcc.loops import (
    Scalar,
    Tensor,
    checked_indices,
    const,
    elementwise,
    require,
    require_broadcastable,
    require_equal,
    to_size,
    where,
)
from onnxcc.symbolic import product

ml_op("CastMap", "DictVectorizer")(
    Refusal("takes a map, which onnxcc does not support; cut the graph after it with --input")
)


def _by_feature(values: Sequence[float] | Array, x: Tensor) -> Tensor:
    """One value, or one for each feature, to broadcast against `x`."""
    shape = (len(values), *[1] * (x.rank - 2))
    require_broadcastable(shape, x.shape)
    return Tensor.constant(np.reshape(values, shape), x.dtype)


@ml_op("Scaler")
def scaler(x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    x = x if x.dtype == FLOAT64 else x.cast(FLOAT32)
    parameters = _by_feature(offset, x), _by_feature(scale, x)
    return elementwise(lambda v, shift, gain: (v - shift) * gain, x, *parameters, dtype=FLOAT32)


@ml_op("Normalizer")
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    one_of("norm", norm, "MAX", "L1", "L2")
    rows = samples(x)
    if norm == "MAX":
        size = reduce_axes(rows, "max", [1])
    else:
        size = lp_norm(rows, int(norm[1]), lambda powers: reduce_axes(powers, "add", [1]))
    return reshape_to(elementwise(lambda v, n: v / where(n.eq(0), 1, n), rows, size), x.shape)


@ml_op("Binarizer")
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return x.map(lambda v: (v if v.dtype in FLOATS else v.cast(FLOAT64)) > threshold)


def _matches(value: Scalar, key: float) -> Scalar:
    """Equality, in which NaN matches NaN."""
    return value.eq(key) if key == key else ~value.eq(value)


@ml_op("Imputer")
def imputer(
    x: Tensor, *, replaced_value_float: float = 0.0, replaced_value_int64: int = 0, **lists: Any
) -> Tensor:
    missing = replaced_value_float if x.dtype in FLOATS else replaced_value_int64
    imputed = _by_feature(required(lists, "imputed_value"), x)
    return elementwise(lambda v, other: where(_matches(v, missing), other, v), x, imputed)


@ml_op("ArrayFeatureExtractor")
def array_feature_extractor(x: Tensor | Strings, indices: Tensor) -> Tensor | Strings:
    if isinstance(x, Strings):
        return Strings(_columns(x.codes, indices))
    return _columns(x, indices)


def _columns(x: Tensor, indices: Tensor) -> Tensor:
    expect_rank(x, "an input", 1, 99)
    rows = x if x.rank > 1 else samples(x, x.dtype)
    column = checked_indices(reshape_to(indices, [indices.size]), x.shape[-1], negative=False)
    shape = (*rows.shape[:-1], indices.size)
    return Tensor(shape, x.dtype, lambda i: rows[(*i[:-1], column(i[-1:]))])


@ml_op("FeatureVectorizer")
def feature_vectorizer(*inputs: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    def fitted(x: Tensor, width: int) -> Tensor:
        """Each sample cut to the width, or filled up with zeros."""
        rows = samples(reshape_to(x, (x.shape[0], product(x.shape[1:]))) if x.rank > 2 else x)
        count, given = rows.shape
        return Tensor((count, width), FLOAT32, lambda i: where(i[1] < given, rows[i], 0))

    expect_length(inputdimensions, "inputdimensions", len(inputs))
    return concat(*map(fitted, inputs, inputdimensions), axis=1)


def _comparable(x: Tensor | Strings, keys: Array) -> tuple[Tensor, Array]:
    """An input and the keys that it is looked up in, as numbers."""
    if isinstance(x, Strings) != is_text(keys):
        raise ModelError("needs an input and keys that are both strings or both numbers")
    return x.codes if isinstance(x, Strings) else x, coded(keys)


@ml_op("OneHotEncoder")
def one_hot_encoder(x: Tensor | Strings, *, zeros: int = 1, **lists: Any) -> Tensor:
    given, keys = _comparable(x, required(lists, "cats"))
    known = Tensor.constant(keys)
    shape = (*given.shape, len(keys))
    result = Tensor(shape, FLOAT32, lambda i: given[i[:-1]].cast(INT64).eq(known[i[-1]]))
    if not zeros:
        fewest = reduce_axes(reduce_axes(result, "max", [given.rank]), "min", range(result.rank))
        require(to_size(fewest.item() > 0, "known"), "gets a category that it does not know")
    return result


def _look_up(x: Tensor | Strings, keys: Array, values: Array, default: Any) -> Tensor | Strings:
    """The value of each element's key, by binary search. Of equal keys, the last counts."""
    expect_length(values.tolist(), "values", len(keys))
    given, keys = _comparable(x, keys)
    if (given.dtype in FLOATS) != (keys.dtype in FLOATS):
        raise ModelError(f"has keys of {keys.dtype} and gets {given.dtype}")
    given = given.cast(np.promote_types(given.dtype, keys.dtype))
    if default is None:
        default = "_Unused" if is_text(values) else -0.0 if values.dtype in FLOATS else -1
    numbers = coded(np.append(values, np.asarray(default, values.dtype)))
    unique, from_end = np.unique(keys[::-1], return_index=True)  # NaN comes last
    ordered = Tensor.constant(unique, given.dtype)
    answers = Tensor.constant(numbers[len(keys) - 1 - from_end])
    last = len(unique) - 1

    def advanced(place: Tensor, step: int) -> Tensor:
        def element(value: Scalar, at: Scalar) -> Scalar:
            return at + where(ordered[(at + step).index(0, last)] <= value, const(step, INT32), 0)

        return elementwise(element, given, place, dtype=INT32).stored()

    def answer(value: Scalar, at: Scalar) -> Scalar:
        found = ordered[at.index(0, last)].eq(value)
        result = where(found, answers[at.index(0, last)], const(numbers[-1], numbers.dtype))
        return where(value.eq(value), result, answers[last]) if np.isnan(unique[-1]) else result

    place, count = Tensor.constant(0, INT32), len(unique)
    while count > 1:
        place, count = advanced(place, count // 2), count - count // 2
    result = elementwise(answer, given, place, dtype=numbers.dtype)
    return Strings(result) if is_text(values) else result


@ml_op("LabelEncoder", since=2)
def label_encoder(x: Tensor | Strings, **lists: Any) -> Tensor | Strings:
    values = required(lists, "values")
    kind = "string" if is_text(values) else "float" if values.dtype in FLOATS else "int64"
    default = lists.get("default_tensor", lists.get(f"default_{kind}"))
    return _look_up(x, required(lists, "keys"), values, default)


@ml_op("CategoryMapper")
def category_mapper(
    x: Tensor | Strings,
    *,
    cats_int64s: Sequence[int],
    cats_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Tensor | Strings:
    numbers, names = np.array(cats_int64s, INT64), np.array(cats_strings, object)
    if isinstance(x, Strings):
        return _look_up(x, names, numbers, default_int64)
    return _look_up(x, numbers, names, default_string)


@ml_op("LabelEncoder")
def encoder_of_positions(
    x: Tensor | Strings, *, classes_strings: Sequence[str], **defaults: Any
) -> Tensor | Strings:
    positions = range(len(classes_strings))
    return category_mapper(x, cats_int64s=positions, cats_strings=classes_strings, **defaults)


@ml_op("ZipMap")
def zip_map(x: Tensor, **lists: Any) -> Maps:
    keys, rows = required(lists, "classlabels"), samples(x)
    require_equal(rows.shape[1], len(keys), "gets {} scores for {} labels")
    return Maps(rows, list(map(decoded, keys)) if is_text(keys) else keys.tolist())
