"""Fourier transforms and the mel filter bank."""

import math
from collections.abc import Callable, Iterator
from functools import reduce

import ml_dtypes

from onnxcc.base.dtypes import FLOAT64, DType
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
    Scalar,
    Tensor,
    apply,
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
from onnxcc.symbolic import Dim, all_of, equal, minimum, product

_UNROLLED = 5  # the largest radix whose sum is written out


def _radices(length: Dim) -> Iterator[Dim]:
    """The radices of the FFT's passes. A symbolic length gets one pass, which is a plain DFT."""
    if isinstance(length, int):
        for factor in (4, *range(2, math.isqrt(length) + 1)):
            while length % factor == 0:
                yield factor
                length //= factor
    if length != 1:
        yield length


def _roots(length: Dim, sign: int) -> tuple[Tensor, Tensor]:
    """The twiddle factors exp(sign * 2 pi i k / length), with exact zeros where they belong."""

    def part(name: str, zero_at: Dim, factor: int) -> Tensor:
        def element(i: Index) -> Scalar:
            angle = cast(i[0], FLOAT64) * (2 * math.pi) / length
            return where(equal(4 * i[0] % (2 * length), zero_at), 0, apply(name, angle) * factor)

        return Tensor([length], FLOAT64, element).stored()

    return part("cos", length, 1), part("sin", 0, sign)


def _transformed(real: Tensor, imaginary: Tensor, sign: int) -> tuple[Tensor, Tensor]:
    """The transform of each column of a matrix, by Stockham's mixed-radix algorithm.

    After a pass, row f holds that frequency of every `stride`-th sample, from each start in turn.
    """
    (length, columns), roots = real.shape, _roots(real.shape[0], sign)
    done: Dim = 1
    parts = [reshape_to(x, (1, length * columns)) for x in (real, imaginary)]
    for radix in _radices(length):
        parts = [_pass(parts, roots, radix, done, length, columns, which) for which in (0, 1)]
        done *= radix
    return reshape_to(parts[0], real.shape), reshape_to(parts[1], real.shape)


def _pass(
    parts: list[Tensor],
    roots: tuple[Tensor, Tensor],
    radix: Dim,
    done: Dim,
    length: Dim,
    columns: Dim,
    which: int,
) -> Tensor:
    frequencies = done * radix
    stride = 1 if frequencies == length else length // frequencies

    def element(i: Index) -> Scalar:
        def term(k: Index) -> Scalar:
            a, b = (part[i[0] % done, k[0] * stride * columns + i[1]] for part in parts)
            cosine, sine = (root[k[0] * i[0] % frequencies * stride] for root in roots)
            return a * sine + b * cosine if which else a * cosine - b * sine

        if isinstance(radix, int) and radix <= _UNROLLED:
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

    real, imaginary = _transformed(part(0), part(1), 1 if inverse else -1)

    def element(i: Index) -> Scalar:
        place = (i[axis], flatten_index(replace(i[:-1], axis), others))
        a, b = (part[place] / n if inverse else part[place] for part in (real, imaginary))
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
