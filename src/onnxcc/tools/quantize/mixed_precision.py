"""Mixed precision: decides which layers are int8, and records why the others stay in float."""

import fnmatch
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import Array
from onnxcc.base.errors import UsageError, nearest, quote
from onnxcc.frontend.infer.tracer import origin_of
from onnxcc.tools.data.files import Sample
from onnxcc.tools.quantize import sensitivity
from onnxcc.tools.quantize.accuracy import OutputPart, after_selections, before_softmax, decibels
from onnxcc.tools.quantize.calibration import Calibration, TempCompiler
from onnxcc.tools.quantize.layers import LinearLayer
from onnxcc.tools.quantize.op_counts import MacCount, why_not_a_layer
from onnxcc.tools.quantize.plan import Plan
from onnxcc.tools.quantize.qdq import QdqWriter, Unit
from onnxcc.tools.quantize.results import LayerChoice

# The extra cost of float over int8, in int8 multiplications. Only the proportions matter.
_PER_PRODUCT, _PER_WEIGHT, _PER_ELEMENT = 3, 36, 60
_NEGLIGIBLE = 0.05  # of the mean layer's cost
_TRIAL_PRODUCTS = 2e11  # multiplications for all sensitivity trials together
_MAX_TRIAL_SAMPLES = 8


def named_layers(layers: Sequence[LinearLayer], patterns: Sequence[str]) -> set[LinearLayer]:
    """The layers that --keep-float names, by node or by output."""
    found: set[LinearLayer] = set()
    for pattern in patterns:
        matches = [
            layer
            for layer in layers
            for name in (layer.name, layer.output)
            if name == pattern or fnmatch.fnmatchcase(name, pattern)
        ]
        if not matches:
            remedy = nearest(pattern, (x.name for x in layers)) or " --layers lists them."
            raise UsageError(f"--keep-float: no layer is named like {quote(pattern)}.{remedy}")
        found.update(matches)
    return found


class MixedPrecision:
    """`kept` holds what stays in float, each with its reason."""

    def __init__(self, model: ir.Model, plan: Plan, seen: Calibration) -> None:
        self._model, self._plan, self._seen = model, plan, seen
        self.kept: dict[Unit, str] = {
            layer: "its input was empty or not finite"
            if seen.patches[layer].positions or layer.node.graph is model.graph
            else "the data never reaches it"
            for layer in plan.layers
            if layer not in plan.rounded
        }
        self._noises: dict[Unit, Array] = {}
        self._products = {
            layer: seen.patches[layer].positions * layer.weights.size / seen.samples
            for layer in plan.layers
        }

    def rule_out(self, asked: Collection[LinearLayer]) -> None:
        """Keep in float the layers for which no measurement is needed."""
        layers = self._plan.layers
        unjudged = after_selections(self._model.graph, layers)
        least = _NEGLIGIBLE * np.mean([self._cost(layer) for layer in layers])
        for layer in layers:
            if layer in asked:
                self.kept[layer] = "asked for"
            elif layer in self.kept:
                continue
            elif layer.product in unjudged:
                self.kept[layer] = "follows a selection, so its noise cannot be judged"
            elif self._cost(layer) < least:
                self.kept[layer] = "too small to gain"

    def units(self) -> list[Unit]:
        """The int8 layers, and the side outputs of the groups that they read."""
        layers = [layer for layer in self._plan.layers if layer not in self.kept]
        groups = dict.fromkeys(self._plan.encodings[layer.input].group for layer in layers)
        taps = [name for group in groups for name in group.side_outputs if name not in self.kept]
        return [*layers, *taps]

    def _cost(self, unit: Unit) -> float:
        if isinstance(unit, str):
            sources = self._plan.encodings[unit].group.sources
            elements = np.mean([self._seen.tensors[name].elements for name in sources])
            return float(_PER_ELEMENT * elements / self._seen.samples)
        outputs = self._products[unit] / unit.weights[0, 0].size
        products = _PER_PRODUCT * self._products[unit]
        return float(products + _PER_WEIGHT * unit.weights.size + _PER_ELEMENT * outputs)

    def trial_samples(self) -> int:
        """How many samples the sensitivity analysis can afford."""
        each = sum(self._products.values()) * len(self.units())
        return int(np.clip(_TRIAL_PRODUCTS / max(each, 1), 2, _MAX_TRIAL_SAMPLES))

    def measure(
        self, compiler: TempCompiler, parts: Sequence[OutputPart], samples: Sequence[Sample]
    ) -> None:
        """Measure the output noise with each unit alone in int8."""
        self._units, steady = self.units(), before_softmax(self._model.graph, parts)
        switched = QdqWriter(self._model, self._plan).switched(self._units)
        self._switched = compiler.compile(switched, (part.tensor for part in (*parts, *steady)))
        weaker = [sensitivity.attenuated(sample, number) for number, sample in enumerate(samples)]
        self._noises = sensitivity.Trials(self._switched, self._units, steady, weaker).each_alone()
        self._costs = {unit: self._cost(unit) for unit in self._units}

    def keep_sensitive(self) -> None:
        kept = sensitivity.worth_keeping(self._noises, self._costs)
        self.kept |= dict.fromkeys(kept, "sensitive")

    def keep_for_floor(
        self, floor: float, parts: Sequence[OutputPart], samples: Sequence[Sample], at_least: int
    ) -> None:
        """Keep in float the fewest further units with which these samples reach `floor` dB."""
        left = {unit: noise for unit, noise in self._noises.items() if unit in self.units()}
        order = sensitivity.ranked(left, self._costs)
        trials = sensitivity.Trials(self._switched, self._units, parts, samples)
        count = max(sensitivity.fewest_to_keep(trials, order, 10 ** (-floor / 10)), at_least)
        self.kept |= dict.fromkeys(order[:count], "needed for --min-snr")

    def report(self, macs: Sequence[MacCount], int8_outputs: Collection[str]) -> list[LayerChoice]:
        """A line of the report for each product. `int8_outputs` names others that are int8."""
        layers, found = {layer.node: layer for layer in self._plan.layers}, []
        for node, count in macs:
            snr, kept, work = None, None, float(1 if count is None else count)
            if layer := layers.get(node):
                snr = decibels(self._noises[layer].max()) if layer in self._noises else None
                kept, work = self.kept.get(layer), self._products[layer] if count is None else work
            elif node.outputs[0].name not in int8_outputs:
                kept = why_not_a_layer(node)
            found.append(LayerChoice(origin_of(node).name, node.op_type, work, snr, kept))
        whole = sum(each.work for each in found) or 1
        return [replace(each, work=each.work / whole) for each in found]
