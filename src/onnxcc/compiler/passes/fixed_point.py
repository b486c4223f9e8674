"""Takes the floats out of quantized models, for cores that have slow floats or none.

The rounding of a kernel's sums moves into the kernel. Any other arithmetic from integers to a
quantized tensor is done in fixed point: in 32 bits where that is provably close enough, else in 64,
and else it stays in floats. So each result is within one step of its definition.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from onnxcc import symbolic
from onnxcc.base.dtypes import FLOAT32, FLOATS, INT32, INT64, UINT8, Array, integer_range
from onnxcc.compiler.kernels.integer import IntegerKernel
from onnxcc.compiler.kernels.kernel import sums_of
from onnxcc.compiler.passes.blocks import expressions_of
from onnxcc.compiler.passes.fixed_point_arithmetic import Arithmetic, Fixed, NotFixed
from onnxcc.compiler.passes.fold_scale_bias import fold_scale_and_bias
from onnxcc.compiler.passes.inlining import inline
from onnxcc.compiler.passes.requantize import (
    Quantization,
    quantization_of,
    tabulated,
    with_constant,
)
from onnxcc.compiler.schedule import Compute, Schedule
from onnxcc.loops import Scalar, Tensor, apply, where
from onnxcc.loops.control import items_of
from onnxcc.loops.evaluate import evaluate
from onnxcc.loops.primitives import PRIMITIVES
from onnxcc.loops.rewrite import Rewriter, loads, nodes
from onnxcc.loops.scalar import Counter, from_dim

# Each width, with the share of a step by which a value may be off before it is rounded.
_WIDTHS = ((Arithmetic(INT32), 1 / 32), (Arithmetic(INT64), 1 / 4))
_SATURATING = {(-128, 127): "saturate_int8", (0, 255): "saturate_uint8"}
_NEAR_ZERO = 1 << 20
_MOST_TRIED = 1 << 16
_LONGEST_TABLE = 1024
_EXACT_IN_FLOAT = 1 << 22  # integers up to here stay apart when float32 scales them


def use_fixed_point(schedule: Schedule) -> None:
    if not schedule.target.isa.integer_unit:
        return
    steps = [step for step in reversed(schedule.stored.values()) if step]
    for step in steps:
        _requantize_in_kernel(step)
    passed = _passed_floats(schedule, steps)
    for group in _groups(steps, passed):
        # The floats that steps hand on become integers too, either all of a group's or none.
        attempts = [(arithmetic, passed) for arithmetic, _ in _WIDTHS] + [(_WIDTHS[0][0], set())]
        for attempt in attempts:
            with suppress(NotFixed):
                _convert(schedule, group, *attempt)
                break


def _requantize_in_kernel(step: Compute) -> None:
    if not step.product or not isinstance(kernel := step.product.kernel, IntegerKernel):
        return
    folded, sums = replace(step), sums_of(FLOAT32)
    fold_scale_and_bias(folded, step.product)
    assert folded.product is not None
    for node in nodes(folded.value):
        found = quantization_of(node) if node.dtype.itemsize == 1 else None
        if not found or found.steps is not sums:
            continue
        rewriter, channels = Rewriter({}), len(kernel.scaling.table)
        rewriter.replace(node, sums_of(node.dtype))
        value, scale, bias = rewriter(folded.value), folded.product.scale, folded.product.bias
        scale = np.ones(channels) if scale is None else scale.astype(float)
        bias = np.zeros(channels) if bias is None else bias.astype(float)
        rounding = kernel.requantizing(node.dtype, scale, bias, found.zero, (found.low, found.high))
        if rounding and sums not in nodes(value):
            step.value, step.product = (
                value,
                replace(step.product, kernel=rounding, dtype=node.dtype),
            )
        return


def _passed_floats(schedule: Schedule, steps: Sequence[Compute]) -> set[Tensor]:
    """The stored floats that nothing reads but the expressions of other steps."""
    others = {*schedule.required, *schedule.parts}
    for item in items_of(schedule.facts.scope.root):
        values = (inline(schedule, value) for value in expressions_of(item))
        others.update(load.detail for load in loads(*values))
    for step in steps:
        others.update(source.base for source in (step.product.operands if step.product else ()))
    return {step.tensor for step in steps if step.tensor.dtype == FLOAT32} - others


def _groups(steps: Sequence[Compute], passed: set[Tensor]) -> list[list[Compute]]:
    """The steps that hand floats to one another, in order."""
    leaders = {step.tensor: step.tensor for step in steps}

    def leader(tensor: Tensor) -> Tensor:
        while leaders[tensor] is not tensor:
            leaders[tensor] = tensor = leaders[leaders[tensor]]
        return tensor

    for step in steps:
        for load in loads(step.value):
            if load.detail in passed:
                leaders[leader(load.detail)] = leader(step.tensor)
    groups: dict[Tensor, list[Compute]] = {}
    for step in steps:
        groups.setdefault(leader(step.tensor), []).append(step)
    return list(groups.values())


def _convert(
    schedule: Schedule, steps: Sequence[Compute], arithmetic: Arithmetic, passed: set[Tensor]
) -> None:
    """Changes all the steps, or raises and changes none."""
    stored: dict[Tensor, Fixed] = {}
    values = []
    for step in steps:
        converter = _Converter(schedule, step, stored)
        if step.tensor in passed:
            number = converter.number(step.value, arithmetic)
            narrow = number.value.cast(INT32) if number.magnitude < 2**31 else number.value
            stored[step.tensor] = replace(number, value=narrow)
        values.append(stored[step.tensor].value if step.tensor in passed else converter(step.value))
        if any(load.detail in stored and load.dtype in FLOATS for load in loads(values[-1])):
            raise NotFixed
    for step, value in zip(steps, values):
        step.value, step.tensor.dtype = (
            value,
            value.dtype if step.tensor in stored else step.tensor.dtype,
        )


def _integer_bounds(schedule: Schedule, step: Compute, root: Scalar) -> tuple[int, int]:
    """Of an integer in a step's expression."""
    known: dict[Scalar, tuple[float, float]] = {}

    def of(node: Scalar) -> tuple[float, float]:
        if node not in known:
            (low, high), (least, most) = unwrapped(node), integer_range(node.dtype)
            known[node] = (low, high) if least <= low and high <= most else (least, most)
        return known[node]

    def unwrapped(node: Scalar) -> tuple[float, float]:
        match node.op:
            case "const":
                return node.detail, node.detail
            case "index":
                return _tight_bounds(node.dims[0])
            case "load" if node.detail.is_constant and node.detail.nominal_size:
                return int(node.detail.numpy().min()), int(node.detail.numpy().max())
            case "load" if node.dtype == INT32 and (source := schedule.stored.get(node.detail)):
                return _integer_bounds(schedule, source, source.value)
            case "local" if step.product and isinstance(step.product.kernel, IntegerKernel):
                return -step.product.kernel.largest_sum, step.product.kernel.largest_sum
            case "cast" if node.args[0].dtype not in FLOATS:
                return of(node.args[0])
            case "add" | "sub" | "mul":
                combine, (first, second) = PRIMITIVES[node.op].numpy, map(of, node.args)
                ends = [combine(a, b, dtype=object) for a in first for b in second]
                return min(ends), max(ends)
            case "min" | "max" | "select" | "guard":
                ends = [end for arm in node.args[-2:] for end in of(arm)]
                return min(ends), max(ends)
            case "reduce" if node.detail.op == "add":
                (low, high), count = of(node.args[0]), _most_terms(node)
                return min(low, 0) * count, max(high, 0) * count
        return -math.inf, math.inf

    low, high = of(root)
    return int(low), int(high)


