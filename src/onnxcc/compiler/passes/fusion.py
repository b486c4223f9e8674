"""Operator fusion: decides which tensors are stored, and which are computed where they are read.

The tensors are visited from last to first, so that each one's readers are settled before it. Fused
or not, all the readers of a tensor see one value.
"""

import math
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

from onnxcc import symbolic
from onnxcc.base.dtypes import FLOATS, computed_as
from onnxcc.compiler.ir.loop_transforms import loops_over
from onnxcc.compiler.kernels import Operand
from onnxcc.compiler.kernels.kernel import sums_of
from onnxcc.compiler.passes.blocks import expressions_of
from onnxcc.compiler.passes.exactness import varies_with_code
from onnxcc.compiler.passes.inlining import inline
from onnxcc.compiler.passes.views import is_movement, order_for, source_of, trial_view, view_for
from onnxcc.compiler.schedule import Compute, Product, Schedule, Source
from onnxcc.loops import Index, Scalar, Tensor
from onnxcc.loops.control import items_of
from onnxcc.loops.rewrite import Rewriter, cost, loads, nodes, reduced_count
from onnxcc.loops.structures import Dequantized
from onnxcc.symbolic import Atom, Expr

_DEEPEST = 64  # the height of a fused expression
_LARGEST = 256  # and its number of nodes
_MOST_PATHS = 1 << 10  # C compilers take time in proportion to these
_LONGEST_ROW = 1 << 14  # elements that stay in the cache between a reduction and its use


@dataclass(eq=False)
class _Stage:
    """A stored tensor, with all that is computed in its loops."""

    tensor: Tensor
    claimed: tuple[Tensor, Index] | None = None  # the kernel of which it is the epilogue
    operands: tuple[Source, ...] = ()  # of that kernel
    rows: frozenset[Atom] | None = None  # the variables along which a reduction is reused
    size: int = 0
    quantizes: Tensor | None = None  # the kernel whose results it rounds to bytes


class _Reading(NamedTuple):
    times: float  # that it is evaluated
    depth: int
    paths: int = 1  # by which the expression reaches it, were nothing shared


def fuse(schedule: Schedule) -> None:
    items = list(items_of(schedule.facts.scope.root))
    fuser = _Fuser(schedule, [item for item in items if isinstance(item, Tensor)])
    for item in reversed(items):
        if isinstance(item, Tensor):
            fuser.visit(item)
        for load in loads(*expressions_of(item)):
            fuser.pinned.setdefault(load.detail, 0)
    for stage in fuser.stages:
        concatenated = stage.tensor in schedule.concatenated
        schedule.stored[stage.tensor] = None if concatenated else _step(schedule, stage)


def _step(schedule: Schedule, stage: _Stage) -> Compute:
    tensor = stage.tensor
    assert tensor.body is not None
    if stage.claimed is None:
        return Compute(
            tensor, tensor.index, tensor.shape, tensor.index, inline(schedule, tensor.body)
        )
    (claimed, index), rewriter = stage.claimed, Rewriter({})
    kernel, sums = schedule.kernels[claimed], sums_of(claimed.dtype)
    rewriter.replace(claimed[index], sums)
    value = sums if claimed is tensor else rewriter(inline(schedule, tensor.body))
    folds = kernel.folds and claimed not in schedule.exact
    product = Product(
        claimed.origin, kernel, stage.operands, kernel.problem.flops, folds, claimed.dtype
    )
    return Compute(tensor, index, claimed.shape, tensor.index, value, product)


def _joined(known: _Reading | None, new: _Reading) -> _Reading:
    if known is None:
        return new
    return _Reading(
        max(known.times, new.times), max(known.depth, new.depth), known.paths + new.paths
    )


def _readings(node: Scalar) -> dict[Scalar, _Reading]:
    """Each load, with how often one evaluation of the expression reads it and how deep it lies."""
    found: dict[Scalar, _Reading] = {}
    level = {node: _Reading(1, 1)}
    while level:
        below: dict[Scalar, _Reading] = {}
        for part, reading in level.items():
            if part.op == "load":
                found[part] = _joined(found.get(part), reading)
            times = reading.times * (reduced_count(part) if part.op == "reduce" else 1)
            for child in part.children:
                deeper = _Reading(times, reading.depth + 1, reading.paths)
                below[child] = _joined(below.get(child), deeper)
        level = below
    return found


def _size(tensor: Tensor) -> int:
    """At the reference size, where an axis that may be longer counts as at least two."""
    return math.prod(max(symbolic.nominal(n), 1 if isinstance(n, int) else 2) for n in tensor.shape)


