"""The micro-kernel for instructions that multiply two rows by two columns, such as `smmla`.

A vector of activations holds eight bytes from each of two rows, and a vector of weights eight from
each of two columns. So a vector of sums is a 2x2 block, and blocks are sorted into rows at the end.
"""

from dataclasses import dataclass

from onnxcc.base.dtypes import INT8, UINT32, Array
from onnxcc.compiler.ir.builder import Builder
from onnxcc.compiler.ir.syntax import Expression, call, template
from onnxcc.compiler.kernels.addressing import Addressing, Tile
from onnxcc.compiler.kernels.kernel import padded
from onnxcc.compiler.kernels.microkernel_spec import MicroKernelSpec, Results


@dataclass(frozen=True)
class MatrixSpec(MicroKernelSpec):
    @property
    def name(self) -> str:
        return f"{self.left} matrix"

    @property
    def group(self) -> int:
        return 8

    @property
    def widths(self) -> tuple[int, ...]:
        return 4, 6, 3, 2, 1

    def words(self, depth: int) -> int:
        return self.header + 2 * -(-depth // self.group)

    def rows(self, vectors: int, tallest: int) -> int:
        return 2 * min((self.target.isa.registers - 4) // (2 * vectors + 1), tallest // 2)

    def cycles(self, rows: float, vectors: int, depth: int) -> float:
        """Joining two rows takes a multiplier's turn, and so does sorting each vector of sums."""
        core, pairs = self.target.core, -(-rows // 2)
        loading = (2 * pairs + 2 * vectors + 1) / core.loads_per_cycle
        step = max(pairs * (2 * vectors + 1) / core.multiplies_per_cycle, loading)
        return step * -(-depth // self.group) + 3 * pairs * vectors + 12

    def interleaved(self, weights: Array) -> Array:
        """Of each four columns, one line has the first two and the next line the others."""
        steps = padded(weights.astype(INT8), 0, self.group).reshape(
            -1, 8, weights.shape[1] // 4, 2, 2
        )
        return steps.transpose(0, 3, 2, 4, 1).copy().reshape(2 * len(steps), -1).view(UINT32)

    def sum_tile(self, out: Builder, tile: Tile, addressing: Addressing) -> Results:
        lanes, width = self.target.lanes, tile.vectors * self.target.lanes

        def shuffled(a: Expression, b: Expression, half: int) -> Expression:
            picks = (2 * half + k for k in (0, 1, lanes, lanes + 1))
            return out.declare("vi", "x", call("SHUFFLE", a, b, *picks))

        places = [(half, at) for half in range(2) for at in range(0, width, lanes)]
        first = {
            at: out.declare("vi", "start", call("viload", tile.panel + at)) for _, at in places
        }
        starts = {(half, at): shuffled(first[at], first[at], half) for half, at in places}
        pairs = [(r, min(r + 1, tile.height - 1)) for r in range(0, tile.height, 2)]
        sums = [{p: out.declare("vi", "sum", starts[p]) for p in places} for _ in pairs]
        line = out.declare(tile.panel.kind, "line", tile.panel + width)
        for words in addressing.sweep(out, tile, self.group, 1):
            self.prefetch(out, tile, 2)
            joined = (call("vjoin", words[a].start, words[b].start) for a, b in pairs)
            rows = [out.declare("vi", "x", value) for value in joined]
            for half, at in places:
                weight = out.declare("vi", "w", call("viload", line + (half * width + at)))
                for totals, row in zip(sums, rows):
                    total = totals[half, at]
                    out.assign(total, template(self.multiply.step, total, weight, row))
            out.add(line, 2 * width)
        return lambda r, v: shuffled(sums[r // 2][0, v * lanes], sums[r // 2][1, v * lanes], r % 2)
