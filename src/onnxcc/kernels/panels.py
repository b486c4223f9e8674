"""Weights cut into panels of columns, and packed in the order in which they are read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxcc import symbolic
from onnxcc.base.dtypes import FLOAT32, INT32, Array
from onnxcc.emit import Function
from onnxcc.kernels.arithmetic import Arithmetic, Matrix
from onnxcc.kernels.interface import Output, padded, round_up, typical, weights_buffer
from onnxcc.symbolic import Dim


@dataclass(frozen=True)
class Panel:
    """A run of columns: its first, how many there are, and the vectors that they fill."""

    start: Dim
    columns: Dim
    vectors: int


@dataclass(frozen=True)
class Panels:
    """Columns cut into panels of `vectors` vectors. Unless `uniform`, the last may be narrower."""

    arithmetic: Arithmetic
    columns: Dim
    vectors: int
    uniform: bool = False
    highest: int = 8  # rows in a tile

    @staticmethod
    def best(
        arithmetic: Arithmetic,
        columns: Dim,
        rows: int,
        depth: int,
        highest: int = 8,
        uniform: bool = False,
    ) -> Panels:
        if not isinstance(columns, int):
            vectors = 2 if arithmetic.target.lanes == 16 else arithmetic.widths[0]
            return Panels(arithmetic, columns, vectors, uniform)
        choices = (Panels(arithmetic, columns, n, uniform, highest) for n in arithmetic.widths)
        return min(choices, key=lambda panels: panels.cycles(rows, depth))

    @property
    def lanes(self) -> int:
        return self.arithmetic.target.lanes

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def count(self) -> Dim:
        return symbolic.ceil_div(self.columns, self.width)

    @cached_property
    def padded_columns(self) -> int:
        return round_up(typical(self.columns), self.lanes)

    @property
    def rows(self) -> int:
        vectors = min(self.vectors, self.padded_columns // self.lanes)
        return self.arithmetic.rows(vectors, self.highest)

    def cycles(self, rows: int, depth: int) -> float:
        """For a block of rows by all the columns."""
        whole, rest = divmod(self.padded_columns // self.lanes, self.vectors)
        total = 0.0
        last = round_up(rest, self.vectors) if self.uniform else rest
        for count, vectors in ((whole, self.vectors), (1, last)):
            if vectors:
                tiles = -(-rows // self.arithmetic.rows(vectors, self.highest))
                total += count * tiles * self.arithmetic.cycles(rows / tiles, vectors, depth)
        return total

    def select(self, out: Function, position: Dim) -> Iterator[Panel]:
        """Yield once for each width that the panel at a position may have, inside a test for it."""
        start = position * self.width
        if not isinstance(self.columns, int):
            columns = out.let(symbolic.minimum(self.columns - start, self.width))
            yield Panel(start, columns, self.vectors)
            return
        whole, rest = divmod(self.columns, self.width)
        narrow = self.vectors if self.uniform else -(-rest // self.lanes)
        last = Panel(whole * self.width, rest, narrow)
        if not whole or not rest:
            yield Panel(start, self.width, self.vectors) if whole else last
            return
        with out.block(f"if ({out.dim(position)} < {whole})"):
            yield Panel(start, self.width, self.vectors)
        with out.block("else"):
            yield last

    def pace(self, out: Function, rows: Dim) -> str:
        """The bytes to fetch at each step, so that the tiles of some rows share out a panel."""
        tiles = symbolic.maximum(symbolic.ceil_div(rows, self.rows), 1)
        return out.dim(out.let(symbolic.ceil_div(4 * self.width, tiles), "pace"))

    def cut(self, parts: Sequence[Array], into: Array) -> None:
        """Lay out the lines of all the parts, each [lines, columns], panel after panel."""
        lines = sum(map(len, parts))
        for start in range(0, self.padded_columns, self.width):
            end = min(start + self.width, self.padded_columns)
            panel = into[start * lines : end * lines].reshape(lines, end - start)
            np.concatenate([part[:, start:end].view(FLOAT32) for part in parts], out=panel)


class Weights:
    """For each group, some matrices that the same columns run through one after another.

    `matrices` takes a group's weights, which `content` gives as [groups, ..., columns], and gives
    a matrix for each of `depths`. A group is stored as its matrices' balances, then its panels.
    """

    def __init__(
        self,
        panels: Panels,
        output: Output,
        groups: int,
        depths: Sequence[int],
        content: Callable[[], Array],
        matrices: Callable[[Array], Sequence[Array]] = lambda whole: [whole],
    ) -> None:
        self._panels, self._output, self._groups = panels, output, groups
        self._content, self._matrices = content, matrices
        arithmetic = panels.arithmetic
        self.words = sum(map(arithmetic.words, depths))
        self._balances = sum(round_up(n, panels.lanes) for n in depths) * arithmetic.balances
        self._step = self._balances + self.words * panels.padded_columns
        self._buffer = weights_buffer(groups * self._step, self._packed)
        # Integer sums that end as floats are scaled, where float sums have their weights scaled.
        self._scales = arithmetic.sums == INT32 and output.dtype == FLOAT32
        size = (1 + self._scales) * groups * panels.padded_columns
        shifts = self._scales or output.bias is not None
        self._bias = weights_buffer(size, self._shifts) if shifts else None

    def _packed(self) -> Array:
        panels, packed = self._panels, np.empty((self._groups, self._step), FLOAT32)
        for group, (weights, into) in enumerate(zip(self._content(), packed)):
            if self._output.scale is not None and not self._scales:
                weights = weights * self._output.scale.reshape(self._groups, -1)[group]
            parts: list[Matrix] = [
                panels.arithmetic.pack(matrix)
                for matrix in self._matrices(padded(weights, -1, panels.lanes))
            ]
            if balances := [part.balance for part in parts if part.balance is not None]:
                into[: self._balances] = np.concatenate(balances)
            panels.cut([part.words for part in parts], into[self._balances :])
        return packed

    def _shifts(self) -> Array:
        panels, shape = self._panels, (self._groups, typical(self._panels.columns))
        lines = np.zeros((shape[0], 1 + self._scales, shape[1]), FLOAT32)
        if self._output.bias is not None:
            lines[:, 0] = self._output.bias.reshape(shape)
        if self._scales:
            lines[:, 1] = 1 if self._output.scale is None else self._output.scale.reshape(shape)
        lines = padded(lines, -1, panels.lanes)
        packed = np.empty((self._groups, lines[0].size), FLOAT32)
        for group, into in zip(lines, packed):
            panels.cut([group], into)
        return packed

    def balance(self, out: Function, group: Dim, offset: Dim = 0) -> str:
        return out.pointer(self._buffer, group * self._step + offset) if self._balances else "NULL"

    def panel(self, out: Function, group: Dim, start: Dim, offset: Dim = 0) -> str:
        """The place `offset` words into the panel whose first column is `start`."""
        place = group * self._step + self._balances + start * self.words + offset
        return out.pointer(self._buffer, place)

    def bias(self, out: Function, group: Dim, start: Dim) -> str:
        place = (1 + self._scales) * (group * self._panels.padded_columns + start)
        return out.pointer(self._bias, place) if self._bias else "NULL"
