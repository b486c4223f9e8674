"""Builds the code that is outside any step: the parts of the plan function and the run function."""

from collections.abc import Collection, Sequence

from onnxcc.compiler.codegen.tables import Tables
from onnxcc.compiler.ir.buffers import Buffer, Space
from onnxcc.compiler.ir.builder import Library
from onnxcc.compiler.ir.syntax import (
    INDEX,
    NULL,
    Comment,
    Expression,
    Function,
    call,
    expression,
    listed,
    name,
    pointer_type,
    string,
)
from onnxcc.compiler.ir.vectors import VectorBuilder
from onnxcc.loops.scope import Check, Define, Size, is_plan_time
from onnxcc.symbolic import Apply, Atom, Dim, Expr


def _wide(values: Sequence[Expression]) -> Expression:
    """An array for the fixed C, whose sizes have 64 bits on every target."""
    return listed("const int64_t[]", *values) if values else NULL


class Driver(VectorBuilder):
    """In a run, `s` points to its state. In the plan, `plan`, `inputs` and `fault` are in scope.

    Expressions of plan-time sizes are read from the plan, but in the code that works them out.
    There `ready` holds those that have been.
    """

    def __init__(
        self, library: Library, tables: Tables, running: bool, ready: Collection[Dim] | None = None
    ) -> None:
        super().__init__(library)
        self.tables, self._ready = tables, ready
        self._state = "s->" if running else ""
        self._sizes = name("s->size" if running else "plan->size")
        self.entries = name(f"{self._state}plan->offset")

    def part(self, label: str, cold: bool, **parameters: str) -> Function:
        """The statements as a function that returns a status."""
        for parameter, kind in parameters.items():
            self.parameter(kind, parameter)
        self.jump("return", self.status("OK"))
        function = self.function(label, f"{self.tables.name}_status")
        function.cold = cold
        return function

    def size(self, atom: Atom) -> Expression | None:
        if isinstance(atom, Size):
            return self._sizes[self.tables.sizes.setdefault(atom, len(self.tables.sizes))]
        return self._derived(atom.expr)

    def _derived(self, dim: Dim) -> Expression | None:
        kept = is_plan_time(dim) if self._ready is None else dim in self._ready
        return self.entries[self.tables.derive(dim)] if kept else None

    def dim(self, dim: Dim, literal: bool = False) -> Expression:
        found = self._derived(dim) if isinstance(dim, Expr) and not dim.atom else None
        return found or super().dim(dim, literal)

    def is_unsigned(self, division: Apply) -> bool:
        return False  # the checks that would make it so may be yet to come

    def address(self, buffer: Buffer) -> Expression:
        match buffer.space:
            case Space.WEIGHTS:
                place = name("s->weights")[self.tables.weight_offset(buffer)]
                return place.address().cast("void *")
            case Space.RANDOM:
                self.tables.draws_random = True
                return name("s->random")
            case Space.PRESENCE:
                return listed("uint8_t[]", name(f"s->inputs[{buffer.position}].data").ne(NULL))
            case Space.INPUT | Space.OUTPUT:
                return name(f"{self._state}{buffer.space.value}s[{buffer.position}].data")
        return name("s->arena")[self.offset(buffer)].address()

    def offset(self, buffer: Buffer) -> Expression:
        if (slot := self.tables.placement.slots.get(buffer)) is not None:
            return name(f"s->slot[{slot}].offset")
        if self.tables.is_static:
            return expression(self.tables.constant_offsets[buffer])
        return self.entries[self.tables.offsets[buffer]]

    def base(self, buffer: Buffer) -> Expression:
        return self.address(buffer).cast("const void *").cast(pointer_type(buffer.dtype))

    def listed(self, dims: Sequence[Dim]) -> Expression:
        """A step's sizes, as an array."""
        if not dims:
            return NULL
        if all(isinstance(dim, int) for dim in dims):
            return self.table(INDEX, "sizes", map(self.dim, dims))
        return listed(f"const {INDEX}[]", *map(self.dim, dims))

    def bytes_of(self, buffer: Buffer) -> Expression:
        shape = list(map(self.dim, buffer.shape))
        return call("bytes_of", buffer.dtype.itemsize, len(buffer.shape), _wide(shape))

    def status(self, word: str) -> Expression:
        return name(f"{self.tables.name.upper()}_{word}")

    def attempt(self, function: Function | str, *args: Expression | int) -> None:
        """Call a function that returns a status, and return that if it is a failure."""
        self.call("TRY", call(function, *args))

    def fail_if(
        self, wrong: Expression, status: str, message: str, *values: Expression, check: int = -1
    ) -> None:
        fault = name(f"{self._state}fault"), self.status(status), string(message)
        with self.when(wrong):
            self.jump("return", call("fail", *fault, check, len(values), _wide(values)))

    def settle(self, item: Define | Check) -> None:
        """Give a size its value, or check a requirement."""
        if isinstance(item, Check):
            message = f"{str(item.origin).replace('{}', '{ }')} {item.message}"
            with self.block():
                wrong, values = self.dim(item.condition).eq(0), map(self.dim, item.values)
                self.fail_if(wrong, "BAD_INPUT", message, *values, check=len(self.tables.checks))
            self.tables.checks.append(item)
            return
        size = self.atom(item.size)
        self.statements.append(Comment(item.size.name))
        with self.block():
            self.assign(size, self.scalar(item.value))
        if (capacity := self.tables.placement.capacities.get(item.size)) is not None:
            what = f"{item.size.name}, {item.size.meaning},".replace("{}", "{ }")
            message = f"{what} is {{}} and has a capacity of {capacity}"
            self.fail_if(size > capacity, "OVER_CAPACITY", message, size)
