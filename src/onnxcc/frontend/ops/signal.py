"""Fourier transforms and the mel filter bank."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce

import ml_dtypes

from onnxcc.base.dtypes import FLOAT64, INT64, DType
from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops.arguments import (
    constant_size,
    dtype_of,
    expect_length,
    expect_rank,
    one_of,
)
from onnxcc.frontend.ops.movement import reshape_to
from onnxcc.frontend.ops.registry import op
from onnxcc.loops import (
    Index,
    Routine,
    Scalar,
    Tensor,
    apply,
    branch,
    cast,
    flatten_index,
    fold,
    normalize_axis,
    replace,
    require,
    require_equal,
    to_size,
    unflatten_index,
    where,
)
from onnxcc.symbolic import Dim, all_of, any_of, equal, minimum, product, select

_UNROLLED = 5  # the largest radix whose sum is written out
_LARGEST_RADIX = 64  # a length with a larger prime factor is padded to a power of two

type Complex = Sequence[Tensor]  # the real parts, and the imaginary parts


def _radices(length: int) -> Iterator[int]:
    """The radices of the FFT's passes."""
    for factor in (4, *range(2, math.isqrt(length) + 1)):
        while length % factor == 0:
            yield factor
            length //= factor
    if length != 1:
        yield length


def _roots(
    length: Dim, sign: int, count: Dim, power: Callable[[Dim], Dim] = lambda k: k
) -> Complex:
    """exp(sign * 2 pi i power(k) / length) for each k below `count`, with exact zeros."""

    def part(name: str, zero_at: Dim, factor: int) -> Tensor:
        def element(i: Index) -> Scalar:
            k = power(i[0])
            angle = cast(k, FLOAT64) * (2 * math.pi) / length
            is_zero = any_of(equal(4 * k, zero_at), equal(4 * k, zero_at + 2 * length))
            return where(is_zero, 0, apply(name, angle) * factor)

        return Tensor([count], FLOAT64, element).stored()

    return part("cos", length, 1), part("sin", 0, sign)


def _transformed(x: Complex, sign: int) -> Complex:
    """The transform of each column of a matrix, in n log n time at any length."""
    length = x[0].shape[0]
    if isinstance(length, int):
        if max(_radices(length), default=1) <= _LARGEST_RADIX:
            return _mixed_radix(x, sign)
        return _bluestein(x, sign, 1 << (2 * length - 2).bit_length(), _mixed_radix)
    is_power = to_size((cast(length, INT64) & (length - 1)).eq(0), "power_of_two")
    below = cast(select(is_power, length, 2 * length - 1) - 1, INT64)
    for shift in (1, 2, 4, 8, 16):
        below = below | apply("shr", below, shift)
    padded = to_size(below + 1, "padded", 4 * length)
    return branch(
        is_power, lambda: _radix_two(x, sign), lambda: _bluestein(x, sign, padded, _radix_two)
    )


def _bluestein(
    x: Complex, sign: int, padded: Dim, transform: Callable[[Complex, int], Complex]
) -> Complex:
    """A transform of any length, as a convolution that transforms of length `padded` can do.

    As jk = (j^2 + k^2 - (k - j)^2) / 2, the result is chirp * ((x * chirp) convolved with the
    conjugate chirp), where chirp[k] = exp(sign * pi i k^2 / length).
    """
    length, columns = x[0].shape
    chirp = _roots(2 * length, sign, length, lambda k: k * k % (2 * length))

    def product_of(rows: Dim, a: Complex, b: Complex) -> Complex:
        """Each row of `a` times that entry of `b`, and then zeros up to `rows`."""

        def part(which: int, i: Index) -> Scalar:
            value = _times([each[i] for each in a], [each[i[0]] for each in b], which)
            return where(i[0] < a[0].shape[0], value, 0)

        return [Tensor((rows, columns), FLOAT64, partial(part, which)) for which in (0, 1)]

    def tap(which: int, i: Index) -> Scalar:
        distance = minimum(i[0], padded - i[0])
        return where(distance < length, chirp[which][distance] * (1 - 2 * which), 0) / padded

    taps = [Tensor((padded, 1), FLOAT64, partial(tap, which)) for which in (0, 1)]
    response = [reshape_to(each, [padded]) for each in transform(taps, -1)]
    spectrum = transform(product_of(padded, x, chirp), -1)
    return product_of(length, transform(product_of(padded, spectrum, response), 1), chirp)


