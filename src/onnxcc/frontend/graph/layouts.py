"""Applies --layout: what the axes of inputs and outputs mean, and the caller's axis order."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxcc.base.errors import UsageError, quote
from onnxcc.base.option_syntax import LayoutSpec
from onnxcc.frontend.graph.editor import Editor, assign_entries


class Layout(NamedTuple):
    """A letter for each of the model's axes, and the model's axis for each of the caller's."""

    letters: str
    order: tuple[int, ...]

    @property
    def transposes(self) -> bool:
        """Whether the caller's order differs from the model's."""
        return self.order != tuple(sorted(self.order))


def assign_layouts(
    graph: ir.Graph, specs: Sequence[LayoutSpec], listed: Sequence[ir.Value]
) -> dict[ir.Value, LayoutSpec]:
    """Find the input or output that each entry is for."""
    images = [value for value in graph.inputs if len(value.shape or ()) == 4]
    ports, choices = [*graph.inputs, *graph.outputs], (listed or graph.inputs, graph.inputs, images)
    return assign_entries("--layout", specs, ports, "input or output", *choices)


def expand_layout(spec: LayoutSpec, name: str | None, rank: int | None) -> Layout:
    """Expand an entry's "..." for a tensor of this rank, and find the permutation."""
    assert spec.source is not None
    rank = len(spec.source) if rank is None else rank
    source, target = (
        text.replace("*", "?" * (rank + 1 - len(text)))
        for text in (spec.source, spec.target or spec.source)
    )
    if len(source) != rank:
        raise UsageError(
            f"--layout: {quote(source)} has {len(source)} axes, and {quote(name)} has {rank}. "
            "Give a letter for each axis."
        )
    if sorted(source) != sorted(target):
        raise UsageError(
            f"--layout: {quote(source)} and {quote(target)} have different axes. "
            "Use the same letters in both."
        )
    unnamed = (axis for axis, letter in enumerate(source) if letter == "?")
    return Layout(source, tuple(next(unnamed) if x == "?" else source.index(x) for x in target))


def transposed(shape: ir.Shape | None, layout: Layout) -> ir.Shape:
    """A shape of the model in the caller's order."""
    return ir.Shape([None if shape is None else shape[axis] for axis in layout.order])


def transpose_output(editor: Editor, value: ir.Value, layout: Layout) -> None:
    """Transpose an output into the caller's layout, keeping its name."""
    name = str(value.name)
    node = editor.node("Transpose", [value], name, perm=list(layout.order))
    editor.graph.append(node)
    result = node.outputs[0]
    result.type, result.shape = value.type, transposed(value.shape, layout)
    value.name = editor.names.fresh(f"{name}/{layout.letters}")
    result.name = name
    for position, output in enumerate(editor.graph.outputs):
        if output is value:
            editor.graph.outputs[position] = result
