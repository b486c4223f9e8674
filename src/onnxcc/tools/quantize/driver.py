"""The steps from a float model and its data to a quantized file."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxcc.base.errors import InputError, UnsupportedError, UsageError, printable, quote
from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.compiler import pipeline
from onnxcc.frontend import graph
from onnxcc.frontend.graph.editor import tensors_by_name
from onnxcc.frontend.infer.tracer import subgraphs
from onnxcc.tools.data.files import Feed, Sample
from onnxcc.tools.data.samples import Data
from onnxcc.tools.data.shapes import declared_inputs
from onnxcc.tools.quantize import float_model
from onnxcc.tools.quantize.accuracy import Part, decibels, judged_parts, noise_ratios
from onnxcc.tools.quantize.calibration import Calibration, Engine
from onnxcc.tools.quantize.layers import find_layers
from onnxcc.tools.quantize.mixed_precision import Choice, named_layers
from onnxcc.tools.quantize.op_counts import find_products
from onnxcc.tools.quantize.plan import Plan
from onnxcc.tools.quantize.qdq import Writer
from onnxcc.tools.quantize.recipe import Recipe
from onnxcc.tools.quantize.results import LayerChoice, Quantization
from onnxcc.tools.quantize.samples import Samples, divide, progress, run
from onnxcc.tools.quantize.scale_groups import find_groups

_SAME = 1e-4  # the most noise that counts as float32's own, however the model magnifies it
_POOR = 15  # dB
_FLOOR_SAMPLES = 16  # of the held-out ones, that are in memory while a floor is sought
_log = logging.getLogger(__name__)


def quantize(
    source: Source,
    options: Options,
    out: str | os.PathLike[str],
    data: Sequence[Data],
    validation: Sequence[Data],
    recipe: Recipe,
) -> Quantization:
    """Write `out`. Accuracy is judged on `validation`, or else on a part of `data`."""
    if Path(out).is_dir() or not Path(out).absolute().parent.is_dir():  # before minutes are spent
        raise UsageError(f"cannot write {quote(out)}. Name a file in a folder that exists.")
    prepared, earlier = float_model.load(source, options)
    ports = declared_inputs(prepared)
    given, apart = (Samples(source, options, each, ports) for each in (data, validation))
    used, held = divide(given.count, apart.count)
    unseen = apart.count or len(held)

    def judging() -> Iterable[Sample]:
        samples = apart.at(range(apart.count)) if apart.count else given.at(held or used)
        return progress(samples, "Judging the accuracy", unseen or len(used))

    with tempfile.TemporaryDirectory(prefix="onnxcc-") as folder:
        # The file is for any processor, and is measured on this one against exact float32.
        build = dataclasses.replace(options.for_prepared(), target="host", precision="f32")
        engine = Engine(source.label, build, Path(folder))
        job = _Job(prepared.model, engine, recipe, len(used))
        if earlier:
            job.check_against(earlier, next(given.at(used)))
        job.calibrate(progress(given.at(used), "Calibrating", len(used)))
        if recipe.all_integer:
            model, accuracy = job.all_integer(judging)
        else:
            model, accuracy = job.mixed(lambda most: given.at(_spread(used, most)), judging)
    products = find_products(prepared.model, pipeline.registry(options), next(given.at(used)))
    layers = job.choice.report(products, job.writer.on_codes)
    graph.save(model, out)
    worst = min(accuracy, key=accuracy.__getitem__)
    if recipe.min_snr is None and accuracy[worst] < _POOR:
        remedy = "leave out --all-integer" if recipe.all_integer else "set a floor with --min-snr"
        message = "%s reaches only %.1f dB. Give more varied data, or %s."
        _log.warning(message, quote(worst), accuracy[worst], remedy)
    if recipe.all_integer:
        _warn_of_floats(prepared.model, layers)
    return Quantization(Path(out), accuracy, len(used), unseen, layers)


def _warn_of_floats(model: ir.Model, layers: Sequence[LayerChoice]) -> None:
    """--all-integer cannot reach into a subgraph, nor into a node such as LSTM."""
    left = Counter(layer.op_type for layer in layers if layer.kept)
    for node in model.graph:
        inner = (value for body in subgraphs(node) for n in body.all_nodes() for value in n.outputs)
        if any(value.dtype and value.dtype.is_floating_point() for value in inner):
            left[node.op_type] += 1
    if left:
        listed = ", ".join(f"{count} {printable(op_type)}" for op_type, count in left.items())
        _log.warning("The file is not all integer. These stay in float: %s.", listed)


def _spread(numbers: Sequence[int], most: int) -> Sequence[int]:
    return numbers[:: -(-len(numbers) // most)]


_Judging = Callable[[], Iterable[Sample]]
_Judged = tuple[ir.Model, dict[str, float]]


class _Job:
    plan: Plan
    choice: Choice
    writer: Writer  # of the last model that was made

    def __init__(self, model: ir.Model, engine: Engine, recipe: Recipe, samples: int) -> None:
        self._model, self._engine, self._recipe = model, engine, recipe
        self._layers = find_layers(model.graph)
        self._parts = judged_parts(model.graph, self._layers)
        if not self._parts:
            raise float_model.nothing_to_quantize(model, engine.label)
        self._asked = named_layers(self._layers, recipe.keep_float)
        self._judged = [part.tensor for part in self._parts]
        groups = find_groups(model.graph, self._layers, recipe.all_integer)
        self._seen = Calibration(groups, samples)
        self._float = engine.compile(model, [*self._judged, *self._seen.watched()])

    def check_against(self, earlier: ir.Model, sample: Sample) -> None:
        """ONNX's converter between opsets has been known to change results silently."""
        names = tensors_by_name(earlier.graph)
        if parts := [part for part in self._parts if part.tensor in names]:
            original = self._engine.compile(earlier, (part.tensor for part in parts))
            pair = run(self._float, sample), run(original, sample)
            if noise_ratios(parts, [pair]).max() > _SAME:
                raise float_model.opset_error("its results change")

    def calibrate(self, samples: Iterable[Sample]) -> None:
        self._seen.observe(self._float, samples)
        self.plan = self._seen.plan(self._model, self._layers, self._recipe)
        self.choice = Choice(self._model, self.plan, self._seen)

    def _judge(self, model: ir.Model, judging: _Judging) -> _Judged:
        quantized = self._engine.compile(model, self._judged)
        shown: set[Part] = set()

        def pair(sample: Sample) -> tuple[Feed, Feed]:
            exact = run(self._float, sample)
            shown.update(x for x in self._parts if np.isfinite(exact[x.tensor][x.index]).any())
            return run(quantized, sample), exact

        ratios = dict(zip(self._parts, noise_ratios(self._parts, map(pair, judging()))))
        if not shown:
            raise InputError(
                "every output was empty or not finite on this data, so the accuracy cannot be "
                "judged. Give other data."
            )
        return model, {str(part): decibels(ratios[part]) for part in self._parts if part in shown}

    def all_integer(self, judging: _Judging) -> _Judged:
        for name in (name for name in self._seen.tensors if name not in self.plan.codings):
            raise InputError(
                f"tensor {quote(name)} was empty or not finite on this data, so it has no range. "
                "Give other data, or leave out --all-integer."
            )
        self.writer = Writer(self._model, self.plan)
        model, accuracy = self._judge(self.writer.all_integer(), judging)
        worst, floor = min(accuracy, key=accuracy.__getitem__), self._recipe.min_snr
        if floor is not None and accuracy[worst] < floor:
            raise UsageError(
                f"all in integers, {quote(worst)} reaches {accuracy[worst]:.1f} dB, short of "
                f"--min-snr {floor:g}. Lower the floor, or leave out --all-integer."
            )
        return model, accuracy

    def mixed(self, trying: Callable[[int], Iterable[Sample]], judging: _Judging) -> _Judged:
        """`trying` gives calibration samples, at most so many."""
        choice, floor = self.choice, self._recipe.min_snr
        choice.rule_out(self._asked)
        self._require_int8()
        samples = list(trying(choice.trial_samples()))
        choice.measure(self._engine, self._parts, samples)
        if floor is None:
            choice.keep_the_sensitive()
            return self._judge(self._chosen(), judging)
        at_least = 0
        while True:
            choice.keep_for_floor(floor, self._parts, samples, at_least)
            model, accuracy = self._judge(self._chosen(), judging)
            if min(accuracy.values()) >= floor:
                return model, accuracy
            samples, at_least = list(itertools.islice(judging(), _FLOOR_SAMPLES)), 2 * at_least or 1

    def _chosen(self) -> ir.Model:
        self._require_int8()
        self.writer = Writer(self._model, self.plan)
        return self.writer.chosen(set(self.choice.units()))

    def _require_int8(self) -> None:
        if not self.choice.units():
            reasons = "; ".join(sorted(set(self.choice.kept.values())))
            raise UnsupportedError(
                f"every layer of {quote(self._engine.label)} would stay in float ({reasons}). "
                "Check the data, and ask for less with --min-snr and --keep-float."
            )
