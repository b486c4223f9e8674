"""The GEMM micro-kernel behind every matrix product and all but depthwise convolutions.

A tile of sums stays in registers: some rows by some vectors of columns. Each step along the depth
loads one line of a weight panel and broadcasts one word from each row of the left operand.
"""

from typing import NamedTuple

from onnxcc.base.dtypes import FLOAT32, INT32, DType
from onnxcc.compiler.ir.buffers import Buffer, Space
from onnxcc.compiler.ir.builder import Builder, Library
from onnxcc.compiler.ir.step_builder import StepBuilder
from onnxcc.compiler.ir.syntax import INDEX, Block, Expression, Function, expression, pointer_type
from onnxcc.compiler.ir.vector_forms import is_vectorisable, vector_type
from onnxcc.compiler.ir.vectors import Lanes
from onnxcc.compiler.kernels.addressing import Addressing, Tile
from onnxcc.compiler.kernels.fixed_point import store_bytes
from onnxcc.compiler.kernels.kernel import sums_of
from onnxcc.compiler.kernels.microkernel_spec import MicroKernelSpec
from onnxcc.loops import Scalar
from onnxcc.loops.rewrite import Rewriter, cost, nodes
from onnxcc.loops.scalar import Counter

PREFETCH_DISTANCE = 2048  # bytes; weights that are fetched from any nearer would come too late
_IN_REGISTERS = 9  # the most operations of an epilogue that is compiled into the micro-kernel

# A vector of sums is spelt as a read along one loop variable, which the vectoriser understands.
_LANE = Counter(2**20)
_SUMS = {kind: Buffer("sums", kind, (), Space.SCRATCH)[_LANE.expr] for kind in (FLOAT32, INT32)}


class RegisterEpilogue(NamedTuple):
    """A cheap function of `sums_of(dtype)`, applied while that is still in a register."""

    dtype: DType
    value: Scalar

    @staticmethod
    def identity(dtype: DType) -> RegisterEpilogue:
        return RegisterEpilogue(dtype, sums_of(dtype))

    def by_lane(self) -> Scalar:
        rewriter = Rewriter({})
        rewriter.replace(sums_of(self.dtype), _SUMS[self.dtype])
        return rewriter(self.value)

    def fits(self) -> bool:
        if self.dtype not in _SUMS:
            return self.value is sums_of(self.dtype)
        if self.value.leaves or not vector_type(self.value.dtype):
            return False
        return cost(self.value) <= _IN_REGISTERS and all(
            node.op == "const" or (_LANE in node.leaves and is_vectorisable(node, _LANE))
            for node in nodes(self.by_lane())
        )


def store_function(library: Library, epilogue: RegisterEpilogue) -> Function:
    value, lanes = epilogue.by_lane(), Lanes(_LANE)
    place = Buffer("result", value.dtype, (), Space.SCRATCH)
    out = StepBuilder(library, [], [], {}, 1)
    out.parameters = []
    out.known[place] = out.parameter(pointer_type(value.dtype, writable=True), "result")
    sums = out.parameter(vector_type(epilogue.dtype) or "", "sums")
    out.known |= {_LANE: expression(0), _SUMS[epilogue.dtype]: sums}
    out.known[_SUMS[epilogue.dtype], lanes] = [sums]
    if library.target.lanes == 1:
        out.store(place, 0, value)
    else:
        out.store_vectors(place, _LANE.expr, value, lanes)
    return out.function("store", inline=True)


def gemm(
    library: Library,
    spec: MicroKernelSpec,
    addressing: Addressing,
    vectors: int,
    epilogue: RegisterEpilogue,
) -> Function:
    """Multiplies any number of rows by one panel, a tile at a time."""
    out = Builder(library)
    rows, depth = out.indices("rows", "depth")
    left = out.parameter(pointer_type(spec.left), "left")
    layout = [out.parameter(*parameter) for parameter in addressing.parameters]
    panel, bias = (out.parameter("const float *", name) for name in ("panel", "bias"))
    ahead, pace = (out.parameter("uintptr_t", name) for name in ("ahead", "pace"))
    results = out.parameter(pointer_type(epilogue.value.dtype, writable=True), "results")
    (result_stride,) = out.indices("result_stride")
    most, size = spec.rows(vectors, addressing.tallest), epilogue.dtype.itemsize
    width = vectors * spec.lanes
    columns = library.target.lanes if size in (1, 4) else spec.lanes  # in a vector of results
    if spec.header:  # the bias is not read until a tile ends
        for at in range(0, 4 * width, library.target.core.line):
            out.call("prefetch", bias.cast("uintptr_t") + at)

    bias = spec.finishing(out, width, layout, panel, bias)

    def place(row: Expression | int, column: Expression | int) -> Expression:
        return corner + row * result_stride + column

    def build(tile: Tile) -> None:
        finished = spec.accumulate(out, tile, addressing, epilogue.dtype)
        for r in range(tile.height):
            line = [finished(r, v) for v in range(width // columns)]
            if size == 1:
                store_bytes(out, place(r, 0), line, bias, epilogue.dtype)
                continue
            for v, vector in enumerate(line):
                if size == 4:
                    out.call(
                        library.function(store_function, epilogue), place(r, v * columns), vector
                    )
                else:  # float16 and float64 have no register epilogue
                    out.call("vstore", place(r, v * columns).cast("float *"), vector)

    height = out.declare(INDEX, "height", most)
    with out.range("row", 0, rows, height) as row:
        corner = out.declare(results.kind, "corner", results + row * result_stride)
        tile = Tile(most, vectors, row, depth, left, layout, panel, bias, ahead, pace)
        if addressing.whole_tiles:
            build(tile)
        else:
            out.assign(height, next_share(out.declare(INDEX, "rest", rows - row), most))
            with out.inside(Block("switch", height)):
                for count in range(most, 0, -1):
                    with out.inside(Block("case", expression(count))):
                        build(tile._replace(height=count))
                        out.jump("break")
        if size == 4:
            spec.repair(out, tile, height, library.function(store_function, epilogue), place)
    shape = f"{most}x{width}{addressing.suffix}"
    return out.function("_".join(["gemm", *spec.name.split(), shape]), crowded=True)


def next_share(rest: Expression, most: Expression | int) -> Expression:
    """How much of the rest to take next. The last two shares are made even."""
    return (rest >= 2 * most).choose(most, (rest > most).choose((rest + 1) / 2, rest))
