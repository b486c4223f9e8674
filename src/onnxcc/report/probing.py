"""Copies of a model, with its options applied, that give chosen inner tensors as outputs."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from onnxcc import graph, pipeline
from onnxcc.errors import UsageError, nearest, quote
from onnxcc.options import Options
from onnxcc.sources import Source


class Probe:
    """Writes its copies into `folder`. They are compiled with `Options.for_prepared`."""

    def __init__(self, source: Source, options: Options, folder: Path) -> None:
        self._source, self._options, self._folder = source, options, folder
        self._copies = 0
        with pipeline.compiling(source):
            self.prepared = pipeline.prepare(source, options)
        self._graph = self.prepared.model.graph
        self.outputs = [str(value.name) for value in self._graph.outputs]
        made = (value for node in self._graph for value in node.outputs)
        self.values = {v.name: v for v in (*made, *self._graph.outputs) if v.name}

    def inner_tensors(self) -> list[str]:
        """The names of the tensors that the outputs depend on, in the order of their nodes."""
        with pipeline.compiling(self._source):
            facts = pipeline.trace(self.prepared, self._options)
        if facts.error:  # It is compiled for each input's value, so only a run can list them.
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

    def giving(self, names: Sequence[str]) -> Source:
        """A copy with these outputs."""
        self._copies += 1
        path, outputs = self._folder / f"{self._copies}.onnx", self._graph.outputs
        original: list[ir.Value] = list(outputs)
        try:
            outputs[:] = [self.values[name] for name in dict.fromkeys(names)]
            graph.save(self.prepared.model, path)
        finally:
            outputs[:] = original
        return Source(self._source.label, path)
