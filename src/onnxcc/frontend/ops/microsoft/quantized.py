"""Quantized operators. Most dequantize, apply a standard operator, and quantize the result."""

from collections.abc import Callable
from functools import partial
from typing import Any

from onnxcc.base.dtypes import INT32, UINT8, computed_as
from onnxcc.base.errors import ModelError
from onnxcc.frontend.ops.arguments import expect_shape, one_of
from onnxcc.frontend.ops.arithmetic import add_terms
from onnxcc.frontend.ops.gathering import gather
from onnxcc.frontend.ops.linear import matmul, matrix_transpose
from onnxcc.frontend.ops.microsoft.domain import microsoft_op, refuse_used
from onnxcc.frontend.ops.microsoft.fused import channels_first, embed_layer_normalization
from onnxcc.frontend.ops.movement import concat, reshape, reshape_to, scalar
from onnxcc.frontend.ops.pooling import average_pool_definition, max_pool
from onnxcc.frontend.ops.quantization import (
    broadcast_parameter,
    dequantize,
    dynamic_quantize,
    matmul_integer,
    quantize,
    quantized_conv,
    requantize,
    rescale,
)
from onnxcc.frontend.ops.recurrent import lstm
from onnxcc.frontend.ops.registry import BUILT_IN
from onnxcc.loops import (
    Index,
    Scalar,
    Tensor,
    apply,
    checked_indices,
    elementwise,
    require,
)
from onnxcc.loops.structures import AllowsByteRows
from onnxcc.symbolic import Dim

microsoft_op("QuantizeLinear")(quantize)
microsoft_op("DequantizeLinear")(dequantize)


def _standard(name: str, *inputs: Tensor, opset: int = 13, **attributes: Any) -> Tensor:
    definition = BUILT_IN.find("", name, opset)
    if definition is None:
        raise ModelError(f"names opset {opset}, which has no {name}")
    result: Tensor = definition.call(inputs, attributes, 1)[0]
    return result


