"""Function merging: steps whose code differs only in its sizes and strides share one function.

The numbers in which they differ become entries of `sizes`. Most of a model's C is the drivers and
epilogues of its layers, so this is what keeps the C compiler's time, and the code, small.
"""

from collections.abc import Mapping, Sequence

from onnxcc.compiler.codegen.printer import Printer
from onnxcc.compiler.codegen.text import identifier
from onnxcc.compiler.ir.step_builder import StepFunction
from onnxcc.compiler.ir.syntax import INDEX, Declare, Function, Variable
from onnxcc.compiler.schedule import Call


def merge(printer: Printer, steps: Mapping[Call, StepFunction]) -> dict[Call, StepFunction]:
    """Print the functions of some steps, and return what each step is to call."""
    numbers: dict[Function, list[int]] = {}
    groups: dict[tuple[str, int], list[StepFunction]] = {}
    users: dict[Function, list[Call]] = {}
    for call, step in steps.items():
        users.setdefault(step.function, []).append(call)
        if step.function not in numbers:
            shape, numbers[step.function] = printer.shape(step.function)
            groups.setdefault((shape, len(step.sizes)), []).append(step)
    merged: dict[Function, StepFunction] = {}
    for position, group in enumerate(groups.values()):
        columns = list(zip(*(numbers[step.function] for step in group)))
        varying = {column: Variable(INDEX, "c") for column in columns if len(set(column)) > 1}
        first, given = group[0].function, len(group[0].sizes)
        loads = [Declare(c, first.parameters[1][given + k]) for k, c in enumerate(varying.values())]
        label = _label([call for step in group for call in users[step.function]])
        shared = Function(f"step{position}_{label}", "void", first.parameters, loads + first.body)
        printer.define(shared, [varying.get(column, column[0]) for column in columns])
        for k, step in enumerate(group):
            sizes = [*step.sizes, *(column[k] for column in varying)]
            merged[step.function] = StepFunction(shared, sizes, step.work)
    return {call: merged[step.function] for call, step in steps.items()}


def _label(calls: Sequence[Call]) -> str:
    """The name of the node that a function serves, or what several nodes have in common."""
    origins, first = {call.origin for call in calls}, calls[0]
    if len(origins) == 1:
        return identifier(first.origin.name) or identifier(first.origin.op_type)
    alike = first.kind == "loops" and len({origin.op_type for origin in origins}) == 1
    return f"shared_{identifier(first.origin.op_type if alike else first.kind)}"