class _Fuser:
    def __init__(self, schedule: Schedule, tensors: list[Tensor]) -> None:
        self._schedule, self.stages = schedule, list[_Stage]()
        # What statements read, with the number of rearrangements through which they do.
        self.pinned: dict[Tensor, int] = {}
        self._forced = set(schedule.required)
        self._sites: dict[Tensor, dict[tuple[_Stage, Index], _Reading]] = {}
        self._row: dict[Tensor, int] = {}  # of a reduction's result: how many elements went into it
        self._after_kernel: dict[Tensor, set[Tensor]] = {}  # elementwise results, with the kernels
        for tensor in tensors:
            self._classify(tensor)
        # Those whose elements the model can name, unlike the intermediates of one operator.
        self._visible = {tensor for tensor in tensors if tensor.name}
        for tensor in reversed(tensors):
            if tensor in self._visible and tensor.body is not None and is_movement(tensor):
                self._visible.update(tensor.sources)

    def _classify(self, tensor: Tensor) -> None:
        if tensor in self._schedule.kernels:
            self._after_kernel[tensor] = {tensor}
        elif tensor.body is not None and not tensor.is_constant:
            peers = [source for source in tensor.sources if _size(source) == _size(tensor)]
            counts = [reduced_count(node) for node in nodes(tensor.body) if node.op == "reduce"]
            if row := max([*counts, *(self._row.get(source, 0) for source in peers)], default=0):
                self._row[tensor] = row
            elif self._row.keys().isdisjoint(tensor.sources):
                aligned = (load.detail for load in loads(tensor.body) if load.dims == tensor.index)
                if kernels := {k for each in aligned for k in self._after_kernel.get(each, ())}:
                    self._after_kernel[tensor] = kernels

    def visit(self, tensor: Tensor) -> None:
        sites = self._sites.pop(tensor, {})
        used = sites or tensor in self.pinned or tensor in self._forced
        if not used or tensor.body is None or tensor.is_constant:
            return
        if (
            tensor in self._forced
            or tensor in self._schedule.concatenated
            or not self._inline(tensor, sites)
        ):
            self.stages.append(stage := _Stage(tensor))
            sites = {(stage, tensor.index): _Reading(_size(tensor), 0)}
        elif tensor not in self._schedule.kernels:
            # A 16-bit float may keep more digits only while that cannot be told.
            narrow = tensor.dtype in FLOATS and computed_as(tensor.dtype) != tensor.dtype
            told = sum(r.paths for r in sites.values()) > 1 or tensor in self._schedule.exact
            self._schedule.inlined[tensor] = (
                narrow and told and tensor.body.op not in ("load", "cast")
            )
            if tensor in self.pinned:
                (source,) = tensor.sources
                self.pinned[source] = max(self.pinned.get(source, 0), self.pinned[tensor] + 1)
        for stage, _ in sites:
            self._schedule.fused.setdefault(stage.tensor, []).append(tensor)
        if tensor in self._schedule.kernels:
            ((stage, index),) = sites
            stage.claimed = (tensor, index)
            pairs = zip(self._schedule.kernels[tensor].operands, self._schedule.operands[tensor])
            stage.operands = tuple(self._demand(*pair) for pair in pairs)
        elif tensor in self._schedule.concatenated:
            self._forced.update(self._schedule.concatenated[tensor])
        else:
            self._pass_on(tensor, tensor.body, sites)

    def _inline(self, tensor: Tensor, sites: dict[tuple[_Stage, Index], _Reading]) -> bool:
        """The whole policy. Row reductions have their sites' counts corrected on the way."""
        assert tensor.body is not None
        stages = {stage for stage, _ in sites}
        tangled = any(r.depth > _DEEPEST or r.paths > _MOST_PATHS for r in sites.values())
        if tangled or any(stage.size > _LARGEST for stage in stages):
            return False
        if is_movement(tensor):
            return self.pinned.get(tensor, 0) < _DEEPEST // 4 and len(sites) <= _DEEPEST
        if tensor.must_store or tensor in self.pinned:
            return False
        if any(stage.tensor.block is not tensor.block for stage in stages):
            return False
        keeps_bytes = self._schedule.target.isa.integer_unit is not None
        if keeps_bytes and isinstance(tensor.structure, Dequantized):
            return True
        if tensor in self._after_kernel:
            # The rest is best done in the kernel's epilogue, which has to store a result anyway.
            (stage, index), *others = sites
            free = stage.claimed is None or tensor not in self._schedule.kernels
            if (
                others
                or not free
                or stage.rows is not None
                or not _covers(stage.tensor, tensor, index)
            ):
                return False
            if keeps_bytes and tensor.dtype.itemsize == 1 and len(self._after_kernel[tensor]) == 1:
                # Of two kernels that meet, the second stores its bytes and not its sums.
                (kernel,) = self._after_kernel[tensor]
                stage.quantizes = stage.quantizes or kernel
                return stage.quantizes is kernel
            return True
        shared = tensor in self._visible and _overlap([index for _, index in sites])
        if shared and varies_with_code(tensor.body):
            return False
        repeats = sum(reading.times for reading in sites.values()) / max(_size(tensor), 1)
        if repeats <= 1:
            # Only an outermost reduction can be added up band by band.
            nested = tensor in self._row and any(_size(s.tensor) < _size(tensor) for s in stages)
            return not (nested and self._schedule.target.saves_memory)
        if tensor in self._row:
            return len(sites) == 1 and self._reuse_along_row(tensor, sites)
        large = sum(
            4 * _size(source) > _size(tensor) for source in tensor.sources if not source.is_constant
        )
        work = cost(tensor.body)
        return (large <= 1 and work <= 2 and repeats <= 3) or (not tensor.sources and work <= 2)

    def _reuse_along_row(self, tensor: Tensor, sites: dict[tuple[_Stage, Index], _Reading]) -> bool:
        """Whether a reduction can be done once for each row, just before the row that reads it."""
        ((stage, index), reading), *_ = sites.items()
        used = frozenset().union(*map(symbolic.leaves, index))
        loops = loops_over(stage.tensor.index, stage.tensor.shape)
        rows = {loop.variable: loop.extent for loop in loops if loop.variable not in used}
        length = math.prod(max(symbolic.nominal(extent), 2) for extent in rows.values())
        core = self._schedule.target.core  # where memory is slow, the second level is near enough
        longest = max(_LONGEST_ROW, core.streams * core.l2 // 16)
        fits = length == self._row[tensor] <= longest and length * _size(tensor) == _size(
            stage.tensor
        )
        own = {loop.variable for loop in loops}
        if (
            not fits
            or stage.claimed
            or stage.rows not in (None, frozenset(rows))
            or not used <= own
        ):
            return False
        stage.rows = frozenset(rows)
        sites[stage, index] = reading._replace(times=_size(tensor))
        return True

    def _pass_on(
        self, tensor: Tensor, body: Scalar, sites: dict[tuple[_Stage, Index], _Reading]
    ) -> None:
        readings, size = _readings(body), sum(1 for _ in nodes(body))
        for (stage, index), outer in sites.items():
            stage.size += size
            rewriter = Rewriter(tensor.bindings(index))
            for load, inner in readings.items():
                if load.detail.body is None or load.detail.is_constant:
                    continue
                place = load.dims if index == tensor.index else tuple(map(rewriter.dim, load.dims))
                known = self._sites.setdefault(load.detail, {})
                known[stage, place] = _joined(
                    known.get((stage, place)),
                    _Reading(
                        outer.times * inner.times,
                        outer.depth + inner.depth,
                        outer.paths * inner.paths,
                    ),
                )

    def _demand(self, operand: Operand, tensor: Tensor) -> Source:
        """Have an operand stored: as the tensor that it is a view of, if that can serve."""
        for through in (True, False):
            source = source_of(tensor, through)
            order = order_for(source, operand.order or range(tensor.rank))
            fixed = source.base.body is None or source.base.is_constant
            layout = (
                range(source.base.rank) if fixed else self._schedule.orders.get(source.base, order)
            )
            if view_for(operand, source, trial_view(source.base, layout)):
                break
        self._forced.add(source.base)
        if operand.order:
            self._schedule.orders.setdefault(source.base, order)
        return source


def _overlap(places: list[Index]) -> bool:
    """Whether two of the places may be one element. Many are taken to be, without a look."""

    def apart(one: Index, other: Index) -> bool:
        ranges = zip(map(symbolic.bounds, one), map(symbolic.bounds, other))
        return any(a[1] < b[0] or b[1] < a[0] for a, b in ranges)

    return len(places) > _DEEPEST or not all(apart(*pair) for pair in combinations(places, 2))


def _covers(reader: Tensor, tensor: Tensor, index: Index) -> bool:
    """Whether a reader visits each element of a tensor once, in some order of the axes."""
    ours = {i: size for i, size in zip(index, tensor.shape) if size != 1}
    theirs = {i: size for i, size in zip(reader.index, reader.shape) if size != 1}
    distinct = len(ours) == sum(size != 1 for size in tensor.shape)
    return ours == theirs and distinct and all(isinstance(i, Expr) for i in ours)
