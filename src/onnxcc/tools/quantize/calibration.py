"""Calibration: runs the float model on the samples, collects statistics, and derives a plan."""

import math
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import Array
from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.frontend import graph
from onnxcc.frontend.graph.editor import fixed_sizes, tensors_by_name
from onnxcc.frontend.graph.extraction import cut_after
from onnxcc.runtime.model import Model
from onnxcc.tools.data.files import Sample
from onnxcc.tools.quantize.accuracy import after_selections
from onnxcc.tools.quantize.dataflow import activations
from onnxcc.tools.quantize.heads import Joined, head_tensors, joined_tensors
from onnxcc.tools.quantize.integer_ports import data_ports
from onnxcc.tools.quantize.layers import LinearLayer, all_tensors, kind
from onnxcc.tools.quantize.masks import LEAST_FILL, Masks
from onnxcc.tools.quantize.norms import inside_norms
from onnxcc.tools.quantize.observers import Observers
from onnxcc.tools.quantize.plan import Plan
from onnxcc.tools.quantize.ranges import Grid
from onnxcc.tools.quantize.recipe import Recipe
from onnxcc.tools.quantize.samples import progress, run
from onnxcc.tools.quantize.scale_groups import find_groups
from onnxcc.tools.quantize.statistics import PatchStatistics, TensorStatistics

# What a Softmax ignores adds up to this share at most: an eighth of a step of its result.
_NEGLIGIBLE = 2.0**-11


@dataclass(frozen=True)
class TempCompiler:
    """Compiles intermediate models, whose files stay in `folder`."""

    label: str
    options: Options
    folder: Path

    def compile(
        self, model: ir.Model, outputs: Iterable[str], observers: Observers | None = None
    ) -> Model:
        """Compile a copy of the model that has these tensors as its outputs."""
        copy, path = model.clone(), Path(tempfile.mkdtemp(dir=self.folder), "model.onnx")
        cut_after(copy, list(dict.fromkeys(outputs)), None)
        options = self.options
        if observers:
            observers.attach(copy)
            options = replace(options, plugin=cast(Any, [*options.plugin, observers.plugin]))
        graph.save(copy, path)
        return Model(Source(self.label, path), options)


class Calibration:
    """Statistics of the tensors to quantize, and of the layers' input patches."""

    def __init__(
        self,
        graph: ir.Graph,
        layers: Sequence[LinearLayer],
        masks: Masks,
        recipe: Recipe,
        samples: int,
    ) -> None:
        self._graph, self._layers, self._masks, self._recipe = graph, layers, masks, recipe
        self._values, self._head = all_tensors(graph), head_tensors(graph, layers)
        self._exact = self._head & after_selections(graph, layers)  # such as a class's number
        self._exact.update(inside_norms(graph))
        self.samples = samples
        self.ports = data_ports(graph) if recipe.integer_io else set()
        """The inputs and outputs that are to be integers."""
        groups = find_groups(graph, layers, recipe.all_integer, self.ports, self._exact)
        # Once the ranges are known, any tensor of the head may need a scale of its own.
        self.tensors = {
            name: TensorStatistics(group.axis, samples)
            for group in groups
            for name in group.channels
            if name in group.sources or name in self._head
        }
        self.patches = {layer: PatchStatistics(layer, samples) for layer in layers}
        data = activations(graph) if recipe.all_integer else set()
        self._softmaxes = [
            (name, node.attributes.get_int("axis", -1))
            for node in graph.all_nodes()
            if kind(node) == "Softmax" and (x := node.inputs[0]) and (name := str(x.name)) in data
        ]
        self.missing: list[str] = []
        """After `plan`, the tensors for which the data gave no range."""
        self._floors: dict[str, float] = {}
        inputs = [*(layer.input for layer in layers), *(name for name, _ in self._softmaxes)]
        main = tensors_by_name(graph)
        inputs += [layer.product for layer in layers if layer.product not in main]  # if they run
        watched = dict.fromkeys([*self.tensors, *inputs])
        self.outputs = [name for name in watched if name in main]
        """The tensors that the observed model must have as outputs."""
        inner = [name for name in watched if name not in main]
        self.observers = Observers(inner) if inner else None

    def observe(self, model: Model, samples: Iterable[Sample]) -> None:
        for sample in samples:
            if self.observers:
                self.observers.take()  # from any other run
            values = {name: [array] for name, array in run(model, sample).items()}
            values |= self.observers.take() if self.observers else {}
            for name, seen in self.tensors.items():
                seen.add(*(self._masks.without_fill(name, array) for array in values[name]))
            for layer, patches in self.patches.items():
                patches.add(*values[layer.input] if values.get(layer.product, True) else ())
            for name, axis in self._softmaxes:
                for scores in (array for array in values[name] if array.size):
                    self._lower_floor(name, scores, axis)

    def _lower_floor(self, name: str, scores: Array, axis: int) -> None:
        best = scores.max(axis)
        if name in self._masks.signs:  # A row that is all masked has no meaning.
            best = best[best > -LEAST_FILL]
        floor = float(np.min(best, initial=np.inf)) + math.log(_NEGLIGIBLE / scores.shape[axis])
        if math.isfinite(floor):
            self._floors[name] = min(floor, self._floors.get(name, 0))

    def plan(self) -> Plan:
        """The plan, without the groups that were empty or not finite, or their layers."""
        graph, recipe = self._graph, self._recipe
        joined = joined_tensors(graph, self._head, self._width)
        by_parts = {name: joined[name] for name in sorted(self.ports) if name in joined}
        parts = {name for each in by_parts.values() for _, names in each.parts for name in names}
        unscaled = {*self._exact, *joined}
        plan = Plan(self._layers, activations(graph) - unscaled, recipe.signed, floors=self._floors)
        groups = find_groups(graph, self._layers, recipe.all_integer, self.ports | parts, unscaled)
        self.ports -= unscaled
        sources = {name: group.sources for group in groups for name in group.channels}
        plan.fills = self._masks.reaches(
            self._floors, lambda name: max(map(self._width, sources.get(name, ())), default=0)
        )
        for group in groups:
            seen = [self.tensors[name] for name in group.sources]
            enough = (any if group.axis is None else all)(each.folds for each in seen)
            if enough and all(each.finite for each in seen):
                plan.add_group(group, self.tensors, self._values, recipe)
        for name, each in by_parts.items():
            self._scale_by_position(plan, name, each)
        able = [x for x in self._layers if x.input in plan.encodings and self.patches[x].positions]
        for layer in progress(able, "Rounding the weights", len(able)):
            plan.add_layer(layer, self.patches[layer], recipe)
        self.missing = [
            name for group in groups for name in group.sources if name not in plan.encodings
        ]
        return plan

    def _width(self, name: str) -> float:
        low, high = self.tensors[name].limits if name in self.tensors else (0, 0)
        return high - low if math.isfinite(high - low) else 0

    def _scale_by_position(self, plan: Plan, name: str, joined: Joined) -> None:
        """Give an integer output the grids of its parts."""
        sizes, grids = fixed_sizes(self._values[name]), list[Grid]()
        for size, names in joined.parts:
            if not names <= plan.encodings.keys():
                return
            own = {plan.encodings[each].grid for each in names}
            limits = np.array([grid.limits for grid in own])
            grids += [
                own.pop() if len(own) == 1 else Grid.covering(limits.min(), limits.max())
            ] * size
        if grids and sizes.count(len(grids)) == 1:
            plan.by_position[name] = sizes.index(len(grids)), grids
            self.ports.add(name)
