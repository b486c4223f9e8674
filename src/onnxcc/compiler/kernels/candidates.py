"""Lists the kernels that can compute a tensor, each with every tile that is worth trying."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from onnxcc.base.dtypes import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    UINT8,
    Array,
    DType,
    has_few_bits,
)
from onnxcc.compiler.kernels import integer
from onnxcc.compiler.kernels.addressing import Addressing, Overlapping
from onnxcc.compiler.kernels.compact import compact_kernels
from onnxcc.compiler.kernels.depthwise import Depthwise
from onnxcc.compiler.kernels.depthwise_dot import DotDepthwise
from onnxcc.compiler.kernels.depthwise_half import HalfDepthwise
from onnxcc.compiler.kernels.direct import (
    FEW_CHANNELS,
    Im2col,
    IndirectConvolution,
    StemConvolution,
)
from onnxcc.compiler.kernels.double import DOUBLE, DoubleSpec
from onnxcc.compiler.kernels.half import LARGEST, QUIETEST, HalfSpec, Limits, RuntimeHalfSpec
from onnxcc.compiler.kernels.kernel import Kernel
from onnxcc.compiler.kernels.matmul import PackedMatMul, RuntimeMatMul
from onnxcc.compiler.kernels.matmul_half import HalfRuntimeMatMul
from onnxcc.compiler.kernels.matrix_multiply import MatrixSpec
from onnxcc.compiler.kernels.microkernel_spec import MicroKernelSpec
from onnxcc.compiler.kernels.normalized import NormalizedSpec
from onnxcc.compiler.kernels.packing import Panels
from onnxcc.compiler.kernels.paired import PairedSpec
from onnxcc.compiler.kernels.problems import Conv2d, MatMul, channels_last
from onnxcc.compiler.kernels.stored_weights import stored_weights
from onnxcc.compiler.kernels.unpacked import UnpackedMatMul
from onnxcc.compiler.kernels.winograd import Winograd
from onnxcc.compiler.kernels.winograd_matrices import Algorithm
from onnxcc.compiler.kernels.winograd_tiling import tiles
from onnxcc.compiler.kernels.winograd_transforms import LOUDEST_INPUT, MOST_GAIN
from onnxcc.loops import Convolution, Product, Tensor, Window
from onnxcc.symbolic import Dim
from onnxcc.targets import Target

_WIDEST = 32  # filters that the kernels write out tap by tap
_WIDEST_DOT = 8  # beyond which the rows and sums of a depthwise filter do not fit in registers
_MOST_HALF_TAPS = 81  # of a depthwise filter, whose float16 sum is made in one piece
_SHALLOWEST_HALF = 16  # shorter products of computed tensors are geometry, where digits count
_STRAY_ZEROS = 2**-12  # the share of trained weights that may be zero by chance
_UNKNOWN_PANEL = 32  # columns at most, where the last panel of a free size may be mostly padding


class _Weights:
    """Which arithmetic some weights of [outputs, inputs, ...] allow.

    Winograd's transforms and paired products round differently from the plain sum, and mix the
    errors of inputs that a zero weight is there to keep apart.
    """

    def __init__(self, array: Array) -> None:
        self._array = array

    def fit(self, low: float, high: float) -> bool:
        return bool(self._array.min() >= low and self._array.max() <= high)

    @cached_property
    def transformable(self) -> bool:
        """Whether they can be added up and squared, and have no exact sums to keep."""
        return self.fit(-(2.0**50), 2.0**50) and not has_few_bits(self._array)

    @cached_property
    def _zeros(self) -> tuple[float, float]:
        """The share of zero weights, and of inputs that an output ignores, among those in use."""
        nonzero = self._array != 0
        if np.count_nonzero(nonzero) >= (1 - _STRAY_ZEROS) * nonzero.size:
            return 0, 0
        reads = nonzero.any(tuple(range(2, nonzero.ndim)))
        pairs = max(reads.any(0).sum() * reads.any(1).sum(), 1)
        return 1 - nonzero.sum() * reads.size / (pairs * nonzero.size), 1 - reads.sum() / pairs

    @property
    def dense(self) -> bool:
        return self._zeros[0] <= _STRAY_ZEROS

    @property
    def trained(self) -> bool:
        """Unlike the filter banks and decoding matrices whose small results have to be right."""
        return self.transformable and self._zeros[0] < 0.9

    @property
    def mixes_channels(self) -> bool:
        """Whether an outlier in any input shows in most outputs, where Winograd looks for it."""
        return self._zeros[1] < 0.4


def candidates(tensor: Tensor, target: Target, cached: bool, exact: bool) -> list[Kernel]:
    """None leaves the tensor to its plain definition.

    `cached` is as in `Conv2d`. With `exact`, the graph can tell a zero from a near miss.
    """
    form = tensor.structure
    if exact and target.precision == "half":
        target = target.in_float32
    if not isinstance(form, Product | Convolution) or tensor.is_constant or 0 in tensor.shape:
        return []
    source = form.left if isinstance(form, Product) else form.input
    if isinstance(form, Product) and tensor.dtype == source.dtype == FLOAT64 and target.lanes > 1:
        return _for_product(form, target)
    if (source.dtype, tensor.dtype) not in ((FLOAT32, FLOAT32), (UINT8, INT32), (INT8, INT32)):
        return []
    if isinstance(form, Product):
        return _for_product(form, target)
    return (
        list(_for_convolution(tensor, form, target, cached, exact)) if form.weights.foldable else []
    )


def _specs(target: Target, source: DType, weights: _Weights) -> list[MicroKernelSpec]:
    forms = target.isa.multiplies
    if source != FLOAT32:
        names = ["int8"] if weights.fit(-128, 127) else []
        names += ["symmetric int8"] if "symmetric int8" in forms and weights.fit(-127, 127) else []
        best = min(map(forms.__getitem__, names), key=lambda form: form.instructions, default=None)
        found = [MicroKernelSpec(target, best, source)] if best else []
        if best and "matrix int8" in forms:
            found.append(MatrixSpec(target, forms["matrix int8"], source))
        return found
    found = [MicroKernelSpec(target, forms["f32"], source)]
    if target.precision == "bf16":
        found.append(MicroKernelSpec(target, forms["bf16"], source))
    elif target.precision == "half" and "half" in forms and weights.trained:
        kind = HalfSpec if target.isa.has_float16 else NormalizedSpec
        found.append(kind(target, forms["half"], source))
    if "paired" in forms and not target.saves_memory and weights.transformable and weights.dense:
        found.append(PairedSpec(target, forms["paired"], source))
    return found


def _panels(
    spec: MicroKernelSpec, columns: Dim, uniform: bool = False, tallest: int = Addressing.tallest
) -> list[Panels]:
    """One for each width, but for those that are wider than all the columns."""
    lanes = spec.lanes
    if not isinstance(columns, int):
        return [Panels(spec, columns, min(spec.widths[0], _UNKNOWN_PANEL // lanes), uniform)]
    needed = max(-(-columns // lanes), min(spec.widths))
    widths = dict.fromkeys(min(vectors, needed) for vectors in spec.widths)
    return [Panels(spec, columns, vectors, uniform, tallest) for vectors in widths]


def _packed(problem: MatMul, target: Target, weights: _Weights) -> list[Kernel]:
    if target.isa.integer_unit and problem.source != FLOAT32:
        return integer.for_matmul(problem, target.isa.integer_unit)
    specs = _specs(target, problem.source, weights)
    return [
        PackedMatMul(problem, each) for spec in specs for each in _panels(spec, problem.columns)
    ]


def _for_product(form: Product, target: Target) -> list[Kernel]:
    left, right = form.left, form.right
    sizes = (left.shape, tuple(range(left.rank)), right.shape[-1], left.dtype, form.zero)
    if left.shape[-1] == 0:
        return []
    spec = MicroKernelSpec(target, target.isa.multiplies["f32"], FLOAT32)
    stored = stored_weights(right) if left.dtype == FLOAT32 else None
    # The 16-bit precisions have 16-bit panels of their own.
    narrow = target.precision != "f32" and target.precision in target.isa.multiplies
    if stored and not (narrow and stored.scales is None):
        return compact_kernels(MatMul(*sizes), _panels(spec, stored.columns, True), stored)
    if right.foldable and right.rank == 2 and left.dtype != FLOAT64:
        return _packed(MatMul(*sizes, weights=right.numpy()), target, _Weights(right.numpy().T))
    problem = MatMul(*sizes, batched=right.rank - 2)
    if left.dtype == FLOAT32 and (unpacked := UnpackedMatMul.of(problem, right, spec)):
        return [unpacked]
    if 1 in (problem.columns, problem.rows) or left.dtype not in (FLOAT32, FLOAT64):
        return []  # packing would cost as much as the product
    spec = DoubleSpec(target, DOUBLE, FLOAT64) if left.dtype == FLOAT64 else spec
    found: list[Kernel] = [RuntimeMatMul(problem, p) for p in _panels(spec, problem.columns, True)]
    half = target.precision == "half" and target.isa.has_float16
    deep = isinstance(problem.depth, int) and problem.depth >= _SHALLOWEST_HALF
    if half and deep and left.dtype == FLOAT32:
        halves = _panels(
            RuntimeHalfSpec(target, target.isa.multiplies["half"], FLOAT32), problem.columns, True
        )
        found += [HalfRuntimeMatMul(problem, each) for each in halves]
    return found


def reading_float16(
    kernel: Kernel, target: Target, peak: float, scale: Array | None, bias: Array | None
) -> Kernel | None:
    """One to take a kernel's place if its operand is in float16, with sizes of at most `peak`."""
    problem = replace(kernel.problem, source=FLOAT16)
    if isinstance(problem, MatMul):
        return _cheapest_half(problem, target, None) if type(kernel) is PackedMatMul else None
    if type(kernel) is not Depthwise or problem.taps > _MOST_HALF_TAPS:
        return None
    sizes = abs(kernel.filters(scale, bias))
    fits = (sizes[:, 0] + max(peak, 1) * sizes[:, 1:].sum(1)).max() < LARGEST / 2
    if fits and sizes[:, 1:].max() > QUIETEST and _Weights(problem.weights).transformable:
        return HalfDepthwise(problem, target, kernel.run)
    return None


