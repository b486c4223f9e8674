"""Weights cut into panels of columns, and packed in the order in which they are read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from onnxcc import symbolic
from onnxcc.base.dtypes import FLOAT32, INT32, UINT32, Array
from onnxcc.compiler.ir.buffers import Buffer
from onnxcc.compiler.ir.step_builder import StepBuilder
from onnxcc.compiler.ir.syntax import NULL, Expression
from onnxcc.compiler.kernels.addressing import Addressing
from onnxcc.compiler.kernels.kernel import Epilogue, Workspace, packed, padded, round_up
from onnxcc.compiler.kernels.microkernel_spec import MicroKernelSpec
from onnxcc.compiler.kernels.problems import typical
from onnxcc.symbolic import Dim


class Panel(NamedTuple):
    """A run of columns: its first, how many there are, and the vectors that they fill."""

    start: Dim
    columns: Dim
    vectors: int


@dataclass(frozen=True)
class Panels:
    """Columns cut into panels of `vectors` vectors. Unless `uniform`, the last may be narrower."""

    spec: MicroKernelSpec
    columns: Dim
    vectors: int
    uniform: bool = False
    tallest: int = Addressing.tallest

    @property
    def lanes(self) -> int:
        return self.spec.lanes

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def count(self) -> Dim:
        return symbolic.ceil_div(self.columns, self.width)

    @cached_property
    def padded_columns(self) -> int:
        return round_up(typical(self.columns), self.lanes)

    @cached_property
    def rows(self) -> int:
        """Of a tile."""
        return self.spec.rows(min(self.vectors, self.padded_columns // self.lanes), self.tallest)

    @property
    def tile(self) -> str:
        return f"{self.rows}x{self.width}"

    def cycles(self, rows: int, depth: int) -> float:
        """For a block of rows by all the columns."""
        whole, rest = divmod(self.padded_columns // self.lanes, self.vectors)
        total = 0.0
        last = round_up(rest, self.vectors) if self.uniform else rest
        for count, vectors in ((whole, self.vectors), (1, last)):
            if vectors:
                tiles = -(-rows // self.spec.rows(vectors, self.tallest))
                total += count * tiles * self.spec.cycles(rows / tiles, vectors, depth)
        return total

    def select(self, out: StepBuilder, position: Dim) -> Iterator[Panel]:
        """Yield once for each width that the panel at a position may have, inside a test for it."""
        start = position * self.width
        if not isinstance(self.columns, int):
            columns = out.let(symbolic.minimum(self.columns - start, self.width))
            yield Panel(start, columns, self.vectors)
            return
        whole, rest = divmod(self.columns, self.width)
        last = Panel(
            whole * self.width, rest, self.vectors if self.uniform else -(-rest // self.lanes)
        )
        if not whole or not rest:
            yield Panel(start, self.width, self.vectors) if whole else last
            return
        with out.when(out.dim(position) < out.dim(whole)):
            yield Panel(start, self.width, self.vectors)
        with out.otherwise():
            yield last

    def pace(self, out: StepBuilder, rows: Dim) -> Dim:
        """The bytes to prefetch at each step, so that the tiles of some rows share out a panel."""
        tiles = symbolic.maximum(symbolic.ceil_div(rows, self.rows), 1)
        return out.let(symbolic.ceil_div(4 * self.width, tiles), "pace")


@dataclass(frozen=True)
class PackedWeights:
    """For each group, a matrix for each of `depths`, which the same columns run through in turn.

    A group is stored as its matrices' balances, if the micro-kernel has any, and then its panels.
    """

    panels: Panels
    groups: int
    depths: tuple[int, ...]
    name: str = "weights"

    @cached_property
    def words(self) -> int:
        """In a column."""
        return sum(map(self.panels.spec.words, self.depths))

    @cached_property
    def _balances(self) -> int:
        return self.panels.spec.balances * sum(round_up(n, self.panels.lanes) for n in self.depths)

    @property
    def group_words(self) -> int:
        return self._balances + self.words * self.panels.padded_columns

    def _scales_sums(self, epilogue: Epilogue) -> bool:
        """Integer sums are scaled as they become floats or bytes. Floats have scaled weights."""
        return self.panels.spec.sums == INT32 and epilogue.dtype != INT32

    def buffers(
        self,
        weights: Array,
        epilogue: Epilogue,
        zero: int = 0,
        transform: Callable[[Array], Array] = lambda block: block,
    ) -> dict[str, Buffer]:
        """`weights` are [groups, ..., columns]. `transform` takes some columns of one group."""
        content = partial(self._pack, weights, epilogue, zero, transform)
        found = packed(self.name, self.groups * self.group_words, content)
        if self._scales_sums(epilogue) or epilogue.bias is not None:
            lines = self.groups * (1 + self._scales_sums(epilogue))
            found |= packed(
                "bias", lines * self.panels.padded_columns, partial(self._bias, epilogue)
            )
        return found

    def _pack(
        self, weights: Array, epilogue: Epilogue, zero: int, transform: Callable[[Array], Array]
    ) -> Iterator[Array]:
        """A panel at a time, which stays in the cache, unless balancing has to see every column."""
        panels, spec = self.panels, self.panels.spec
        span = panels.padded_columns if spec.balances else panels.width
        scale = None if self._scales_sums(epilogue) else epilogue.scale
        for group, whole in enumerate(weights):
            for start in range(0, panels.padded_columns, span):
                block = np.array(whole[..., start : start + span], order="C")
                if scale is not None:
                    block *= scale.reshape(self.groups, -1)[group, start : start + span]
                block = transform(padded(block, -1, min(span, panels.padded_columns - start)))
                block = block.reshape(-1, block.shape[-1])
                apart = spec.balances or spec.header or spec.group > 1
                ends = list(accumulate(self.depths))[:-1] if apart else []
                parts = [spec.pack(matrix, zero) for matrix in np.split(block, ends)]
                if fixed := epilogue.fixed_point:
                    offsets = fixed.offsets.reshape(self.groups, -1)[group, start : start + span]
                    parts[0].words[0, : len(offsets)] += offsets.view(UINT32)
                yield from (part.balance for part in parts if part.balance is not None)
                yield from self._cut([part.words for part in parts])

    def _cut(self, parts: Sequence[Array]) -> Iterator[Array]:
        """The lines of all the parts, each [lines, columns], panel after panel."""
        for start in range(0, parts[0].shape[1], self.panels.width):
            lines = [part[:, start : start + self.panels.width].view(FLOAT32) for part in parts]
            yield lines[0] if len(lines) == 1 else np.concatenate(lines)

    def _bias(self, epilogue: Epilogue) -> Iterator[Array]:
        """For each panel its bias and then any scale, or its multipliers and then the limits."""
        lines = np.zeros((2, self.groups * typical(self.panels.columns)), FLOAT32)
        lines[0] = 0 if epilogue.bias is None else epilogue.bias
        lines[1] = 1 if epilogue.scale is None else epilogue.scale
        if fixed := epilogue.fixed_point:
            lines.view(INT32)[0] = fixed.multipliers
        for group in np.split(lines[: 1 + self._scales_sums(epilogue)], self.groups, axis=1):
            whole = padded(group, -1, self.panels.lanes).copy()
            if fixed:
                whole.view(INT32)[1] = np.resize(fixed.limits(), whole.shape[1])
            yield from self._cut([whole])

    def balance(
        self, out: StepBuilder, workspace: Workspace, group: Dim, at: Dim = 0
    ) -> Expression:
        place = group * self.group_words + at
        return out.pointer(workspace[self.name], place) if self._balances else NULL

    def address(self, group: Dim, column: Dim) -> Dim:
        """Of the panel that starts at a column."""
        return group * self.group_words + self._balances + column * self.words

    def bias(self, out: StepBuilder, workspace: Workspace, group: Dim, column: Dim) -> Expression:
        if (bias := workspace.get("bias")) is None:
            return NULL
        lines = typical(*bias.shape) // (self.groups * self.panels.padded_columns)
        return out.pointer(bias, lines * (group * self.panels.padded_columns + column))
