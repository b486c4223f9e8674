"""The schedule: all that the passes decide about a model, as plain data.

It starts as the traced tensors. Fusion turns the stored ones into `Compute` steps, which later
passes order, tile and give views. Bufferization turns each of those into a `Call` over buffers.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxcc import symbolic
from onnxcc.base.dtypes import Array, DType
from onnxcc.compiler.ir.buffers import Buffer, Store, View
from onnxcc.compiler.ir.loop_transforms import Loop, bindings
from onnxcc.compiler.kernels import Epilogue, Kernel
from onnxcc.compiler.kernels.fixed_point import FixedPoint
from onnxcc.compiler.kernels.kernel import Workspace
from onnxcc.compiler.kernels.problems import Range
from onnxcc.frontend.infer import Facts
from onnxcc.loops import Index, Routine, Scalar, Shape, Tensor
from onnxcc.loops.rewrite import Rewriter, nodes
from onnxcc.loops.scope import Check, Define, Origin, Size
from onnxcc.symbolic import Dim
from onnxcc.targets import Target

type Order = tuple[int, ...]  # the axes of a tensor in memory, from outermost to innermost
type Chooser = Callable[[Tensor, Sequence[Kernel]], Kernel]


class Part(NamedTuple):
    """A place from `start` along an axis of a tensor. Without an axis: all of it, or some rows."""

    parent: Tensor
    axis: int | None
    start: Dim | None


class Source(NamedTuple):
    """The element `at` of a kernel's operand is the element `place` of the stored tensor `base`."""

    at: Index
    base: Tensor
    place: Index

    def place_of(self, index: Index) -> Index:
        return tuple(map(Rewriter(bindings(self.at, index)).dim, self.place))


@dataclass(frozen=True)
class Product:
    """The kernel of a step. With `scale` and `bias` applied, its results have the type `dtype`."""

    origin: Origin
    kernel: Kernel
    operands: Sequence[Source]
    flops: Dim
    folds: bool  # whether a scale and a bias may go into it
    dtype: DType
    scale: Array | None = None
    bias: Array | None = None
    fixed_point: FixedPoint | None = None


class Read(NamedTuple):
    """A step reads `place` of a tensor, inside some loops besides its own."""

    tensor: Tensor
    place: Index
    loops: tuple[Loop, ...] = ()
    by_kernel: bool = False


@dataclass(eq=False)
class Compute:
    """Stores `value` at `place` in a tensor, for every `index` below `shape`.

    With a `product`, the index is that of the kernel's result, and the value is its epilogue.
    """

    tensor: Tensor
    index: Index
    shape: Shape
    place: Index
    value: Scalar
    product: Product | None = None

    def reads(self) -> Iterator[Read]:
        """Of tensors that are not constant."""
        if self.product:
            footprints = self.product.kernel.footprints(self.index)
            for source, (index, loops) in zip(self.product.operands, footprints):
                yield Read(source.base, source.place_of(index), tuple(loops), by_kernel=True)
        seen, pending = set(), [(self.value, tuple[Loop, ...]())]
        while pending:
            if (entry := pending.pop()) not in seen:
                seen.add(entry)
                node, around = entry
                if node.op == "load" and not node.detail.is_constant:
                    yield Read(node.detail, node.dims, around)
                elif node.op == "reduce":
                    around = (*map(Loop, node.detail.variables, node.dims), *around)
                pending.extend((child, around) for child in node.children)


@dataclass(frozen=True)
class BandGrid:
    """Each of some matrices cut into bands of `most` rows, with the sizes that name one band."""

    matrices: tuple[tuple[Size, Range], ...]
    first: Size
    rows: Size
    height: Dim
    most: int


@dataclass(eq=False)
class Banded:
    """One step that takes each band through all of `body`, in the scratch of one thread."""

    grid: BandGrid
    body: list[Compute]
    origin: Origin
    summary: str
    flops: Dim


class LoopNest(NamedTuple):
    loops: list[Loop]
    store: Store


class Cache(NamedTuple):
    """An input and the output that has its new rows. With `spare`, no result shows unused rows."""

    past: Buffer
    present: Buffer
    axis: int
    spare: bool
    new_rows: Compute


class CacheUpdate(NamedTuple):
    """Only the new rows are stored if the cache's two buffers are one, and else the whole."""

    past: Buffer
    whole: LoopNest
    new_rows: LoopNest


class KernelCall(NamedTuple):
    kernel: Kernel
    shape: Shape
    views: list[View]
    epilogue: Epilogue
    workspace: Workspace


class RoutineCall(NamedTuple):
    routine: Routine
    reads: dict[Scalar, Scalar]  # its expressions, with reads of buffers in place of loads
    passed: dict[Tensor, Buffer]  # what it hands to a user's C


class Slide(NamedTuple):
    """Moves the `kept` elements that follow the first `gone` to the front of a buffer."""

    buffer: Buffer
    gone: Dim
    kept: Dim


class BandedCalls(NamedTuple):
    grid: BandGrid
    calls: list[Call]


@dataclass(eq=False)
class Call:
    """A step over buffers, which becomes one call of a C function."""

    origin: Origin
    kind: str  # as reports show it
    summary: str  # the shapes, for reports and comments
    body: LoopNest | CacheUpdate | KernelCall | RoutineCall | Slide | BandedCalls
    buffers: list[Buffer]
    written: set[Buffer]
    flops: Dim = 0
    fused: tuple[Origin, ...] = ()  # every node that it does some of the work of
    grows: bool = False  # it adds a row to its result, whose earlier rows must be kept
    private: dict[Buffer, Dim] = field(default_factory=dict)  # by their offsets in its scratch
    private_bytes: Dim = 0
    scratch: Buffer | None = None  # in the arena, with a row of at least that size for each thread


