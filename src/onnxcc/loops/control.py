"""Control flow between whole tensors, for If, Loop, Scan and the recurrent operators."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnxcc import symbolic
from onnxcc.base import limits
from onnxcc.base.dtypes import BOOL, DType
from onnxcc.base.errors import ModelError, UnsupportedError
from onnxcc.loops.ceilings import ceiling
from onnxcc.loops.scalar import Scalar, from_dim
from onnxcc.loops.scope import (
    Block,
    Check,
    Define,
    Size,
    choose,
    current_scope,
    holds,
    is_plan_time,
    require,
)
from onnxcc.loops.tensor import Shape, Tensor
from onnxcc.symbolic import Atom, Dim

type Arm[Result] = Callable[[], Sequence[Result]]
Step = Callable[[Dim, list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]


@dataclass(eq=False)
class Assign:
    """Copies `source` into the placeholder `target`, or with `row` into that row of it.

    A source of the target's own rank is several rows, of which `row` is the first.
    """

    target: Tensor
    source: Tensor
    row: Dim | None = None


@dataclass(eq=False)
class Branch:
    """Runs the first block if the condition holds, and else the second."""

    condition: Dim
    arms: tuple[Block, Block]


@dataclass(eq=False)
class Repeat:
    """A loop that runs while `counter < trips` and `condition` holds. Either may be absent.

    The body may read what its earlier trips wrote to the tensors in `kept`.
    """

    counter: Size
    trips: Dim | None
    condition: Scalar | None
    body: Block
    kept: Sequence[Tensor] = ()


class Growth(NamedTuple):
    """How a tensor that starts empty gains rows in each trip: at most `most`, or `exact`ly so."""

    dtype: DType
    row: Shape
    most: Dim
    exact: bool


class Arms[Result](NamedTuple):
    """The traced blocks of an if-else with their results, which `merge` makes one."""

    condition: Dim
    blocks: tuple[Block, Block]
    results: tuple[Sequence[Result], Sequence[Result]]
    mark: Atom


def blocks_of(item: object) -> tuple[Block, ...]:
    if isinstance(item, Branch):
        return item.arms
    return (item.body,) if isinstance(item, Repeat) else ()


def items_of(block: Block) -> Iterator[object]:
    for item in block.items:
        yield item
        for inner in blocks_of(item):
            yield from items_of(inner)


def _run_time_size(name: str, limit: Dim, nominal: int) -> Size:
    scope = current_scope()
    meaning = f"found at run time by {scope.origin}"
    return scope.size(name, meaning, plan_time=False, low=0, limit=limit, nominal=nominal)


def _assign(target: Tensor, source: Tensor, owned: Sequence[Size | None]) -> None:
    items = current_scope().block.items
    items.extend(Define(size, from_dim(dim)) for size, dim in zip(owned, source.shape) if size)
    items.append(Assign(target, source))


def made_before(dim: Dim, mark: Atom) -> bool:
    """Whether a size is available outside the branch or loop that began at `mark`."""
    return all(is_plan_time(a.expr) or a.serial < mark.serial for a in symbolic.leaves(dim))


def largest(dim: Dim, mark: Atom) -> Dim:
    """An upper bound on a size, in terms of sizes that were created before `mark`."""
    return ceiling(dim, lambda part: made_before(part, mark), {})


def new_mark() -> Atom:
    """A point in the trace, to tell the sizes that exist now from those that are made later."""
    return Atom(0, 0, 0)


def branch(condition: Dim, if_true: Arm[Tensor], if_false: Arm[Tensor]) -> Sequence[Tensor]:
    """Trace an if-else. The results are those of `if_true()` or of `if_false()`."""
    arms = trace_arms(condition, if_true, if_false)
    return merge(arms) if isinstance(arms, Arms) else arms


def trace_arms[Result](
    condition: Dim, if_true: Arm[Result], if_false: Arm[Result]
) -> Arms[Result] | Sequence[Result]:
    """Trace both arms. If the build can hold only one, this gives that one's results."""
    if holds(condition) or holds(1 - condition):
        return if_true() if holds(condition) else if_false()
    scope, mark = current_scope(), new_mark()
    origin, traced, failures = scope.origin, [], []
    for arm, taken in ((if_true, condition), (if_false, 1 - condition)):
        with scope.nested() as block:
            block.known[taken] = 1
            try:
                traced.append((block, arm()))
            except ModelError as error:  # an arm that cannot run is a fault only if it is taken
                failures.append((taken, error))
        scope.origin = origin
    if len(failures) == 2:
        raise failures[0][1]
    for taken, failure in failures:
        reason = str(failure).replace("{", "{{").replace("}", "}}")
        scope.check(Check(1 - taken, f"takes a branch in which {reason}", (), origin))
        return if_false() if taken is condition else if_true()
    (first, ones), (second, others) = traced
    if len(ones) != len(others):
        raise ModelError(f"has branches with {len(ones)} and {len(others)} outputs")
    if any(
        isinstance(a, Tensor) and isinstance(b, Tensor) and a.rank != b.rank
        for a, b in zip(ones, others)
    ):
        return if_true() if choose(condition, "its condition") else if_false()
    return Arms(condition, (first, second), (ones, others), mark)