def clamping_in_float16(kernel: Kernel, target: Target, limits: Limits) -> Kernel | None:
    """One to take a kernel's place, whose results are clamped and stay in float16."""
    if type(kernel) is PackedMatMul:
        return _cheapest_half(kernel.problem, target, limits)
    if isinstance(kernel, HalfDepthwise):
        return replace(kernel, limits=limits)
    if isinstance(kernel, Im2col | StemConvolution) and isinstance(kernel.panels.spec, HalfSpec):
        spec = replace(kernel.panels.spec, limits=limits)
        return replace(kernel, panels=replace(kernel.panels, spec=spec))
    return None


def _cheapest_half(problem: MatMul, target: Target, limits: Limits | None) -> Kernel | None:
    if problem.weights is None or problem.source not in (FLOAT16, FLOAT32):
        return None
    if not _Weights(problem.weights.T).trained:
        return None
    spec = HalfSpec(target, target.isa.multiplies["half"], problem.source, limits)
    found = (PackedMatMul(problem, each) for each in _panels(spec, problem.columns))
    return min(found, key=lambda kernel: kernel.cost)


def _for_convolution(
    tensor: Tensor, form: Convolution, target: Target, cached: bool, exact: bool
) -> Iterator[Kernel]:
    x, array = form.input, form.weights.numpy()
    weights, (filters, channels) = _Weights(array), array.shape[:2]
    single = all((w.kernel, w.stride, w.before) == (1, 1, 0) for w in form.windows)
    if single and form.groups == 1 and x.shape[2:] == tensor.shape[2:]:
        matrix = array.reshape(filters, channels).T
        problem = MatMul(
            x.shape, channels_last(x.rank), filters, x.dtype, form.zero, weights=matrix
        )
        yield from _packed(problem, target, weights)
        return
    if tensor.rank > 4:
        return
    *_, down, across = Window(1, 1, 1, 1, 0, 0, 1), *form.windows_of(tensor)
    filters //= form.groups
    array = array.reshape(form.groups, filters, channels, down.kernel, across.kernel)
    sizes = (tensor.rank, tensor.shape[0], down, across, form.groups, channels, filters)
    conv = Conv2d(*sizes, x.dtype, form.zero, cached, array.transpose(0, 3, 4, 2, 1))
    if target.isa.integer_unit and x.dtype != FLOAT32:
        yield from integer.for_convolution(conv, target.isa.integer_unit)
        return
    if conv.groups > 1 and filters == channels == 1:
        # Integer sums must stay within the 24 bits of the floats in which they are made.
        fits = x.dtype == FLOAT32 or 255 * int(abs(array).sum((3, 4)).max()) < 2**24
        if fits and 2 * conv.groups >= target.lanes and across.kernel <= 4 * _WIDEST:
            plain = Depthwise.candidates(conv, target)
            dots = [s for s in _specs(target, x.dtype, weights) if s.multiply.lanewise]
            if dots and max(down.kernel, across.kernel) <= _WIDEST_DOT:
                yield from (DotDepthwise(conv, target, each.run, dots[0]) for each in plain)
            else:
                yield from plain
        return
    specs = _specs(target, x.dtype, weights)
    for spec in specs:
        yield from (Im2col(conv, each) for each in _panels(spec, filters))
        if not target.saves_memory and spec.staged_addressing == Addressing():
            yield from (IndirectConvolution(conv, each) for each in _panels(spec, filters))
        if (
            (not spec.stages(1) or isinstance(spec, HalfSpec))
            and channels <= FEW_CHANNELS
            and across.kernel <= _WIDEST
            and x.dtype == FLOAT32
        ):
            yield from (
                StemConvolution(conv, p)
                for p in _panels(spec, filters, tallest=Overlapping.tallest)
            )
    if x.dtype != FLOAT32 or target.saves_memory or channels <= FEW_CHANNELS or conv.taps == 1:
        return
    if weights.transformable and (weights.dense if exact else weights.mixes_channels):
        for spec in (spec for spec in specs if spec.left in (FLOAT32, FLOAT16, INT16)):
            for panels in _panels(spec, filters):
                yield from (_winograd(conv, panels, *tile) for tile in tiles(conv, spec.left))


def _winograd(conv: Conv2d, panels: Panels, down: Algorithm, across: Algorithm) -> Winograd:
    """In float16 the input transform takes the place of staging, where it can."""
    spec, fits = panels.spec, down.gain * across.gain <= MOST_GAIN
    if isinstance(spec, HalfSpec) and fits and conv.channels % spec.lanes == 0:
        spec = replace(spec, source=FLOAT16, loudest=LOUDEST_INPUT * MOST_GAIN)
        panels = replace(panels, spec=spec)
    return Winograd(conv, panels, down, across)
