"""Decides which layers are int8, and says why the others are not."""

from __future__ import annotations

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
from onnxcc.tools.quantize.accuracy import Part, after_selections, decibels, steady_parts
from onnxcc.tools.quantize.calibration import Calibration, Engine
from onnxcc.tools.quantize.layers import Layer
from onnxcc.tools.quantize.op_counts import Product, why_not_a_layer
from onnxcc.tools.quantize.plan import Plan
from onnxcc.tools.quantize.qdq import Unit, Writer
from onnxcc.tools.quantize.results import LayerChoice

# What float costs more than int8, in int8 multiplications. Only their proportions matter.
_PER_PRODUCT, _PER_WEIGHT, _PER_ELEMENT = 3, 36, 60
_NEGLIGIBLE = 0.05  # of the mean layer's cost
_TRIAL_PRODUCTS = 2e11  # for all trials together, which limits their samples
_MOST_TRIAL_SAMPLES = 8


def named_layers(layers: Sequence[Layer], patterns: Sequence[str]) -> set[Layer]:
    """The layers that --keep-float names, by node or by output."""
    found: set[Layer] = set()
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


class Choice:
    """`kept` holds what stays in float, each with its reason."""

    def __init__(self, model: ir.Model, plan: Plan, seen: Calibration) -> None:
        self._model, self._plan, self._seen = model, plan, seen
        self.kept: dict[Unit, str] = {}
        self._noises: dict[Unit, Array] = {}
        self._products = {
            layer: seen.patches[layer].positions * layer.weights.size / seen.samples
            for layer in plan.layers
        }

    def rule_out(self, asked: Collection[Layer]) -> None:
        """Keep in float what needs no measuring."""
        layers = self._plan.layers
        unjudged = after_selections(self._model.graph, layers)
        least = _NEGLIGIBLE * np.mean([self._cost(layer) for layer in layers])
        for layer in layers:
            if layer in asked:
                self.kept[layer] = "asked for"
            elif layer not in self._plan.rounded:
                self.kept[layer] = "its input was empty or not finite"
            elif layer.product in unjudged:
                self.kept[layer] = "follows a selection, so its noise cannot be judged"
            elif self._cost(layer) < least:
                self.kept[layer] = "too small to gain"

    def units(self) -> list[Unit]:
        """What is int8. A tensor that no int8 layer needs is not worth rounding for others."""
        layers = [layer for layer in self._plan.layers if layer not in self.kept]
        groups = dict.fromkeys(self._plan.codings[layer.input].group for layer in layers)
        taps = [name for group in groups for name in group.tapped if name not in self.kept]
        return [*layers, *taps]

    def _cost(self, unit: Unit) -> float:
        if isinstance(unit, str):
            sources = self._plan.codings[unit].group.sources
            elements = np.mean([self._seen.tensors[name].elements for name in sources])
            return float(_PER_ELEMENT * elements / self._seen.samples)
        outputs = self._products[unit] / unit.weights[0, 0].size
        products = _PER_PRODUCT * self._products[unit]
        return float(products + _PER_WEIGHT * unit.weights.size + _PER_ELEMENT * outputs)

    def trial_samples(self) -> int:
        """How many samples sensitivity can afford."""
        each = sum(self._products.values()) * len(self.units())
        return int(np.clip(_TRIAL_PRODUCTS / max(each, 1), 2, _MOST_TRIAL_SAMPLES))

    def measure(self, engine: Engine, parts: Sequence[Part], samples: Sequence[Sample]) -> None:
        """Find the noise that each unit makes by itself."""
        self._units, steady = self.units(), steady_parts(self._model.graph, parts)
        switched = Writer(self._model, self._plan).switched(self._units)
        self._switched = engine.compile(switched, (part.tensor for part in (*parts, *steady)))
        dimmed = [sensitivity.dimmed(sample, number) for number, sample in enumerate(samples)]
        self._noises = sensitivity.Trials(self._switched, self._units, steady, dimmed).each_alone()
        self._costs = {unit: self._cost(unit) for unit in self._units}

    def keep_the_sensitive(self) -> None:
        kept = sensitivity.worth_keeping(self._noises, self._costs)
        self.kept |= dict.fromkeys(kept, "sensitive")

    def keep_for_floor(
        self, floor: float, parts: Sequence[Part], samples: Sequence[Sample], at_least: int
    ) -> None:
        """Keep in float as few more units as bring these samples to `floor` dB."""
        left = {unit: noise for unit, noise in self._noises.items() if unit in self.units()}
        order = sensitivity.ranked(left, self._costs)
        trials = sensitivity.Trials(self._switched, self._units, parts, samples)
        count = max(sensitivity.fewest_to_keep(trials, order, 10 ** (-floor / 10)), at_least)
        self.kept |= dict.fromkeys(order[:count], "needed for --min-snr")

    def report(self, products: Sequence[Product], on_codes: Collection[str]) -> list[LayerChoice]:
        """What became of each product. `on_codes` names the results of others that are in int8."""
        layers, found = {layer.node: layer for layer in self._plan.layers}, []
        for node, count in products:
            snr, kept, work = None, None, float(1 if count is None else count)
            if layer := layers.get(node):
                snr = decibels(self._noises[layer].max()) if layer in self._noises else None
                kept, work = self.kept.get(layer), self._products[layer] if count is None else work
            elif node.graph is not self._model.graph or node.outputs[0].name not in on_codes:
                kept = why_not_a_layer(node, self._model.graph)
            found.append(LayerChoice(origin_of(node).name, node.op_type, work, snr, kept))
        whole = sum(each.work for each in found) or 1
        return [replace(each, work=each.work / whole) for each in found]
