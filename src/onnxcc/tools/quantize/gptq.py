"""Rounds weights to per-channel symmetric int8 with GPTQ, and biases to int32 with correction."""

from dataclasses import dataclass

import numpy as np

from onnxcc.base.dtypes import FLOAT32, INT8, INT32, Array
from onnxcc.tools.quantize.ranges import MIN_SCALE

WEIGHT_STEPS = 127
_BIAS_STEPS = 2**30  # leaves the other half of an int32 to the sum of products
_DAMPING = 0.01
_BLOCK = 32


@dataclass(frozen=True)
class Int8Weights:
    """`scales` and `bias` have one element for each row of `weights`."""

    weights: Array
    scales: Array
    bias: Array


@dataclass(frozen=True)
class InputStats:
    """Statistics of a layer's input, over `count` patches (im2col rows)."""

    mean: Array
    """[group, column]"""
    mean_error: Array
    """[group, column]: what rounding the activations adds to that mean."""
    covariance: Array | None
    count: int


def round_layer(
    weights: Array, bias: Array, step: float, inputs: InputStats | None = None
) -> Int8Weights:
    """Quantize `weights` [group, row, column] and `bias`. `step` is the input's scale.

    Given `inputs`, GPTQ compensates each weight's error in the weights not yet rounded, and bias
    correction removes the mean error that is left.
    """
    scales = np.maximum(np.abs(weights).max(2) / WEIGHT_STEPS, np.abs(bias) / step / _BIAS_STEPS)
    scales = np.where(scales > 0, np.maximum(scales, MIN_SCALE), 1).astype(FLOAT32)
    exact = weights / scales[..., None]
    if inputs and inputs.covariance is not None:
        codes = _gptq(exact, _damped(inputs.covariance, inputs.count, step))
    else:
        codes = np.rint(exact)
    sums = bias / scales
    if inputs:
        bias_error = (codes - exact) @ inputs.mean[..., None] + codes @ inputs.mean_error[..., None]
        sums -= bias_error[..., 0]
    int_bias = np.rint(sums / step).astype(INT32).ravel()
    return Int8Weights(codes.astype(INT8), scales.ravel(), int_bias)


def _damped(covariance: Array, count: int, step: float) -> Array:
    """Add to the diagonal, the more so the fewer patches the covariance was measured on."""
    columns = covariance.shape[1]
    variances = np.maximum(np.diagonal(covariance, axis1=1, axis2=2), 0)
    extra = (_DAMPING + columns / count / 4) * variances + step**2 / 12
    damped = covariance.copy()
    damped[:, range(columns), range(columns)] = variances + extra
    return damped


def _gptq(exact: Array, covariance: Array) -> Array:
    """Round so as to minimise the error of the layer's output, rather than of each weight.

    With covariance = L L', a row's errors e cost |L' e|^2. Term k of that holds only the errors
    from k on, so going backwards each weight is rounded to cancel the term that it completes.
    """
    lower = np.linalg.cholesky(covariance)
    carried = (lower / np.diagonal(lower, axis1=1, axis2=2)[:, None]).transpose(0, 2, 1)
    carried = np.ascontiguousarray(carried, FLOAT32)
    columns = np.ascontiguousarray(exact.transpose(0, 2, 1), FLOAT32)
    errors = np.zeros_like(columns)
    for end in range(columns.shape[1], 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        wanted = columns[:, start:end] + carried[:, start:end, end:] @ errors[:, end:]
        for k in reversed(range(start, end)):
            recent = (carried[:, k : k + 1, k + 1 : end] @ errors[:, k + 1 : end])[:, 0]
            code = np.rint(wanted[:, k - start] + recent).clip(-WEIGHT_STEPS, WEIGHT_STEPS)
            errors[:, k] = columns[:, k] - code
    return np.asarray(np.rint(columns - errors)).transpose(0, 2, 1)
