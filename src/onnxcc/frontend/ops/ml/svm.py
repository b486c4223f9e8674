"""Support vector machines, as libsvm defines them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxcc.base.dtypes import FLOAT32, FLOAT64, INT32, Array
from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops.activations import clamp, logistic
from onnxcc.frontend.ops.arguments import expect_length, one_of
from onnxcc.frontend.ops.arithmetic import power
from onnxcc.frontend.ops.ml.domain import matrix, ml_op, required, samples
from onnxcc.frontend.ops.ml.linear import affine
from onnxcc.frontend.ops.ml.scores import (
    Classified,
    both_classes,
    classified,
    labelled,
    transformed,
)
from onnxcc.frontend.ops.reduction import arg_extreme
from onnxcc.loops import (
    Index,
    Routine,
    Scalar,
    Tensor,
    apply,
    cast,
    const,
    elementwise,
    fold,
    require_equal,
    where,
)
from onnxcc.symbolic import Dim, equal

_LEAST_PROBABILITY = 1e-7
_MOST_ITERATIONS, _TOLERANCE = 100, 0.005  # of libsvm's pairwise coupling


def _kernel(x: Tensor, vectors: Array, kind: str, parameters: Sequence[float]) -> Tensor:
    """The kernel function of each sample with each support vector."""
    one_of("kernel_type", kind, "POLY", "RBF", "SIGMOID")
    expect_length(parameters, "kernel_params", 3)
    gamma, coef0, degree = parameters
    if kind != "RBF":
        products = affine(x, vectors, ()).map(lambda v: v * gamma + coef0)
        if kind == "SIGMOID":
            return products.map(lambda v: apply("tanh", v))
        return products.map(lambda v: power(v, const(degree, FLOAT32)))
    rows, columns = samples(x), Tensor.constant(np.ascontiguousarray(vectors.T))
    require_equal(rows.shape[1], vectors.shape[1], "gets {} features and needs {}")

    def element(i: Index) -> Scalar:
        def square(k: Index) -> Scalar:  # expanding this into products would cancel digits
            gap = rows[i[0], k[0]] - columns[k[0], i[1]]
            return gap * gap

        return apply("exp", fold("add", [vectors.shape[1]], square) * -gamma)

    return Tensor((rows.shape[0], len(vectors)), FLOAT32, element)


def _decisions(
    x: Tensor,
    vectors: Array,
    coefficients: Array,
    runs: Array,
    rho: Sequence[float],
    kind: str,
    parameters: Sequence[float],
) -> Tensor:
    """Each decision function's value for each sample.

    A function adds up runs of support vectors. `runs[function, k]` has a run's row of
    `coefficients`, its first vector and its length.
    """
    if kind == "LINEAR":  # the vectors add up to one row of weights for each function
        wide = coefficients.astype(FLOAT64)
        weights = [
            sum(wide[row, at : at + count] @ vectors[at : at + count] for row, at, count in parts)
            for parts in runs
        ]
        return affine(x, np.array(weights), rho)
    expect_length(rho, "values of rho", len(runs))
    kernel, offsets = _kernel(x, vectors, kind, parameters).stored(), Tensor.constant(rho, FLOAT32)
    table, factors = Tensor.constant(runs, INT32), Tensor.constant(coefficients)

    def element(i: Index) -> Scalar:
        def total(run: int) -> Scalar:  # in float64, as terms of both signs nearly cancel
            row, first, count = (table[i[1], run, field].index(0) for field in range(3))

            def term(k: Index) -> Scalar:
                return (kernel[i[0], first + k[0]] * factors[row, first + k[0]]).cast(FLOAT64)

            return fold("add", [count], term)

        return sum(map(total, range(runs.shape[1])), offsets[i[1]].cast(FLOAT64))

    return Tensor((kernel.shape[0], len(runs)), FLOAT32, element).stored()


@ml_op("SVMRegressor")
def svm_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    kernel_params: Sequence[float] = (0.0, 0.0, 0.0),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Sequence[float] = (),
) -> Tensor:
    factors = matrix(coefficients, "coefficients", 1)
    if n_supports:
        expect_length(coefficients, "coefficients", n_supports)
        vectors = matrix(support_vectors, "support_vectors", n_supports)
        runs = np.array([[[0, 0, n_supports]]])
        scores = _decisions(x, vectors, factors, runs, rho[:1], kernel_type, kernel_params)
    else:
        scores = affine(x, factors, rho[:1])
    if one_class:
        scores = scores.map(lambda v: where(v > 0, 1.0, -1.0))
    return transformed(scores, post_transform)


@ml_op("SVMClassifier")
def svm_classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    kernel_params: Sequence[float] = (0.0, 0.0, 0.0),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    **lists: Any,
) -> Classified:
    """Each pair of classes has a decision function, which votes for the first if it is positive."""
    labels, counts = required(lists, "classlabels"), np.array(vectors_per_class, int)
    classes = len(labels)
    if not counts.any():  # liblinear's form, with a row of weights for each class
        scores = affine(x, matrix(coefficients, "coefficients", classes), [rho[0]] * classes)
        return classified(scores, labels, post_transform)
    expect_length(vectors_per_class, "vectors_per_class", classes)
    expect_length(coefficients, "coefficients", (classes - 1) * counts.sum())
    expect_length(rho, "values of rho", classes * (classes - 1) // 2)
    if counts.min() < 0:
        raise ModelError("has a negative count in vectors_per_class")
    vectors = matrix(support_vectors, "support_vectors", counts.sum())
    factors = matrix(coefficients, "coefficients", classes - 1)
    (one, other), starts = np.triu_indices(classes, 1), counts.cumsum() - counts
    runs = np.array([(other - 1, starts[one], counts[one]), (one, starts[other], counts[other])])
    decisions = _decisions(
        x, vectors, factors, runs.transpose(2, 0, 1), rho, kernel_type, kernel_params
    )
    first_wins = decisions.map(lambda v: v > 0)
    wins = _between_classes(first_wins, classes)
    votes = Tensor(
        wins.shape[:2], FLOAT32, lambda i: fold("add", [classes], lambda k: wins[*i, *k])
    )
    label = labelled(arg_extreme(votes, "max", 1), labels)
    if prob_a:
        expect_length(prob_a, "values of prob_a", len(one))
        expect_length(prob_b, "values of prob_b", len(one))
        slopes, shifts = Tensor.constant(prob_a, FLOAT32), Tensor.constant(prob_b, FLOAT32)

        def platt(v: Scalar, slope: Scalar, shift: Scalar) -> Scalar:
            return clamp(logistic(-(v * slope + shift)), _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)

        odds = _between_classes(elementwise(platt, decisions, slopes, shifts), classes)
        return label, transformed(_coupled(odds, classes), post_transform)
    if classes == 2:
        return label, both_classes(decisions, post_transform, complement=False)
    return label, transformed(decisions, post_transform)


def _between_classes(shares: Tensor, classes: int) -> Tensor:
    """From the first class's share in each pair, that of any class against any other."""
    pairs = np.zeros((classes, classes), INT32)
    pairs[np.triu_indices(classes, 1)] = np.arange(classes * (classes - 1) // 2)
    table = Tensor.constant(pairs + pairs.T)

    def element(i: Index) -> Scalar:
        share = shares[i[0], table[i[1:]].index(0)]
        one, other = cast(i[1], INT32), cast(i[2], INT32)
        return where(one < other, share, where(other < one, 1 - share, 0))

    return Tensor((shares.shape[0], classes, classes), FLOAT32, element)


def _coupled(odds: Tensor, classes: int) -> Tensor:
    """Class probabilities from pairwise ones, by the second method of Wu, Lin and Weng (2004).

    It minimises p'Qp among the p that sum to one, a coordinate at a time.
    """

    def element(i: Index) -> Scalar:
        row, a, b = i
        diagonal = fold("add", [classes], lambda k: odds[row, k[0], a] * odds[row, k[0], a])
        return where(equal(a, b), diagonal, -odds[row, a, b] * odds[row, b, a])

    q = Tensor(odds.stored().shape, FLOAT32, element).stored()
    with Routine() as routine:
        p, qp = (routine.tensor(q.shape[:2], FLOAT32) for _ in range(2))
        with routine.parallel_loop(q.shape[0], cycles=50 * classes**2) as row:

            def times_p(vector: Callable[[Dim], Scalar]) -> Scalar:
                return fold("add", [classes], lambda k: vector(k[0]) * p[row, k[0]])

            with routine.loop(classes) as a:
                routine.store(p, (row, a), 1 / classes)
            left = routine.local(_MOST_ITERATIONS, INT32)
            with routine.repeat_while(left.value > 0):
                with routine.loop(classes) as a:
                    routine.store(qp, (row, a), times_p(lambda b: q[row, a, b]))
                energy = routine.local(times_p(lambda b: qp[row, b]))
                error = fold("max", [classes], lambda k: abs(qp[row, k[0]] - energy.value))
                left.set(where(error < _TOLERANCE / classes, -1, left.value - 1))
                with routine.when(left.value >= 0), routine.loop(classes) as a:
                    step = routine.local((energy.value - qp[row, a]) / q[row, a, a]).value
                    routine.store(p, (row, a), p[row, a] + step)
                    gained = step * (step * q[row, a, a] + 2 * qp[row, a])
                    energy.set((energy.value + gained) / (1 + step) / (1 + step))
                    with routine.loop(classes) as b:
                        routine.store(qp, (row, b), (qp[row, b] + step * q[row, a, b]) / (1 + step))
                        routine.store(p, (row, b), p[row, b] / (1 + step))
    return p
