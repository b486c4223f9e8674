"""Picks the generator for a tensor, by the cost models of those that could serve."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from onnxcc import symbolic
from onnxcc.base.dtypes import FLOAT32, INT8, INT32, UINT8, Array
from onnxcc.kernels.arithmetic import Arithmetic, bfloat16_arithmetic, integer_arithmetic
from onnxcc.kernels.depthwise import Depthwise
from onnxcc.kernels.direct import PatchConvolution, StripConvolution, WindowConvolution
from onnxcc.kernels.interface import Kernel, channels_last
from onnxcc.kernels.paired import Paired, can_pair, is_dense
from onnxcc.kernels.planar import Planar
from onnxcc.kernels.product import PackedProduct, RuntimeProduct
from onnxcc.kernels.tiling import Tiling, tilings
from onnxcc.kernels.traffic import Traffic
from onnxcc.kernels.winograd import Winograd
from onnxcc.loops import Convolution, Product, Tensor
from onnxcc.target import Target

_WORTH_IT = 0.9  # Winograd enlarges the weights, so it has to win by this much
_PRICE_OF_NOISE = 4e-6  # errors add up over layers, so a noisier tile has to be that much quicker
_SCALES = (0.35, 0.6, 1)  # of the reference size, at all of which one build should be quick
_WIDEST = 32  # filters that the generators write out tap by tap


def choose_kernel(tensor: Tensor, traffic: Traffic) -> Kernel | None:
    """None leaves the tensor to its plain definition."""
    form = tensor.structure
    if not isinstance(form, Product | Convolution) or tensor.is_constant or 0 in tensor.shape:
        return None
    source = form.left if isinstance(form, Product) else form.input
    if (source.dtype, tensor.dtype) not in ((FLOAT32, FLOAT32), (UINT8, INT32), (INT8, INT32)):
        return None
    if isinstance(form, Product):
        return _for_product(tensor, form, traffic.target)
    return _for_convolution(tensor, form, traffic) if form.weights.foldable else None


def _arithmetics(target: Target, source: Tensor, zero: int, weights: Array) -> list[Arithmetic]:
    """Those that can take weights of [outputs, inputs, ...]."""
    if source.dtype != FLOAT32:
        fits = weights.min() >= -128 and weights.max() <= 127
        return [integer_arithmetic(target, source.dtype, zero)] * bool(fits)
    found = [Arithmetic(target)]
    if target.precision == "bf16":
        found.append(bfloat16_arithmetic(target))
    if can_pair(target) and not target.lean and _is_tame(weights) and is_dense(weights):
        found.append(Paired(target))
    return found


def _is_tame(weights: Array) -> bool:
    """Whether weights can be added to each other and squared."""
    return bool(weights.max() < 2**50 and weights.min() > -(2**50))


def _packed(
    name: str,
    arithmetics: Sequence[Arithmetic],
    tensor: Tensor,
    left: Tensor,
    order: tuple[int, ...],
    weights: Array,
) -> Kernel | None:
    kernels = (PackedProduct(name, way, tensor, left, order, weights) for way in arithmetics)
    return min(kernels, key=lambda kernel: kernel.cycles, default=None)


def _for_product(tensor: Tensor, form: Product, target: Target) -> Kernel | None:
    left, right = form.left, form.right
    if left.shape[-1] == 0:
        return None
    if right.foldable and right.rank == 2:
        arithmetics = _arithmetics(target, left, form.zero, right.numpy().T)
        return _packed("matmul", arithmetics, tensor, left, tuple(range(left.rank)), right.numpy())
    rows = left.shape[-2] if right.rank > 2 else symbolic.product(left.shape[:-1])
    if 1 in (right.shape[-1], rows) or left.dtype != FLOAT32:
        return None  # packing would cost as much as the product
    return RuntimeProduct(target, tensor, left, right)


def _for_convolution(tensor: Tensor, form: Convolution, traffic: Traffic) -> Kernel | None:
    target, x, weights = traffic.target, form.input, form.weights.numpy()
    pointwise = all(size == 1 for size in (*weights.shape[2:], *form.strides, form.groups))
    if pointwise and x.shape[2:] == tensor.shape[2:] and not any(pad != 0 for pad in form.pads):
        arithmetics = _arithmetics(target, x, form.zero, weights)
        matrix = weights.reshape(weights.shape[:2]).T
        return _packed("pointwise", arithmetics, tensor, x, channels_last(x.rank), matrix)
    if tensor.rank > 4:
        return None
    conv = Planar.of(tensor, form)
    if conv.groups > 1 and conv.filters == conv.channels == 1:
        fits = 2 * conv.groups >= target.lanes and conv.x.kernel <= 4 * _WIDEST
        return Depthwise(target, conv) if fits and Depthwise.is_exact(conv) else None
    arithmetics = _arithmetics(target, x, form.zero, weights)
    direct = min(_direct(arithmetics, conv), key=lambda kernel: kernel.cycles, default=None)
    if direct is None:
        return None
    few = conv.channels <= 4 or weights[0, 0].size == 1
    if few or target.lean or x.dtype != FLOAT32 or not _is_tame(weights):
        return direct.prepared()
    exact = [way for way in arithmetics if way.left == FLOAT32]
    free = sum(not isinstance(axis.count, int) for axis in (conv.y, conv.x))

    def relative_time(tiling: Tiling) -> float:
        return geometric_mean(
            tiling.cycles_at(scale)
            / traffic.overlapped(direct.cycles * scale**free, weights.nbytes, 1)
            for scale in (_SCALES if free else (1,))
        )

    def price(tiling: Tiling) -> float:
        return relative_time(tiling) * (1 + _PRICE_OF_NOISE * tiling.noise)

    fast = min(tilings(traffic, exact, conv), key=price, default=None)
    return Winograd(fast) if fast and relative_time(fast) < _WORTH_IT else direct.prepared()


def _direct(
    arithmetics: Sequence[Arithmetic], conv: Planar
) -> Iterator[PatchConvolution | StripConvolution | WindowConvolution]:
    for arithmetic in arithmetics:
        target = arithmetic.target
        yield PatchConvolution(arithmetic, conv)
        if not target.lean and not arithmetic.balances:
            yield WindowConvolution(arithmetic, conv)
        if arithmetic == Arithmetic(target) and conv.channels <= 4 and conv.x.kernel <= _WIDEST:
            yield StripConvolution(target, conv)
