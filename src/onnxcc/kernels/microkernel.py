"""The matrix micro-kernel behind every convolution and product.

A tile of sums stays in registers: some rows by some vectors of columns. Each step along the depth
loads one line of a weight panel and broadcasts one word from each row of the left operand.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from onnxcc.base.dtypes import DType
from onnxcc.emit import Buffer, Function, Space
from onnxcc.emit.ctext import block, digest, function, storage_type
from onnxcc.emit.vectors import Lanes, vector_type
from onnxcc.kernels.arithmetic import Arithmetic
from onnxcc.kernels.rows import Rows
from onnxcc.loops import Scalar
from onnxcc.loops.scalar import Counter
from onnxcc.symbolic import Dim
from onnxcc.target import Target

NEAREST = 2048  # bytes; weights that are fetched from any nearer would come too late


@dataclass(frozen=True)
class Finish:
    """A cheap function of one sum, applied while that is still in a register, and then stored."""

    lane: Counter
    sums: Scalar
    value: Scalar

    @staticmethod
    def plain(dtype: DType) -> Finish:
        lane = Counter(2**20)
        sums = Buffer("sum", dtype, (1,), Space.LOCAL)[lane.expr]
        return Finish(lane, sums, sums)

    def function(self, target: Target, shared: Function) -> str:
        """The name of `void store(T *c, vector x)`."""
        out, lanes = Function(target, {}), Lanes(self.lane)
        place = Buffer("c", self.value.dtype, (1,), Space.LOCAL)
        out.names.update({self.lane: "0", self.sums: "x", (self.sums, lanes): ["x"]})
        if target.lanes == 1:
            out.store(place, 0, self.value)
        else:
            out.vectors.store(place, self.lane.expr, self.value, lanes)
        body = "".join(f"{line}\n" for line in out.lines)
        rest = f"({storage_type(place.dtype)} *c, {vector_type(self.sums.dtype)} x) {{\n{body}}}\n"
        name = f"store_{digest(rest)}"
        return shared.share(name, lambda: f"HELPER void {name}{rest}")


@dataclass(frozen=True)
class Stream:
    """C for a panel and its bias, and for what to fetch meanwhile: `pace` bytes at each step."""

    panel: str
    bias: str
    ahead: str
    pace: str


def multiply(
    out: Function,
    arithmetic: Arithmetic,
    rows: Rows,
    span: tuple[Dim, Dim],
    vectors: int,
    weights: Stream,
    finish: Finish,
    result: tuple[str, Dim],
) -> None:
    """Multiply a `span` of rows, as its first and its length, by a panel, into rows of a result."""
    store = finish.function(out.target, out)
    kind = f"_{arithmetic.name}" * bool(arithmetic.name)
    name = f"gemm{kind}_x{vectors}_{digest(repr((store, rows.variety)))}"
    out.share(name, lambda: _source(out, name, arithmetic, rows, vectors, finish, store))
    arguments = (
        *map(out.dim, (span[1], rows.depth)),
        *rows.arguments(out, span[0]),
        *(weights.panel, weights.bias, weights.ahead, weights.pace),
        *(result[0], out.dim(result[1])),
    )
    out.line(f"{name}({', '.join(arguments)});")


def _source(
    out: Function,
    name: str,
    arithmetic: Arithmetic,
    rows: Rows,
    vectors: int,
    finish: Finish,
    store: str,
) -> str:
    most, lanes = arithmetic.rows(vectors, rows.highest), out.target.lanes
    left, kind = storage_type(arithmetic.left), storage_type(finish.value.dtype)

    def tile(height: int) -> list[str]:
        lines = arithmetic.tile(rows, height, vectors)
        for r in range(height):
            for v in range(vectors):
                value = arithmetic.result(r, v, vectors, finish.sums.dtype)
                lines.append(f"{store}(c + {r} * c_row + {v * lanes}, {value});")
        return lines

    if rows.whole_tiles:
        tiles = [f"height = {most};", *tile(most)]
    else:
        cases = (block(f"case {n}:", [*tile(n), "break;"]) for n in range(most, 0, -1))
        tiles = [
            "const int64_t rest = rows - row; /* the last two tiles share it evenly */",
            f"height = rest >= {2 * most} ? {most} : rest > {most} ? (rest + 1) / 2 : rest;",
            *block("switch (height)", [line for case in cases for line in case]),
        ]
    loop = block(
        "for (int64_t row = 0, height; row < rows; row += height)",
        [
            "const float *w = panel;",
            f"{kind} *c = result + row * c_row;",
            *tiles,
            *arithmetic.repair(out, vectors, store),
        ],
    )
    used = set(re.findall(r"\w+", " ".join(loop)))
    idle = [f"(void){word};" for word in ("depth", "bias", "next", "pace") if word not in used]
    header = (
        f"void {name}(int64_t rows, int64_t depth, const {left} *a, {rows.parameters},\n"
        f"        const float *panel, const float *bias, uintptr_t next, uintptr_t pace,\n"
        f"        {kind} *result, int64_t c_row)"
    )
    alias = [f"typedef {left} left;"] * ("left" in used)
    if arithmetic.header:  # the bias is not read until a tile ends
        idle += [f"PREFETCH((uintptr_t)bias + {at});" for at in range(0, 4 * vectors * lanes, 64)]
    return function(header, [*alias, *idle, *loop])
