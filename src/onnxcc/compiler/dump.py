"""A schedule as text, at any point between two passes."""

from collections.abc import Iterator, Sequence

from onnxcc.base.errors import printable
from onnxcc.compiler.passes.blocks import computed_tensors
from onnxcc.compiler.schedule import (
    Banded,
    Branch,
    Call,
    Compute,
    Repeat,
    Schedule,
    Step,
    bodies,
)
from onnxcc.loops.scope import Define
from onnxcc.symbolic import show, show_shape


def dump(schedule: Schedule) -> str:
    """Its steps or, before it has any, its tensors with what is decided about them."""
    lines = _steps(schedule, schedule.steps, "") if schedule.steps else _tensors(schedule)
    return "\n".join(map(printable, lines))


def _tensors(schedule: Schedule) -> Iterator[str]:
    for tensor in computed_tensors(schedule.facts.scope.root):
        kernel, view = schedule.kernels.get(tensor), schedule.views.get(tensor)
        notes = {
            "exact": tensor in schedule.exact,
            f"{kernel.name} {kernel.tile}" if kernel else "": kernel,
            "inlined": tensor in schedule.inlined,
            "stored": tensor in schedule.stored,
            f"in {view.buffer} at strides {show_shape(view.strides)}" if view else "": view,
        }
        yield "; ".join([f"{tensor!r} = {tensor.body}", *filter(notes.get, notes)])


def _steps(schedule: Schedule, steps: Sequence[Step], indent: str) -> Iterator[str]:
    for step in steps:
        yield indent + _header(schedule, step)
        nested: Sequence[Sequence[Step]] = [step.body] if isinstance(step, Banded) else bodies(step)
        for k, inner in enumerate(nested):
            yield from [f"{indent}else"] * k
            yield from _steps(schedule, inner, indent + "    ")


def _header(schedule: Schedule, step: Step) -> str:
    match step:
        case Compute(tensor, _, shape, place, value, product):
            how = f"{product.kernel.name} {product.kernel.tile}" if product else "loops"
            view = schedule.view(tensor)
            return f"{how} over {show_shape(shape)}: {view.buffer}[{view.address(place)}] = {value}"
        case Banded():
            return f"for each band of {step.grid.most} rows"
        case Call():
            scratch = f"{show(step.private_bytes)} bytes of scratch"
            return f"{step.kind} for {step.origin}: {step.summary}, {step.buffers}, {scratch}"
        case Branch():
            return f"if {show(step.condition)}"
        case Repeat():
            return f"for {step.counter.name} below {step.trips} while {step.condition}"
        case Define():
            return f"{step.size.name} = {step.value}"
    return f"require {show(step.condition)}"
