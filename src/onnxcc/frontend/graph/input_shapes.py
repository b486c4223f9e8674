"""Applies the options that fix, free or bound the inputs' sizes, or freeze their values."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxcc.base.errors import UsageError, quote
from onnxcc.base.limits import MAX_FILE_BYTES
from onnxcc.base.option_syntax import Bound, Size
from onnxcc.frontend.graph.editor import fixed_sizes, store
from onnxcc.frontend.graph.layouts import Layout

Bounds = dict[tuple[ir.Value, int], Bound]
"""Bounds by (input, axis), with axes numbered in the model's own layout."""


def free_zero_sizes(graph: ir.Graph, bounds: Bounds) -> None:
    """Read a declared 0 as "any size, 0 included".

    Some exporters write 0 for an unknown size, and other models do take empty tensors: this
    serves both. A vector of length 0 stays, since it is how "no axes" or "no region" is passed.
    """
    for value in graph.inputs:
        sizes = fixed_sizes(value)
        for axis, size in enumerate(sizes):
            if size == 0 and len(sizes) > 1:
                _set_size(value, axis, Bound(0, None), bounds)


def _set_size(value: ir.Value, axis: int, size: Size, bounds: Bounds) -> None:
    assert value.shape is not None
    dims: list[int | ir.SymbolicDim | None] = list(value.shape)
    if isinstance(size, int):
        dims[axis] = size
    elif isinstance(dims[axis], int):
        dims[axis] = None
    value.shape = ir.Shape(dims)
    bounds.pop((value, axis), None)
    if isinstance(size, Bound):
        bounds[value, axis] = size


def set_shape(
    value: ir.Value, shape: Sequence[Size], layout: Layout | None, bounds: Bounds
) -> None:
    """Give an input the sizes that the user asked for."""
    if value.shape is None:
        value.shape = ir.Shape([None] * len(shape))
    if len(value.shape) != len(shape):
        raise UsageError(
            f"input {quote(value.name)} has {len(value.shape)} axes, and the shape given for it "
            f"has {len(shape)}. Give a size for each axis, with ? for a free one."
        )
    axes: Sequence[int] = range(len(shape))
    if layout and "c" in layout.letters:
        # A shape is in the model's layout, unless its channels match only in the caller's.
        axis = layout.letters.index("c")
        channels = fixed_sizes(value)[axis]
        if channels and shape[axis] != channels == shape[layout.order.index(axis)]:
            axes = layout.order
    for axis, size in zip(axes, shape):
        _set_size(value, axis, size, bounds)


def set_batch(
    graph: ir.Graph,
    size: Size,
    layouts: Mapping[ir.Value, Layout],
    shaped: Sequence[ir.Value],
    bounds: Bounds,
) -> None:
    """Set the batch axis: the layout's N, or else the first axis of the inputs that have one."""
    plain = [value for value in graph.inputs if value not in layouts and value.shape]
    axes = {v: layouts[v].letters.find("n") for v in graph.inputs if v in layouts and v.shape}
    axes = {value: axis for value, axis in axes.items() if axis >= 0}
    # If some input has a dynamic first axis, a fixed vector such as a ratio of [1] is unbatched.
    free = [value for value in plain if fixed_sizes(value)[0] is None]
    tables = [value for value in plain if len(fixed_sizes(value)) > 1] or ([] if axes else plain)
    leading = [fixed_sizes(value)[axis] for value, axis in axes.items()]
    leading += [None] if free else [fixed_sizes(value)[0] for value in tables]
    axes |= {value: 0 for value in free + tables if fixed_sizes(value)[0] in (None, leading[0])}
    if not axes:
        raise UsageError("--batch: no input has a batch axis. Give whole shapes with --input.")
    for value, axis in axes.items():
        if value in shaped and fixed_sizes(value)[axis] not in (None, size):
            raise UsageError(
                f"--batch contradicts the shape given for {quote(value.name)}. Give only one."
            )
        _set_size(value, axis, size, bounds)


def forget_inner_sizes(model: ir.Model) -> None:
    """Drop stored intermediate sizes, which are stale once the inputs change. Ranks stay."""
    for graph in model.graphs():
        made = [value for node in graph for value in node.outputs]
        for value in made if graph is model.graph else (*graph.inputs, *made):
            if value.shape is not None:
                value.shape = ir.Shape([None] * len(value.shape))


def freeze(graph: ir.Graph, value: ir.Value, numbers: Sequence[int | float]) -> None:
    """Turn an input into a constant. One number fills the whole shape."""
    assert value.dtype is not None
    owner, sizes = f"input {quote(value.name)}", fixed_sizes(value)
    if value.shape is None and len(numbers) != 1:
        sizes = [None]
    known = math.prod(size for size in sizes if size is not None)
    if sizes.count(None) > 1 and len(numbers) != known:
        raise UsageError(f"{owner} has free sizes. Give its shape with its value: name[2,3]->...")
    shape = [max(len(numbers) // (known or 1), 1) if size is None else size for size in sizes]
    if sizes == [None]:
        shape = [len(numbers)]
    dtype = value.dtype.numpy()
    if math.prod(shape) * dtype.itemsize > MAX_FILE_BYTES:
        raise UsageError(f"{owner} is past the limit of 2 GB for a frozen value. Feed it instead.")
    if len(numbers) not in (1, math.prod(shape)):
        raise UsageError(
            f"{owner} has shape {shape}, and {len(numbers)} values were given for it. "
            f"Give one or {math.prod(shape)}."
        )
    try:
        with np.errstate(over="raise"):
            array = np.array(numbers, dtype)
        fits = value.dtype.is_floating_point() or array.tolist() == list(numbers)
    except ArithmeticError, ValueError, TypeError:
        fits = False
    if not fits:
        raise UsageError(
            f"{owner} is {dtype}, which cannot hold the value given. Change the value."
        )
    graph.inputs.remove(value)
    store(graph, value, array.reshape(shape) if len(numbers) != 1 else np.full(shape, array[0]))
