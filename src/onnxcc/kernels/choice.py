"""Picks the generator for a tensor, by the cost models of those that could serve."""

from __future__ import annotations

from collections.abc import Iterator

from onnxcc import symbolic
from onnxcc.dtypes import FLOAT32
from onnxcc.kernels.depthwise import Depthwise
from onnxcc.kernels.direct import PatchConvolution, StripConvolution
from onnxcc.kernels.interface import Kernel, channels_last
from onnxcc.kernels.planar import Axis, Planar
from onnxcc.kernels.product import PackedProduct, RuntimeProduct
from onnxcc.kernels.traffic import Traffic
from onnxcc.kernels.transforms import MOST_PRODUCTS, Algorithm, algorithm
from onnxcc.kernels.winograd import Winograd
from onnxcc.loops import Convolution, Product, Tensor

_WORTH_IT = 0.9  # Winograd enlarges the weights, so it has to win by this much
_WIDEST = 32  # filters that the generators write out tap by tap


def choose_kernel(tensor: Tensor, traffic: Traffic) -> Kernel | None:
    """None leaves the tensor to its plain definition."""
    if tensor.dtype != FLOAT32 or tensor.is_constant or 0 in tensor.shape:
        return None
    if isinstance(tensor.structure, Product):
        return _for_product(tensor, tensor.structure, traffic)
    if isinstance(tensor.structure, Convolution) and tensor.structure.weights.foldable:
        return _for_convolution(tensor, tensor.structure, traffic)
    return None


def _for_product(tensor: Tensor, form: Product, traffic: Traffic) -> Kernel | None:
    left, right = form.left, form.right
    if left.shape[-1] == 0:
        return None
    if right.foldable and right.rank == 2:
        order = tuple(range(left.rank))
        return PackedProduct("matmul", traffic.target, tensor, left, order, lambda: right.numpy().T)
    if 1 in (
        right.shape[-1],
        left.shape[-2] if right.rank > 2 else symbolic.product(left.shape[:-1]),
    ):
        return None  # packing would cost as much as the product
    return RuntimeProduct(traffic.target, tensor, left, right)


def _for_convolution(tensor: Tensor, form: Convolution, traffic: Traffic) -> Kernel | None:
    target, x = traffic.target, form.input
    pointwise = all(size == 1 for size in (*form.weights.shape[2:], *form.strides, form.groups))
    if pointwise and x.shape[2:] == tensor.shape[2:] and not any(pad != 0 for pad in form.pads):
        order, weights = channels_last(x.rank), form.weights
        return PackedProduct(
            "pointwise",
            target,
            tensor,
            x,
            order,
            lambda: weights.numpy().reshape(weights.static_shape[:2]),
        )
    if tensor.rank > 4:
        return None
    conv = Planar.of(tensor, form)
    if conv.groups > 1 and conv.filters == conv.channels == 1:
        fits = 2 * conv.groups > target.lanes and conv.x.kernel <= _WIDEST
        return Depthwise(target, conv) if fits else None
    direct: PatchConvolution | StripConvolution = PatchConvolution(target, conv)
    if conv.channels <= 4 and conv.x.kernel <= _WIDEST:
        direct = min(direct, StripConvolution(target, conv), key=lambda kernel: kernel.cycles)
    if target.lean:
        return direct
    if conv.channels < max(target.lanes // 2, 4) + 1 or conv.x.kernel == conv.y.kernel == 1:
        return direct
    pairs = [
        (down, across)
        for down in _algorithms(conv.y)
        for across in _algorithms(conv.x)
        if down.outputs == across.outputs or 1 in (conv.y.kernel, conv.x.kernel)
    ]
    fast = min(
        (Winograd(traffic, conv, *pair) for pair in pairs), key=lambda k: k.cycles, default=None
    )
    plain = traffic.overlapped(direct.cycles, 4 * form.weights.nominal_size, 1)
    return fast if fast and fast.cycles < _WORTH_IT * plain else direct


def _algorithms(axis: Axis) -> Iterator[Algorithm]:
    if axis.stride > 2 or (axis.stride > 1 and axis.dilation > 1):
        return
    for outputs in range(1, MOST_PRODUCTS if axis.kernel > 1 else 2):
        if found := algorithm(outputs, axis.kernel, axis.stride):
            yield found