def _tight_bounds(dim: symbolic.Dim) -> tuple[float, float]:
    """By trying every value of its counters if they are few, as for the taps of a padded window."""
    counters = list(symbolic.leaves(dim))
    few = math.prod(counter.high + 1 for counter in counters) <= _MOST_TRIED
    if not few or not all(isinstance(counter, Counter) for counter in counters):
        return symbolic.bounds(dim)
    index, shape = [c.expr for c in counters], [int(c.high) + 1 for c in counters]
    values = evaluate(from_dim(dim), index, shape)
    return int(values.min()), int(values.max())


def _most_terms(reduction: Scalar) -> int:
    highs = (_tight_bounds(extent)[1] for extent in reduction.dims)
    return math.prod(int(min(max(high, 1), 2**31)) for high in highs)


class _Converter(Rewriter):
    """Rewrites the integers of one step that are computed through floats."""

    def __init__(self, schedule: Schedule, step: Compute, stored: dict[Tensor, Fixed]) -> None:
        super().__init__({})
        self._schedule, self._step, self._stored = schedule, step, stored
        self._numbers: dict[tuple[Scalar, Arithmetic], Fixed] = {}

    def rebuild(self, node: Scalar) -> Scalar:
        if node.op == "lookup":  # among the weights, so that layers with other tables share code
            return self._entry(node.args[0], np.frombuffer(node.detail, node.dtype))
        compares = node.op in ("lt", "le", "eq") and node.args[0].dtype == FLOAT32
        if (rounding := quantization_of(node)) or compares:
            for arithmetic, tolerance in _WIDTHS:
                with suppress(NotFixed):
                    if rounding:
                        return self._rounded(rounding, arithmetic, tolerance).cast(node.dtype)
                    return self._compared(node, arithmetic)
        if compares and (table := tabulated(node)):
            return self._entry(*table)
        return super().rebuild(node)

    def _entry(self, byte: Scalar, table: Array) -> Scalar:
        return self._constant(table)[self(byte).cast(UINT8).index()]

    def _constant(self, array: Array) -> Tensor:
        scope = self._schedule.facts.scope
        with scope.active(), scope.nested():
            return Tensor.constant(array)

    def _rounded(self, rounding: Quantization, arithmetic: Arithmetic, tolerance: float) -> Scalar:
        steps, zero, low, high = rounding
        reach = max(zero - low, high - zero) + 1
        nearest = arithmetic.nearest(self.number(steps, arithmetic), tolerance, reach)
        moved = nearest + zero
        if arithmetic.dtype == INT32 and (saturate := _SATURATING.get((low, high))):
            return apply(saturate, moved)
        return apply("min", apply("max", moved, low), high)

    def _compared(self, node: Scalar, arithmetic: Arithmetic) -> Scalar:
        """Only numbers on one grid compare as their floats do."""
        x, y = (self.number(arg, arithmetic) for arg in node.args)
        same = x.unit == y.unit or not (x.magnitude and y.magnitude)
        if not same or x.worst or y.worst or max(x.magnitude, y.magnitude) > _EXACT_IN_FLOAT:
            raise NotFixed
        return apply(node.op, x.value, y.value)

    def number(self, node: Scalar, arithmetic: Arithmetic) -> Fixed:
        if node.dtype != FLOAT32:
            raise NotFixed
        if (node, arithmetic) not in self._numbers:
            self._numbers[node, arithmetic] = self._number(node, arithmetic)
        return self._numbers[node, arithmetic]

    def _number(self, node: Scalar, arithmetic: Arithmetic) -> Fixed:
        def operand(position: int = 0) -> Fixed:
            return self.number(node.args[position], arithmetic)

        op, dims = node.op, tuple(map(self.dim, node.dims))
        match op:
            case "const":
                return arithmetic.constant(node.detail)
            case "cast" if (source := node.args[0]).dtype not in FLOATS:
                low, high = _integer_bounds(self._schedule, self._step, source)
                return arithmetic.adopt(Fixed(self(source), 1, low, high))
            case "load" if number := self._stored.get(node.detail):
                value = Scalar("load", number.value.dtype, dims=dims, detail=node.detail)
                return arithmetic.adopt(replace(number, value=value))
            case "load" if node.detail.is_constant:
                return arithmetic.adopt(self._tabulated(node.detail.numpy(), dims))
            case "rounded":
                return operand()
            case "neg":
                return operand().times(-1)
            case "abs":
                x = operand()
                return replace(x, value=abs(x.value), low=0, high=x.magnitude)
            case "add" | "sub":
                return arithmetic.add(operand(), operand(1).times(1 if op == "add" else -1))
            case "mul" | "div" if (found := with_constant(node, op)) and found[1]:
                inner, factor = found[0], found[1] if op == "mul" else 1 / found[1]
                if inner.op == "div" and inner.args[1].op != "const":
                    dividend = self.number(inner.args[0], arithmetic).times(factor)
                    return self._quotient(dividend, inner.args[1], arithmetic)
                return operand().times(factor)
            case "mul":
                return arithmetic.multiply(operand(), operand(1))
            case "div":
                return self._quotient(operand(), node.args[1], arithmetic)
            case "log":
                return arithmetic.logarithm(operand())
            case "log1p":
                total = arithmetic.add(operand(), arithmetic.constant(1))
                return arithmetic.logarithm(self._as_total(node, total))
            case "sqrt":
                return arithmetic.square_root(operand())
            case "min" | "max":
                return self._extreme(node, arithmetic)
            case "select" | "guard":
                condition = self(node.args[0]) if op == "select" else dims[0]
                return arithmetic.either(
                    operand(-2), operand(-1), lambda a, b: where(condition, a, b)
                )
            case "reduce" if node.detail.op != "mul":
                return self._reduced(node, operand(), arithmetic)
            case _ if op in PRIMITIVES and len(node.args) == 1 and PRIMITIVES[op].cost >= 10:
                return arithmetic.adopt(self._looked_up(op, operand()))
        raise NotFixed

    def _tabulated(self, reals: Array, index: Sequence[symbolic.Dim]) -> Fixed:
        """An element of some constants."""
        if not reals.size or not np.isfinite(reals).all():
            raise NotFixed
        unit = _WIDTHS[0][0].finest_unit(float(np.abs(reals).max()))
        counts = np.rint(reals.astype(float) / unit).astype(INT32)
        error = float(np.abs(counts * unit - reals).max())
        return Fixed(
            self._constant(counts)[index], unit, int(counts.min()), int(counts.max()), error
        )

    def _looked_up(self, op: str, x: Fixed) -> Fixed:
        """A smooth function of a number that has few values."""
        high = min(x.high, 0) if op == "decay" else x.high
        if x.worst or not 0 <= high - x.low < _LONGEST_TABLE:
            raise NotFixed
        with np.errstate(all="ignore"):
            reals = PRIMITIVES[op].numpy(np.arange(x.low, high + 1) * x.unit)
        place = (apply("min", x.value, high) - x.low).cast(INT32).index(0, high - x.low)
        return self._tabulated(reals, [place])

    def _quotient(self, x: Fixed, divisor: Scalar, arithmetic: Arithmetic) -> Fixed:
        y = self._as_total(divisor, self.number(divisor, arithmetic))
        if y.low <= 0 and not y.worst and y.magnitude * _NEAR_ZERO <= arithmetic.limit:
            # Dividing by a tiny share of a step saturates any quantization, as infinity would.
            signed = where(y.value < 0, -x.value, x.value)
            x = replace(x, value=signed, low=-x.magnitude, high=x.magnitude)
            y = replace(y, value=abs(y.value), low=0, high=y.magnitude).multiplied(_NEAR_ZERO)
            y = replace(y, value=apply("max", y.value, 1), low=1)
        return arithmetic.divide(x, y)

    def _as_total(self, node: Scalar, x: Fixed) -> Fixed:
        """If a node adds up the powers in a Softmax, x is at least 1, the largest one's share."""

        def defining(node: Scalar) -> Scalar:
            step = self._schedule.stored.get(node.detail) if node.op == "load" else None
            return step.value if step else node

        # LogSoftmax has log1p(rest + (peaks - 1)), where `rest` leaves out the largest powers.
        of_rest = node.op == "log1p" and node.args[0].op == "add"
        total = defining(node.args[0].args[0] if of_rest else node)
        if total.op != "reduce" or total.detail.op != "add":
            return x
        term = defining(total.args[0])
        if (term.args[-1] if of_rest and term.op == "select" else term).op != "decay":
            return x
        return replace(x, low=max(x.low, math.floor((1 - x.worst) / x.unit)))

    def _extreme(self, node: Scalar, arithmetic: Arithmetic) -> Fixed:
        x, bound, sign = (
            self.number(node.args[0], arithmetic),
            node.args[1],
            (node.op == "min") * 2 - 1,
        )
        if bound.op == "const" and sign * bound.detail >= x.largest + x.worst:
            return x
        y = self.number(bound, arithmetic)
        result = arithmetic.either(x, y, lambda a, b: apply(node.op, a, b))
        ends = zip(
            *((z.low, z.high) for z in arithmetic.aligned((x, y), max(x.largest, y.largest)))
        )
        low, high = map(min if node.op == "min" else max, ends)
        return replace(result, low=low, high=high)

    def _reduced(self, node: Scalar, term: Fixed, arithmetic: Arithmetic) -> Fixed:
        op, count = node.detail.op, _most_terms(node)
        if op == "add":
            if count > arithmetic.limit:
                raise NotFixed
            term = term.within(arithmetic.limit // count)
        value = Scalar(
            "reduce", arithmetic.dtype, (term.value,), tuple(map(self.dim, node.dims)), node.detail
        )
        if op == "add":
            return Fixed(
                value,
                term.unit,
                min(term.low, 0) * count,
                max(term.high, 0) * count,
                term.worst * count,
            )
        if not all(_tight_bounds(extent)[0] > 0 for extent in node.dims):
            value = apply(op, value, term.low if op == "max" else term.high)
        return Fixed(value, term.unit, term.low, term.high, term.worst)
