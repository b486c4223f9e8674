"""Turns a tile of sums, for results that are stored with their channels far apart."""

from __future__ import annotations

from onnxcc.emit import Buffer, Function
from onnxcc.emit.ctext import block, function
from onnxcc.symbolic import Dim


def transpose(
    out: Function, shape: tuple[Dim, Dim], source: tuple[Buffer, int], target: tuple[Buffer, int]
) -> None:
    """Each buffer comes with its stride, and has room for whole vectors in both directions."""
    name = out.share("transpose", lambda: _source(out.target.lanes))
    places = (f"{buffer.name}, {stride}" for buffer, stride in (source, target))
    out.line(f"{name}({', '.join([*map(out.dim, shape), *places])});")


def _source(lanes: int) -> str:
    """Interleaving the first half of the rows with the second, log2(lanes) times, transposes."""
    half, rounds = lanes // 2, lanes.bit_length() - 1
    lines = [f"const vf x0_{i} = vload(from + (r + {i}) * from_row + c);" for i in range(lanes)]
    for k in range(rounds):
        for i in range(lanes):
            picks = ", ".join(str(i % 2 * half + n // 2 + n % 2 * lanes) for n in range(lanes))
            pair = f"x{k}_{i // 2}, x{k}_{i // 2 + half}"
            lines.append(f"const vf x{k + 1}_{i} = SHUFFLE({pair}, {picks});")
    lines += [f"vstore(to + (c + {i}) * to_row + r, x{rounds}_{i});" for i in range(lanes)]
    for index, extent in (("c", "columns"), ("r", "rows")):
        lines = block(f"for (int64_t {index} = 0; {index} < {extent}; {index} += {lanes})", lines)
    header = (
        "void transpose(int64_t rows, int64_t columns, const void *source, int64_t from_row,\n"
        "        void *target, int64_t to_row)"
    )
    return function(header, ["const float *from = source;", "float *to = target;", *lines])
