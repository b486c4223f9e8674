"""Compares a model's results with onnxruntime's, and finds the first tensor that differs."""

import itertools
import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnxcc.base.errors import Error, UsageError
from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.compiler import pipeline
from onnxcc.frontend.infer.tracer import origin_of
from onnxcc.runtime.model import Model
from onnxcc.tools.data.files import Feed
from onnxcc.tools.data.samples import Data, samples
from onnxcc.tools.data.shapes import declared_inputs
from onnxcc.tools.export import export_c
from onnxcc.tools.verify.checker import Checker
from onnxcc.tools.verify.compare import Comparison
from onnxcc.tools.verify.fixed_noise import replace_random_operators
from onnxcc.tools.verify.peers import Run, load_reference
from onnxcc.tools.verify.probe import Probe

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Divergence:
    """The first tensor that differs. `fused` means that it is wrong only with fusion."""

    tensor: Comparison
    node: str
    fused: bool


@dataclass(frozen=True)
class Verification:
    """True if nothing differs. Checking stops at the first sample that fails."""

    samples: int
    tolerance: float
    outputs: list[Comparison]  # for each output, its worst result over the samples
    first: Divergence | None
    ties: int = 0  # the number of samples on which a near tie changed an output

    def __bool__(self) -> bool:
        return self.first is None and all(output.agrees for output in self.outputs)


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
    numbers, options = itertools.count(), replace(options, seed=None)  # fixed noise needs no seed
    with tempfile.TemporaryDirectory() as folder:

        def build(model: Source, settings: Options) -> Run:
            if not exported:
                return Model(model, settings).run
            project = export_c(model, settings, Path(folder, f"c{next(numbers)}"), check=False)
            project.make()
            return lambda feed: project.run(feed, (runner or "").split())

        probe, run = Probe(source, options, Path(folder)), build(source, options)
        if replace_random_operators(probe.prepared, pipeline.registry(options)):
            _log.info("Both engines are given fixed noise in place of the random operators.")
            probe = probe.of_copy(probe.prepared.model)
            run = build(probe.source, options.for_prepared())
        reference = load_reference(probe.with_outputs(probe.outputs).path)
        checker = Checker(
            probe,
            lambda copy: build(copy, options.for_prepared()),
            lambda copy: load_reference(copy.path),
            tolerance,
        )
        worst: dict[str, Comparison] = {}
        count, ties, ports = 0, 0, declared_inputs(probe.prepared)
        for count, feed in enumerate(samples(source, options, data, ports), 1):
            verdict = checker.verdict(feed, run(feed), reference(feed))
            for found in verdict.outputs:
                worst[found.name] = max(worst.get(found.name, found), found, key=_severity)
            if not verdict:
                wrong = verdict.fault or next(each for each in verdict.outputs if not each.agrees)
                first = first_divergence(verdict.checker, feed, wrong)
                if first is None and verdict.fault:
                    first = _divergence(verdict.checker.probe, verdict.fault)
                return Verification(count, tolerance, [*worst.values()], first, ties)
            ties += any(each.tied for each in verdict.outputs)
        return Verification(count, tolerance, [*worst.values()], None, ties)


def _severity(found: Comparison) -> tuple[bool, bool, float]:
    return not found.agrees, found.tied, found.error


def first_divergence(checker: Checker, feed: Feed, wrong: Comparison) -> Divergence | None:
    """Find the first wrong tensor among the ancestors of a wrong one.

    First, one build outputs all of them. That disables fusion and so may hide the fault. If it
    does, bisect with builds that each output one tensor, which keeps all fusion before it.
    """
    probe = checker.probe

    def first_wrong(*names: str) -> Comparison | None:
        _, found = checker.stepwise(feed, names)
        return next((each for each in found.values() if not each.agrees), None)

    _log.info("Looking for the first tensor that differs.")
    ancestors = probe.ancestors(wrong.name)
    names = [name for name in probe.inner_tensors() if name in ancestors and name != wrong.name]
    try:
        if first := first_wrong(*names, wrong.name):
            return _divergence(probe, first)
        while names:
            middle = names[len(names) // 2]
            ancestors, first = probe.ancestors(middle), first_wrong(middle)
            wrong = first or wrong
            names = [
                name for name in names if (name in ancestors) == bool(first) and name != middle
            ]
    except Error as error:
        _log.info("The inner tensors cannot be compared: %s", error)
        return None
    return _divergence(probe, wrong, fused=True)


def _divergence(probe: Probe, tensor: Comparison, fused: bool = False) -> Divergence:
    node = probe.values[tensor.name].producer()
    return Divergence(tensor, str(origin_of(node)) if node else "no node", fused)
