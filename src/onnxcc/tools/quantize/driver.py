"""The quantizer's driver: calibrates, chooses the layers' precision, evaluates and writes."""

import dataclasses
import itertools
import logging
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxcc.base.errors import InputError, UnsupportedError, UsageError, printable, quote
from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.compiler import pipeline
from onnxcc.frontend import graph
from onnxcc.frontend.graph.editor import tensors_by_name
from onnxcc.frontend.graph.port_scales import port_scales
from onnxcc.tools.data.files import Feed, Sample
from onnxcc.tools.data.samples import Data
from onnxcc.tools.data.shapes import declared_inputs
from onnxcc.tools.quantize import float_model, half_precision
from onnxcc.tools.quantize.accuracy import (
    OutputPart,
    class_axes,
    decibels,
    evaluated_parts,
    noise_ratios,
    same_top_class,
)
from onnxcc.tools.quantize.calibration import Calibration, TempCompiler
from onnxcc.tools.quantize.integer_ports import data_ports, make_integer
from onnxcc.tools.quantize.layers import find_layers
from onnxcc.tools.quantize.masks import Masks
from onnxcc.tools.quantize.mixed_precision import MixedPrecision, named_layers
from onnxcc.tools.quantize.op_counts import count_macs
from onnxcc.tools.quantize.plan import Plan
from onnxcc.tools.quantize.qdq import QdqWriter
from onnxcc.tools.quantize.recipe import Recipe
from onnxcc.tools.quantize.results import LayerChoice, Quantization
from onnxcc.tools.quantize.samples import Samples, progress, run, split_samples

_ROUNDING_NOISE = 1e-4  # the most noise that counts as float32's, however a model magnifies it
_WARN_BELOW = 15  # dB
_FLOOR_SAMPLES = 16  # held-out samples kept in memory while searching for --min-snr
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
    if Path(out).is_dir() or not Path(out).absolute().parent.is_dir():  # fail before calibrating
        raise UsageError(f"cannot write {quote(out)}. Name a file in a folder that exists.")
    prepared, earlier, half_ports = float_model.load(source, options, recipe.all_integer)
    ports, masks = declared_inputs(prepared), Masks(prepared.model.graph)
    given, apart = (Samples(source, options, each, ports, masks) for each in (data, validation))
    used, held = split_samples(given.count, apart.count)
    unseen = apart.count or len(held)

    def evaluation() -> Iterable[Sample]:
        samples = apart.at(range(apart.count)) if apart.count else given.at(held or used)
        return progress(samples, "Judging the accuracy", unseen or len(used))

    with tempfile.TemporaryDirectory(prefix="onnxcc-") as folder:
        # The file is for any processor, and is measured on this one against exact float32.
        build = dataclasses.replace(options.for_prepared(), target="host", precision="f32")
        compiler = TempCompiler(source.label, build, Path(folder))
        quantizer = _Quantizer(prepared.model, masks, compiler, recipe, len(used))
        if earlier:
            quantizer.check_against(earlier, next(given.at(used)))
        quantizer.calibrate(progress(given.at(used), "Calibrating", len(used)))
        if recipe.all_integer:
            model, accuracy = quantizer.all_integer(evaluation)
        else:
            model, accuracy = quantizer.mixed(partial(given.spread, used), evaluation)
    products = count_macs(prepared.model, pipeline.registry(options), next(given.at(used)))
    layers = quantizer.precision.report(products, quantizer.writer.int8_outputs)
    make_integer(model, quantizer.ports)
    if half_ports is not None:
        half_precision.restore(model, half_ports)
    graph.save(model, out)
    worst = min(accuracy, key=accuracy.__getitem__)
    if recipe.min_snr is None and accuracy[worst] < _WARN_BELOW:
        remedy = "leave out --all-integer" if recipe.all_integer else "set a floor with --min-snr"
        message = "%s reaches only %.1f dB. Give more varied data, or %s."
        _log.warning(message, quote(worst), accuracy[worst], remedy)
    if recipe.all_integer:
        _warn_of_floats(layers)
    if recipe.integer_io and (left := data_ports(prepared.model.graph) - quantizer.ports):
        names = ", ".join(map(quote, sorted(left)))
        _log.warning("These outputs stay in float, since no 8-bit scale suits them: %s.", names)
    scales = port_scales(model.graph)
    return Quantization(Path(out), accuracy, quantizer.top1, len(used), unseen, layers, scales)


def _warn_of_floats(layers: Sequence[LayerChoice]) -> None:
    if left := Counter((layer.op_type, layer.kept) for layer in layers if layer.kept):
        listed = (f"{count} {printable(op_type)} ({why})" for (op_type, why), count in left.items())
        _log.warning("The file is not all integer. These stay in float: %s.", ", ".join(listed))


_SampleSource = Callable[[], Iterable[Sample]]
_Subsampler = Callable[[int], Iterable[Sample]]
_Evaluated = tuple[ir.Model, dict[str, float]]


