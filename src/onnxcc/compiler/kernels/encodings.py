"""Panels of compact weights: how they are laid out, and the code that decodes them to floats."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from onnxcc.base.dtypes import FLOAT32, UINT8, UINT16, Array, DType
from onnxcc.compiler.ir.builder import Builder
from onnxcc.compiler.ir.syntax import Expression, Operand, Variable, call, pointer_type
from onnxcc.compiler.kernels.kernel import padded, round_up
from onnxcc.compiler.kernels.stored_weights import Codes, StoredWeights

_AHEAD = 4096  # bytes by which prefetching leads

type Steps = Iterator[tuple[Expression, list[Expression]]]


@dataclass(frozen=True)
class Encoding(ABC):
    """A panel is `width` columns. It is a series of lines, with an element for each column."""

    width: int

    element: ClassVar[DType]

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def padded_depth(self, depth: int) -> int:
        """The depth that a panel holds. Rows have to be padded to it with zeros."""

    @abstractmethod
    def lines(self, depth: int) -> int: ...

    @abstractmethod
    def pack(self, weights: StoredWeights, columns: range) -> Array:
        """As [columns, lines]."""

    @abstractmethod
    def decode(self, out: Builder, panel: Expression, depth: Expression) -> Steps:
        """Yield inside loops along the depth, with the place and the vectors of floats there."""

    def start(self, out: Builder, panel: Expression) -> Variable:
        return out.declare(pointer_type(self.element), "line", panel)

    def advance(self, out: Builder, line: Variable, count: int) -> None:
        """Move on by some lines, and prefetch as many. The next panel follows this one."""
        if out.target.core.cached:
            for at in range(0, count * self.width * self.element.itemsize, out.target.core.line):
                out.call("prefetch", line.cast("uintptr_t") + (_AHEAD + at))
        out.add(line, count * self.width)

    def vectors(self, out: Builder, line: Expression, load: str = "vload") -> list[Expression]:
        return [call(load, line + at) for at in range(0, self.width, out.target.lanes)]


@dataclass(frozen=True)
class Halves(Encoding):
    """A line for each step along the depth."""

    dtype: DType

    element = UINT16

    @property
    def name(self) -> str:
        return str(self.dtype)

    def padded_depth(self, depth: int) -> int:
        return depth

    def lines(self, depth: int) -> int:
        return depth

    def pack(self, weights: StoredWeights, columns: range) -> Array:
        return weights.read(weights.values, columns).view(UINT16)

    def decode(self, out: Builder, panel: Expression, depth: Expression) -> Steps:
        line = self.start(out, panel)
        with out.range("k", 0, depth) as k:
            loaded = self.vectors(out, line, f"vload_{self.dtype}")
            yield k, [out.declare("vf", "w", vector) for vector in loaded]
            self.advance(out, line, 1)


@dataclass(frozen=True)
class Blocks(Encoding):
    """For each block a line of scales, one of zero points unless all share one, and its codes.

    A 32-bit word has the codes of consecutive steps. The first four are in the lowest bits of its
    four bytes, the next four above those, and so on. So a shift and a mask give a word of bytes.
    """

    codes: Codes

    element = FLOAT32

    @property
    def name(self) -> str:
        return f"int{self.codes.bits}"

    @property
    def per_word(self) -> int:
        return 32 // self.codes.bits

    @property
    def block(self) -> int:
        return round_up(self.codes.block, self.per_word)

    @property
    def _header(self) -> int:
        return 1 + (self.codes.zero is None)

    def padded_depth(self, depth: int) -> int:
        return round_up(depth, self.block)

    def lines(self, depth: int) -> int:
        return -(-depth // self.block) * (self._header + self.block // self.per_word)

    def pack(self, weights: StoredWeights, columns: range) -> Array:
        assert weights.scales is not None and weights.zeros is not None
        bits, parameters = self.codes.bits, (weights.scales, weights.zeros)[: self._header]
        codes = padded(weights.read(weights.values.cast(UINT8), columns), 1, self.block)
        fours = np.ascontiguousarray(codes).view(np.uint32).reshape(-1, 8 // bits)
        words = fours[:, 0].copy()
        for field in range(1, 8 // bits):
            words |= fours[:, field] << field * bits
        header = [weights.read(p, columns, self.codes.block)[..., None] for p in parameters]
        lines = words.view(FLOAT32).reshape(len(columns), -1, self.block // self.per_word)
        return np.concatenate([*header, lines], 2).reshape(len(columns), -1)

    def header(self, out: Builder, line: Variable) -> tuple[list[Expression], list[Expression]]:
        """Move past a block's header, and return expressions for its scales and zero points."""
        header = out.declare(line.kind, "header", line)
        self.advance(out, line, self._header)
        scales, zero = self.vectors(out, header), self.codes.zero
        if zero is None:
            return scales, self.vectors(out, header + self.width)
        return scales, [call("vsplat", float(zero))] * len(scales)

    def decode(self, out: Builder, panel: Expression, depth: Expression) -> Steps:
        line, bits = self.start(out, panel), self.codes.bits
        with out.range("first", 0, depth, self.block) as first:
            scales, zeros = ([out.declare("vf", "p", v) for v in p] for p in self.header(out, line))
            with out.range("k", first, first + self.block, self.per_word) as k:
                words = [out.declare("vi", "q", v) for v in self.vectors(out, line, "viload")]
                for step in range(self.per_word):
                    shift = 8 * (step % 4) + step // 4 * bits
                    codes = (call("vreal", field(word, shift, 2**bits - 1)) for word in words)
                    weights = ((c - zero) * scale for c, zero, scale in zip(codes, zeros, scales))
                    yield k + step, [out.declare("vf", "w", weight) for weight in weights]
                self.advance(out, line, 1)


def field(words: Expression, shift: int, mask: Operand) -> Expression:
    return ((words.cast("vu") >> shift).cast("vi") if shift else words) & mask


def encoding_of(weights: StoredWeights, width: int) -> Encoding:
    form = weights.encoding
    return Blocks(width, form) if isinstance(form, Codes) else Halves(width, form)


def packed_panels(encoding: Encoding, weights: StoredWeights) -> Iterator[Array]:
    """A few panels at a time, so that no wider copy of all the weights is ever made."""
    span = round_up(max(2**18 // weights.depth, 1), encoding.width)
    for start in range(0, weights.columns, span):
        lines = encoding.pack(weights, range(start, min(start + span, weights.columns)))
        whole = padded(lines, 0, encoding.width)
        yield whole.reshape(-1, encoding.width, whole.shape[1]).transpose(0, 2, 1)
