"""Declares a model's inputs to the trace, and collects its outputs, all as tensors."""

import keyword
import re
from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from onnxcc import symbolic
from onnxcc.base import limits
from onnxcc.base.containers import Container
from onnxcc.base.dtypes import BOOL, INT64, DType
from onnxcc.base.errors import Error, UnsupportedError, quote
from onnxcc.base.variant import Variant
from onnxcc.frontend.graph import Prepared
from onnxcc.frontend.graph.editor import container_kind
from onnxcc.frontend.graph.protos import Names
from onnxcc.frontend.infer.facts import Facts, Specialize
from onnxcc.frontend.infer.tracer import Tracer
from onnxcc.frontend.ops import borders
from onnxcc.frontend.ops.arguments import dtype_of
from onnxcc.frontend.ops.containers import Form, Maybe, Nothing, TensorSequence, Value
from onnxcc.frontend.ops.strings import Maps, Strings
from onnxcc.loops import Tensor, require
from onnxcc.loops.scope import Origin
from onnxcc.symbolic import Dim

_TYPICAL_LENGTH = 4  # of a sequence


def _identifier(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:40]
    plain = name[:1].isalpha() and not keyword.iskeyword(name) and name not in ("min", "max")
    return name if plain else f"size_{name}"


class Inputs:
    """Makes the placeholders and the sizes of a model's inputs."""

    def __init__(self, facts: Facts, prepared: Prepared, variant: Variant) -> None:
        self._facts, self._prepared, self._variant = facts, prepared, variant
        self._hints: Counter[str] = Counter()
        self._ranks = dict(variant.sequences)
        self._shapes = {name: ir.Shape(shape) for name, shape in variant.shapes}
        for name, ranks in variant.sequences:
            self._shapes[name] = ir.Shape([None] * max(ranks, default=0))
        self._names = Names(str(value.name) for value in prepared.model.graph.inputs)

    def declare(self, tracer: Tracer) -> None:
        facts, inputs = self._facts, self._prepared.model.graph.inputs
        if vague := [
            v.name or "" for v in inputs if v.shape is None and v.name not in self._shapes
        ]:
            raise Specialize(f"input {quote(vague[0])} has no rank", dict.fromkeys(vague, "rank"))
        for value in inputs:
            name = value.name or ""
            facts.scope.origin = Origin("input", name)
            declared = self._shapes.get(name, value.shape or ir.Shape(()))
            try:
                define = self._container if any(container_kind(value)) else self._tensor
                tracer.values[value] = define(value, declared)
            except Error as error:
                raise type(error)(f"input {quote(name)} {error}") from None
        for name in filter(None, (each.shapes for each in facts.containers.inputs.values())):
            facts.inputs[name], facts.declared[name] = (
                facts.inputs.pop(name),
                facts.declared.pop(name),
            )

    def _tensor(self, value: ir.Value, declared: ir.Shape) -> Tensor | Strings:
        name, is_text = value.name or "", value.dtype == ir.DataType.STRING
        dtype = INT64 if is_text else dtype_of(value.dtype or 0)
        tensor = self._placeholder(name, self._sizes(name, declared), dtype)
        tensor.is_input = True
        if is_text:
            self._facts.labels.strings.append(name)
            return Strings(tensor)
        frozen = self._variant.value_of(name, dtype)
        return tensor if frozen is None else Tensor.constant(frozen)

    def _container(self, value: ir.Value, declared: ir.Shape) -> Value:
        """The plan never reads these tensors, since they may be absent or too short."""
        name, dtype = value.name or "", dtype_of(value.dtype or 0)
        shape = [n if isinstance(n, int) else n.value or "?" for n in declared]
        container = Container(*container_kind(value), shape)
        element: Tensor | TensorSequence
        if container.sequence:
            element, container = self._sequence(name, dtype, container)
        else:
            element = self._placeholder(name, self._sizes(name, declared), dtype)
            ranges = map(symbolic.bounds, element.shape)
            container = container._replace(least=[int(min(max(a, 1), b)) for a, b in ranges])
        self._facts.containers.inputs[name] = container
        if not container.optional:
            return element
        self._facts.presence[name] = Tensor((), BOOL)
        return borders.given_optional(self._facts.presence[name], element)

    def _sequence(
        self, name: str, dtype: DType, container: Container
    ) -> tuple[TensorSequence, Container]:
        shape, bounds = container.shape or (), self._prepared.bounds
        ragged = [axis for axis, size in enumerate(shape) if isinstance(size, str)]
        most = [
            n if isinstance(n, int) else bounds.get((name, axis), (0, None))[1] or limits.MAX_SIZE
            for axis, n in enumerate(shape)
        ]
        table, shapes = self._names.fresh(f"{name}.shapes") if ragged else None, None
        length = self._size(table or name, 0, f"{name}_length", _TYPICAL_LENGTH)
        rows = self._size(name, 0, f"{name}_rows", 128) if table else length
        row = [size for size in shape if isinstance(size, int)]
        values = self._placeholder(name, [rows, *row], dtype)
        if table:
            shapes = self._placeholder(table, [length, len(shape)], INT64)
        ranks = self._ranks.get(name, (len(shape),))
        sequence = borders.given_sequence(values, shapes, most, ragged, ranks)
        return sequence, container._replace(ranks=ranks, shapes=table, least=[0, *row])

    def _placeholder(self, name: str, shape: Sequence[Dim], dtype: DType) -> Tensor:
        tensor = self._facts.inputs[name] = Tensor(shape, dtype)
        tensor.name, self._facts.declared[name] = name, tuple(shape)
        return tensor

    def _sizes(self, name: str, declared: ir.Shape) -> list[Dim]:
        def size(axis: int, dim: ir.SymbolicDim) -> Dim:
            # Cost models take a first axis for a batch, and the last axes of four for an image's.
            typical = 1 if axis == 0 else 640 if len(declared) == 4 and axis > 1 else 128
            bounds = self._prepared.bounds.get((name, axis), (0, None))
            return self._size(name, axis, dim.value or f"{name}_{axis}", typical, *bounds)

        return [n if isinstance(n, int) else size(axis, n) for axis, n in enumerate(declared)]

    def _size(
        self, name: str, axis: int, label: str, typical: int, low: int = 0, high: int | None = None
    ) -> Dim:
        hint = _identifier(label)
        self._hints[hint] += 1
        size = self._facts.scope.size(
            hint if self._hints[hint] == 1 else _identifier(f"{name}_{hint}"),
            f"axis {axis} of input {quote(name)}",
            plan_time=True,
            low=0,
            limit=limits.MAX_SIZE,
            nominal=min(max(typical, low), high or limits.MAX_SIZE),
        )
        self._facts.sizes[size] = (name, axis)
        bound = f"was compiled for sizes from {low} to {high or 'any'} on axis {axis}"
        require(size.expr >= low, bound)
        require(size.expr <= (high or limits.MAX_SIZE), bound)
        return size.expr