class _Quantizer:
    plan: Plan
    precision: MixedPrecision
    ports: set[str]  # the inputs and outputs that become integers
    writer: QdqWriter  # of the last model that was made
    top1: dict[str, float]  # likewise

    def __init__(
        self, model: ir.Model, masks: Masks, compiler: TempCompiler, recipe: Recipe, samples: int
    ) -> None:
        self._model, self._compiler, self._recipe = model, compiler, recipe
        self._layers = find_layers(model.graph)
        self._parts = evaluated_parts(model.graph, self._layers)
        if not self._parts:
            raise float_model.nothing_to_quantize(model, compiler.label, recipe.all_integer)
        self._asked = named_layers(self._layers, recipe.keep_float)
        self._output_names = [part.tensor for part in self._parts]
        self._seen = seen = Calibration(model.graph, self._layers, masks, recipe, samples)
        self._float = compiler.compile(model, [*self._output_names, *seen.outputs], seen.observers)

    def check_against(self, earlier: ir.Model, sample: Sample) -> None:
        """Compare with the model before its opset upgrade, which can silently change results."""
        names = tensors_by_name(earlier.graph)
        if parts := [part for part in self._parts if part.tensor in names]:
            original = self._compiler.compile(earlier, (part.tensor for part in parts))
            pair = run(self._float, sample), run(original, sample)
            if noise_ratios(parts, [pair]).max() > _ROUNDING_NOISE:
                raise float_model.opset_error("its results change")

    def calibrate(self, samples: Iterable[Sample]) -> None:
        self._seen.observe(self._float, samples)
        self.plan, self.ports = self._seen.plan(), self._seen.ports
        flag = "--all-integer" if self._recipe.all_integer else "--integer-io"
        for name in self._seen.missing:
            # A branch that the data never takes stays in float.
            untaken = name not in self._seen.outputs and self._seen.tensors[name].finite
            if name in self.ports or (self._recipe.all_integer and not untaken):
                raise InputError(
                    f"tensor {quote(name)} was empty or not finite on this data, so it has no "
                    f"range. Give other data, or leave out {flag}."
                )
        self.precision = MixedPrecision(self._model, self.plan, self._seen)

    def _evaluate(self, model: ir.Model, evaluation: _SampleSource) -> _Evaluated:
        quantized = self._compiler.compile(model, self._output_names)
        shown: set[OutputPart] = set()
        axes = class_axes(self._model.graph, self._parts)
        hits: dict[str, list[bool]] = {name: [] for name in axes}

        def pair(sample: Sample) -> tuple[Feed, Feed]:
            noisy, exact = run(quantized, sample), run(self._float, sample)
            shown.update(x for x in self._parts if np.isfinite(exact[x.tensor][x.index]).any())
            for name, axis in axes.items():
                hits[name] += same_top_class(noisy[name], exact[name], axis).tolist()
            return noisy, exact

        ratios = dict(zip(self._parts, noise_ratios(self._parts, map(pair, evaluation()))))
        self.top1 = {name: float(np.mean(each)) for name, each in hits.items() if each}
        if not shown:
            raise InputError(
                "every output was empty or not finite on this data, so the accuracy cannot be "
                "judged. Give other data."
            )
        return model, {str(part): decibels(ratios[part]) for part in self._parts if part in shown}

    def all_integer(self, evaluation: _SampleSource) -> _Evaluated:
        self.writer = QdqWriter(self._model, self.plan)
        model, accuracy = self._evaluate(self.writer.all_integer(self.ports), evaluation)
        worst, floor = min(accuracy, key=accuracy.__getitem__), self._recipe.min_snr
        if floor is not None and accuracy[worst] < floor:
            raise UsageError(
                f"all in integers, {quote(worst)} reaches {accuracy[worst]:.1f} dB, short of "
                f"--min-snr {floor:g}. Lower the floor, or leave out --all-integer."
            )
        return model, accuracy

    def mixed(self, spread: _Subsampler, evaluation: _SampleSource) -> _Evaluated:
        """Choose the int8 layers. `spread(n)` gives at most n calibration samples."""
        precision, floor = self.precision, self._recipe.min_snr
        precision.rule_out(self._asked)
        self._require_int8()
        samples = list(spread(precision.trial_samples()))
        precision.measure(self._compiler, self._parts, samples)
        if floor is None:
            precision.keep_sensitive()
            return self._evaluate(self._chosen(), evaluation)
        at_least = 0
        while True:
            precision.keep_for_floor(floor, self._parts, samples, at_least)
            model, accuracy = self._evaluate(self._chosen(), evaluation)
            if min(accuracy.values()) >= floor:
                return model, accuracy
            samples = list(itertools.islice(evaluation(), _FLOOR_SAMPLES))
            at_least = 2 * at_least or 1

    def _chosen(self) -> ir.Model:
        self._require_int8()
        self.writer = QdqWriter(self._model, self.plan)
        return self.writer.chosen(set(self.precision.units()), self.ports)

    def _require_int8(self) -> None:
        if not self.precision.units():
            reasons = "; ".join(sorted(set(self.precision.kept.values())))
            raise UnsupportedError(
                f"every layer of {quote(self._compiler.label)} would stay in float ({reasons}). "
                "Check the data, and ask for less with --min-snr and --keep-float."
            )
