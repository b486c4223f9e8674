"""Multiplies the windows in a band by one filter for each channel."""

from onnxcc.base.dtypes import Array
from onnxcc.compiler.ir.builder import Builder, Library
from onnxcc.compiler.ir.syntax import OFFSET, Function, pointer_type
from onnxcc.compiler.kernels.integer.scaling import Finisher, Scaling
from onnxcc.compiler.kernels.kernel import padded
from onnxcc.targets.integer_units import DepthwiseTile

_WIDEST = 64  # channels whose sums are held at a time
_MOST_TAPS = 49  # that assembly writes out one by one


def pack(tile: DepthwiseTile, weights: Array) -> Array:
    """From [tap, channel] to [block of channels, tap, lane]."""
    blocks = padded(weights, 1, tile.lanes).reshape(len(weights), -1, tile.lanes)
    return blocks.swapaxes(0, 1).astype(f"<i{tile.weight_bytes}")


def weight_type(tile: DepthwiseTile) -> str:
    return f"const int{8 * tile.weight_bytes}_t *"


def _multiply(library: Library, tile: DepthwiseTile, taps: int) -> Function:
    """One pixel's sums, for at least one block of channels. It reads the last block whole."""
    out = Builder(library)
    window, weights = (
        out.parameter("const int8_t *", "window"),
        out.parameter(weight_type(tile), "weights"),
    )
    sums, (blocks, tap_step) = out.parameter("int32_t *", "sums"), out.offsets("blocks", "tap_step")
    w = out.declare(weights.kind, "w", weights)
    with out.range("c", 0, blocks * tile.lanes, tile.lanes, kind=OFFSET) as c:
        totals = [out.declare("int32_t", "total", 0) for _ in range(tile.lanes)]
        with out.range("tap", 0, taps, kind=OFFSET) as tap:
            x = out.declare(window.kind, "x", window + (tap * tap_step + c))
            for lane, total in enumerate(totals):
                out.add(total, x[lane].cast("int32_t") * w[lane])
            out.add(w, tile.lanes)
        for lane, total in enumerate(totals):
            out.assign(sums[c + lane], total)
    function = out.function(f"multiply_{taps}_taps")
    function.intrinsic = tile.assembly(taps) if tile.assembly and taps <= _MOST_TAPS else None
    return function


def depthwise(library: Library, tile: DepthwiseTile, taps: int, scaling: Scaling) -> Function:
    """Finishes `pixels` pixels into `target`, from windows that are `stride` apart in a band."""
    out = Builder(library)
    target, (pitch,) = (
        out.parameter(pointer_type(scaling.dtype, True), "target"),
        out.offsets("pitch"),
    )
    band = out.parameter("const int8_t *", "band")
    stride, pixels, channels = out.offsets("stride", "pixels", "channels")
    weights = out.parameter(weight_type(tile), "weights")
    finisher = Finisher(out, scaling, out.parameter("const int32_t *", "table"))
    sums, function = out.array("int32_t", "sums", _WIDEST), library.function(_multiply, tile, taps)
    with out.range("c", 0, channels, _WIDEST, kind=OFFSET) as c:
        width = out.declare(OFFSET, "width", (channels - c < _WIDEST).choose(channels - c, _WIDEST))
        blocks = out.declare(OFFSET, "blocks", (width + (tile.lanes - 1)) / tile.lanes)
        with out.range("pixel", 0, pixels, kind=OFFSET) as pixel:
            window = band + (pixel * stride + c)
            out.call(function, window, weights + c * taps, sums, blocks, channels)
            finisher.row(target + (pixel * pitch + c), sums, c, width)
    return out.function(f"depthwise_{taps}_taps_to_{scaling.dtype}")
