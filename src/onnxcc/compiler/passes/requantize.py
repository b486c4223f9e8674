"""Shortens the arithmetic between quantized tensors, keeping each result within one step.

A costly function from one byte to another becomes a table. A division by a scale becomes a factor,
which sinks to where a kernel can fold it into its own, and the clamps on the way merge into one.
Floats that do not come from integers are quantized exactly as ONNX says.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxcc.base.dtypes import FLOAT32, INT8, INT32, INTEGERS, UINT8, Array, integer_range
from onnxcc.compiler.kernels.fixed_point import FixedPoint
from onnxcc.compiler.kernels.kernel import sums_of
from onnxcc.compiler.schedule import Schedule
from onnxcc.loops import Scalar, apply
from onnxcc.loops.evaluate import evaluate
from onnxcc.loops.rewrite import Rewriter, cost, nodes
from onnxcc.loops.scalar import Counter, from_dim

_BYTES = (INT8, UINT8)


class Quantization(NamedTuple):
    """The integer nearest to `steps`, plus `zero`, and kept from `low` to `high`."""

    steps: Scalar
    zero: int
    low: int
    high: int


def quantization_of(node: Scalar) -> Quantization | None:
    """What a node rounds, if it ends a quantization."""
    if node.op != "cast" or node.dtype not in INTEGERS or node.dtype.itemsize > 2:
        return None
    inner, added = with_constant(node.args[0], "add") or (node.args[0], 0)
    if inner.op != "cast" or inner.dtype != INT32:  # `shorten_requantization` gives that form
        inner, added = node, 0
    moved, low, high = unclamped(inner.args[0])
    rounded, zero = with_constant(moved, "add") or (moved, 0)
    if rounded.op != "round" or rounded.dtype != FLOAT32:
        return None
    steps, *bounds = unclamped(rounded.args[0])
    limits = np.clip(np.rint(bounds) + zero, low, high) + added
    least, most = integer_range(node.dtype)
    if not least <= limits[0] <= limits[1] <= most or any(x % 1 for x in (zero, *limits)):
        return None
    return Quantization(steps, int(zero + added), int(limits[0]), int(limits[1]))


def shorten_requantization(schedule: Schedule) -> None:
    for step in filter(None, schedule.stored.values()):
        if any(node.op == "round" for node in nodes(step.value)):
            step.value = _Sink(schedule.target.isa.slow_functions)(
                _Tabulate(schedule.target.isa.lookup_cost)(step.value)
            )


def fold_requantization(schedule: Schedule) -> None:
    """Where integer sums are only scaled and rounded to bytes, have their kernel give the bytes."""
    if not schedule.target.isa.has_helper("vrescale"):
        return
    for step in filter(None, schedule.stored.values()):
        product = step.product
        if not (product and product.kernel.requantizes and product.scale is not None):
            continue
        for node in nodes(step.value):
            found = quantization_of(node) if node.dtype in _BYTES else None
            if not found or found.steps is not sums_of(FLOAT32):
                continue
            rewriter, (sums, zero, low, high) = Rewriter({}), found
            rewriter.replace(node, sums_of(node.dtype))
            bias = (
                np.zeros(len(product.scale)) + zero + (0 if product.bias is None else product.bias)
            )
            fixed = FixedPoint.of(product.scale, bias, low, high)
            if fixed and sums not in nodes(value := rewriter(step.value)):
                step.value = value
                step.product = replace(product, dtype=node.dtype, fixed_point=fixed)
                break


class _Tabulate(Rewriter):
    def __init__(self, least_cost: float) -> None:
        super().__init__({})
        self._least_cost = least_cost

    def rebuild(self, node: Scalar) -> Scalar:
        is_byte = node.op == "cast" and node.dtype in _BYTES
        if is_byte and (found := tabulated(node, self._least_cost)):
            return Scalar("lookup", node.dtype, (self(found[0]),), detail=found[1].tobytes())
        return super().rebuild(node)


def tabulated(node: Scalar, least_cost: float = 0) -> tuple[Scalar, Array] | None:
    """The one byte on which a node depends, and the node's value for each pattern of its bits."""
    if (key := _only_byte(node)) is None:
        return None
    byte, function = Counter(256).expr, Rewriter({})
    function.replace(key, from_dim(byte).cast(key.dtype))
    body = function(node)
    return (key, evaluate(body, (byte,), (256,))) if cost(body) >= least_cost else None


def _only_byte(root: Scalar) -> Scalar | None:
    """The deepest node of eight bits through which alone the root depends on anything."""

    def is_only(key: Scalar) -> bool:
        seen, pending = {key}, [root]
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                if node.dims or node.op in ("load", "local"):
                    return False
                pending += node.children
        return True

    keys = [n for n in nodes(root) if n is not root and n.dtype in _BYTES and n.op != "const"]
    return min(filter(is_only, keys), key=lambda key: key.weight, default=None)


def with_constant(node: Scalar, *ops: str) -> tuple[Scalar, float] | None:
    """The other operand and the constant of a node that applies one of some primitives to one."""
    node = node.args[0] if node.op == "rounded" else node
    if node.op in ops and node.args[1].op == "const" and math.isfinite(node.args[1].detail):
        return node.args[0], node.args[1].detail
    return None


def unclamped(node: Scalar) -> tuple[Scalar, float, float]:
    low, high = -math.inf, math.inf
    while found := with_constant(node, "min", "max"):
        bound = min(max(found[1], low), high)
        low, high = (bound, high) if node.op == "max" else (low, bound)
        node = found[0]
    return node, low, high


def _times(node: Scalar, factor: float) -> Scalar:
    """The factor is positive."""
    if found := with_constant(node, "min", "max"):
        return apply(node.op, _times(found[0], factor), found[1] * factor)
    if found := with_constant(node, "mul"):
        return found[0] * (found[1] * factor)
    if node.op == "add" and any(with_constant(arg, "mul") for arg in node.args):
        return _times(node.args[0], factor) + _times(node.args[1], factor)
    return node * factor


class _Sink(Rewriter):
    def __init__(self, slow_division: bool) -> None:
        super().__init__({})
        self._slow_division = slow_division

    def rebuild(self, node: Scalar) -> Scalar:
        node = super().rebuild(node)
        if node.op != "cast" or node.dtype not in _BYTES or node.args[0].dtype != FLOAT32:
            return node
        moved, low, high = unclamped(node.args[0])
        rounded, zero = with_constant(moved, "add") or (moved, 0)
        if rounded.op != "round" or not all(float(x).is_integer() for x in (zero, low, high)):
            return node
        steps = rounded.args[0]
        varying = (
            x
            for x in nodes(steps)
            if x.op == "local" or (x.op == "load" and not x.detail.is_constant)
        )
        from_integers = any(x.dtype in INTEGERS for x in varying)
        if from_integers and (found := with_constant(steps, "div")) and 1e-20 < found[1] < 1e20:
            steps = _times(found[0], 1 / found[1])
        steps, *inner = unclamped(steps)
        least, most = np.clip(np.rint(inner), low - zero, high - zero).tolist()
        found = with_constant(steps, "div")
        if found and self._slow_division and 1e-20 < (scale := found[1]) < 1e20:
            within = apply("min", apply("max", found[0], least * scale), most * scale)
            steps = apply("unscale", within, scale)
        else:
            steps = apply("min", apply("max", steps, least), most)
        return (apply("round", steps).cast(INT32) + int(zero)).cast(node.dtype)
