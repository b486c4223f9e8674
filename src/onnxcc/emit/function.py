"""One step of a model as a C function, which does any range of its units of work.

    void step(void *const *buffers, const int64_t *sizes, int64_t begin, int64_t end, char *scratch)

Its text names no buffer and no size of the model, so that equal layers share one function.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from onnxcc import symbolic
from onnxcc.base.dtypes import FLOAT32, DType
from onnxcc.emit.buffers import Buffer, Space
from onnxcc.emit.ctext import storage_type
from onnxcc.emit.writer import Writer
from onnxcc.loops import Index, unflatten_index
from onnxcc.loops.scalar import Counter
from onnxcc.symbolic import Atom, Dim, Symbol
from onnxcc.target import Target

PARAMETERS = "void *const *buffers, const int64_t *sizes, int64_t begin, int64_t end, char *scratch"
ALIGNMENT = 64


class Function(Writer):
    """`shared` holds the functions, such as micro-kernels, that a model's steps have in common."""

    def __init__(self, target: Target, shared: dict[str, str], threads: Dim = 1) -> None:
        super().__init__(target)
        self.threads = threads
        self.buffers: dict[Buffer, str] = {}
        self.written: set[Buffer] = set()
        self.sizes: dict[Atom, str] = {}
        self.scratch_bytes = 0
        self.work: Dim = 1
        self.grain: Dim = 1  # units that share their preparation, and are best done by one thread
        self.unit_cycles = 0.0
        self._shared = shared
        self._locals: list[str] = []

    def base(self, buffer: Buffer, write: bool = False) -> str:
        if buffer.space is Space.LOCAL:
            return buffer.name
        if write:
            self.written.add(buffer)
        return self.buffers.setdefault(buffer, f"p{len(self.buffers)}")

    def size(self, atom: Atom) -> str:
        return self.sizes.setdefault(atom, f"s{len(self.sizes)}")

    def scratch(self, name: str, count: int, dtype: DType = FLOAT32) -> Buffer:
        """Memory that each thread has for itself. A vector may be read past its end."""
        kind, name = storage_type(dtype), self.fresh(name)
        self._locals.append(
            f"{kind} *const {name} = ({kind} *)(void *)(scratch + {self.scratch_bytes});"
        )
        self.scratch_bytes += -(-count * dtype.itemsize // ALIGNMENT) * ALIGNMENT
        return Buffer(name, dtype, (count,), Space.LOCAL)

    def share(self, name: str, write: Callable[[], str]) -> str:
        """The name of a shared function, whose text is written the first time."""
        if name not in self._shared:
            self._shared[name] = write()
        return name

    @contextmanager
    def count(self, extent: Dim, name: str = "i") -> Iterator[Dim]:
        """A plain loop, which is left out if it would run once."""
        if extent == 1:
            yield 0
            return
        counter = Counter(extent, name)
        with self.loop(counter, 0, extent):
            yield counter.expr

    @contextmanager
    def units(self, extents: Sequence[Dim], cycles: float) -> Iterator[Index]:
        """The loop over this function's share of an index space. Each unit takes about `cycles`."""
        self.work, self.unit_cycles = symbolic.product(extents), cycles
        unit = Counter(self.work, "unit")
        with self.block("for (int64_t unit = begin; unit < end; unit++)"):
            self.names[unit] = "unit"
            index: list[Dim] = []
            for position, extent in zip(unflatten_index(unit.expr, extents), extents):
                symbol = Symbol("u", 0, extent - 1)
                if extent != 1:
                    self.names[symbol] = self.assign("const int64_t", self.dim(position), "u")
                index.append(0 if extent == 1 else symbol.expr)
            yield tuple(index)

    def variable(self, text: str, name: str, low: int, high: Dim, nominal: int = 0) -> Dim:
        """A symbol for what some C computes here, which lies between two bounds."""
        if high == low:
            return low
        symbol = Symbol(name, low, high, max(nominal, low))
        self.names[symbol] = self.assign("const int64_t", text, name)
        return symbol.expr

    @contextmanager
    def pieces(self, extent: Dim, most: int) -> Iterator[tuple[Dim, Dim]]:
        """A loop over the start and the length of each piece of an extent."""
        if symbolic.bounds(extent)[1] <= most:
            yield 0, extent
            return
        with self.count(symbolic.ceil_div(extent, most), "piece") as piece:
            rest = symbolic.clamp(extent - piece * most, 1, most)
            yield piece * most, most if extent % most == 0 else self.let(rest, "rows")

    def alias(self, dtype: DType, pointer: str) -> Buffer:
        """Memory that is read as another type."""
        name = self.assign(f"const {storage_type(dtype)} *const", pointer, "alias")
        return Buffer(name, dtype, (), Space.LOCAL)

    def text(self) -> str:
        """The body, with its braces."""
        head = []
        for k, (buffer, name) in enumerate(self.buffers.items()):
            kind = f"{'' if buffer in self.written else 'const '}{storage_type(buffer.dtype)} *"
            head.append(f"{kind}const {name} = buffers[{k}];")
        head += [
            f"const int64_t {name} = sizes[{k}];" for k, name in enumerate(self.sizes.values())
        ]
        body = "\n".join([*(f"    {line}" for line in (*head, *self._locals)), *self.lines])
        names = set(re.findall(r"\w+", body))
        unused = [name for name in re.findall(r"(\w+)(?:,|$)", PARAMETERS) if name not in names]
        return "{\n" + "".join(f"    (void){name};\n" for name in unused) + body + "\n}\n"
