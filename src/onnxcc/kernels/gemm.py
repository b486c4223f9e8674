"""The matrix micro-kernel behind every convolution and product, and the panels that it reads.

A tile of sums stays in registers: some rows by some vectors of columns. Each step along the depth
loads one row of a weight panel and broadcasts one value from each row of the left operand.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from onnxcc import symbolic
from onnxcc.dtypes import FLOAT32, Array
from onnxcc.emit import Buffer, Function, Space
from onnxcc.emit.vectors import Lanes
from onnxcc.kernels.interface import padded, round_up, typical, weights_buffer
from onnxcc.loops import Scalar
from onnxcc.loops.scalar import Counter
from onnxcc.symbolic import Dim
from onnxcc.target import Target

_LINE = 64  # bytes
_MOST_ROWS = 8  # each takes a general register for its address


def tile_rows(target: Target, vectors: int) -> int:
    """As many rows as leave a register for each weight vector and one to broadcast into."""
    spare = 1 if target.registers <= 16 else 3
    return min((target.registers - vectors - spare) // vectors, _MOST_ROWS)


def efficiency(target: Target, rows: int, vectors: int) -> float:
    """The share of the peak that a tile reaches, given two multiply-adds and two loads a cycle."""
    sums = rows * vectors
    return sums / max(sums + 0.5, rows + vectors + 1, 8)


@dataclass(frozen=True)
class Panel:
    """A run of columns: its first, how many there are, and the vectors that they fill."""

    start: Dim
    columns: Dim
    vectors: int


@dataclass(frozen=True)
class Panels:
    """Columns cut into panels of `vectors` vectors. Unless `uniform`, the last may be narrower."""

    target: Target
    columns: Dim
    vectors: int
    uniform: bool = False

    @staticmethod
    def best(target: Target, columns: Dim, rows: int) -> Panels:
        widths = (2, 3, 1) if target.registers <= 16 else (4, 3, 5, 2, 1)
        if not isinstance(columns, int):
            return Panels(target, columns, widths[0] if target.lanes < 16 else 2)
        return min(
            (Panels(target, columns, width) for width in widths), key=lambda p: p.cycles(rows)
        )

    @property
    def width(self) -> int:
        return self.vectors * self.target.lanes

    @property
    def count(self) -> Dim:
        return symbolic.ceil_div(self.columns, self.width)

    @property
    def padded_columns(self) -> int:
        return round_up(typical(self.columns), self.target.lanes)

    @property
    def rows(self) -> int:
        return tile_rows(self.target, min(self.vectors, self.padded_columns // self.target.lanes))

    def cycles(self, rows: int) -> float:
        """For one step along the depth, over all columns."""
        whole, rest = divmod(self.padded_columns // self.target.lanes, self.vectors)
        total = 0.0
        for count, vectors in ((whole, self.vectors), (1, rest)):
            if vectors:
                height = rows / -(-rows // tile_rows(self.target, vectors))
                total += (
                    count * rows * vectors / 2 / efficiency(self.target, round(height), vectors)
                )
        return total

    def select(self, out: Function, position: Dim) -> Iterator[Panel]:
        """Yield once for each width that the panel at a position may have, inside a test for it."""
        start = position * self.width
        if not isinstance(self.columns, int):
            yield Panel(
                start, out.let(symbolic.minimum(self.columns - start, self.width)), self.vectors
            )
            return
        whole, rest = divmod(self.columns, self.width)
        narrow = self.vectors if self.uniform else -(-rest // self.target.lanes)
        last = Panel(whole * self.width, rest, narrow)
        if not whole or not rest:
            yield Panel(start, self.width, self.vectors) if whole else last
            return
        with out.block(f"if ({out.dim(position)} < {whole})"):
            yield Panel(start, self.width, self.vectors)
        with out.block("else"):
            yield last

    def pack(
        self, weights: Array, transform: Callable[[Array], Array] = lambda panel: panel
    ) -> Array:
        """Lay out [groups, columns, ...] as [groups, panels, ..., columns of the panel]."""
        weights = padded(weights, 1, self.target.lanes)
        return np.concatenate(
            [
                transform(np.moveaxis(group[start : start + self.width], 0, -1)).ravel()
                for group in weights
                for start in range(0, len(group), self.width)
            ]
        )

    def bias(self, values: Array | None, groups: int) -> Buffer | None:
        if values is None:
            return None
        return weights_buffer(
            groups * self.padded_columns, lambda: self.pack(values.reshape(groups, -1))
        )


@dataclass(frozen=True)
class Activation:
    """A cheap function of one sum, which the micro-kernel applies while it is still in a register."""

    source: Buffer
    counter: Counter
    value: Scalar

    @staticmethod
    def trial() -> tuple[Buffer, Counter]:
        return Buffer("sum", FLOAT32, (1,), Space.LOCAL), Counter(2**20)

    def text(self, target: Target) -> str:
        """The body of a function from the vector `x` to the result."""
        out = Function(target, {})
        lanes = Lanes(self.counter)
        read = self.source[self.counter.expr]
        if target.lanes == 1:
            out.names[read] = "x"
            result = out.scalar(self.value)
        else:
            out.names[read, lanes] = ["x"]
            (result,) = out.vectors.value(self.value, lanes)
        return "".join(f"{line}\n" for line in out.lines) + f"    return {result};\n"


@dataclass(frozen=True)
class Depth:
    """A depth whose values are not side by side in a row: `runs` runs, `pitch` apart, of `offsets`."""

    runs: int
    pitch: int
    offsets: tuple[int, ...]
    row_stride: int


def micro_kernel(
    out: Function, vectors: int, activation: Activation | None = None, depth: Depth | None = None
) -> str:
    """The name of a function that multiplies rows by a panel, `count` times over.

        void gemm(count, rows, depth, a, a_row, a_next, w, bias, c, c_row, c_next)

    Each further product moves `a` and `c` on, and reads the panel that follows. `bias` may be null.
    With `depth`, rows are done in whole tiles, so `a` and `c` need room for the excess.
    """
    body = activation.text(out.target) if activation else ""
    suffix = f"_{zlib.crc32(repr((body, depth)).encode()):08x}" if body or depth else ""
    name = f"gemm_x{vectors}{suffix}"
    return out.share(name, lambda: _source(out.target, name, vectors, body, depth))


def _source(target: Target, name: str, vectors: int, activation: str, depth: Depth | None) -> str:
    most, width = tile_rows(target, vectors), vectors * target.lanes
    finish = f"{name}_finish" if activation else ""
    text = f"HELPER vf {finish}(vf x) {{\n{activation}}}\n\n" if activation else ""
    if depth:
        choice, cases = f"{most}", _indent(_tile(target, most, vectors, finish, depth), 3)
    else:
        choice = (
            f"left >= {2 * most} || left == {most} ? {most} : left > {most} ? (left + 1) / 2 : left"
        )
        cases = "            switch (height) {\n"
        for rows in range(most, 0, -1):
            lines = _tile(target, rows, vectors, finish, None)
            cases += (
                f"            case {rows}: {{\n{_indent([*lines, 'break;'], 4)}            }}\n"
            )
        cases += "            }\n"
    return f"""{text}\
