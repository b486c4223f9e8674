"""Keeps a quantized model in bytes, where its operators are defined through wider numbers.

A product of dequantized tensors becomes a product of their bytes, scaled afterwards. A tensor that
is dequantized, rearranged or joined, and quantized as it was before, is never widened at all.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onnxcc.base.dtypes import FLOAT32, INT4, INT8, INT16, INT32, INT64, UINT4, UINT8, UINT16, Array
from onnxcc.compiler.passes.blocks import follow, redefine, revise
from onnxcc.compiler.schedule import Schedule
from onnxcc.frontend.ops.convolution import unchecked_convolution
from onnxcc.frontend.ops.linear import unchecked_product
from onnxcc.frontend.ops.movement import concat, pad_with, reshape_to
from onnxcc.frontend.ops.quantization import quantize
from onnxcc.loops import (
    Concatenation,
    Convolution,
    Index,
    Product,
    Scalar,
    Tensor,
    Window,
    apply,
    broadcast_index,
)
from onnxcc.loops.rewrite import Rewriter
from onnxcc.loops.scalar import from_dim, is_const
from onnxcc.loops.structures import Dequantized, Quantized
from onnxcc.symbolic import maximum, nominal

_ACTIVATIONS = (INT4, UINT4, INT8, UINT8, INT16, UINT16)
_LONGEST = 16  # rearrangements in a row that are looked through
_DEEPEST = 2**31 // (255 * 255)  # terms, beyond which a sum might not fit in 32 bits


def use_integer_products(schedule: Schedule) -> None:
    scope = schedule.facts.scope
    followers: dict[object, list[Tensor]] = {}

    def visit(tensor: Tensor) -> None:
        form = tensor.structure
        if isinstance(form, Convolution | Product):
            _multiply_bytes(tensor, form)
            if schedule.target.isa.integer_unit and _has_computed_steps(form):
                tensor.structure = None  # no kernel of floats, since fixed point can take it
        elif isinstance(form, Quantized) and (steps := _steps(form, followers)):
            redefine(tensor, steps.__getitem__)

    revise(scope, scope.root, visit)
    for block in dict.fromkeys(each[0].block for each in followers.values()):
        follow(block, followers)


class _Moved(NamedTuple):
    """A dequantized tensor, and the rearrangements that have been made of it, the last first."""

    base: Tensor
    form: Dequantized
    moves: tuple[Tensor, ...]

    def alike(self, tensor: Tensor) -> Tensor:
        """The same rearrangements of a tensor that broadcasts to the base."""
        if tensor.shape != self.base.shape:
            tensor = _stretched(tensor, self.base)
        for move in reversed(self.moves):
            tensor = _rearranged(tensor, move)
        return tensor


def _stretched(tensor: Tensor, like: Tensor) -> Tensor:
    return Tensor(like.shape, tensor.dtype, lambda i: tensor[broadcast_index(i, tensor.shape)])


def _rearranged(tensor: Tensor, move: Tensor) -> Tensor:
    def element(i: Index) -> Scalar:
        assert move.body is not None
        return tensor[tuple(map(Rewriter(move.bindings(i)).dim, move.body.dims))]

    return Tensor(move.shape, tensor.dtype, element)


def _dequantized(tensor: Tensor) -> _Moved | None:
    moves: list[Tensor] = []
    while not isinstance(tensor.structure, Dequantized):
        if tensor.body is None or tensor.body.op != "load" or len(moves) > _LONGEST:
            return None
        moves.append(tensor)
        tensor = tensor.body.detail
    return _Moved(tensor, tensor.structure, tuple(moves))


def _has_computed_steps(form: Convolution | Product) -> bool:
    """Whether it is a product of two quantized activations."""
    if not isinstance(form, Product) or form.right.foldable:
        return False
    return all(map(_dequantized, (form.left, form.right)))


def _without_gaps(weights: Tensor) -> tuple[Tensor, Array | int]:
    """For weights with zeros put between them, as ConvTranspose does: the rest, and a mask."""
    body = weights.body
    if body is None or body.op != "guard" or not is_const(body.args[1], 0) or not weights.foldable:
        return weights, 1

    def part(value: Scalar) -> Tensor:
        return Tensor(weights.shape, value.dtype, lambda i: Rewriter(weights.bindings(i))(value))

    return part(body.args[0]), part(from_dim(body.dims[0], INT32)).numpy()


def _single(parameter: Tensor | None, default: float) -> float | None:
    """The value of a scale or a zero point, if it has one that is known."""
    if parameter is None:
        return default
    known = parameter.foldable and parameter.size == 1
    return float(parameter.numpy().item()) if known else None


def _steps(form: Quantized, followers: dict[object, list[Tensor]]) -> Tensor | None:
    """The quantized tensor by a way that stays in bytes for longer, if there is one."""
    if form.scale.size != 1:
        return _joined_steps(form)
    source, wanted = form.source, (_single(form.zero, 0), _single(form.scale, 1))
    if None in wanted or form.zero.dtype.itemsize > 1:
        return None
    if (moved := _dequantized(source)) and moved.form.values.dtype == form.zero.dtype:
        given = (_single(moved.form.zero, 0), _single(moved.form.scale, 1))
        exact = given == wanted and 1e-30 < abs(wanted[1] or 0) < 1e30
        return moved.alike(moved.form.values) if exact else None
    if not isinstance(source.structure, Concatenation):
        return None

    def part(real: Tensor) -> Tensor:
        if steps := _steps(Quantized(real, form.zero, form.scale), followers):
            return steps
        items, scale, zero = source.block.items, *map(_constant, (form.scale, form.zero))
        count, steps = len(items), quantize(real, scale, zero)
        if real.block is source.block is steps.block and real.body is not None:
            followers.setdefault(real, []).extend(
                x for x in items[count:] if isinstance(x, Tensor)
            )  # to be its kernel's epilogue
            del items[count:]
        return steps

    return concat(*map(part, source.structure.parts), axis=source.structure.axis)


def _joined_steps(form: Quantized) -> Tensor | None:
    """The bytes of a Concat's parts, if each position is quantized as its part was before."""
    joined, moves = form.source, list[Tensor]()
    while joined.body is not None and joined.body.op == "load" and len(moves) < _LONGEST:
        moves.append(joined)
        joined = joined.body.detail
    if not isinstance(structure := joined.structure, Concatenation) or not joined.static_shape:
        return None
    parts = list(filter(None, map(_dequantized, structure.parts)))
    if [part.form.values.dtype for part in parts] != [form.zero.dtype] * len(structure.parts):
        return None
    moved, axis = _Moved(joined, Dequantized(joined, None), tuple(moves)), structure.axis
    lengths = [nominal(part.shape[axis]) for part in structure.parts]
    for wanted, given in (
        (form.zero, [_single(part.form.zero, 0) for part in parts]),
        (form.scale, [_single(part.form.scale, 1) for part in parts]),
    ):
        line = np.repeat(np.array(given, FLOAT32), lengths)  # An unknown one is NaN.
        own = moved.alike(Tensor.constant(line.reshape(-1, *[1] * (joined.rank - 1 - axis))))
        if not (wanted.foldable and own.foldable and (own.numpy() == wanted.numpy()).all()):
            return None
    return moved.alike(concat(*(part.alike(part.form.values) for part in parts), axis=axis))


