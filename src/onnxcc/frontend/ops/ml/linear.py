"""Linear models."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxcc.base.dtypes import FLOAT32, INT64, Array
from onnxcc.frontend.ops.arguments import expect_length
from onnxcc.frontend.ops.arithmetic import add_terms
from onnxcc.frontend.ops.linear import matrix_product
from onnxcc.frontend.ops.ml.domain import matrix, ml_op, required, samples
from onnxcc.frontend.ops.ml.scores import (
    Classified,
    both_classes,
    classified,
    labelled,
    transformed,
)
from onnxcc.loops import Tensor


def affine(x: Tensor, weights: Array, intercepts: Sequence[float]) -> Tensor:
    """The scores of each sample, for a row of weights and an intercept for each score."""
    offsets = list(intercepts) or [0.0] * len(weights)
    expect_length(offsets, "intercepts", len(weights))
    columns = Tensor.constant(np.ascontiguousarray(weights.T), FLOAT32)
    return add_terms(matrix_product(samples(x), columns), Tensor.constant(offsets, FLOAT32))


@ml_op("LinearRegressor")
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    weights = matrix(coefficients, "coefficients", targets)
    return transformed(affine(x, weights, intercepts), post_transform)


@ml_op("LinearClassifier")
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
    **lists: Any,
) -> Classified:
    labels = required(lists, "classlabels")
    weights = matrix(coefficients, "coefficients", len(intercepts) or len(labels))
    scores = affine(x, weights, intercepts)
    if len(weights) > 1:
        return classified(scores, labels, post_transform)
    positive = scores.map(lambda v: v > 0, INT64)
    if len(labels) == 2:
        return labelled(positive, labels), both_classes(scores, post_transform, complement=True)
    digits = np.array(["0", "1"]).astype(labels.dtype)  # with no two labels to choose from
    return labelled(positive, digits), transformed(scores, post_transform)
