"""Moves per-channel scales and shifts, such as a BatchNorm, out of a kernel's epilogue."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnxcc import symbolic
from onnxcc.base.dtypes import FLOAT32, INT32, Array
from onnxcc.loops import Scalar
from onnxcc.loops.evaluate import evaluate
from onnxcc.loops.rewrite import children, loads, nodes
from onnxcc.symbolic import Dim

_AFFINE = {FLOAT32: ("add", "sub", "mul", "div"), INT32: ("add", "sub")}


class Peeled(NamedTuple):
    scale: Array | None
    bias: Array | None
    sums: Scalar  # the node of the expression that the kernel, with these two, computes


def peel(value: Scalar, sums: Scalar, channel: Dim, channels: int) -> Peeled:
    """`sums` is the load of the kernel's tensor in `value`, and `channel` its channel index."""
    readers: dict[Scalar, list[Scalar]] = {}
    for node in nodes(value):
        for child in children(node):
            readers.setdefault(child, []).append(node)
    scale, bias, own = np.ones(channels), np.zeros(channels), sums
    while len(readers.get(sums, ())) == 1:
        (node,) = readers[sums]
        if node.op == "cast" and (sums.dtype, node.dtype) == (INT32, FLOAT32):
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
    if sums.dtype != FLOAT32:  # integers that stay integers have to be exact
        return Peeled(None, None, own)
    return Peeled(
        None if (scale == 1).all() else scale.astype(FLOAT32),
        bias.astype(FLOAT32) if bias.any() else None,
        sums,
    )
