"""Runs a partitioned model, each partition in its own backend, for `--backends`."""

import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from google.protobuf.message import EncodeError  # type: ignore[import-untyped]

from onnxcc import custom
from onnxcc.backends import Backend, Partition, Run, partition
from onnxcc.backends.interface import failures
from onnxcc.backends.selection import Choice
from onnxcc.base.dtypes import Array
from onnxcc.base.errors import Error, InputError, UnsupportedError, UsageError, printable, quote
from onnxcc.base.options import NATIVE, Options
from onnxcc.base.sources import Source
from onnxcc.compiler import pipeline
from onnxcc.extras import engine_errors
from onnxcc.frontend.infer.tracer import origin_of
from onnxcc.runtime import manifest_builder
from onnxcc.runtime.diagnostics import check_declared
from onnxcc.runtime.manifest import Layer


class _Step(NamedTuple):
    label: str
    run: Run
    inputs: list[str]
    outputs: dict[str, ir.DataType | None]


class PartitionedModel:
    """Has the interface of an `Executable`. `native` compiles and caches a native partition."""

    def __init__(
        self,
        source: Source,
        options: Options,
        choices: Sequence[Choice],
        threads: int,
        native: Callable[[Source, Options], Run],
    ) -> None:
        self._label, self._options, self._threads = source.label, options, threads
        self._native = native
        with pipeline.compiling(source):
            prepared = pipeline.prepare(source, options)
            pieces = partition(prepared, pipeline.registry(options), choices)
            self._steps = [self._step(number, piece) for number, piece in enumerate(pieces, 1)]
        self.manifest = manifest_builder.declared(prepared.model)
        self.manifest.layers = [
            Layer(f"piece {number}", "", piece.name, _summary(piece))
            for number, piece in enumerate(pieces, 1)
        ]
        self.inputs, self._bounds = self.manifest.inputs, prepared.bounds
        self._constants = {
            str(value.name): value.const_value.numpy()
            for value in prepared.model.graph.outputs
            if value.const_value is not None and value.is_initializer()
        }
        self._last_use = {name: k for k, step in enumerate(self._steps) for name in step.inputs}
        for port in self.manifest.outputs:
            self._last_use.pop(port.name, None)

    def _step(self, number: int, piece: Partition) -> _Step:
        label = f"piece {number} ({printable(piece.name)}, {_summary(piece)})"
        try:
            model = piece.model()
            if isinstance(piece.backend, Backend):
                with failures(piece.backend):
                    run = piece.backend.compile(model, self._threads)
                run = engine_errors(f"{piece.name} failed", InputError)(run)
            else:
                source = Source(self._label, data=model.SerializeToString())
                run = self._native(source, self._options_for(piece))
        except EncodeError as error:
            raise UnsupportedError(f"{label} is over 2 GB. Cut the model with --output.") from error
        except Error as error:
            error.args = (f"in {label}, {error}",)
            raise
        outputs = {
            str(value.name): value.dtype if isinstance(value.type, ir.TensorType) else None
            for value in piece.outputs
        }
        return _Step(label, run, [value.name for value in model.graph.input], outputs)

    def _options_for(self, piece: Partition) -> Options:
        """The options for a partition. A rule for a named node is kept only where that node is."""
        inner = ir.traversal.RecursiveGraphIterator(piece.nodes)  # type: ignore[arg-type]
        names, operators = {origin_of(node).name for node in inner}, custom.Operators()
        for rule in pipeline.registry(self._options).rules:
            nodes = rule.nodes and tuple(name for name in rule.nodes if name in names)
            operators.rules.append(rule._replace(nodes=nodes))
        plugin: Any = operators if operators.rules else ()
        return dataclasses.replace(self._options.for_prepared(), backends=NATIVE, plugin=plugin)

    def run(self, arrays: list[Array], seconds: Array | None = None) -> list[Array]:
        """Run the partitions in order, adding the time of each to `seconds` if that is given."""
        given = {port.name: array for port, array in zip(self.inputs, arrays)}
        self._check(given)
        values: dict[str, Any] = self._constants | given
        for position, step in enumerate(self._steps):
            start = time.perf_counter()
            try:
                values |= _checked(step, step.run({name: values[name] for name in step.inputs}))
            except Error as error:
                error.args = (f"in {step.label}, {error}",)
                raise
            for name in step.inputs:
                if self._last_use.get(name) == position:
                    del values[name]
            if seconds is not None:
                seconds[position] += time.perf_counter() - start
        # A backend may hand back its input, or a buffer that it will use again.
        results = (values[port.name] for port in self.manifest.outputs)
        return [each.copy() if isinstance(each, np.ndarray) else each for each in results]

    def _check(self, given: Mapping[str, Array]) -> None:
        check_declared(self.inputs, list(given.values()))
        for (name, axis), (low, high) in self._bounds.items():
            if not isinstance(given[name], np.ndarray):
                continue
            if not low <= (size := given[name].shape[axis]) <= (size if high is None else high):
                raise InputError(
                    f"input {quote(name)} has size {size} on axis {axis}, and the model was "
                    f"compiled for sizes from {low} to {high or 'any'}. Widen the range in --input."
                )


def _summary(piece: Partition) -> str:
    first, *others = piece.nodes
    return f"{origin_of(first)} and {len(others):,} more" if others else str(origin_of(first))


def _checked(step: _Step, results: object) -> dict[str, Any]:
    """Validate a backend's results, since a user's backend may return anything."""
    checked = {}
    for name, dtype in step.outputs.items():
        if not isinstance(results, Mapping) or name not in results:
            raise UsageError(f"the backend gave no {quote(name)}. Return the outputs by name.")
        result = checked[name] = results[name] if dtype is None else np.asarray(results[name])
        if dtype is not None and dtype.is_string():
            checked[name] = result.astype(object, copy=False)
        elif dtype is not None and result.dtype != dtype.numpy():
            raise UsageError(
                f"the backend gave {quote(name)} as {result.dtype}. Return {dtype.numpy()}."
            )
    return checked
