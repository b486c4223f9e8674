"""Kernel selection, with split-K for sums that are too deep for the cache."""

from collections.abc import Sequence
from itertools import pairwise

from onnxcc.base.dtypes import FLOAT32
from onnxcc.compiler.kernels import Kernel, candidates
from onnxcc.compiler.kernels.compact import CompactMatMul
from onnxcc.compiler.kernels.kernel import round_up
from onnxcc.compiler.kernels.problems import typical
from onnxcc.compiler.kernels.winograd import Winograd
from onnxcc.compiler.passes.blocks import redefine, revise
from onnxcc.compiler.passes.exactness import has_exact_weights
from onnxcc.compiler.schedule import Schedule
from onnxcc.frontend.ops.convolution import unchecked_convolution
from onnxcc.frontend.ops.linear import unchecked_product
from onnxcc.frontend.ops.movement import narrow
from onnxcc.loops import Convolution, Product, Tensor
from onnxcc.loops.control import items_of
from onnxcc.targets import Target

_LINES = 256  # of the full depth that must fit: a block of rows, two panels, and room to spare
_MOST_PARTS = 16  # each of which has its sums stored
_FEWEST_ROWS = 16  # with fewer, the time goes on fetching each weight once in any case


class Cheapest:
    """Chooses by the cost models, and remembers the costs for equal layers."""

    def __init__(self) -> None:
        self._choices: dict[tuple[Kernel, ...], int] = {}

    def __call__(self, tensor: Tensor, kernels: Sequence[Kernel]) -> Kernel:
        if (key := tuple(kernels)) not in self._choices:
            self._choices[key] = min(range(len(key)), key=lambda k: key[k].cost)
        return key[self._choices[key]]


def select_kernels(schedule: Schedule) -> None:
    scope, target = schedule.facts.scope, schedule.target
    constants = (t for t in items_of(scope.root) if isinstance(t, Tensor) and t.is_constant)
    weight_bytes = sum(t.nominal_size * t.dtype.itemsize for t in constants if t.name)
    cached = 4 * weight_bytes < target.core.l3

    def select(tensor: Tensor, may_split: bool = not target.saves_memory) -> None:
        if not (found := candidates(tensor, target, cached, tensor in schedule.exact)):
            return
        form, kernel = tensor.structure, schedule.choose(tensor, found)
        assert isinstance(form, Convolution | Product)
        if not isinstance(kernel, CompactMatMul) and has_exact_weights(tensor):
            schedule.exact.add(tensor)
        # Winograd's sums are short already, and splitting would expand compact weights.
        if (
            may_split
            and not isinstance(kernel, Winograd | CompactMatMul)
            and (parts := _split_k(tensor, form, target))
        ):
            schedule.exact.update(parts if tensor in schedule.exact else ())
            for part in parts:
                scope.block.items.remove(part)  # to come behind the tensors that its kernel adds
                select(part, may_split=False)
                scope.block.items.append(part)
            redefine(tensor, lambda i: sum((part[i] for part in parts[1:]), parts[0][i]))
            return
        factors = (
            (form.left, form.right) if isinstance(form, Product) else (form.input, form.weights)
        )
        schedule.kernels[tensor], schedule.operands[tensor] = kernel, kernel.inputs(*factors)

    revise(scope, scope.root, select)


def _split_k(tensor: Tensor, form: Convolution | Product, target: Target) -> list[Tensor]:
    """Products over parts of the depth, whose rows and weights stay in the cache together."""
    if isinstance(form, Product) and form.right.foldable and form.right.rank == 2:
        channels, columns = map(typical, form.right.shape)
        depth = channels
    elif isinstance(form, Convolution) and form.groups == 1:
        columns, channels = map(typical, form.weights.shape[:2])
        depth = form.weights.nominal_size // columns
    else:
        return []
    count = min(-(-4 * depth * _LINES // target.core.l2), _MOST_PARTS)
    step = round_up(-(-channels // count), 4 * target.lanes)
    if step >= channels or tensor.dtype != FLOAT32 or tensor.nominal_size < _FEWEST_ROWS * columns:
        return []

    def part(start: int, end: int) -> Tensor:
        if isinstance(form, Product):
            left = narrow(form.left, form.left.rank - 1, start, end - start)
            return unchecked_product(
                left, Tensor.constant(form.right.numpy()[start:end]), end - start
            )
        weights = Tensor.constant(form.weights.numpy()[:, start:end])
        x = narrow(form.input, 1, start, end - start)
        return unchecked_convolution(x, weights, form.windows_of(tensor), 1)

    return [part(*ends) for ends in pairwise([*range(0, channels, step), channels])]
