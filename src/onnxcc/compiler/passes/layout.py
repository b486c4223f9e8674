"""Layout assignment: each stored tensor's order of axes, and which tensors are views of others."""

from onnxcc import symbolic
from onnxcc.compiler.ir.buffers import Buffer, Space, View
from onnxcc.compiler.ir.loop_transforms import Loop, typical_stride
from onnxcc.compiler.passes.views import trial_view
from onnxcc.compiler.schedule import Compute, Order, Schedule
from onnxcc.loops import Tensor
from onnxcc.loops.rewrite import loads
from onnxcc.loops.scope import is_plan_time
from onnxcc.symbolic import Expr


def assign_layouts(schedule: Schedule) -> None:
    facts, demanded = schedule.facts, schedule.orders  # by the kernels that read them
    schedule.orders = {}

    def place(tensor: Tensor, buffer: Buffer) -> Buffer:
        schedule.views[tensor] = View.dense(buffer, tensor.shape, range(tensor.rank))
        return buffer

    for tensor, step in reversed(schedule.stored.items()):
        schedule.orders[tensor] = demanded.get(tensor) or _preferred(schedule, tensor, step)
    for k, (name, tensor) in enumerate(facts.inputs.items()):
        buffer = Buffer(name, tensor.dtype, facts.declared[name], Space.INPUT, k)
        schedule.inputs.append(place(tensor, buffer))
        if flag := facts.presence.get(name):
            place(flag, Buffer(f"{name}.present", flag.dtype, (), Space.PRESENCE, k))
    if (random := facts.scope.random) is not None:
        place(random, Buffer("random", random.dtype, random.shape, Space.RANDOM))
    for k, ((name, _), tensor) in enumerate(zip(facts.outputs, schedule.results)):
        space = Space.OUTPUT if all(map(is_plan_time, tensor.shape)) else Space.ARENA
        schedule.outputs.append(place(tensor, Buffer(name, tensor.dtype, tensor.shape, space, k)))
    for copy, step in schedule.stored.items():  # a whole is placed before its parts
        if step and copy in schedule.elidable and _elide(schedule, step, demanded):
            schedule.stored[copy] = None


def _innermost(tensor: Tensor, order: Order) -> int | None:
    return next((axis for axis in reversed(order) if tensor.shape[axis] != 1), None)


def _preferred(schedule: Schedule, tensor: Tensor, step: Compute | None) -> Order:
    plain = tuple(range(tensor.rank))
    if step is None:
        return schedule.orders[max(schedule.concatenated[tensor], key=lambda t: t.nominal_size)]
    if step.product:
        depth = {step.index[axis]: k for k, axis in enumerate(step.product.kernel.problem.order)}
        order = tuple(sorted(plain, key=lambda axis: depth.get(step.place[axis], -1)))
    else:
        order = _inherited(schedule, step)
    inner = _innermost(tensor, order)
    # A few channels side by side would leave most lanes of every vector idle.
    short = inner is not None and 2 * symbolic.nominal(tensor.shape[inner]) <= schedule.target.lanes
    return plain if short else order


def _inherited(schedule: Schedule, step: Compute) -> Order:
    """The order in which the largest thing that a step reads lies in memory."""
    plain = tuple(range(step.tensor.rank))
    if not (reads := [load for load in loads(step.value) if not load.detail.is_constant]):
        return plain
    largest = max(reads, key=lambda load: load.detail.nominal_size)
    source = largest.detail
    order = schedule.orders.get(source, range(source.rank))
    address = trial_view(source, order).address(largest.dims)

    def stride(axis: int) -> float:
        variable = i.atom if isinstance(i := step.index[axis], Expr) else None
        return (variable and typical_stride(address, Loop(variable, step.shape[axis]))) or float(
            "inf"
        )

    return tuple(sorted(plain, key=lambda axis: -stride(axis)))


def _elide(schedule: Schedule, step: Compute, demanded: dict[Tensor, Order]) -> bool:
    """Have the source of a plain copy computed in the copy's place, if that suits its readers."""
    copy, value = step.tensor, step.value
    if value.op != "load":
        return False
    source: Tensor = value.detail
    if (value.dims, source.shape, source.block) != (copy.index, copy.shape, copy.block):
        return False
    wanted = demanded.get(source)
    if wanted is not None and _innermost(source, wanted) != _innermost(copy, schedule.order(copy)):
        return False
    if source not in schedule.stored or source in schedule.views:
        return False
    schedule.views[source] = schedule.view(copy)
    return True
