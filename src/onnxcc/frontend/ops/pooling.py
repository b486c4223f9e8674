"""Max, average and Lp pooling, windowed and global."""

from collections.abc import Callable, Sequence

from onnxcc.base.dtypes import INT64, computed_as
from onnxcc.frontend.ops.arguments import expect_rank
from onnxcc.frontend.ops.reduction import lp_norm, mean_over, reduce_axes
from onnxcc.frontend.ops.registry import op
from onnxcc.frontend.ops.windows import Ints, windows
from onnxcc.loops import (
    Index,
    Scalar,
    Tensor,
    Window,
    cast,
    flatten_index,
    fold,
    unflatten_index,
    where,
)
from onnxcc.symbolic import product


def _over_window(
    primitive: str, geometry: Sequence[Window], i: Index, term: Callable[[Index], Scalar]
) -> Scalar:
    """Reduce `term` over the input indices in the window of the output index `i`."""
    firsts, counts = zip(*(window.taps(o) for window, o in zip(geometry, i[2:])))
    return fold(
        primitive,
        counts,
        lambda k: term(
            (*i[:2], *(g.source(o, f + t) for g, o, f, t in zip(geometry, i[2:], firsts, k)))
        ),
    )


def _pool(x: Tensor, primitive: str, geometry: Sequence[Window]) -> Tensor:
    dtype = computed_as(x.dtype)
    shape = (*x.shape[:2], *(window.count for window in geometry))
    return Tensor(
        shape, dtype, lambda i: _over_window(primitive, geometry, i, lambda j: x[j].cast(dtype))
    )


def _separable_pool(x: Tensor, primitive: str, geometry: Sequence[Window]) -> Tensor:
    """Pool, one axis at a time where that saves work: for large, overlapping windows."""
    if product(window.kernel // window.stride for window in geometry) < 16:
        return _pool(x, primitive, geometry)
    for axis, window in enumerate(geometry):
        alone = [Window(size, 1, 1, 1, 0, 0, size) for size in x.shape[2:]]
        x = _pool(x, primitive, [*alone[:axis], window, *alone[axis + 1 :]])
    return x


@op("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
    outputs: int = 1,
) -> list[Tensor]:
    expect_rank(x, "an input", 3, 99)
    geometry = windows(
        x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode, overhang=True
    )
    peaks = _separable_pool(x if outputs < 2 else x.stored(), "max", geometry).cast(x.dtype)
    if outputs < 2:
        return [peaks]

    def first_position(i: Index) -> Scalar:
        def candidate(j: Index) -> Scalar:
            found = x[j].eq(peaks[i]) | ~x[j].eq(x[j])
            return where(found, cast(flatten_index(j, x.shape), INT64), x.size - 1)

        return _over_window("min", geometry, i, candidate)

    def column_major(position: Scalar) -> Scalar:
        j = unflatten_index(position.index(0), x.shape)
        return cast(flatten_index((*j[:2], *j[:1:-1]), (*x.shape[:2], *x.shape[:1:-1])), INT64)

    positions = Tensor(peaks.shape, INT64, first_position)
    return [peaks, positions.map(column_major) if storage_order else positions]


def average_pool_definition(whole_kernel: bool) -> Callable[..., Tensor]:
    """With `whole_kernel`, `count_include_pad` also counts the taps beyond the padding."""

    def average_pool(
        x: Tensor,
        *,
        kernel_shape: Sequence[int],
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        count_include_pad: int = 0,
        dilations: Ints = None,
        pads: Ints = None,
        strides: Ints = None,
    ) -> Tensor:
        expect_rank(x, "an input", 3, 99)
        geometry = windows(
            x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode, overhang=True
        )
        sums = _separable_pool(x, "add", geometry)

        # With ceil_mode a last window may reach past the padding. ONNX's tests count those taps in
        # a dilated window. PyTorch, where models come from, has no dilation here and does not.
        dilated = any(window.dilation > 1 for window in geometry)
        whole = count_include_pad and (whole_kernel or dilated or not ceil_mode)

        def element(i: Index) -> Scalar:
            counts = (g.taps(o, bool(count_include_pad))[1] for g, o in zip(geometry, i[2:]))
            return sums[i] / product(kernel_shape if whole else counts)

        return Tensor(sums.shape, x.dtype, element)

    return average_pool


op("AveragePool")(average_pool_definition(whole_kernel=False))


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return mean_over(x, range(2, x.rank)).cast(x.dtype)


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return reduce_axes(x, "max", range(2, x.rank)).cast(x.dtype)


@op("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    expect_rank(x, "an input", 3, 99)
    geometry = windows(
        x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode, overhang=True
    )
    return lp_norm(x, p, lambda powers: _separable_pool(powers, "add", geometry)).cast(x.dtype)


@op("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return lp_norm(x, p, lambda powers: reduce_axes(powers, "add", range(2, x.rank))).cast(x.dtype)
