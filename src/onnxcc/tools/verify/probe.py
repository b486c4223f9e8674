"""Writes instrumented copies of a model, which expose intermediate tensors as outputs."""

import fnmatch
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxcc.backends import choose, partition
from onnxcc.base.errors import UsageError, nearest, quote
from onnxcc.base.options import NATIVE, Options
from onnxcc.base.sources import Source
from onnxcc.compiler import pipeline
from onnxcc.frontend import graph
from onnxcc.frontend.graph.editor import tensors_by_name
from onnxcc.frontend.simplify.analysis import reads
from onnxcc.tools.data.files import Feed
from onnxcc.tools.data.shapes import trace_for


class Probe:
    """The copies go in `folder`. They have the model options applied: see `for_prepared`."""

    def __init__(self, source: Source, options: Options, folder: Path) -> None:
        self.source, self._options, self._folder = source, options, folder
        self._copies = 0
        with pipeline.compiling(source):
            self.prepared = pipeline.prepare(source, options)
        self._graph = self.prepared.model.graph
        self.outputs = [str(value.name) for value in self._graph.outputs]
        made = (value for node in self._graph for value in node.outputs)
        self.values = {v.name: v for v in (*made, *self._graph.outputs) if v.name}

    def inner_tensors(self) -> list[str]:
        """The names of the tensors that the outputs depend on, in the order of their nodes."""
        with pipeline.compiling(self.source):
            facts = pipeline.trace(self.prepared, self._options)
        if facts.error:  # It needs the inputs' values to compile, so use the graph alone.
            return [name for name, value in self.values.items() if value.uses()]
        return [name for name, tensor in facts.tensors.items() if not tensor.is_constant]

    def matching(self, patterns: Sequence[str]) -> list[str]:
        """The tensors with these names, or with names that match them as shell patterns."""
        found: dict[str, None] = {}
        inner = self.inner_tensors() if set(patterns) - self.values.keys() else []
        for pattern in patterns:
            names = [pattern] if pattern in self.values else fnmatch.filter(inner, pattern)
            if not names:
                remedy = nearest(pattern, self.values) or " onnxcc inspect --tensors lists them."
                raise UsageError(f"--dump: no tensor is named like {quote(pattern)}.{remedy}")
            found |= dict.fromkeys(names)
        return list(found)

    def ancestors(self, *names: str) -> set[str | None]:
        """The names of these tensors and of all that they depend on."""
        seen = {self.values[name] for name in names}
        pending = list(seen)
        while pending:
            if node := pending.pop().producer():
                fresh = set(reads(node)) - seen
                seen |= fresh
                pending += fresh
        return {value.name for value in seen}

    def dtypes(self, feed: Feed) -> dict[str, np.dtype]:
        """The type of each tensor. `feed` settles any rank that depends on the inputs."""
        with pipeline.compiling(self.source):
            if self._options.backends == NATIVE:
                facts = trace_for(self.prepared, self._options, feed).facts
                return {name: x.dtype for name, x in (facts.inputs | facts.tensors).items()}
            copy = replace(self.prepared, model=self.prepared.model.clone())
            partition(copy, pipeline.registry(self._options), choose(self._options.backends))
        return {
            name: value.type.dtype.numpy()
            for name, value in tensors_by_name(copy.model.graph).items()
            if isinstance(value.type, ir.TensorType)
        }

    def of_copy(self, model: ir.Model) -> Probe:
        """A probe of an edited copy."""
        self._copies += 1
        source = self.saved(model, str(self._copies))
        (folder := self._folder / str(self._copies)).mkdir()
        return Probe(source, self._options.for_prepared(), folder)

    def with_outputs(self, names: Sequence[str]) -> Source:
        """A copy with these outputs."""
        self._copies += 1
        outputs = self._graph.outputs
        original: list[ir.Value] = list(outputs)
        try:
            outputs[:] = [self.values[name] for name in dict.fromkeys(names)]
            return self.saved(self.prepared.model, str(self._copies))
        finally:
            outputs[:] = original

    def saved(self, model: ir.Model, stem: str) -> Source:
        """Save an edited copy, replacing any earlier one with that stem."""
        path = self._folder / f"{stem}.onnx"
        graph.save(model, path)
        return Source(self.source.label, path)
