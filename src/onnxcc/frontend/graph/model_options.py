"""Loads a model and applies the model options to it as plain ONNX edits."""

import dataclasses
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxcc.base.errors import ModelError, UnsupportedError, UsageError, quote
from onnxcc.base.option_syntax import InputSpec
from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.frontend.graph import extraction, input_shapes, layouts, preprocessing
from onnxcc.frontend.graph.compression import compress_weights
from onnxcc.frontend.graph.editor import Editor, by_position, pick, tensors_by_name
from onnxcc.frontend.graph.externalize import detach_weights
from onnxcc.frontend.graph.loader import load
from onnxcc.frontend.graph.weights import ExternalData


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A topologically sorted model with its functions inlined, whose inputs must all be fed."""

    model: ir.Model
    bounds: dict[tuple[str, int], tuple[int, int | None]]
    """The lowest and highest size, by input name and axis."""
    external_files: tuple[Path, ...]
    """The weights files that the model names."""
    defaults: tuple[ir.Value, ...] = ()
    """The inputs that have a default, which is their `const_value`. They belong to no graph."""


def prepare(
    source: Source, options: Options, describe: extraction.Describe | None = None
) -> Prepared:
    """Load a model and edit it as the options say. `describe` infers a tensor at a cut."""
    data, detached = detach_weights(source.encoded())
    source.confirm()
    external = ExternalData(source.path, detached)
    try:
        model, optional = load(data, external)
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"{quote(source.label)}: {error}") from error
    for name in options.override:
        pick("--override", name, optional, "input with a default named")
    editor, bounds, original = Editor(model), input_shapes.Bounds(), set(model.graph.inputs)
    input_shapes.free_zero_sizes(model.graph, bounds)
    specs = _cut(editor, options, describe)
    defaults = tuple(value for value in optional if value.name in model.graph.initializers)
    # These become inputs last, so that options which apply by position or to all inputs skip them.
    fed = [_variable(model.graph, value) for value in defaults if value.name in options.override]
    limits = _apply(editor, options, specs, original, bounds)
    model.graph.inputs.extend(fed)
    return Prepared(model, limits, external.files, defaults)


def _variable(graph: ir.Graph, declared: ir.Value) -> ir.Value:
    """Turn an initializer into a variable with the shape that it declares as an input."""
    value = graph.initializers.pop(str(declared.name))
    value.const_value, value.shape = None, declared.shape
    return value


def _apply(
    editor: Editor,
    options: Options,
    specs: dict[ir.Value, InputSpec],
    original: set[ir.Value],
    bounds: input_shapes.Bounds,
) -> dict[tuple[str, int], tuple[int, int | None]]:
    graph = editor.graph
    listed = [value for value, spec in specs.items() if spec.value is None]

    axes = {}
    for value, entry in layouts.assign_layouts(graph, options.layouts(), listed).items():
        shape = value.shape if value.shape is not None or value not in specs else specs[value].shape
        axes[value] = layouts.expand_layout(
            entry, value.name, None if shape is None else len(shape)
        )
        if value.shape is None:
            value.shape = ir.Shape([None] * len(axes[value].order))

    shapes = {value: spec.shape for value, spec in specs.items() if spec.shape is not None}
    for value, shape in shapes.items():
        input_shapes.set_shape(value, shape, axes.get(value), bounds)
    for value, spec in specs.items():
        if spec.value is not None:
            input_shapes.freeze(graph, value, spec.value)
    if options.batch is not None:
        input_shapes.set_batch(graph, options.batch_size(), axes, list(shapes), bounds)
    if bounds or specs or options.batch is not None:
        input_shapes.forget_inner_sizes(editor.model)

    # Before preprocessing, so that no scale is folded into weights that then underflow.
    if options.half_weights():
        compress_weights(editor)
    for value, steps in preprocessing.plan_steps(graph, options, axes, listed, original).items():
        dtype = _given_type(specs.get(value)) or value.dtype
        assert dtype is not None
        preprocessing.apply_steps(editor, value, steps, dtype, axes.get(value))
    for value, layout in axes.items():
        if layout.transposes and value.is_graph_output() and not value.is_graph_input():
            layouts.transpose_output(editor, value, layout)
    return {
        (str(value.name), axes[value].order.index(axis) if value in axes else axis): bound
        for (value, axis), bound in bounds.items()
        if value.is_graph_input()
    }


def _given_type(spec: InputSpec | None) -> ir.DataType | None:
    return ir.DataType.from_numpy(np.dtype(spec.dtype)) if spec and spec.dtype else None


def _cut(
    editor: Editor, options: Options, describe: extraction.Describe | None
) -> dict[ir.Value, InputSpec]:
    """Apply the cuts of --input and --output, and return the spec of each remaining input."""
    model, graph = editor.model, editor.graph
    specs = _find_inputs(graph, options)
    inner = [value for value in specs if not value.is_graph_input()]
    for value in inner:
        extraction.annotate(model, value, describe)
        dtype = value.dtype or _given_type(specs[value])
        if dtype is None:
            raise UsageError(
                f"--input: the type of {quote(value.name)} is not stored and cannot be inferred. "
                "Give its shape and type, as in name[1,64,?,?]{f32}."
            )
        value.type = ir.TensorType(dtype)
    if options.output:
        extraction.cut_after(model, options.output_names(), describe)
    inputs = {value: extraction.cut_before(editor, value) for value in specs}
    if inner or options.output:
        extraction.prune(graph, list(inputs.values()), [inputs[value] for value in inner])
    found = {inputs[value]: spec for value, spec in specs.items()}

    if shapes := options.input_shapes():
        fed = [value for value in graph.inputs if value not in found or found[value].value is None]
        named = [value for value in found if value in fed]
        choices = (named or fed, list(found), named or graph.inputs)
        for value, shape in zip(by_position("--input_shape", len(shapes), *choices), shapes):
            spec = found.get(value, InputSpec("", str(value.name)))
            if spec.shape is not None:
                raise UsageError(
                    f"--input and --input_shape both give a shape for {quote(value.name)}. "
                    "Give only one."
                )
            found[value] = spec._replace(shape=shape)
    return found


def _find_inputs(graph: ir.Graph, options: Options) -> dict[ir.Value, InputSpec]:
    specs: dict[ir.Value, InputSpec] = {}
    for position, spec in enumerate(options.input_specs()):
        if spec.text in tensors_by_name(graph):  # A name such as "x[0]" is not a shape.
            spec = InputSpec(spec.text, spec.text)
        if spec.name:
            value = extraction.find_tensor(graph, "--input", spec.name)
        elif position < len(graph.inputs):
            value = graph.inputs[position]
        else:
            raise UsageError(
                f"--input: {quote(spec.text)} has no name, and the model has only "
                f"{len(graph.inputs)} inputs. Name the tensor that it is for."
            )
        if value in specs:
            if spec[2:4] != (None, None) or spec.value is None or specs[value].value is not None:
                raise UsageError(f"--input names {quote(value.name)} twice. Give it one entry.")
            spec = specs[value]._replace(value=spec.value)
        specs[value] = spec
    return specs
