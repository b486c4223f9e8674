"""Products of quantized weights by rows that are rounded to 8 bits, where a file allows that.

Each run of up to 32 values in a row gets a scale of its own. Its sum of products with a column's
codes is exact in integers, and is added to the result in float32.
"""

import math
from dataclasses import dataclass
from typing import Self

from onnxcc.compiler.ir.builder import Builder, Library
from onnxcc.compiler.ir.syntax import Expression, Function, Variable, call, expression, template
from onnxcc.compiler.kernels.encodings import Blocks, Encoding, field
from onnxcc.targets import Multiply, Target

_RUN = 32  # the most 4-bit products whose sums fit in two halves of 16 bits
_LEAST_PEAK = 1e-30  # whose reciprocal is still finite
_EACH_BYTE = 0x01010101


@dataclass(frozen=True)
class ByteRows:
    """A staged row has, for each `run`: its scale, its term for the zero point, and its bytes."""

    blocks: Blocks
    multiply: Multiply
    run: int

    @classmethod
    def on(cls, target: Target, encoding: Encoding) -> Self | None:
        """None if the target has no quicker way than float32 for such codes."""
        if not isinstance(encoding, Blocks):
            return None
        multiply = target.isa.multiplies.get(f"{max(encoding.codes.bits, 4)}-bit codes")
        run = math.gcd(encoding.block, _RUN)
        return cls(encoding, multiply, run) if multiply and run >= 16 else None

    @property
    def pitch(self) -> int:
        return 2 + self.run // 4

    @property
    def offset(self) -> int:
        """What is taken from the codes, for an instruction that reads them as signed bytes."""
        return 128 if (self.multiply.right, self.blocks.codes.bits) == ("int8", 8) else 0

    def words(self, depth: int) -> int:
        return depth // self.run * self.pitch

    def tallest(self, target: Target) -> int:
        """The rows of a tile, which leave registers for the codes, a mask and some work."""
        vectors = self.blocks.width // target.lanes
        return min((target.isa.registers - vectors - 4) // vectors, 6)

    def accumulate(
        self,
        out: Builder,
        rows: list[Variable],
        panel: Expression,
        depth: Expression,
        results: Expression,
    ) -> None:
        """The loops for one tile. Its floats stay in memory: the integers fill the registers."""
        blocks, lanes = self.blocks, out.target.lanes
        places = [
            [results + (r * blocks.width + at) for at in range(0, blocks.width, lanes)]
            for r in range(len(rows))
        ]
        for place in (place for row in places for place in row):
            out.call("vstore", place, call("vsplat", 0))
        line = blocks.start(out, panel)
        with out.range("first", 0, depth, blocks.block):
            scales, zeros = blocks.header(out, line)
            with out.range("run", 0, blocks.block, self.run):
                for row, sums, totals in zip(rows, self._sum_run(out, rows, line), places):
                    for each, scale, zero, total in zip(sums, scales, zeros, totals):
                        real = call("vreal", self._whole(each))
                        if blocks.codes.zero is None:
                            real -= (zero - float(self.offset) if self.offset else zero) * row[1]
                        out.call("vstore", total, call("vload", total) + real * (scale * row[0]))
                    out.add(row, self.pitch)

    def _whole(self, sums: Expression) -> Expression:
        return call("vadd_halves", sums) if self.multiply.halves else sums

    def _sum_run(self, out: Builder, rows: list[Variable], line: Variable) -> list[list[Variable]]:
        blocks, bits = self.blocks, self.blocks.codes.bits
        shared, vectors = blocks.codes.zero is not None, blocks.width // out.target.lanes
        starts = (call("vword", row + 1) if shared else call("visplat", 0) for row in rows)
        sums = [[out.declare("vi", "sum", start) for _ in range(vectors)] for start in starts]
        for step in range(self.run // 4):
            number, part = divmod(step, 8 // bits)
            words = blocks.vectors(out, line + number * blocks.width, "viload")
            if bits < 8:
                words = [field(word, part * bits, (2**bits - 1) * _EACH_BYTE) for word in words]
            elif self.offset:
                words = [call("vflip_signs", word) for word in words]
            codes = [out.declare("vi", "q", word) for word in words]
            for row, totals in zip(rows, sums):
                x = out.declare("vi", "x", call("vword", row + (2 + step)))
                for total, code in zip(totals, codes):
                    out.assign(total, template(self.multiply.step, total, code, x))
        blocks.advance(out, line, self.run // blocks.per_word)
        return sums


def round_row(library: Library, form: ByteRows) -> Function:
    """Stages one row. A run with a NaN or an infinity gets a scale that spreads it."""
    out, lanes, zero = Builder(library), library.target.lanes, form.blocks.codes.zero
    (depth,) = out.indices("depth")
    source, target = out.parameter("const float *", "source"), out.parameter("float *", "target")
    with out.range("k", 0, depth, form.run) as k:
        places = range(0, form.run, lanes)
        values = [out.declare("vf", "x", call("vload", source + k + at)) for at in places]
        # As integers, the sizes of floats keep their order, and NaN is the largest.
        sizes = out.declare("vi", "sizes", call("vsplat", _LEAST_PEAK).cast("vi"))
        for value in values:
            out.assign(sizes, call("vlarger", sizes, call("vabs", value).cast("vi")))
        peak = out.declare("float", "peak", call("float32_of", call("vi_max", sizes)))
        factor = out.declare("float", "factor", expression(127.0) / peak)
        sums = out.declare("vi", "sums", call("visplat", 0))
        for at, value in zip(places, values):
            steps = out.declare("vi", "steps", call("vnearest", value * factor))
            out.add(sums, steps)
            narrow = out.declare("vint8", "bytes", call("vto_int8", steps))
            out.call("memcpy", target + (2 + at // 4), narrow.address(), lanes)
        total = out.declare("uint32_t", "total", call("vi_add", sums))
        out.assign(target[0], peak * (1 / 127))
        if zero is None:
            out.assign(target[1], total.cast("int32_t").cast("float"))
        else:
            start = out.declare("uint32_t", "start", total * (form.offset - zero))
            if form.multiply.halves:
                half = out.declare("uint32_t", "half", start.cast("int32_t") / 2)
                out.assign(start, half << 16 | (start - half) & 0xFFFF)
            out.call("memcpy", target + 1, start.address(), 4)
        out.add(target, form.pitch)
    return out.function("round_row")
