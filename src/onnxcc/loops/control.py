"""Control flow between whole tensors, for If, Loop, Scan and the recurrent operators."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from onnxcc import symbolic
from onnxcc.base import limits
from onnxcc.base.dtypes import BOOL
from onnxcc.base.errors import ModelError, UnsupportedError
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
from onnxcc.loops.tensor import Tensor
from onnxcc.symbolic import Atom, Dim

Arm = Callable[[], Sequence[Tensor]]
Step = Callable[[Dim, list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]


@dataclass(eq=False)
class Assign:
    """Copies `source` into the placeholder `target`, or with `row` into that row of it."""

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
    """A loop that runs while `counter < trips` and `condition` holds. Either may be absent."""

    counter: Size
    trips: Dim | None
    condition: Scalar | None
    body: Block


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


def _made_before(dim: Dim, mark: Atom) -> bool:
    """Whether a size is available outside the branch or loop that began at `mark`."""
    return all(is_plan_time(a.expr) or a.serial < mark.serial for a in symbolic.leaves(dim))


def _largest(dim: Dim, mark: Atom) -> Dim:
    """An upper bound on a size, in terms of sizes that were created before `mark`."""
    while not _made_before(dim, mark):
        newest = max(symbolic.leaves(dim), key=lambda leaf: leaf.serial)
        limit = newest.limit if isinstance(newest, Size) else None
        bound = dim if limit is None else symbolic.substitute(dim, {newest: limit})
        if limit is None or not symbolic.proved(dim <= bound):
            return limits.MAX_SIZE
        dim = bound
    return dim


def branch(condition: Dim, if_true: Arm, if_false: Arm) -> Sequence[Tensor]:
    """Trace an if-else. The results are those of `if_true()` or of `if_false()`."""
    if holds(condition) or holds(1 - condition):
        return if_true() if holds(condition) else if_false()
    scope, mark = current_scope(), Atom(0, 0, 0)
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
    if not all(
        isinstance(a, Tensor) and isinstance(b, Tensor) and a.rank == b.rank
        for a, b in zip(ones, others)
    ):
        return if_true() if choose(condition, "its condition") else if_false()
    results = []
    for a, b in zip(ones, others):
        if a.dtype != b.dtype:
            raise ModelError(f"has branches that give {a.dtype} and {b.dtype}")
        joined = [_join(condition, pair, mark) for pair in zip(a.shape, b.shape)]
        results.append(Tensor([dim for dim, _ in joined], a.dtype))
        for block, source in ((first, a), (second, b)):
            with scope.nested(block):
                _assign(results[-1], source, [size for _, size in joined])
    scope.block.items.append(Branch(condition, (first, second)))
    return results


def _join(condition: Dim, pair: tuple[Dim, Dim], mark: Atom) -> tuple[Dim, Size | None]:
    """The size of an axis after a branch, and the new symbol that both arms must define, if any."""
    if all(_made_before(dim, mark) for dim in pair):
        joined = symbolic.select(condition, *pair)
        return symbolic.maximum(joined, 0), None
    limit = symbolic.maximum(*(_largest(dim, mark) for dim in pair))
    size = _run_time_size("count", limit, max(map(symbolic.nominal, pair)))
    return size.expr, size


def repeat(
    trips: Dim | None, initial: Sequence[Tensor], step: Step, conditional: bool = False
) -> tuple[list[Tensor], list[Tensor]]:
    """Run `step(iteration, state)` up to `trips` times.

    It returns the next state and any number of rows. The result is the last state, and each row
    stacked along a new first axis. If `conditional`, the state starts with a bool that ends the
    loop when it is false.
    """
    scope = current_scope()
    origin = scope.origin
    # The (state, axis) of each size that varies. The body is traced until this is a fixed point.
    varying = scope.varying.setdefault((origin, conditional), set())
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
        with scope.nested() as body:
            body.iteration = counter
            following, rows = step(counter.expr, state)
        scope.origin = origin
        changed = _changed_sizes(state, following)
        if changed <= varying:
            break
        varying |= changed

    for target, source, sizes in zip(state, initial, owned):
        _assign(target, source, sizes)
    exact = trips is not None and not conditional
    count = (
        None if exact else _run_time_size("count", limits.MAX_SIZE if trips is None else trips, 16)
    )
    length = count.expr if count else trips
    assert length is not None
    stacks = [_stack(row, length, count, counter, body) for row in rows]
    with scope.nested(body):
        # Update the state through temporaries: one new value may read another's old one.
        copies = []
        for target, source, sizes in zip(state, following, owned):
            fresh = [
                size and _run_time_size("size", limits.MAX_SIZE, size.nominal) for size in sizes
            ]
            copies.append(target if source is target else _like(target, fresh))
            if source is not target:
                _assign(copies[-1], source, fresh)
        for target, copy, sizes in zip(state, copies, owned):
            if copy is not target:
                _assign(target, copy, sizes)
    condition = state[0][(0,) * state[0].rank].cast(BOOL) if conditional else None
    if conditional:
        require(symbolic.equal(state[0].size, 1), "needs one condition and gets {}", state[0].size)
    scope.block.items.append(Repeat(counter, trips, condition, body))
    return state, stacks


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
        None if _made_before(dim, counter) else _run_time_size("size", limits.MAX_SIZE, 16)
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