KERNEL void {name}(int64_t count, int64_t rows, int64_t depth,
        const float *first_a, int64_t a_row, int64_t a_next, const float *panel, const float *bias,
        float *first_c, int64_t c_row, int64_t c_next) {{
    /* While one panel is multiplied, its tiles take turns to fetch the next into the cache. */
    const uintptr_t pace = rows > {most} ? (uint32_t)({4 * width - 1}) / (uint32_t)((rows + {most - 1}) / {most}) + 1 : {4 * width};
    uintptr_t ahead = (uintptr_t)panel + (uintptr_t)max64(depth * {4 * width}, 2048);
    for (int64_t product = 0; product < count; product++, panel += depth * {width}) {{
        uintptr_t next = ahead + (uintptr_t)(product * depth * {4 * width});
        for (int64_t row = 0, height; row < rows; row += height) {{
            const int64_t left = rows - row;
            const float *a = first_a + product * a_next + row * a_row, *w = panel;
            float *c = first_c + product * c_next + row * c_row;
            height = {choice};
            (void)left;
{cases}        }}
    }}
}}
"""


def _indent(lines: list[str], depth: int) -> str:
    return "".join(f"{'    ' * depth}{line}\n" for line in lines)


def _tile(target: Target, rows: int, vectors: int, finish: str, depth: Depth | None) -> list[str]:
    lanes, columns = target.lanes, range(vectors)
    lines = [f"vf s0_{v} = bias ? vload(bias + {v * lanes}) : vsplat(0);" for v in columns]
    lines += [
        "vf " + ", ".join(f"s{r}_{v} = s0_{v}" for v in columns) + ";" for r in range(1, rows)
    ]

    def step(left: Callable[[int], str]) -> list[str]:
        loads = ", ".join(f"w{v} = vload(w + {v * lanes})" for v in columns)
        sums = (" ".join(f"s{r}_{v} += w{v} * {left(r)};" for v in columns) for r in range(rows))
        return [f"    {line}" for line in (f"const vf {loads};", *sums, f"w += {vectors * lanes};")]

    if depth:
        lines += [
            "(void)next;",
            f"for (int run = 0; run < {depth.runs}; run++, a += {depth.pitch}) {{",
        ]
        for offset in depth.offsets:
            inner = step(lambda r, at=offset: f"a[{r * depth.row_stride + at}]")  # type: ignore[misc]
            lines += ["    {", *(f"    {line}" for line in inner), "    }"]
    else:
        fetches = range(0, max(4 * vectors * lanes // 2, 1), _LINE)
        lines += ["const float " + ", ".join(f"*a{r} = a + {r} * a_row" for r in range(rows)) + ";"]
        lines += ["NO_UNROLL", "for (int64_t k = 0; k < depth; k++, next += pace) {"]
        lines += [*(f"    PREFETCH(next + {at});" for at in fetches), *step(lambda r: f"a{r}[k]")]
    lines.append("}")
    for r in range(rows):
        stores = (f"vstore(c + {r} * c_row + {v * lanes}, {finish}(s{r}_{v}));" for v in columns)
        lines.append(" ".join(stores))
    return lines