def _constant(parameter: Tensor) -> Tensor:
    return Tensor.constant(parameter.numpy().reshape(()))


def _multiply_bytes(tensor: Tensor, form: Convolution | Product) -> None:
    convolves = isinstance(form, Convolution)
    left, right = (
        (form.input, form.weights) if isinstance(form, Convolution) else (form.left, form.right)
    )
    right, present = _without_gaps(right)
    x, w = _dequantized(left), _dequantized(right)
    if not x or not w or x.form.values.dtype not in _ACTIVATIONS or not right.foldable:
        return
    if w.form.values.dtype.itemsize > 1 or not (convolves or right.rank == 2):
        return
    if any(each is not None and each.size != 1 for each in (x.form.zero, x.form.scale)):
        return
    axis = 0 if convolves else 1  # of the weights, and then of the sums, that has the columns
    weights = w.alike(w.form.values).numpy().astype(INT32)
    if w.form.zero:
        weights -= w.alike(w.form.zero).numpy()
    weights *= present
    scales = _by_column(w.alike(w.form.scale).numpy(), axis) if w.form.scale else None
    if (w.form.scale and scales is None) or not 0 < weights.size <= _DEEPEST * weights.shape[axis]:
        return
    steps = x.alike(x.form.values)
    steps = steps.cast(INT8) if steps.dtype in (INT4, UINT4) else steps
    multiply = _sums if steps.dtype.itemsize == 1 else _sums_by_bytes
    sums = multiply(tensor, form, steps, x.form.zero, weights)
    if scales is None or x.form.scale is None:
        redefine(tensor, sums)
        return
    own, theirs = reshape_to(x.form.scale, ()), Tensor.constant(scales, FLOAT32)
    factors = Tensor(theirs.shape, FLOAT32, lambda i: own[()].cast(FLOAT32) * theirs[i])
    redefine(tensor, lambda i: sums(i).cast(FLOAT32) * factors[i[1 if convolves else -1]])