@dataclass(eq=False)
class Branch:
    condition: Dim
    arms: tuple[list[Step], list[Step]]


@dataclass(eq=False)
class Repeat:
    counter: Size
    trips: Dim | None
    condition: Scalar | None
    body: list[Step]
    kept: Sequence[Buffer] = ()  # these hold their contents from one trip to the next


type Step = Compute | Banded | Call | Define | Check | Branch | Repeat


@dataclass(eq=False)
class Schedule:
    """The fields are grouped by the pass that fills them in. `choose` picks among kernels."""

    facts: Facts
    target: Target
    threads: Size
    choose: Chooser

    exact: set[Tensor] = field(default_factory=set)  # where a last bit can change the result

    kernels: dict[Tensor, Kernel] = field(default_factory=dict)
    operands: dict[Tensor, list[Tensor]] = field(default_factory=dict)  # of each kernel

    parts: dict[Tensor, Part] = field(default_factory=dict)  # where each copy goes
    concatenated: dict[Tensor, list[Tensor]] = field(default_factory=dict)  # each Concat's copies
    results: list[Tensor] = field(default_factory=list)  # the copies that are the model's outputs
    required: set[Tensor] = field(default_factory=set)  # stored even if no tensor reads them
    elidable: set[Tensor] = field(default_factory=set)  # copies whose place exists early enough

    # From last to first, with no step for a Concat or for a copy that is elided.
    stored: dict[Tensor, Compute | None] = field(default_factory=dict)
    inlined: dict[Tensor, bool] = field(default_factory=dict)  # whether to round to their type
    fused: dict[Tensor, list[Tensor]] = field(default_factory=dict)  # into each stored one
    orders: dict[Tensor, Order] = field(default_factory=dict)

    views: dict[Tensor, View] = field(default_factory=dict)
    constants: dict[tuple[Tensor, Order], View] = field(default_factory=dict)
    inputs: list[Buffer] = field(default_factory=list)
    outputs: list[Buffer] = field(default_factory=list)

    planning: list[Define | Check] = field(default_factory=list)  # done from the inputs alone
    steps: list[Step] = field(default_factory=list)
    caches: dict[Compute, Cache] = field(default_factory=dict)
    band_sizes: set[Size] = field(default_factory=set)  # which change from band to band

    @property
    def is_serial(self) -> bool:
        """Whether the code is for one thread alone, and so calls its steps directly."""
        return self.threads.high == 1

    @property
    def thread_count(self) -> Dim:
        return 1 if self.is_serial else self.threads.expr

    def view(self, tensor: Tensor) -> View:
        """A tensor that has no place yet gets its part of its parent's, or a buffer of its own."""
        if tensor in self.views:
            return self.views[tensor]
        if (part := self.parts.get(tensor)) is None:
            buffer = Buffer(tensor.name, tensor.dtype, tensor.shape)
            view = View.dense(buffer, tensor.shape, self.orders.get(tensor, range(tensor.rank)))
        else:
            view = self.view(part.parent)
            view = view if part.start is None else view.shifted(part.axis or 0, part.start)
            view = View(view.buffer, view.offset, view.strides[len(view.strides) - tensor.rank :])
        return self.views.setdefault(tensor, view)

    def order(self, tensor: Tensor) -> Order:
        strides = self.view(tensor).strides
        return tuple(sorted(range(tensor.rank), key=lambda axis: -symbolic.nominal(strides[axis])))

    def buffers(self, step: Step) -> list[Buffer]:
        """Those that a step itself reads or writes. Before it is a `Call`, weights are left out."""
        match step:
            case Compute():
                tensors = (*(read.tensor for read in step.reads()), step.tensor)
                return [self.view(tensor).buffer for tensor in tensors if not tensor.is_constant]
            case Banded():
                return [buffer for inner in step.body for buffer in self.buffers(inner)]
            case Call():
                return [*step.buffers, *filter(None, [step.scratch])]
            case Define():
                return buffers_read(step.value)
            case Repeat():
                return [
                    *step.kept,
                    *([] if step.condition is None else buffers_read(step.condition)),
                ]
        return []

    def temporary(self, like: Tensor, shape: Shape, dtype: DType) -> Tensor:
        """A new stored tensor, which goes under the name of one of the model's."""
        scope = self.facts.scope
        with scope.active(), scope.nested():
            tensor = Tensor(shape, dtype)
        tensor.name, tensor.origin = like.name, like.origin
        return tensor

    def rewrite(self, change: Callable[[list[Step]], list[Step]]) -> None:
        """Replace each list of steps, those inside branches and loops first."""

        def visit(steps: list[Step]) -> None:
            for step in steps:
                for inner in bodies(step):
                    visit(inner)
            steps[:] = change(steps)

        visit(self.steps)


def buffers_read(*values: Scalar) -> list[Buffer]:
    return list(dict.fromkeys(node.detail for node in nodes(*values) if node.op == "read"))


def bodies(step: Step) -> Sequence[list[Step]]:
    if isinstance(step, Branch):
        return step.arms
    return [step.body] if isinstance(step, Repeat) else []


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Every step, each before those inside it."""
    for step in steps:
        yield step
        for inner in bodies(step):
            yield from walk(inner)
