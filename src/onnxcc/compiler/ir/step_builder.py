"""One step of a model as a function, which does any range of the step's units of work.

    void step(void *const *buffers, const index_t *sizes, index_t begin, index_t end, char *scratch)

It names no buffer and no size of the model, so that like layers can share it.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from onnxcc import symbolic
from onnxcc.compiler.ir.buffers import Buffer
from onnxcc.compiler.ir.builder import Library
from onnxcc.compiler.ir.syntax import INDEX, Declare, Expression, Function, Variable, pointer_type
from onnxcc.compiler.ir.vectors import VectorBuilder
from onnxcc.loops import Index, unflatten_index
from onnxcc.loops.scalar import Counter
from onnxcc.symbolic import Atom, Dim, Symbol


class Work(NamedTuple):
    """How a step divides among threads: into `units`, each of which takes about `cycles`."""

    units: Dim = 1
    cycles: float = 0
    grain: Dim = 1  # units that share their preparation, and are best done by one thread


class StepFunction(NamedTuple):
    function: Function
    sizes: list[Dim]  # what to pass in the parameter of that name
    work: Work


class StepBuilder(VectorBuilder):
    """`buffers` are passed in that order, and `scratch` has the offsets of the scratch buffers."""

    def __init__(
        self,
        library: Library,
        buffers: Sequence[Buffer],
        written: Collection[Buffer],
        scratch: Mapping[Buffer, Dim],
        threads: Dim,
    ) -> None:
        super().__init__(library)
        self.threads, self.work = threads, Work()
        self.literal_divisors = self.target.isa.bare  # where a division is a library call
        pointers = self.parameter("void *const *", "buffers")
        self._size_array = self.parameter(f"const {INDEX} *", "sizes")
        self.begin, self.end = self.indices("begin", "end")
        self.scratch = self.parameter("char *", "scratch")
        self._arguments: dict[Variable, Dim] = {}
        self._sizes: dict[Atom, Expression] = {}
        self.known |= {
            buffer: self.declare(pointer_type(buffer.dtype, buffer in written), "p", pointers[k])
            for k, buffer in enumerate(buffers)
        }
        for buffer, offset in scratch.items():
            kind, place = pointer_type(buffer.dtype, True), self.scratch + self.dim(offset)
            self.known[buffer] = self.declare(kind, buffer.name, place.cast("void *"))

    def base(self, buffer: Buffer) -> Expression:
        pointer: Expression = self.known[buffer]
        return pointer

    def size(self, atom: Atom) -> Expression:
        if atom not in self._sizes:
            self._sizes[atom] = self.argument(atom.expr)
        return self._sizes[atom]

    def argument(self, dim: Dim) -> Expression:
        """An expression of sizes alone, which the caller works out."""
        self._arguments[variable := Variable(INDEX, "size")] = dim
        return variable

    def finish(self, name: str) -> StepFunction:
        loads = (Declare(size, self._size_array[k]) for k, size in enumerate(self._arguments))
        self.statements[:0] = loads
        return StepFunction(self.function(name), list(self._arguments.values()), self.work)

    @contextmanager
    def inner_loops(self) -> Iterator[None]:
        """Code in here runs for each element, so it is worth a copy for each divisor."""
        outer, self.literal_divisors = self.literal_divisors, True
        yield
        self.literal_divisors = outer

    @contextmanager
    def count(self, extent: Dim, name: str = "i") -> Iterator[Dim]:
        """An outer loop, which is left out if it would run once."""
        if extent == 1:
            yield 0
            return
        counter, end = Counter(extent, name), self.declare(INDEX, "end", self.dim(extent))
        with self.range(name, 0, end) as variable:
            self.known[counter] = variable
            yield counter.expr

    @contextmanager
    def units(self, extents: Sequence[Dim], cycles: float) -> Iterator[Index]:
        """The loop over this call's share of an index space. Each unit takes about `cycles`."""
        self.work = Work(symbolic.product(extents), cycles)
        unit = Counter(self.work.units, "unit")
        with self.range("unit", self.begin, self.end) as variable:
            self.known[unit] = variable
            places = zip(unflatten_index(unit.expr, extents), extents)
            yield tuple(self.bounded(self.dim(at), "u", 0, extent - 1) for at, extent in places)

    def bounded(self, value: Expression, name: str, low: int, high: Dim, nominal: int = 0) -> Dim:
        """A symbol for a value that is computed here, and lies between two bounds."""
        if high == low:
            return low
        symbol = Symbol(name, low, high, max(nominal, low))
        self.bind(symbol, value, name)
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