def collect_outputs(facts: Facts, tracer: Tracer, graph: ir.Graph) -> None:
    names, extra = Names(str(value.name) for value in graph.outputs), list[tuple[str, Tensor]]()

    def extra_output(stem: str, tensor: Tensor | None) -> str | None:
        if tensor is None:
            return None
        extra.append((name := names.fresh(stem), tensor))
        return name

    for value in graph.outputs:
        name = value.name or ""
        facts.scope.origin = Origin("output", name)
        try:
            found = _as_numbers(facts, tracer, value)
            if isinstance(found, TensorSequence | Maybe | Nothing):
                run, shapes, present = borders.result_tensors(found, dtype_of(value.dtype or 1))
                sequence, optional = container_kind(value)
                facts.containers.outputs[name] = Container(
                    not found.single if isinstance(found, Maybe) else sequence or not present,
                    optional or bool(present),
                    _written(run.form),
                    shapes=extra_output(f"{name}.shapes", shapes),
                    present=extra_output(f"{name}.present", present),
                )
                found = run.values
            if not isinstance(found, Tensor):
                raise UnsupportedError("is not a tensor, a sequence or an optional value")
        except Error as error:
            facts.error = type(error)(f"output {quote(name)} {error}")
            return
        facts.outputs.append((name, found))
    facts.outputs += extra


def _written(form: Form) -> list[int | str] | None:
    sizes = (n if isinstance(n, int) else symbolic.show(n) for n in form.shape)
    shape = ["?" if axis in form.ragged else size for axis, size in enumerate(sizes)]
    return shape if len(form.ranks) == 1 else None


def _as_numbers(facts: Facts, tracer: Tracer, output: ir.Value) -> object:
    """An output's value. Strings and maps become tensors, and `facts.labels` tells how."""
    value = tracer.value(output)
    facts.labels.vocabulary = list(facts.scope.vocabulary)
    if isinstance(value, Strings):
        facts.labels.strings.append(output.name or "")
        value = value.codes
    elif isinstance(value, Maps):
        facts.labels.maps[output.name or ""] = value.keys
        value = value.values
    if isinstance(value, Tensor):
        value.refresh(facts.scope)
    return value
