"""Folds per-channel scales and shifts, such as a BatchNorm, into a kernel's weights and bias."""

from dataclasses import replace

import numpy as np

from onnxcc import symbolic
from onnxcc.base.dtypes import FLOAT32, INT32
from onnxcc.compiler.kernels.kernel import sums_of
from onnxcc.compiler.schedule import Compute, Product, Schedule
from onnxcc.loops import Scalar
from onnxcc.loops.evaluate import evaluate
from onnxcc.loops.rewrite import Rewriter, loads, nodes

_AFFINE = {FLOAT32: ("add", "sub", "mul", "div"), INT32: ("add", "sub")}


def fold_scales_and_biases(schedule: Schedule) -> None:
    for step in filter(None, schedule.stored.values()):
        if step.product and step.product.folds:
            fold_scale_and_bias(step, step.product)


def fold_scale_and_bias(step: Compute, product: Product) -> None:
    axis = product.kernel.problem.order[-1]
    channel, channels = step.index[axis], symbolic.nominal(step.shape[axis])
    readers: dict[Scalar, list[Scalar]] = {}
    for node in nodes(step.value):
        for child in node.children:
            readers.setdefault(child, []).append(node)
    scale, bias, sums = np.ones(channels), np.zeros(channels), sums_of(product.dtype)
    while len(readers.get(sums, ())) == 1:
        (node,) = readers[sums]
        if node.op == "rounded" or (node.op, sums.dtype, node.dtype) == ("cast", INT32, FLOAT32):
            sums = node
            continue
        if node.op not in _AFFINE.get(node.dtype, ()):
            break
        first = node.args[0] is sums
        other = node.args[first]
        fixed = other.leaves <= symbolic.leaves(channel) and all(
            x.detail.is_constant for x in loads(other)
        )
        if not fixed or (node.op == "div" and not first):
            break
        amount = evaluate(other, (channel,), (channels,)).astype(np.float64)
        if node.op in ("add", "sub"):
            sign = -1 if node.op == "sub" else 1
            scale, bias = (
                (scale, bias + sign * amount) if first else (sign * scale, amount + sign * bias)
            )
        else:
            # A zero or extreme factor could turn a finite sum into an infinite one, or back.
            if not ((np.abs(amount) > 1e-20) & (np.abs(amount) < 1e20)).all():
                break
            amount = amount if node.op == "mul" else 1 / amount
            scale, bias = scale * amount, bias * amount
        sums = node
    if sums.dtype == FLOAT32:  # integers that stay integers have to be exact
        rewriter = Rewriter({})
        rewriter.replace(sums, sums_of(FLOAT32))
        step.value, step.product = (
            rewriter(step.value),
            replace(
                product,
                dtype=FLOAT32,
                scale=None if (scale == 1).all() else scale.astype(FLOAT32),
                bias=bias.astype(FLOAT32) if bias.any() else None,
            ),
        )
