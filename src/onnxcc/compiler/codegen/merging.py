"""Function merging: steps whose code differs only in its sizes and strides share one function.

The numbers in which they differ become entries of `sizes`. Most of a model's C is the drivers and
epilogues of its layers, so this is what keeps the C compiler's time, and the code, small.
"""

from collections.abc import Sequence

from onnxcc.compiler.codegen.printer import Printer
from onnxcc.compiler.ir.step_builder import StepFunction
from onnxcc.compiler.ir.syntax import INDEX, Declare, Function, Variable


def merge(printer: Printer, steps: Sequence[tuple[str, StepFunction]]) -> list[StepFunction]:
    """Print the functions of some named steps, and return what each step is to call."""
    numbers: dict[Function, list[int]] = {}
    groups: dict[tuple[str, int], list[StepFunction]] = {}
    for name, step in steps:
        if step.function not in numbers:
            step.function.name = name
            shape, numbers[step.function] = printer.shape(step.function)
            groups.setdefault((shape, len(step.sizes)), []).append(step)
    merged: dict[Function, StepFunction] = {}
    for position, group in enumerate(groups.values()):
        columns = list(zip(*(numbers[step.function] for step in group)))
        varying = {column: Variable(INDEX, "c") for column in columns if len(set(column)) > 1}
        first, given = group[0].function, len(group[0].sizes)
        loads = [Declare(c, first.parameters[1][given + k]) for k, c in enumerate(varying.values())]
        shared = Function(
            f"step{position}_{first.name}", "void", first.parameters, loads + first.body
        )
        printer.define(shared, [varying.get(column, column[0]) for column in columns])
        for k, step in enumerate(group):
            sizes = [*step.sizes, *(column[k] for column in varying)]
            merged[step.function] = StepFunction(shared, sizes, step.work)
    return [merged[step.function] for _, step in steps]
