"""Winograd's input and output transforms for one tile, and the direct sums that back them up.

A tile's place in the map is `corner` with its steps. What lies outside its rows `top..bottom` and
its columns `left..right` is padding.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import cycle

from onnxcc.compiler.ir.builder import Builder, Library
from onnxcc.compiler.ir.syntax import INDEX, Expression, Function, Variable, call, expression
from onnxcc.compiler.kernels.half import factor_for
from onnxcc.compiler.kernels.microkernel_spec import bias_at
from onnxcc.compiler.kernels.winograd_matrices import Algorithm, Program

# Rounding errors spread over a tile, and are about 2e-6 of the root of its energy. A pixel whose
# square is under this share of that energy, in every channel, would be drowned by them.
_QUIET = 2**-12
# The largest of a tile's inputs in float16, which its transform multiplies by `MOST_GAIN` at most.
_QUIETEST_INPUT, LOUDEST_INPUT, MOST_GAIN = 2.0**-5, 2.0**8, 2.0**6


def _run(
    out: Builder, program: Program, inputs: Sequence[Expression], kind: str = "vf"
) -> list[Expression]:
    def times(value: Expression, factor: float) -> Expression:
        return value * (factor if kind == "vf" else call("vsplat_float16", factor))

    values = [out.declare(kind, "x", value) for value in inputs]
    for terms in program.lines:
        first, *others = (
            values[k] if abs(c) == 1 else times(values[k], abs(float(c))) for c, k in terms
        )
        total = -first if terms[0][0] < 0 else first
        for (factor, _), term in zip(terms[1:], others):
            total = total - term if factor < 0 else total + term
        values.append(out.declare(kind, "y", total))
    return [values[k] for k in program.results]


def _tile_parameters(out: Builder) -> list[Variable]:
    source = out.parameter("const float *", "map")
    names = ("corner", "y_step", "x_step", "top", "bottom", "left", "right", "channels")
    return [source, *out.indices(*names)]


def input_transform(library: Library, down: Algorithm, across: Algorithm, masked: bool) -> Function:
    """Products are stored `step` apart, with those of a point together.

    If `masked`, the lanes beyond the last channel are zeroed.
    """
    out = Builder(library)
    given = [*_tile_parameters(out), out.parameter("float *", "result"), *out.indices("step")]
    _transform_input(out, given, down, across, "vf", lambda place: call("vload", place), masked)
    return out.function(f"winograd_input_{down.name}_{across.name}")


def narrow_input_transform(library: Library, down: Algorithm, across: Algorithm) -> Function:
    """In float16, for whole vectors of that. Returns the factor that gives back the true size."""
    out, lanes = Builder(library), library.target.lanes
    given = [*_tile_parameters(out), out.parameter("float *", "result"), *out.indices("step")]
    source, corner, y_step, x_step, top, bottom, left, right, channels, *_ = given
    peaks = [out.declare("vf", "peaks", call("vsplat", 0)) for _ in range(2)]
    turns = cycle(peaks)

    def watched(place: Expression) -> Expression:
        halves = call("vload", place), call("vload", place + lanes)
        x, peak = out.declare("vf", "x", call("vnarrow", *halves)), next(turns)
        out.assign(peak, call("vpeak_float16", peak, x))
        return x.cast("vh")

    def inputs() -> Iterator[Expression]:
        with (
            out.range("i", top, bottom) as i,
            out.range("j", left, right) as j,
            out.range("c", 0, channels, lanes) as c,
        ):
            yield call("vload", source + (corner + i * y_step + j * x_step + c))

    def scaled(place: Expression) -> Expression:
        return call("vnarrow", *(call("vload", place + k) * inverse for k in (0, lanes))).cast("vh")

    _transform_input(out, given, down, across, "vh", watched)
    peak = out.declare("float", "peak", call("vf_max_float16", call("vpeak_float16", *peaks)))
    with out.when((peak >= _QUIETEST_INPUT).both(peak <= LOUDEST_INPUT)):
        out.jump("return", 1)
    factor = factor_for(out, inputs(), LOUDEST_INPUT)
    inverse = out.declare("float", "inverse", expression(1.0) / factor)
    _transform_input(out, given, down, across, "vh", scaled)
    out.jump("return", factor)
    return out.function(f"winograd_input_float16_{down.name}_{across.name}", "float")


def _transform_input(
    out: Builder,
    given: Sequence[Variable],
    down: Algorithm,
    across: Algorithm,
    kind: str,
    load: Callable[[Expression], Expression],
    masked: bool = False,
) -> None:
    source, corner, y_step, x_step, top, bottom, left, right, channels, result, step = given
    packing = 1 if kind == "vf" else 2  # values in the room of a float
    half = out.array(kind, "half", down.products, across.inputs)
    whole = out.declare("int", "whole", top.eq(0).both(bottom.eq(down.inputs)))
    with out.when((left > 0).either(right < across.inputs)):
        out.call("memset", half, 0, call("sizeof", half))
    with out.range("c", 0, channels, packing * out.target.lanes) as c:
        with out.range("j", left, right) as j:
            at = out.declare(INDEX, "at", corner + j * x_step + c)
            column = [out.declare(kind, "x") for _ in range(down.inputs)]
            places = [source + (at + i * y_step) for i in range(down.inputs)]
            with out.when(whole):
                for value, place in zip(column, places):
                    out.assign(value, load(place))
            with out.otherwise():
                for i, (value, place) in enumerate(zip(column, places)):
                    with out.when((top <= i).both(bottom > i)):
                        out.assign(value, load(place))
                    with out.otherwise():
                        out.assign(value, call("vsplat", 0).cast(kind))
            results, kept = (
                _run(out, down.input_program, column, kind),
                call("viota") < (channels - c).cast("int32_t"),
            )
            for p, k in enumerate(down.by_point):
                out.assign(
                    half[p][j], (results[k].cast("vi") & kept).cast("vf") if masked else results[k]
                )
        with out.range("p", 0, down.products) as line:
            twin = out.declare(INDEX, "twin", line < 2 * down.doubled if down.doubled else 0)
            first = (line & ~twin) * across.products + (line & twin)
            to = out.declare(
                "float *", "to", result + (c >> 1 if packing > 1 else c) + first * step
            )
            results = _run(
                out, across.input_program, [half[line][k] for k in range(across.inputs)], kind
            )
            for q, k in enumerate(across.by_point):
                out.call("vstore", to + q * (step << twin), results[k].cast("vf"))


def output_transform(library: Library, down: Algorithm, across: Algorithm) -> Function:
    """Returns 0 if the tile is sound, and else the `limit` for `direct_sums`.

    It may be unsound if some pixel is far quieter than the rest, as beside an outlier or where a
    window holds only zeros. It is unsound, with a limit of NaN, if an output is not finite.
    """
    out, lanes = Builder(library), library.target.lanes
    sums, (step, width) = out.parameter("const float *", "sums"), out.indices("step", "width")
    bias, tile = out.parameter("const float *", "bias"), out.parameter("float *", "tile")
    half = out.array("vf", "half", across.outputs, down.points)
    energy = out.declare("vf", "energy", call("vsplat", 0))
    with out.range("c", 0, width, lanes) as c:
        shift, line = (
            out.declare("vf", "shift", bias_at(bias, c)),
            out.declare(sums.kind, "line", sums + c),
        )
        with out.range("p", 0, down.points) as p:
            loads = [call("vload", line + q * step) for q in range(across.points)]
            for j, value in enumerate(_run(out, across.output_program, loads)):
                out.assign(half[j][p], value)
            out.add(line, across.points * step)
        with out.range("j", 0, across.outputs) as column:
            results = _run(out, down.output_program, [half[column][p] for p in range(down.points)])
            for i, value in enumerate(results):
                out.call("vstore", tile + (column + i * across.outputs) * width + c, value + shift)
            out.add(energy, reduce(operator.add, (value * value for value in results)))
    total = out.declare("float", "total", call("vf_add", energy))
    share = out.declare("float", "share", expression(_QUIET) / width.cast("float"))
    limit = out.declare("float", "limit", total * share + (total - total))
    # One channel in which no pixel is quiet clears them all, and the first vector usually has one.
    loudness = [
        call("vabs", call("vload", tile + k * width)) for k in range(down.outputs * across.outputs)
    ]
    while len(loudness) > 1:
        loudness.append(call("vbelow", loudness.pop(0), loudness.pop(0)))
        loudness[-1] = out.declare("vf", "least", loudness[-1])
    out.jump("return", call("vany", loudness[0] * loudness[0] >= limit).choose(0, limit))
    return out.function(f"winograd_output_{down.name}_{across.name}", "float")


def direct_sums(library: Library, vectors: int) -> Function:
    """Redoes, by the definition, each pixel whose squares are not above `limit` in any channel.

    It takes the tile's first `rows` and `columns`, and a panel of the untransformed weights.
    """
    out, lanes = Builder(library), library.target.lanes
    source, corner, y_step, x_step, top, bottom, left, right, channels = _tile_parameters(out)
    rows, columns, tile_columns = out.indices("rows", "columns", "tile_columns")
    height, width, y_stride, x_stride = out.indices("height", "width", "y_stride", "x_stride")
    weights, bias = (out.parameter("const float *", name) for name in ("weights", "bias"))
    tile, limit = out.parameter("float *", "tile"), out.parameter("float", "limit")
    offsets = range(0, panel := vectors * lanes, lanes)
    with out.range("i", 0, rows) as i, out.range("j", 0, columns) as j:
        result = out.declare("float *", "result", tile + (i * tile_columns + j) * panel)
        with out.when(limit.eq(limit)):
            old = (out.declare("vf", "old", call("vload", result + at)) for at in offsets)
            with out.when(call("vany", reduce(operator.or_, [v * v >= limit for v in old]))):
                out.jump("continue")
        sums = [out.declare("vf", "sum", bias_at(bias, at)) for at in offsets]
        with out.range("ky", 0, height) as ky, out.range("kx", 0, width) as kx:
            y, x = (
                out.declare(INDEX, "y", i * y_stride + ky),
                out.declare(INDEX, "x", j * x_stride + kx),
            )
            with out.when(reduce(Expression.both, [y >= top, y < bottom, x >= left, x < right])):
                pixel = out.declare(
                    source.kind, "pixel", source + (corner + y * y_step + x * x_step)
                )
                line = out.declare(
                    weights.kind, "line", weights + (ky * width + kx) * channels * panel
                )
                with out.range("k", 0, channels) as k:
                    for total, at in zip(sums, offsets):
                        out.add(total, call("vload", line + k * panel + at) * pixel[k])
        for total, at in zip(sums, offsets):
            out.call("vstore", result + at, total)
    return out.function(f"winograd_direct_1x{panel}")
