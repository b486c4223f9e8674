"""Builds input preprocessing into the graph: transpose, cast, reverse, subtract and divide."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import has_few_bits
from onnxcc.base.errors import UsageError, quote
from onnxcc.base.options import Options
from onnxcc.frontend.graph.editor import (
    Editor,
    assign_entries,
    fixed_sizes,
    prepend,
)
from onnxcc.frontend.graph.layouts import Layout, transposed

_COLOURS = 3


@dataclasses.dataclass
class Steps:
    """The preprocessing of one input, whose channels lie along `axis`."""

    axis: int | None = None
    reverse: bool = False
    mean: np.ndarray | None = None
    scale: np.ndarray | None = None


def plan_steps(
    graph: ir.Graph,
    options: Options,
    layouts: Mapping[ir.Value, Layout],
    listed: Sequence[ir.Value],
    original: set[ir.Value],
) -> dict[ir.Value, Steps]:
    """Work out the steps that the options ask for on each input.

    As in Model Optimizer, options that name no input leave alone those that a cut has made.
    """
    steps = {value: Steps() for value in graph.inputs}
    colour_axes = {
        value: axis
        for value in graph.inputs
        if (value in layouts or (value in original and len(value.shape or ()) in (3, 4)))
        and (axis := _channel_axis(value, layouts.get(value), _COLOURS)) is not None
    }
    certain = [v for v, axis in colour_axes.items() if fixed_sizes(v)[axis] == _COLOURS]
    images = certain or list(colour_axes)
    if options.reverse_input_channels:
        if not images:
            raise UsageError(
                "--reverse_input_channels: no input has an axis of three channels. "
                "Say which axis it is with --layout."
            )
        for value in images:
            steps[value] = Steps(colour_axes[value], reverse=True)
    choices = (listed or graph.inputs, graph.inputs, images)
    for field, entries in (("mean", options.means()), ("scale", options.scales())):
        flag = f"--{field}_values"
        assigned = assign_entries(flag, entries, graph.inputs, "input", *choices)
        for value, (_, numbers) in assigned.items():
            if not _is_float(value):
                raise UsageError(
                    f"{flag}: the model takes {quote(value.name)} as {value.dtype}, which cannot "
                    "hold the result. Cut the graph after its cast to float with --input."
                )
            setattr(steps[value], field, np.array(numbers))
            if len(numbers) == 1:
                continue
            axis = _channel_axis(value, layouts.get(value), len(numbers))
            if axis is None or steps[value].axis not in (None, axis):
                raise UsageError(
                    f"{flag} has {len(numbers)} values, and input {quote(value.name)} of shape "
                    f"{value.shape} has no such channel axis. Give one value for each channel, "
                    "and say which axis that is with --layout."
                )
            steps[value].axis = axis
    if (scale := options.uniform_scale()) is not None:
        if not (scaled := [value for value in steps if value in original and _is_float(value)]):
            raise UsageError(
                "--scale: none of the model's own inputs is left that holds floats. "
                "For a tensor at a cut, give --scale_values NAME[NUMBER]."
            )
        for value in scaled:
            steps[value].scale = np.array([scale])
    return steps


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _channel_axis(value: ir.Value, layout: Layout | None, channels: int) -> int | None:
    """The layout's C axis, or else the first usual channel axis that can have this size."""
    sizes = fixed_sizes(value)
    if layout:
        places = [layout.letters.index("c")] if "c" in layout.letters else []
    else:
        usual = {0: [], 1: [0], 3: [0, 2, 1]}
        places = usual.get(len(sizes), [1, len(sizes) - 1])
    matches = [axis for axis in places if sizes[axis] == channels]
    if not matches and (layout or len(sizes) != 3):
        matches = [axis for axis in places[:1] if sizes[axis] is None]
    return matches[0] if matches else None