def merge(arms: Arms[Tensor]) -> list[Tensor]:
    """Record the branch, and give placeholders for the results of whichever arm runs."""
    scope, results = current_scope(), []
    for a, b in zip(*arms.results):
        if a.dtype != b.dtype:
            raise ModelError(f"has branches that give {a.dtype} and {b.dtype}")
        joined = [_join(arms.condition, pair, arms.mark) for pair in zip(a.shape, b.shape)]
        results.append(Tensor([dim for dim, _ in joined], a.dtype))
        for block, source in zip(arms.blocks, (a, b)):
            with scope.nested(block):
                _assign(results[-1], source, [size for _, size in joined])
    scope.block.items.append(Branch(arms.condition, arms.blocks))
    return results


def _join(condition: Dim, pair: tuple[Dim, Dim], mark: Atom) -> tuple[Dim, Size | None]:
    """The size of an axis after a branch, and the new symbol that both arms must define, if any."""
    if all(made_before(dim, mark) for dim in pair):
        joined = symbolic.select(condition, *pair)
        return symbolic.maximum(joined, 0), None
    limit = symbolic.maximum(*(largest(dim, mark) for dim in pair))
    size = _run_time_size("count", limit, max(map(symbolic.nominal, pair)))
    return size.expr, size


def repeat(
    trips: Dim | None,
    initial: Sequence[Tensor],
    step: Step,
    conditional: bool = False,
    growths: Sequence[Growth] = (),
) -> tuple[list[Tensor], list[Tensor]]:
    """Run `step(iteration, state)` up to `trips` times.

    It returns the next state and any number of rows. The result is the last state, and each row
    stacked along a new first axis. If `conditional`, the state starts with a bool that ends the
    loop when it is false.

    The state ends with one more tensor for each of the `growths`. For those, `step` gets all the
    rows so far, and returns only the new ones, which are appended in place.
    """
    scope = current_scope()
    origin = scope.origin
    # The (state, axis) of each size that varies. The body is traced until this is a fixed point.
    varying = scope.varying.setdefault((origin, conditional, *(x.rank for x in initial)), set())
    exact = trips is not None and not conditional
    while True:
        counter = _run_time_size("iteration", limits.MAX_SIZE if trips is None else trips - 1, 0)
        owned = [
            [
                _run_time_size("size", limits.MAX_SIZE, symbolic.nominal(dim))
                if (k, axis) in varying
                else None
                for axis, dim in enumerate(x.shape)
            ]
            for k, x in enumerate(initial)
        ]
        state = [_like(x, sizes) for x, sizes in zip(initial, owned)]
        growing = [_Growing(growth, trips, exact, counter) for growth in growths]
        with scope.nested() as body:
            body.iteration = counter
            following, rows = step(counter.expr, [*state, *(each.so_far() for each in growing)])
        scope.origin = origin
        changed = _changed_sizes(state, following)
        if changed <= varying:
            break
        varying |= changed

    for first, after, sizes in zip(initial, following, owned):
        for size, start, dim in zip(sizes, first.shape, after.shape):
            if size and trips is not None:
                _bound_by_induction(size, start, dim, trips, counter)
    for target, source, sizes in zip(state, initial, owned):
        _assign(target, source, sizes)
    count = (
        None if exact else _run_time_size("count", limits.MAX_SIZE if trips is None else trips, 16)
    )
    length = count.expr if count else trips
    assert length is not None
    stacks = [_stack(row, length, count, counter, body) for row in rows]
    scope.block.items.extend(Define(size, from_dim(0)) for each in growing for size in each.sizes)
    with scope.nested(body):
        for each, added in zip(growing, following[len(state) :]):
            each.append(added)
        # Update the state through temporaries: one new value may read another's old one.
        copies = []
        for target, source, sizes in zip(state, following, owned):
            fresh = [
                size and _run_time_size("size", largest(size.expr, counter), size.nominal)
                for size in sizes
            ]
            copies.append(target if source is target else _like(target, fresh))
            if source is not target:
                _assign(copies[-1], source, fresh)
        for target, copy, sizes in zip(state, copies, owned):
            if copy is not target:
                _assign(target, copy, sizes)
        for each in growing:
            each.advance()
    condition = state[0][(0,) * state[0].rank].cast(BOOL) if conditional else None
    if conditional:
        require(symbolic.equal(state[0].size, 1), "needs one condition and gets {}", state[0].size)
    kept = [each.tensor for each in growing]
    scope.block.items.append(Repeat(counter, trips, condition, body, kept))
    return [*state, *kept], stacks


