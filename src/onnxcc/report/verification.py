"""Compares a model's results with onnxruntime's, and finds where they first part."""

from __future__ import annotations

import itertools
import logging
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxcc.data.files import Feed
from onnxcc.errors import Error, UsageError
from onnxcc.export import export_c
from onnxcc.infer.tracer import origin_of, subgraphs
from onnxcc.options import Options
from onnxcc.report.comparing import Comparison, compare
from onnxcc.report.peers import Run, load_reference
from onnxcc.report.probing import Probe
from onnxcc.report.samples import Data, samples
from onnxcc.report.tracing import declared_inputs
from onnxcc.runtime.model import Model
from onnxcc.sources import Source

Build = Callable[[Source, Options], Run]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Divergence:
    """The first tensor that differs. `fused` says that it is right when its inputs are stored."""

    tensor: Comparison
    node: str
    fused: bool


@dataclass(frozen=True)
class Verification:
    """True if every output agrees. It ends with the first sample that does not."""

    samples: int
    tolerance: float
    outputs: list[Comparison]  # each at its worst
    first: Divergence | None

    def __bool__(self) -> bool:
        return all(output.agrees for output in self.outputs)


def verify(
    source: Source,
    options: Options,
    data: Sequence[Data],
    tolerance: float,
    exported: bool,
    runner: str | None,
) -> Verification:
    if runner and not exported:
        raise UsageError("--runner runs an exported program. Add --exported.")
    if not tolerance >= 0:
        raise UsageError(f"--tolerance is {tolerance}. Give 0 or more.")
    numbers = itertools.count()
    with tempfile.TemporaryDirectory() as folder:

        def build(model: Source, settings: Options) -> Run:
            if not exported:
                return Model(model, settings).run
            project = export_c(model, settings, Path(folder, f"c{next(numbers)}"), check=False)
            project.make()
            return lambda feed: project.run(feed, (runner or "").split())

        probe, run = Probe(source, options, Path(folder)), build(source, options)
        reference = load_reference(probe.giving(probe.outputs).path)
        worst: dict[str, Comparison] = {}
        count, ports = 0, declared_inputs(probe.prepared)
        for count, feed in enumerate(samples(source, options, data, ports), 1):
            actual = run(feed)
            for name, expected in reference(feed).items():
                found = compare(name, actual[name], expected, tolerance)
                worst[name] = max(worst.get(name, found), found, key=lambda each: each.error)
            if wrong := [each for each in worst.values() if not each.agrees]:
                search = _Search(probe, options.for_prepared(), build, feed, tolerance)
                return Verification(count, tolerance, [*worst.values()], search.first(wrong[0]))
        return Verification(count, tolerance, [*worst.values()], None)


@dataclass
class _Search:
    probe: Probe
    options: Options
    build: Build
    feed: Feed
    tolerance: float

    def first(self, output: Comparison) -> Divergence | None:
        """Compare all tensors behind an output in one build, and failing that, bisect.

        To give a tensor as an output is to store it, which undoes fusion and so may hide the fault.
        A graph that ends at one tensor keeps all fusion before it.
        """
        _log.info("An output differs. Looking for the first tensor that does.")
        behind = _ancestors(self.probe.values[output.name])
        names = [n for n in self.probe.inner_tensors() if n in behind and n != output.name]
        try:
            if wrong := self._differing([*names, output.name]):
                return self._divergence(wrong[0], fused=False)
            while names:
                middle = names[len(names) // 2]
                behind = _ancestors(self.probe.values[middle])
                if wrong := self._differing([middle]):
                    output = wrong[0]
                names = [n for n in names if (n in behind) == bool(wrong) and n != middle]
        except Error as error:
            _log.info("The inner tensors cannot be compared: %s", error)
            return None
        return self._divergence(output, fused=True)

    def _differing(self, names: Sequence[str]) -> list[Comparison]:
        copy = self.probe.giving(names)
        actual = self.build(copy, self.options)(self.feed)
        expected = load_reference(copy.path)(self.feed)
        found = (compare(name, actual[name], expected[name], self.tolerance) for name in names)
        return [each for each in found if not each.agrees]

    def _divergence(self, tensor: Comparison, fused: bool) -> Divergence:
        node = self.probe.values[tensor.name].producer()
        return Divergence(tensor, str(origin_of(node)) if node else "no node", fused)


def _ancestors(value: ir.Value) -> set[str | None]:
    seen, pending = {value}, [value]
    while pending:
        if node := pending.pop().producer():
            inner = (output for graph in subgraphs(node) for output in graph.outputs)
            fresh = {each for each in (*node.inputs, *inner) if each is not None} - seen
            seen |= fresh
            pending += fresh
    return {each.name for each in seen}