def apply_steps(
    editor: Editor, value: ir.Value, steps: Steps, dtype: ir.DataType, layout: Layout | None
) -> None:
    """Make an input take the caller's type and layout, and put the steps after it."""
    assert value.dtype is not None
    name, model_type, rank = str(value.name), value.dtype, len(value.shape or ())
    steps = _fold_into_convolutions(editor, value, steps)
    uses, nodes = list(value.uses()), list[ir.Node]()

    def add(op_type: str, *operands: ir.Value, **attributes: object) -> None:
        last = nodes[-1].outputs[0] if nodes else value
        nodes.append(editor.node(op_type, [last, *operands], name, **attributes))

    if layout and layout.transposes:
        add("Transpose", perm=np.argsort(layout.order).tolist())
        value.shape = transposed(value.shape, layout)
    if dtype != model_type:
        add("Cast", to=int(model_type))
        value.type = ir.TensorType(dtype)
    if steps.reverse:
        order = np.arange(_COLOURS, dtype=np.int64)[::-1].copy()
        add("Gather", editor.constant(f"{name}/channels", order), axis=steps.axis)
    for op_type, stem, numbers in (("Sub", "mean", steps.mean), ("Div", "scale", steps.scale)):
        if numbers is not None:
            shape = [-1 if axis == steps.axis else 1 for axis in range(rank)]
            array = numbers.astype(model_type.numpy()).reshape(shape if numbers.size > 1 else ())
            add(op_type, editor.constant(f"{name}/{stem}", array))
    if nodes:
        prepend(editor.graph, nodes)
        for node, position in uses:
            node.replace_input_with(position, nodes[-1].outputs[0])


def _fold_into_convolutions(editor: Editor, value: ir.Value, steps: Steps) -> Steps:
    """Fold steps into the weights of the Convs that read an input, and return the other steps.

    Reversing and dividing keep zero padding at zero, so they always fold. Subtracting does not, so
    the mean folds only where no Conv pads.
    """
    nodes = [node for node, _ in value.uses()]
    if (
        not (steps.reverse or steps.mean is not None or steps.scale is not None)
        or steps.axis not in (None, 1)
        or value.dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
        or not all(_can_fold(node, editor.graph, steps) for node in nodes)
    ):
        return steps
    mean = None if any(map(_pads, nodes)) else steps.mean
    for node in nodes:
        weights, *biases = _constant_operands(node)
        dtype, per_channel = weights.dtype, (-1,) + (1,) * (weights.ndim - 2)
        weights = weights.astype(np.float64)
        if steps.scale is not None:
            weights = weights / steps.scale.reshape(per_channel)
        if mean is not None:
            shift = (weights * mean.reshape(per_channel)).reshape(len(weights), -1).sum(axis=1)
            node.resize_inputs(3)
            _replace_operand(editor, node, 2, (sum(biases) - shift).astype(dtype))
        weights = weights[:, ::-1] if steps.reverse else weights
        _replace_operand(editor, node, 1, np.ascontiguousarray(weights, dtype))
    if steps.mean is None or mean is not None:
        return Steps()
    return Steps(steps.axis, mean=steps.mean[::-1] if steps.reverse else steps.mean)


def _constant_operands(node: ir.Node) -> list[np.ndarray]:
    """A Conv's weights and bias if they are all constant, and otherwise nothing."""
    tensors = [ir.convenience.get_const_tensor(value) for value in node.inputs[1:] if value]
    arrays = [tensor.numpy() for tensor in tensors if tensor is not None]
    return arrays if len(arrays) == len(tensors) else []


def _can_fold(node: ir.Node, graph: ir.Graph, steps: Steps) -> bool:
    if node.op_identifier() != ("", "Conv", "") or node.graph is not graph:
        return False
    operands = _constant_operands(node)
    if _attribute(node, "group", 1) != 1 or not operands or operands[0].ndim < 3:
        return False
    if has_few_bits(operands[0]) and (steps.scale is not None or steps.mean is not None):
        return False  # their sums are exact as they are
    counts = {each.size for each in (steps.mean, steps.scale) if each is not None} - {1}
    return counts | ({_COLOURS} if steps.reverse else set()) <= {operands[0].shape[1]} and all(
        bias.shape == operands[0].shape[:1] for bias in operands[1:]
    )


def _pads(node: ir.Node) -> bool:
    automatic = _attribute(node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID")
    return automatic or bool(np.any(np.asarray(_attribute(node, "pads", 0), object) != 0))


def _attribute(node: ir.Node, name: str, default: object) -> object:
    """An attribute's value, of whatever type: the operator's definition checks that later."""
    return node.attributes[name].value if name in node.attributes else default


def _replace_operand(editor: Editor, node: ir.Node, position: int, array: np.ndarray) -> None:
    """Give one node a new constant, leaving the old one to any others that share it."""
    old = node.inputs[position]
    stem = old.name if old else f"{node.outputs[0].name}/bias"
    node.replace_input_with(position, editor.constant(f"{stem}/preprocessed", array))
    if old and old.is_initializer() and not old.uses() and not old.is_graph_output():
        del editor.graph.initializers[str(old.name)]