def _by_column(values: Array, axis: int) -> Array | None:
    """One value for each place along an axis, if no other axis makes a difference."""
    lines = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
    return lines[:, 0] if (lines == lines[:, :1]).all() else None


def _sums(
    tensor: Tensor, form: Convolution | Product, x: Tensor, zero: Tensor | None, weights: Array
) -> Callable[[Index], Scalar]:
    """The sums of `x - zero` by the weights, from products that a kernel can take.

    Those have a constant zero and weights that fit in signed bytes. The rest is added afterwards.
    """
    known = _single(zero, 0)
    run_time_zero = reshape_to(zero, ())[()] if zero and known is None else None
    if isinstance(form, Product):
        axis, groups, depthwise = -1, 1, False

        def product(matrix: Array) -> Tensor:
            return unchecked_product(x, Tensor.constant(matrix), len(matrix), int(known or 0))

    else:
        axis, groups, depthwise = 1, form.groups, weights.shape[:2] == (form.groups, 1)
        geometry = form.windows_of(tensor)
        if run_time_zero is not None:
            x, geometry = _with_padding(x, geometry, run_time_zero)

        def product(matrix: Array) -> Tensor:
            return unchecked_convolution(
                x, Tensor.constant(matrix), geometry, groups, int(known or 0)
            )

    columns = min(axis, 0)
    others = tuple(a for a in range(weights.ndim) if a != columns % weights.ndim)
    low, high = weights.min(others, keepdims=True), weights.max(others, keepdims=True)
    excess = (np.maximum(high - 127, 0) + np.minimum(low + 128, 0)) * (not depthwise)
    main, each = product((weights - excess).astype(INT32)), weights.shape[columns] // groups
    shifts, totals = (Tensor.constant(a.ravel(), INT32) for a in (excess, weights.sum(others)))
    ones = np.ones_like(weights.take(range(groups), columns))
    plain = product(ones) if excess.any() else None

    def element(i: Index) -> Scalar:
        result, column = main[i], i[axis]
        if plain:
            place = list(i)
            place[axis] = column // each
            result += plain[place] * shifts[column]
        return (
            result if run_time_zero is None else result - run_time_zero.cast(INT32) * totals[column]
        )

    return element


def _sums_by_bytes(
    tensor: Tensor, form: Convolution | Product, x: Tensor, zero: Tensor | None, weights: Array
) -> Callable[[Index], Scalar]:
    """Like `_sums` for 16-bit `x`, from one product of its high bytes and one of its low bytes."""

    def byte(whole: Tensor, high: bool) -> Tensor:
        def part(value: Scalar) -> Scalar:
            unsigned = value.cast(INT32) + (2**15 if whole.dtype == INT16 else 0)
            return (apply("div", unsigned, 256) if high else unsigned & 255).cast(UINT8)

        return whole.map(part, UINT8)

    zero = zero or Tensor.constant(0, x.dtype)
    high, low = (_sums(tensor, form, byte(x, k), byte(zero, k), weights) for k in (True, False))
    rows = weights if isinstance(form, Convolution) else weights.T
    wide = INT32 if np.abs(rows).reshape(len(rows), -1).sum(1).max() < 2**15 else INT64
    return lambda i: high(i).cast(wide) * 256 + low(i).cast(wide)


def _with_padding(x: Tensor, geometry: list[Window], fill: Scalar) -> tuple[Tensor, list[Window]]:
    before = [window.before for window in geometry]
    after = [maximum(g.source(g.count - 1, g.kernel - 1) + 1 - g.size, 0) for g in geometry]
    x = pad_with(x, [0, 0, *before], [0, 0, *after], "constant", fill)
    return x, [
        Window(size, g.kernel, g.stride, g.dilation, 0, 0, g.count)
        for size, g in zip(x.shape[2:], geometry)
    ]
