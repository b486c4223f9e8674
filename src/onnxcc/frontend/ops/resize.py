"""Resize and Upsample, as interpolation along one axis after another."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from onnxcc import symbolic
from onnxcc.base.dtypes import FLOAT32, FLOATS, INT32, computed_as, integer_range
from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops.activations import clamp
from onnxcc.frontend.ops.arguments import distinct_axes, expect_length, one_of
from onnxcc.frontend.ops.registry import op
from onnxcc.loops import (
    Index,
    Scalar,
    Tensor,
    apply,
    cast,
    fold,
    replace,
    require,
    to_size,
    where,
)
from onnxcc.loops.scalar import is_const
from onnxcc.symbolic import Dim

_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"),
    *("asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
_OLD = "simple"  # the rounding before opset 11: down when enlarging, up when shrinking
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", _OLD)
# With these (transform, rounding) pairs, enlarging by a whole factor repeats each element.
_REPEATING = {
    ("asymmetric", "floor"),
    ("asymmetric", _OLD),
    ("tf_half_pixel_for_nn", "floor"),
    *((t, f"round_prefer_{r}") for t in _TRANSFORMS[:3] for r in ("floor", "ceil")),
}


@dataclass(frozen=True)
class _Axis:
    """How one axis is resized. Coordinates are float32 so that ties round as in onnxruntime."""

    axis: int
    old: Dim
    new: Dim
    scale: Scalar
    transform: str
    region: tuple[Scalar, Scalar] | None

    def coordinate(self, position: Dim) -> Scalar:
        x, old, new = (cast(value, FLOAT32) for value in (position, self.old, self.new))
        centred = (x + 0.5) / self.scale
        match self.transform:
            case "asymmetric":
                return x / self.scale
            case "tf_half_pixel_for_nn":
                return centred
            case "align_corners":
                return where(self.new > 1, x * (old - 1) / (new - 1), 0)
            case "pytorch_half_pixel":
                return where(self.new > 1, centred - 0.5, 0)
            case "half_pixel_symmetric":
                return old / 2 * (1 - new / (self.scale * old)) + centred - 0.5
        if self.region is None:
            return centred - 0.5
        start, end = self.region
        spread = start * (old - 1) + x * (end - start) * (old - 1) / (new - 1)
        return where(self.new > 1, spread, (start + end) / 2 * (old - 1))

    def clamped(self, source: Scalar) -> Scalar:
        return clamp(source.cast(INT32), 0, cast(self.old - 1, INT32))


def _rounded(x: Scalar, mode: str, scale: Scalar) -> Scalar:
    if mode == _OLD:
        return where(scale < 1, apply("ceil", x), apply("floor", x))
    if mode in ("floor", "ceil"):
        return apply(mode, x)
    return apply("ceil", x - 0.5) if mode == "round_prefer_floor" else apply("floor", x + 0.5)


def _nearest(x: Tensor, axes: Sequence[_Axis], rounding: str) -> Tensor:
    def source(a: _Axis) -> Tensor | int:
        factor = a.new // a.old if a.old != 0 else 0
        whole = isinstance(factor, int) and factor > 0 and a.new == factor * a.old
        exact = a.scale is _ratio(a.new, a.old) or a.scale.detail == factor
        if whole and exact and (a.transform, rounding) in _REPEATING:
            return symbolic.nominal(factor)
        return Tensor(
            [a.new], INT32, lambda i: a.clamped(_rounded(a.coordinate(i[0]), rounding, a.scale))
        )

    sources = {a.axis: source(a) for a in axes}

    def place(axis: int, i: Dim) -> Dim:
        table = sources.get(axis, 1)
        return i // table if isinstance(table, int) else table[i].index(0)

    shape = reduce(lambda sizes, a: replace(sizes, a.axis, a.new), axes, x.shape)
    return Tensor(shape, x.dtype, lambda i: x[[place(axis, j) for axis, j in enumerate(i)]])


def cubic_weight(distance: Scalar, a: float) -> Scalar:
    near = ((distance * (a + 2) - (a + 3)) * distance) * distance + 1
    far = ((distance * a - 5 * a) * distance + 8 * a) * distance - 4 * a
    return where(distance <= 1, near, where(distance < 2, far, 0))


def _interpolated(
    x: Tensor, a: _Axis, cubic: float | None, antialias: bool, exclude_outside: bool
) -> Tensor:
    """Linear or cubic interpolation along one axis, from small tables of indices and weights."""
    radius = 1 if cubic is None else 2
    squeeze = apply("min", a.scale, 1) if antialias else cast(1, FLOAT32)
    reach = symbolic.maximum(to_size(apply("ceil", radius / squeeze)), 1)

    def neighbour(i: Index) -> Scalar:
        return apply("floor", a.coordinate(i[1])) + cast(i[0] - reach + 1, FLOAT32)

    def raw_weight(i: Index) -> Scalar:
        distance = abs(neighbour(i) - a.coordinate(i[1])) * squeeze
        weight = apply("max", 1 - distance, 0) if cubic is None else cubic_weight(distance, cubic)
        if exclude_outside:
            return where((neighbour(i) < 0) | (neighbour(i) >= a.old), 0, weight)
        return weight

    def weight(i: Index) -> Scalar:
        if antialias or exclude_outside:
            return raw_weight(i) / fold("add", [2 * reach], lambda k: raw_weight((k[0], i[1])))
        return raw_weight(i)

    places = Tensor([2 * reach, a.new], INT32, lambda i: a.clamped(neighbour(i)))
    weights = Tensor([2 * reach, a.new], x.dtype, weight)

    def element(i: Index) -> Scalar:
        def term(k: Index) -> Scalar:
            tap = (k[0], i[a.axis])
            return x[replace(i, a.axis, places[tap].index(0))] * weights[tap]

        if isinstance(reach, int) and reach <= 2:
            return reduce(Scalar.__add__, (term((k,)) for k in range(2 * reach)))
        return fold("add", [2 * reach], term)

    return Tensor(replace(x.shape, a.axis, a.new), x.dtype, element)


def _ratio(new: Dim, old: Dim) -> Scalar:
    return cast(new, FLOAT32) / cast(old, FLOAT32)


def _targets(
    olds: Sequence[Dim], scales: Tensor | None, sizes: Tensor | None, policy: str
) -> list[tuple[Dim, Scalar]]:
    """The new size and the scale of each axis."""
    if (scales is None) == (sizes is None):
        raise ModelError("needs either scales or sizes")
    if sizes is None:
        factors = [scale.cast(FLOAT32) for scale in scales or ()]
        expect_length(factors, "scales", len(olds))
        for factor in factors:
            require(to_size(factor > 0), "needs scales above zero")
        return [(o if is_const(f, 1) else to_size(f * o), f) for o, f in zip(olds, factors)]
    news = sizes.ints()
    expect_length(news, "sizes", len(olds))
    factors = [_ratio(new, old) for new, old in zip(news, olds)]
    if policy == "stretch":
        return [(n, cast(1, FLOAT32) if n == o else f) for n, o, f in zip(news, olds, factors)]
    common = reduce(lambda a, b: apply("min" if policy == "not_larger" else "max", a, b), factors)
    return [(to_size(common * old + 0.5), common) for old in olds]


@op("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    transform, policy = coordinate_transformation_mode, keep_aspect_ratio_policy
    one_of("mode", mode, "nearest", "linear", "cubic")
    one_of("coordinate_transformation_mode", transform, *_TRANSFORMS)
    one_of("nearest_mode", nearest_mode, *_ROUNDINGS)
    one_of("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller")
    along = distinct_axes(axes or range(x.rank), x.rank)
    scales, sizes = (None if t is None or t.size == 0 else t for t in (scales, sizes))
    regions: Sequence[tuple[Scalar, Scalar] | None] = [None] * len(along)
    if transform == "tf_crop_and_resize":
        corners = [corner.cast(FLOAT32) for corner in roi or ()]
        expect_length(corners, "values in its roi", 2 * len(along))
        regions = list(zip(corners[: len(along)], corners[len(along) :]))
    changed = []
    targets = _targets([x.shape[axis] for axis in along], scales, sizes, policy)
    for axis, (new, scale), region in zip(along, targets, regions):
        old = x.shape[axis]
        if region or not is_const(scale, 1):
            require(new >= 0, "cannot give a negative size, and would get {}", new)
            require(symbolic.any_of(old >= 1, new <= 0), f"cannot enlarge the empty axis {axis}")
            changed.append(_Axis(axis, old, new, scale, transform, region))
    if not changed:
        return x

    if mode == "nearest":
        y = _nearest(x, changed, nearest_mode)
    else:
        y = x.cast(computed_as(x.dtype) if x.dtype in FLOATS else FLOAT32)
        # The innermost axis is the costliest to interpolate, so do it while the tensor is smallest.
        grows = {a: symbolic.nominal(a.new) > symbolic.nominal(a.old) for a in changed}
        for a in sorted(changed, key=lambda a: (grows[a], -a.axis if grows[a] else a.axis)):
            cubic = cubic_coeff_a if mode == "cubic" else None
            y = _interpolated(y, a, cubic, bool(antialias), bool(exclude_outside))
        if x.dtype not in FLOATS:
            y = y.map(lambda v: clamp(apply("round", v), *integer_range(x.dtype)))
    return _extrapolated(y, changed, extrapolation_value).cast(x.dtype)


def _extrapolated(y: Tensor, axes: Sequence[_Axis], filler: float) -> Tensor:
    def element(i: Index) -> Scalar:
        places = [(a.coordinate(i[a.axis]), a.old - 1) for a in axes]
        outside = reduce(Scalar.__or__, ((x < 0) | (x > last) for x, last in places))
        return where(outside, cast(cast(filler, FLOAT32), y.dtype), y[i])

    return Tensor(y.shape, y.dtype, element) if axes[0].region else y


@op("Resize", "Upsample")
def upsample(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    mode = "linear" if mode == "bilinear" else mode
    return resize(
        x, scales=scales, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode=_OLD
    )
