"""From a model's raw scores to its results: the post-transforms, and the choice of a label."""

import math
from collections.abc import Callable

from onnxcc.base.dtypes import INT32, INT64, Array
from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops.activations import logistic
from onnxcc.frontend.ops.arguments import one_of
from onnxcc.frontend.ops.normalization import softmax
from onnxcc.frontend.ops.reduction import arg_extreme
from onnxcc.frontend.ops.strings import Strings, coded, is_text
from onnxcc.loops import Index, Scalar, Tensor, apply, cast, elementwise, where

type Classified = tuple[Tensor | Strings, Tensor]

_WINITZKI = 0.147  # the constant of his approximation to the inverse error function


def _probit(p: Scalar) -> Scalar:
    """The normal quantile, by the approximation that ONNX's reference and onnxruntime share."""
    x = 2 * p - 1
    log = apply("log", (1 - x) * (1 + x))
    middle = log / 2 + 2 / (math.pi * _WINITZKI)
    size = apply("sqrt", apply("max", apply("sqrt", middle * middle - log / _WINITZKI) - middle, 0))
    return where(x < 0, -size, size) * math.sqrt(2)


def _softmax_zero(scores: Tensor) -> Tensor:
    """Softmax over the scores that are not zero. The others stay zero."""
    kept = scores.map(lambda v: where(abs(v) <= 1e-7, -math.inf, v))
    return elementwise(lambda v, share: where(abs(v) <= 1e-7, 0, share), scores, softmax(kept, 1))


# In the order of TreeEnsemble's codes for them.
TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": lambda scores: softmax(scores, 1),
    "LOGISTIC": lambda scores: scores.map(logistic),
    "SOFTMAX_ZERO": _softmax_zero,
    "PROBIT": lambda scores: scores.map(_probit),
}


def transformed(scores: Tensor, transform: str) -> Tensor:
    one_of("post_transform", transform, *TRANSFORMS)
    return TRANSFORMS[transform](scores)


def labelled(winners: Tensor, labels: Array) -> Tensor | Strings:
    """The label for each row of a column of class numbers."""
    table = Tensor.constant(coded(labels), INT64)
    result = Tensor(
        winners.shape[:1], INT64, lambda i: table[winners[i[0], 0].index(0, len(labels) - 1)]
    )
    return Strings(result) if is_text(labels) else result


def classified(scores: Tensor, labels: Array, transform: str) -> Classified:
    """The results of a classifier with a score for each class."""
    if scores.shape[1] != len(labels):
        raise ModelError(f"has {len(labels)} labels for {scores.shape[1]} scores")
    return labelled(arg_extreme(scores, "max", 1), labels), transformed(scores, transform)


def both_classes(score: Tensor, transform: str, complement: bool) -> Tensor:
    """Two columns from the one for the second class: the first is `1 - score` or `-score`."""
    total = int(complement and transform in ("NONE", "PROBIT"))

    def element(i: Index) -> Scalar:
        return where(cast(i[1], INT32) > 0, score[i[0], 0], total - score[i[0], 0])

    return transformed(Tensor((score.shape[0], 2), score.dtype, element), transform)
