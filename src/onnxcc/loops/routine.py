"""A builder of statements, for operators that are sequential by nature: sorting, NMS, scatter.

    with Routine() as routine:
        result = routine.tensor(x.shape, x.dtype)
        total = routine.local(0, x.dtype)
        with routine.loop(x.shape[0]) as i:
            total.set(total.value + x[i])
            routine.store(result, i, total.value)

An expression is evaluated by the statement that uses it, so `total.value` and `result[i]` give what
they hold at that point; keep an earlier value in a local. Nothing here checks an index. The
routine runs at the end of its `with`, so define tensors that read its results after that.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from onnxcc.base.dtypes import BOOL, INT64, DType
from onnxcc.loops.rewrite import nodes
from onnxcc.loops.scalar import Counter, Operand, Scalar, cast
from onnxcc.loops.scope import current_scope
from onnxcc.loops.tensor import Index, Tensor
from onnxcc.symbolic import Dim, Expr


class Local:
    """A variable of a routine."""

    def __init__(self, routine: Routine, dtype: DType) -> None:
        self._routine, self.dtype = routine, dtype

    @property
    def value(self) -> Scalar:
        return Scalar("local", self.dtype, detail=self)

    @property
    def index(self) -> Dim:
        return self.value.index()

    def set(self, value: Operand) -> None:
        self._routine.add(Set(self, cast(value, self.dtype)))


@dataclass(eq=False)
class Set:
    local: Local
    value: Scalar


@dataclass(eq=False)
class Store:
    tensor: Tensor
    index: Index
    value: Scalar


@dataclass(eq=False)
class For:
    """Repeats its body `value` times, which is evaluated once."""

    counter: Counter
    value: Scalar
    body: list[Statement] = field(default_factory=list)
    cycles: float = 0  # of one trip, if threads may share the trips


@dataclass(eq=False)
class When:
    """Runs its body if `value` is true; with `repeat`, for as long as it is."""

    value: Scalar
    repeat: bool
    body: list[Statement] = field(default_factory=list)


type Argument = Tensor | Dim | float | str | tuple[Dim | float, ...]


@dataclass(eq=False)
class Invoke:
    """Calls a C function, which `texts` define, and stores the int that it returns in `status`.

    A tensor is passed as a pointer, so it must be a constant or a placeholder. A tuple is passed as
    an array. `owner` is for whoever made the statement to know it by.
    """

    function: str
    texts: tuple[str, ...]
    arguments: tuple[Argument, ...]
    status: Tensor
    owner: object


type Statement = Set | Store | For | When | Invoke


class Routine:
    def __init__(self) -> None:
        self.origin = current_scope().origin
        self.tensors: list[Tensor] = []
        self.locals: list[Local] = []
        self.body: list[Statement] = []
        self._open = [self.body]

    def __enter__(self) -> Routine:
        return self

    def __exit__(self, *_: object) -> None:
        current_scope().block.items.append(self)

    def add(self, statement: Statement) -> None:
        self._open[-1].append(statement)

    def tensor(self, shape: Sequence[Dim], dtype: DType) -> Tensor:
        """A result or a work area, not initialised."""
        self.tensors.append(Tensor(shape, dtype))
        return self.tensors[-1]

    def local(self, value: Operand, dtype: DType | None = None) -> Local:
        """A variable, of the value's type or else int64, set here to the value."""
        local = Local(self, dtype or (value.dtype if isinstance(value, Scalar) else INT64))
        self.locals.append(local)
        local.set(value)
        return local

    def store(self, tensor: Tensor, index: Dim | Sequence[Dim], value: Operand) -> None:
        index = (index,) if isinstance(index, int | Expr) else tuple(index)
        self.add(Store(tensor, index, cast(value, tensor.dtype)))

    @contextmanager
    def _inside(self, statement: For | When) -> Iterator[None]:
        self.add(statement)
        self._open.append(statement.body)
        yield
        self._open.pop()

    @contextmanager
    def loop(self, extent: Dim | Scalar) -> Iterator[Dim]:
        count = cast(extent, INT64)
        counter = Counter(2**62 if isinstance(extent, Scalar) or _varies(count) else extent)
        with self._inside(For(counter, count)):
            yield counter.expr

    @contextmanager
    def parallel_loop(self, extent: Dim, cycles: float) -> Iterator[Dim]:
        """A loop that is the whole routine, and whose trips of about `cycles` are independent."""
        assert not self.body
        counter = Counter(extent)
        with self._inside(For(counter, cast(extent, INT64), cycles=cycles)):
            yield counter.expr

    @contextmanager
    def loops(self, shape: Sequence[Dim]) -> Iterator[Index]:
        """Nested loops over every index of a shape, in row-major order."""
        if not shape:
            yield ()
            return
        with self.loop(shape[0]) as first, self.loops(shape[1:]) as rest:
            yield (first, *rest)

    @contextmanager
    def when(self, condition: Operand) -> Iterator[None]:
        with self._inside(When(cast(condition, BOOL), repeat=False)):
            yield

    @contextmanager
    def repeat_while(self, condition: Scalar) -> Iterator[None]:
        with self._inside(When(condition, repeat=True)):
            yield

    def all_statements(self) -> Iterator[Statement]:
        """Each before those inside it."""
        pending = list(reversed(self.body))
        while pending:
            yield (statement := pending.pop())
            if isinstance(statement, For | When):
                pending.extend(reversed(statement.body))

    def statements(self) -> Iterator[Set | Store | For | When]:
        """Those that evaluate an expression."""
        return (each for each in self.all_statements() if not isinstance(each, Invoke))


def _varies(extent: Scalar) -> bool:
    """Whether an extent reads data, and so may change while its loop runs."""
    return any(node.op in ("local", "load") for node in nodes(extent))