def _times(a: Sequence[Scalar], b: Sequence[Scalar], which: int) -> Scalar:
    """The real or the imaginary part of a product."""
    return a[0] * b[1] + a[1] * b[0] if which else a[0] * b[0] - a[1] * b[1]


def _radix_two(x: Complex, sign: int) -> Complex:
    """Like `_mixed_radix`, for a power of two that only a run can tell."""
    (length, columns), size = x[0].shape, x[0].size
    roots = _roots(length, sign, length // 2)
    with Routine() as routine:
        # Each pass reads one side of these, and writes the other.
        work = [routine.tensor((2, size), FLOAT64) for _ in x]
        results = [routine.tensor((length, columns), FLOAT64) for _ in x]
        with routine.loops((length, columns)) as i:
            for target, source in zip(work, x):
                routine.store(target, (0, i[0] * columns + i[1]), source[i])
        side, done, stride = routine.local(0), routine.local(1), routine.local(length // 2)
        with routine.repeat_while(stride.value > 0):
            width = stride.index * columns
            with routine.loop(done.value) as f:
                root = [routine.local(part[f * stride.index]).value for part in roots]
                with routine.loop(cast(width, INT64)) as j:
                    even, odd = (
                        [
                            routine.local(part[side.index, (2 * f + k) * width + j]).value
                            for part in work
                        ]
                        for k in (0, 1)
                    )
                    for which, part in enumerate(work):
                        turned = routine.local(_times(odd, root, which)).value
                        place = f * width + j
                        routine.store(part, (1 - side.index, place), even[which] + turned)
                        routine.store(
                            part,
                            (1 - side.index, place + length // 2 * columns),
                            even[which] - turned,
                        )
            side.set(1 - side.value)
            done.set(done.value * 2)
            stride.set(stride.value / 2)
        with routine.loops((length, columns)) as i:
            for target, source in zip(results, work):
                routine.store(target, i, source[side.index, i[0] * columns + i[1]])
    return results


def _mixed_radix(x: Complex, sign: int) -> Complex:
    """The transform of each column of a matrix of fixed height, by Stockham's algorithm.

    After a pass, row f holds that frequency of every `stride`-th sample, from each start in turn.
    """
    length, columns = constant_size(x[0].shape[0]), x[0].shape[1]
    roots, done = _roots(length, sign, length), 1
    parts = [reshape_to(part, (1, length * columns)) for part in x]
    for radix in _radices(length):
        parts = [_pass(parts, roots, radix, done, length, columns, which) for which in (0, 1)]
        done *= radix
    return [reshape_to(part, (length, columns)) for part in parts]


def _pass(
    parts: Complex,
    roots: Complex,
    radix: int,
    done: int,
    length: int,
    columns: Dim,
    which: int,
) -> Tensor:
    frequencies = done * radix
    stride = length // frequencies

    def element(i: Index) -> Scalar:
        def term(k: Index) -> Scalar:
            value = [part[i[0] % done, k[0] * stride * columns + i[1]] for part in parts]
            return _times(
                value, [root[k[0] * i[0] % frequencies * stride] for root in roots], which
            )

        if radix <= _UNROLLED:
            return reduce(Scalar.__add__, (term((k,)) for k in range(radix)))
        return fold("add", [radix], term)

    return Tensor((frequencies, stride * columns), FLOAT64, element).stored()


def _above_the_cut(real: Scalar, imaginary: Scalar, dtype: DType) -> Scalar:
    """The imaginary part, made just positive where the number lies on the negative real axis.

    A real signal's first and middle bins always may. Their phase is +pi by atan2, as a model is
    trained. But exporters write atan2 with `imaginary > 0`, which makes an exact zero -pi.
    """
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    speck = apply(
        "max", apply("min", -real, 1) * float(info.eps) ** 2, float(info.smallest_subnormal)
    )
    return where(imaginary.eq(0) & (real < 0), speck, imaginary)


def _fourier(
    x: Tensor, axis: int, length: Dim | None, inverse: int, onesided: int, dtype: DType
) -> Tensor:
    expect_rank(x, "an input", 2, 99)
    axis, components = normalize_axis(axis, x.rank), constant_size(x.shape[-1])
    one_of("a last axis of size", components, 1, 2)
    if axis == x.rank - 1:
        raise ModelError("cannot transform the last axis, which holds the parts of a number")
    if onesided and inverse and components != 2:
        raise ModelError("is one-sided and so needs a complex input")
    given, from_half = x.shape[axis], bool(onesided and inverse)
    n = (2 * (given - 1) if from_half else given) if length is None else length
    require(n >= 1, "needs a length of at least 1 and gets {}", n)
    others = replace(x.shape[:-1], axis)

    def part(which: int) -> Tensor:
        def element(i: Index) -> Scalar:
            rest = unflatten_index(i[1], others)
            k = minimum(i[0], n - i[0]) if from_half else i[0]
            value = x[(*rest[:axis], k, *rest[axis:], which)].cast(FLOAT64)
            if from_half and which:  # the upper half of the spectrum is the lower one's conjugate
                value = where(2 * i[0] > n, -value, value)
            return where(all_of(k < given, which < components), value, 0)

        return Tensor((n, product(others)), FLOAT64, element)

    real, imaginary = _transformed([part(0), part(1)], 1 if inverse else -1)

    def element(i: Index) -> Scalar:
        place = (i[axis], flatten_index(replace(i[:-1], axis), others))
        a, b = (part[place] / n if inverse else part[place] for part in (real, imaginary))
        if components == 1:  # Not every algorithm leaves these exactly real.
            b = where(any_of(equal(i[axis], 0), equal(2 * i[axis], n)), 0, b)
        return where(equal(i[-1], 0), a, _above_the_cut(a, b, dtype))

    kept = n // 2 + 1 if onesided and not inverse else n
    return Tensor((*replace(x.shape[:-1], axis, kept), 1 if from_half else 2), dtype, element)


def _dft(default_axis: int) -> Callable[..., Tensor]:
    def definition(
        x: Tensor,
        dft_length: Tensor | None = None,
        axis: Tensor | None = None,
        *,
        inverse: int = 0,
        onesided: int = 0,
    ) -> Tensor:
        axes = axis.constant_ints() if axis else [default_axis]
        expect_length(axes, "axis", 1)
        length = to_size(dft_length.item(), "length") if dft_length else None
        return _fourier(x, axes[0], length, inverse, onesided, x.dtype)

    return definition


op("DFT")(_dft(1))
op("DFT", since=20)(_dft(-2))


@op("STFT")
def short_time_fourier(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    expect_rank(signal, "a signal", 2, 3)
    signal = reshape_to(signal, (*signal.shape, 1)[:3])  # PyTorch leaves out the last axis
    (batch, samples, components), step = signal.shape, to_size(frame_step.item(), "step")
    length = to_size(frame_length.item(), "length") if frame_length else None
    if window is not None:
        expect_rank(window, "a window", 1)
        message = "has a window of {} samples for frames of {}"
        length = window.shape[0] if length is None else length
        length = require_equal(window.shape[0], length, message)
    length = samples if length is None else length
    require(step >= 1, "needs a step of at least 1 and gets {}", step)
    require(length <= samples, "has frames of {} samples and a signal of {}", length, samples)

    def element(i: Index) -> Scalar:
        value = signal[i[0], i[1] * step + i[2], i[3]].cast(FLOAT64)
        return value * window[i[2]].cast(FLOAT64) if window else value

    frames = Tensor((batch, (samples - length) // step + 1, length, components), FLOAT64, element)
    return _fourier(frames, 2, None, 0, onesided, signal.dtype)


@op("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    bands, length = to_size(num_mel_bins.item(), "bands"), to_size(dft_length.item(), "length")
    # The mel scale, without a constant factor that would cancel.
    low, high = (
        apply("log1p", edge.item().cast(FLOAT64) / 700)
        for edge in (lower_edge_hertz, upper_edge_hertz)
    )

    def bin_of(i: Index) -> Scalar:
        hertz = apply("expm1", (high - low) / (bands + 2) * i[0] + low) * 700
        return apply("floor", hertz * (length + 1) / sample_rate.item().cast(FLOAT64))

    edges = Tensor([bands + 2], FLOAT64, bin_of)

    def element(i: Index) -> Scalar:
        left, centre, right = (edges[i[1] + k] for k in range(3))
        here = cast(i[0], FLOAT64)
        slope = where(
            here < centre, (here - left) / (centre - left), (right - here) / (right - centre)
        )
        return where(here.eq(centre), 1, where((here > left) & (here < right), slope, 0))

    return Tensor((length // 2 + 1, bands), dtype_of(output_datatype), element)
