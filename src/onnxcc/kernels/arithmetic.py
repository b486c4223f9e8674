"""The ways in which a micro-kernel can multiply: its number types, packing and instructions.

Operands are taken a 32-bit word at a time. A word holds one float32, or the two or four narrow
values that follow each other along the depth and that one instruction multiplies and adds up.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from onnxcc.base.dtypes import BFLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, UINT32, Array, DType
from onnxcc.emit import Function
from onnxcc.kernels.interface import copy, padded, round_up, typical
from onnxcc.kernels.rows import Rows
from onnxcc.loops import Scalar, where
from onnxcc.symbolic import Dim
from onnxcc.target import Target

_LINE = 64  # bytes


class Matrix(NamedTuple):
    """Weights as [words, columns], and the factor for each step along the depth, if any."""

    words: Array
    balance: Array | None = None


@dataclass(frozen=True)
class Arithmetic:
    """Multiplies rows of `source`, in which `zero` stands for nothing, as `left` by `right`."""

    target: Target
    source: DType = FLOAT32
    left: DType = FLOAT32
    right: DType = FLOAT32
    zero: int = 0
    instructions: float = 1  # for each word, in units of a multiply-add

    balances: ClassVar[bool] = False  # whether staging takes the factors that `pack` gives

    @property
    def name(self) -> str:
        return "" if self.left == FLOAT32 else str(self.left)

    @property
    def sums(self) -> DType:
        return FLOAT32 if self.source == FLOAT32 else INT32

    @property
    def group(self) -> int:
        return 4 // self.left.itemsize

    @property
    def header(self) -> int:
        """The words that come before the weights in a column."""
        return int(self.sums == INT32)

    @property
    def widths(self) -> tuple[int, ...]:
        """The vectors that a panel may have, with the best first."""
        return (2, 3, 1) if self.target.registers <= 16 else (4, 3, 5, 2, 1)

    def words(self, depth: int) -> int:
        return self.header + -(-depth // self.group)

    def rows(self, vectors: int, most: int = 8) -> int:
        """As many as leave a register for each weight vector and some to work in.

        The default for `most` is for rows that each take a general register for their address.
        """
        spare = (1 if self.target.registers <= 16 else 3) + (self.instructions > 1)
        return min((self.target.registers - vectors - spare) // vectors, most)

    def cycles(self, rows: float, vectors: int, depth: int) -> float:
        """For one tile, given two multiply-adds and two loads a cycle."""
        sums = rows * vectors
        step = max(sums * self.instructions + 0.5, rows + vectors + 1, 8) / 2
        return step * -(-depth // self.group) + sums + 10

    def operand(self, value: Scalar) -> Scalar:
        """An element of the rows in the type `left`."""
        moved = value.cast(INT32) + self._shift if self._shift else value
        return moved.cast(self.left)

    @property
    def _shift(self) -> int:
        return {(INT8, UINT8): 128, (UINT8, INT8): -128}.get((self.source, self.left), 0)

    def stages(self, depth: Dim) -> bool:
        """Whether rows have to be copied before they can be multiplied."""
        return self.source != self.left or depth % self.group != 0

    def stage_cycles(self, depth: int) -> float:
        """For one row."""
        return self.stages(depth) * (1.5 * depth / self.target.lanes + 2)

    def staged(self, out: Function, rows: Rows) -> Rows:
        """The place to which `stage` copies some rows."""
        depth = round_up(typical(rows.depth), self.group)
        pitch = depth if self.target.bare else round_up(depth, _LINE // self.left.itemsize)
        buffer = out.scratch("staged", rows.most * pitch, self.left)
        return Rows(buffer, 0, rows.count, rows.most, pitch, depth)

    def stage(self, out: Function, rows: Rows, staged: Rows, balance: str) -> None:
        def element(row: Dim, k: Dim) -> Scalar:
            value = rows.buffer[rows.offset + row * rows.stride + k]
            return self.operand(where(k < rows.depth, value, 0))

        copy(out, (rows.count, staged.depth), staged.buffer, (staged.stride, 1), element)

    def pack(self, weights: Array) -> Matrix:
        """Takes [depth, columns]."""
        words = np.ascontiguousarray(weights, self.right)
        if self.group > 1:
            groups = padded(words, 0, self.group).reshape(-1, self.group, words.shape[1])
            words = np.ascontiguousarray(groups.transpose(0, 2, 1))
        words = words.view(UINT32).reshape(len(words), -1)
        if self.header:  # where the sums start, so that the rows need not be centred
            start = -(self.zero + self._shift) * weights.sum(0, dtype=np.int64)
            words = np.vstack([start.astype(UINT32), words])
        return Matrix(words)

    def tile(self, rows: Rows, height: int, vectors: int) -> list[str]:
        """C that leaves the sums of row R and vector V in `sR_V`, reading weights from `w` on."""
        lanes, columns = self.target.lanes, range(vectors)
        if self.header:
            lines = [f"vi s0_{v} = viload(w + {v * lanes});" for v in columns]
            lines.append(f"w += {vectors * lanes};")
        else:
            lines = [f"vf s0_{v} = bias ? vload(bias + {v * lanes}) : vsplat(0);" for v in columns]
        kind = "vi" if self.header else "vf"
        for r in range(1, height):
            lines.append(f"{kind} " + ", ".join(f"s{r}_{v} = s0_{v}" for v in columns) + ";")

        def step(element: Callable[[int], str]) -> list[str]:
            kind, load = ("vf", "vload") if self.group == 1 else ("vi", "viload")
            loads = ", ".join(f"w{v} = {load}(w + {v * lanes})" for v in columns)
            sums = (
                " ".join(self._add(f"s{r}_{v}", element(r), f"w{v}") for v in columns)
                for r in range(height)
            )
            return [f"const {kind} {loads};", *sums, f"w += {vectors * lanes};"]

        fetches = [f"PREFETCH(next + {at});" for at in range(0, 2 * vectors * lanes, _LINE)]
        return lines + rows.sweep(height, self.group, step, [*fetches, "next += pace;"])

    def _add(self, total: str, element: str, weights: str) -> str:
        if self.group == 1:
            return f"{total} += {weights} * {element};"
        return f"{total} = vdot_{self.left}({total}, vword(&{element}), {weights});"

    def result(self, row: int, vector: int, vectors: int, dtype: DType) -> str:
        """C for a finished vector of the tile. Integers become floats by a scale and a bias."""
        total, lanes = f"s{row}_{vector}", self.target.lanes
        if dtype == self.sums:
            return total
        scale, bias = (f"vload(bias + {(vector + k) * lanes})" for k in (vectors, 0))
        return f"vreal({total}) * {scale} + {bias}"

    def repair(self, out: Function, vectors: int, store: str) -> list[str]:
        """C that redoes those rows of a tile which this arithmetic cannot take."""
        return []


def integer_arithmetic(target: Target, source: DType, zero: int) -> Arithmetic:
    """The quickest exact way to multiply bytes by signed bytes."""
    if "vnni" in target.extensions:
        return Arithmetic(target, source, UINT8, INT8, zero)
    if target.machine == "x86_64":  # its product of bytes saturates, and that of shorts does not
        return Arithmetic(target, source, INT16, INT16, zero, 1.5)
    if target.machine == "aarch64":
        return Arithmetic(target, source, INT8, INT8, zero, 6 - 5 * bool(target.extensions))
    return Arithmetic(target, source, source, INT8, zero, 4)


def bfloat16_arithmetic(target: Target) -> Arithmetic:
    return Arithmetic(target, FLOAT32, BFLOAT16, BFLOAT16)
