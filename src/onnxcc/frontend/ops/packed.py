"""DequantizePacked: GGUF's block quantization formats, except those that need a codebook."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxcc.base.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, UINT16, UINT32
from onnxcc.base.errors import ModelError, UnsupportedError, quote
from onnxcc.frontend.ops.arguments import dtype_of, expect_shape
from onnxcc.frontend.ops.movement import reshape_to
from onnxcc.frontend.ops.registry import op
from onnxcc.loops import Index, Scalar, Tensor, apply, bitcast, cast, where
from onnxcc.symbolic import Dim

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class _Block:
    """The fields of one block, by their offsets in bytes."""

    data: Tensor
    start: Dim

    def byte(self, offset: Dim) -> Scalar:
        return self.data[self.start + offset].cast(INT32)

    def signed(self, offset: Dim) -> Scalar:
        return self.byte(offset).cast(INT8).cast(INT32)

    def half(self, offset: int) -> Scalar:
        return bitcast(
            (self.byte(offset) + self.byte(offset + 1) * 256).cast(UINT16), FLOAT16
        ).cast(FLOAT32)

    def single(self, offset: int) -> Scalar:
        parts = (self.byte(offset + k).cast(UINT32) * 256**k for k in range(4))
        return bitcast(sum(parts, cast(0, UINT32)), FLOAT32)

    def bits(self, offset: int, width: int, run: int, j: Dim) -> Scalar:
        """Field j of `width` bits, where a `run` of bytes is read from its lowest bits upwards."""
        fields = 8 // width
        byte = self.byte(offset + j // (run * fields) * run + j % run)
        return apply("shr", byte, j // run % fields * width) & ((1 << width) - 1)


def _real(value: Scalar) -> Scalar:
    return value.cast(FLOAT32)


def _look_up(table: Sequence[int], code: Scalar) -> Scalar:
    return Tensor.constant(table, FLOAT32)[code.index(0, len(table) - 1)]


def _five_bits(b: _Block, offset: int, j: Dim) -> Scalar:
    return b.bits(offset + 4, 4, 16, j) + b.bits(offset, 1, 1, j) * 16


def _q2_k(b: _Block, j: Dim) -> Scalar:
    scale, least = (_real(b.bits(0, 4, 16, j // 16 + shift)) for shift in (0, 16))
    return b.half(80) * scale * _real(b.bits(16, 2, 32, j)) - b.half(82) * least


def _q3_k(b: _Block, j: Dim) -> Scalar:
    scale = b.bits(96, 4, 8, j // 16) + b.bits(104, 2, 4, j // 16) * 16 - 32
    return b.half(108) * _real(scale) * _real(b.bits(32, 2, 32, j) + b.bits(0, 1, 32, j) * 4 - 4)


def _affine_k(b: _Block, j: Dim, code: Scalar) -> Scalar:
    def six_bits(which: int) -> Scalar:  # of the eight groups, the last four are stored in pieces
        group = j // 32 % 4
        whole = b.byte(4 + 4 * which + group)
        pieced = b.bits(12, 4, 4, 4 * which + group) + apply("shr", whole, 6) * 16
        return _real(where(j < 128, whole & 63, pieced))

    return b.half(0) * six_bits(0) * _real(code) - b.half(2) * six_bits(1)


def _q6_k(b: _Block, j: Dim) -> Scalar:
    code = b.bits(0, 4, 64, j) + b.bits(128, 2, 32, j) * 16 - 32
    return b.half(208) * _real(b.signed(192 + j // 16)) * _real(code)


def _iq4_xs(b: _Block, j: Dim) -> Scalar:
    scale = b.bits(4, 4, 1, j // 32) + b.bits(2, 2, 1, j // 32) * 16 - 32
    return b.half(0) * _real(scale) * _look_up(_NONLINEAR, b.bits(8, 4, 16, j))


def _tq1_0(b: _Block, j: Dim) -> Scalar:
    def digit(offset: int, run: int, k: Dim) -> Scalar:  # a byte is a fraction in base three
        shifted = b.byte(offset + k % run) * apply("pow", cast(3, INT32), k // run) & 255
        return apply("shr", shifted * 3, 8)

    tail = where(j < 240, digit(32, 16, j - 160), digit(48, 4, j - 240))
    return b.half(52) * _real(where(j < 160, digit(0, 32, j), tail) - 1)


def _mxfp4(b: _Block, j: Dim) -> Scalar:
    scale = apply("pow", 2, _real(b.byte(0) - 128))
    return scale * _look_up(_TWICE_E2M1, b.bits(1, 4, 16, j))


def _nvfp4(b: _Block, j: Dim) -> Scalar:
    byte = b.byte(j // 16)
    exponent = apply("shr", byte, 3) & 15
    significand = (byte & 7) + (exponent > 0).cast(INT32) * 8
    scale = _real(significand) * apply("pow", 2, _real(apply("max", exponent, 1) - 11))
    return where(byte.eq(127), 0, scale) * _look_up(_TWICE_E2M1, b.bits(4, 4, 8, j))


# The elements and the bytes of a block, and its element j.
_FORMATS: dict[str, tuple[int, int, Callable[[_Block, Dim], Scalar]]] = {
    "q1_0": (128, 18, lambda b, j: b.half(0) * _real(b.bits(2, 1, 1, j) * 2 - 1)),
    "q2_0": (64, 18, lambda b, j: b.half(0) * _real(b.bits(2, 2, 1, j) - 1)),
    "q4_0": (32, 18, lambda b, j: b.half(0) * _real(b.bits(2, 4, 16, j) - 8)),
    "q4_1": (32, 20, lambda b, j: b.half(0) * _real(b.bits(4, 4, 16, j)) + b.half(2)),
    "q5_0": (32, 22, lambda b, j: b.half(0) * _real(_five_bits(b, 2, j) - 16)),
    "q5_1": (32, 24, lambda b, j: b.half(0) * _real(_five_bits(b, 4, j)) + b.half(2)),
    "q8_0": (32, 34, lambda b, j: b.half(0) * _real(b.signed(2 + j))),
    "q8_1": (32, 36, lambda b, j: b.half(0) * _real(b.signed(4 + j))),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda b, j: _affine_k(b, j, b.bits(16, 4, 32, j))),
    "q5_k": (
        256,
        176,
        lambda b, j: _affine_k(b, j, b.bits(48, 4, 32, j) + b.bits(16, 1, 32, j) * 16),
    ),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda b, j: b.single(0) * _real(b.signed(4 + j))),
    "iq4_nl": (32, 18, lambda b, j: b.half(0) * _look_up(_NONLINEAR, b.bits(2, 4, 16, j))),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda b, j: b.half(64) * _real(b.bits(0, 2, 32, j) - 1)),
    "mxfp4": (32, 17, _mxfp4),
    "nvfp4": (64, 36, _nvfp4),
}


@op("DequantizePacked")
def dequantize_packed(
    x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Tensor:
    family, _, name = format.partition(":")
    if family != "gguf" or name not in _FORMATS:
        raise UnsupportedError(
            f"has the format {quote(format)}, and onnxcc reads gguf: {', '.join(_FORMATS)}"
        )
    elements, size, decode = _FORMATS[name]
    if x.dtype != UINT8 or not shape or shape[-1] % elements:
        raise ModelError(f"needs bytes, and a shape whose last size is a multiple of {elements}")
    blocks = math.prod(shape) // elements
    expect_shape(x, "packed data", [blocks * size])

    def element(i: Index) -> Scalar:
        return decode(_Block(x, i[0] * size), i[1])

    return reshape_to(Tensor((blocks, elements), dtype_of(output_dtype), element), shape)