def _like(y: Tensor, x: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    return quantize(y, scale, zero_point or Tensor.constant(0, x.dtype))


def _unary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def definition(
        x: Tensor,
        x_scale: Tensor,
        x_zero_point: Tensor | None,
        y_scale: Tensor,
        y_zero_point: Tensor | None = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Tensor:
        real = dequantize(x, x_scale, x_zero_point)
        y = channels_first(partial(function, **attributes), real, channels_last)
        return _like(y, x, y_scale, y_zero_point)

    return definition


def _binary(name: str) -> Callable[..., Tensor]:
    def definition(
        a: Tensor,
        a_scale: Tensor,
        a_zero_point: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero_point: Tensor | None,
        c_scale: Tensor,
        c_zero_point: Tensor | None = None,
    ) -> Tensor:
        operands = dequantize(a, a_scale, a_zero_point), dequantize(b, b_scale, b_zero_point)
        return _like(_standard(name, *operands), a, c_scale, c_zero_point)

    return definition


for _name in ("GlobalAveragePool", "LeakyRelu", "Sigmoid"):
    microsoft_op(f"QLinear{_name}")(_unary(partial(_standard, _name)))
microsoft_op("QLinearAveragePool")(_unary(average_pool_definition(whole_kernel=True)))
microsoft_op("QLinearSoftmax")(_unary(partial(_standard, "Softmax", axis=-1)))  # in any opset
for _name in ("Add", "Mul"):
    microsoft_op(f"QLinear{_name}")(_binary(_name))


def _dequantized_each(triples: tuple[Tensor, ...]) -> list[Tensor]:
    if not triples or len(triples) % 3:
        raise ModelError("needs a scale and a zero point for each input")
    return [dequantize(*triples[k : k + 3]) for k in range(0, len(triples), 3)]


@microsoft_op("QLinearConcat")
def quantized_concat(y_scale: Tensor, y_zero_point: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    parts = (quantize(part, y_scale, y_zero_point) for part in _dequantized_each(inputs))
    return concat(*parts, axis=axis)


@microsoft_op("QLinearWhere")
def quantized_where(condition: Tensor, *inputs: Tensor) -> Tensor:
    return quantize(_standard("Where", condition, *_dequantized_each(inputs[:6])), *inputs[6:])


@microsoft_op("QLinearConv")
def quantized_conv_in_any_layout(
    x: Tensor, *inputs: Tensor, channels_last: int = 0, **geometry: Any
) -> Tensor:
    return channels_first(
        lambda image: quantized_conv(image, *inputs, **geometry), x, channels_last
    )


@microsoft_op("NhwcMaxPool")
def channels_last_max_pool(x: Tensor, **geometry: Any) -> Tensor:
    return channels_first(lambda image: max_pool(image, **geometry)[0], x, 1)


@microsoft_op("QGemm")
def quantized_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero_point: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = matrix_transpose(a) if transA else a, matrix_transpose(b) if transB else b
    sums = add_terms(matmul_integer(a, b, a_zero_point, b_zero_point), c)
    scales = scalar(a_scale).map(lambda v: v * alpha), broadcast_parameter(b_scale, b, -1)
    if y_scale is None:
        return rescale(sums, elementwise(Scalar.__mul__, *scales))
    return requantize(sums, *scales, y_scale, y_zero_point or Tensor.constant(0, a.dtype))


@microsoft_op("MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    # The optimizer may put a scale for each column in either place.
    scale = elementwise(
        Scalar.__mul__,
        broadcast_parameter(a_scale, sums, -1),
        broadcast_parameter(b_scale, sums, -1),
    )
    return add_terms(rescale(sums, scale, a_scale.dtype), bias)


@microsoft_op("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    steps, scale, zero_point = dynamic_quantize(a)
    return matmul_integer_to_float(steps, b, scale, b_scale, zero_point, b_zero_point, bias)


@microsoft_op("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    sequence_lens: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero_point: Tensor,
    r_scale: Tensor,
    r_zero_point: Tensor,
    **attributes: Any,
) -> list[Tensor]:
    """The weights are dequantized. The activations stay real, where onnxruntime rounds them."""

    def real(weights: Tensor, *parameters: Tensor) -> Tensor:
        shaped = (reshape_to(p, (p.shape[0], 1, *(p.shape[1:] or [1]))) for p in parameters)
        return matrix_transpose(dequantize(weights, *shaped))

    w, r = real(w, w_scale, w_zero_point), real(r, r_scale, r_zero_point)
    return lstm(x, w, r, b, sequence_lens, initial_h, initial_c, peepholes, **attributes)


@microsoft_op("QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    input_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    word_scale: Tensor,
    position_scale: Tensor,
    segment_scale: Tensor | None,
    gamma_scale: Tensor,
    beta_scale: Tensor,
    word_zero_point: Tensor,
    position_zero_point: Tensor,
    segment_zero_point: Tensor | None,
    gamma_zero_point: Tensor,
    beta_zero_point: Tensor,
    **attributes: Any,
) -> list[Tensor]:
    return embed_layer_normalization(
        input_ids,
        segment_ids,
        dequantize(words, word_scale, word_zero_point),
        dequantize(positions, position_scale, position_zero_point),
        segments and segment_scale and dequantize(segments, segment_scale, segment_zero_point),
        dequantize(gamma, gamma_scale, gamma_zero_point),
        dequantize(beta, beta_scale, beta_zero_point),
        mask,
        **attributes,
    )[:2]


def _unpacked(packed: Tensor, bits: int, length: Dim) -> Tensor:
    """The first `length` fields along the last axis, whose bytes are filled from the lowest bit."""
    one_of("bits", bits, 2, 4, 8)
    if packed.dtype != UINT8:
        raise ModelError(f"needs packed bytes and gets {packed.dtype}")
    fields = 8 // bits
    require(length <= packed.shape[-1] * fields, "has too few bytes for {} values", length)

    def element(i: Index) -> Scalar:
        byte = packed[(*i[:-1], i[-1] // fields)].cast(INT32)
        return apply("shr", byte, i[-1] % fields * bits) & ((1 << bits) - 1)

    return Tensor((*packed.shape[:-1], length), UINT8, element)


def _rows(x: Tensor, count: int) -> Tensor:
    return reshape(x, Tensor.constant([count, -1]))


@microsoft_op("MatMulNBits")
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Tensor:
    refuse_used(weight_prepacked=weight_prepacked)
    blocks, working = -(-K // block_size), computed_as(a.dtype)
    steps, scales = _unpacked(_rows(b, N), bits, K), _rows(scales, N)
    zeros = (
        _rows(zero_points, N)
        if zero_points
        else Tensor((N, blocks), INT32, lambda _: 2 ** (bits - 1))
    )
    zeros = _unpacked(zeros, bits, blocks) if zeros.dtype == UINT8 else zeros
    for parameter in (scales, zeros):
        expect_shape(parameter, "scales or zero points", (N, blocks))
    if g_idx is not None:
        require(g_idx.size >= K, "has {} group indices, which is too few", g_idx.size)
    block_of = (
        checked_indices(g_idx, blocks, negative=False) if g_idx else lambda k: k[0] // block_size
    )

    def element(i: Index) -> Scalar:
        block = (i[1], block_of(i[:1]))
        centred = steps[i[1], i[0]].cast(working) - zeros[block].cast(working)
        return centred * scales[block].cast(working)

    weights = Tensor((K, N), working, element, AllowsByteRows() if accuracy_level == 4 else None)
    return add_terms(matmul(a.cast(working), weights), bias).cast(a.dtype)


# What the sixteen codes stand for in bitsandbytes' two formats, FP4 and NF4.
_FP4 = [sign * size / 12 for sign in (1, -1) for size in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    -1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
]  # fmt: skip


@microsoft_op("MatMulBnb4")
def matmul_bnb4(
    a: Tensor,
    b: Tensor,
    absmax: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Tensor:
    """The weights are [N, K], flattened. Each byte holds two codes, the first in its high half."""
    one_of("quant_type", quant_type, 0, 1)
    if b.dtype != UINT8 or block_size < 1:
        raise ModelError("needs packed bytes, and a block_size of at least 1")
    b, absmax, working = (
        reshape_to(b, [b.size]),
        reshape_to(absmax, [absmax.size]),
        computed_as(a.dtype),
    )
    require(2 * b.size >= N * K, "has too few bytes for {} values", N * K)
    require(absmax.size * block_size >= N * K, "has too few scales for {} values", N * K)
    table = Tensor.constant((_FP4, _NF4)[quant_type], working)

    def element(i: Index) -> Scalar:
        place = i[0] * K + i[1]
        code = apply("shr", b[place // 2].cast(INT32), 4 - place % 2 * 4) & 15
        return table[code.index(0, 15)] * absmax[place // block_size].cast(working)

    weights = Tensor((N, K), working, element)
    return matmul(a.cast(working), matrix_transpose(weights) if transB else weights).cast(a.dtype)


@microsoft_op("GatherBlockQuantized")
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    if data.dtype == UINT8:
        data = _unpacked(data, bits, data.shape[-1] * (8 // bits))
        if zero_points is None:
            zero_points = Tensor.constant(2 ** (bits - 1), UINT8)
        else:
            zero_points = _unpacked(zero_points, bits, scales.shape[-1])
    table = dequantize(data, scales, zero_points, axis=quantize_axis, block_size=block_size)
    return gather(table, indices, axis=gather_axis)