def _bound_by_induction(size: Size, start: Dim, following: Dim, trips: Dim, mark: Atom) -> None:
    """Give a carried size a limit, if it gains no more than a fixed amount in each trip."""

    def known(dim: Dim) -> bool:
        return made_before(symbolic.substitute(dim, {size: 0}), mark)

    most = ceiling(following, known, {})
    gain = symbolic.maximum(symbolic.substitute(most, {size: 0}), 0)
    if symbolic.bounds(gain)[0] < limits.MAX_SIZE and symbolic.proved(most <= size.expr + gain):
        size.limit = symbolic.minimum(start + trips * gain, limits.MAX_SIZE)
        size.narrow(high=symbolic.bounds(size.limit)[1])


class _Growing:
    """A tensor to which a loop appends. `before` counts its rows at the start of a trip.

    Both counts are formulas where the trips allow that, and else sizes of their own. There are two
    because the rest of the trip still reads the old one after the tensor has grown.
    """

    def __init__(self, growth: Growth, trips: Dim | None, counted: bool, counter: Size) -> None:
        self._exact, most = growth.exact, symbolic.maximum(growth.most, 0)
        whole = (limits.MAX_SIZE if trips is None else trips) * most
        limit = symbolic.minimum(whole, limits.MAX_SIZE)
        self._after = None if counted and growth.exact else _run_time_size("length", limit, 16)
        self._before = None if growth.exact else _run_time_size("earlier", limit, 16)
        self.sizes = [size for size in (self._after, self._before) if size]
        self.before = self._before.expr if self._before else counter.expr * most
        self.tensor = Tensor(
            (self._after.expr if self._after else whole, *growth.row), growth.dtype
        )

    def so_far(self) -> Tensor:
        whole = self.tensor
        return Tensor((self.before, *whole.shape[1:]), whole.dtype, whole.__getitem__)

    def append(self, rows: Tensor) -> None:
        items, count = current_scope().block.items, rows.shape[0]
        if self._after:
            items.append(Define(self._after, from_dim(self.before + count)))
        if count == 1 and self._exact:  # as for a scan's output
            items.append(Assign(self.tensor, _first_row(rows), self.before))
        else:
            items.append(Assign(self.tensor, rows, self.before))

    def advance(self) -> None:
        if self._before and self._after:
            current_scope().block.items.append(Define(self._before, from_dim(self._after.expr)))


def _first_row(x: Tensor) -> Tensor:
    return Tensor(x.shape[1:], x.dtype, lambda i: x[(0, *i)])


def _like(tensor: Tensor, sizes: Sequence[Size | None]) -> Tensor:
    return Tensor([s.expr if s else dim for s, dim in zip(sizes, tensor.shape)], tensor.dtype)


def _changed_sizes(state: Sequence[Tensor], following: Sequence[Tensor]) -> set[tuple[int, int]]:
    changed = set()
    for k, (before, after) in enumerate(zip(state, following)):
        if before.dtype != after.dtype:
            raise ModelError(f"carries a value that changes from {before.dtype} to {after.dtype}")
        if before.rank != after.rank:
            raise UnsupportedError(
                f"carries a value that changes from rank {before.rank} to rank {after.rank}"
            )
        changed |= {
            (k, axis) for axis, (a, b) in enumerate(zip(before.shape, after.shape)) if a != b
        }
    return changed


def _stack(row: Tensor, length: Dim, count: Size | None, counter: Size, body: Block) -> Tensor:
    """A placeholder that receives `row` in every iteration."""
    scope = current_scope()
    sizes = [
        None if made_before(dim, counter) else _run_time_size("size", limits.MAX_SIZE, 16)
        for dim in row.shape
    ]
    scope.block.items.extend(Define(size, from_dim(0)) for size in (count, *sizes) if size)
    shape = [size.expr if size else dim for size, dim in zip(sizes, row.shape)]
    stack = Tensor((length, *shape), row.dtype)
    with scope.nested(body):
        for size, dim in zip(sizes, row.shape):
            if size:
                same = symbolic.any_of(
                    symbolic.equal(counter.expr, 0), symbolic.equal(size.expr, dim)
                )
                require(same, "cannot stack rows of size {} and {}", size.expr, dim)
                body.items.append(Define(size, from_dim(dim)))
        if count:
            body.items.append(Define(count, from_dim(counter.expr + 1)))
        body.items.append(Assign(stack, row, counter.expr))
    return stack
