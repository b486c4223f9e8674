"""Streams the samples through the compiled float model, and makes a plan of what it saw."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxcc.base.options import Options
from onnxcc.base.sources import Source
from onnxcc.frontend import graph
from onnxcc.frontend.graph.extraction import cut_after
from onnxcc.runtime.model import Model
from onnxcc.tools.data.files import Sample
from onnxcc.tools.quantize.dataflow import activations
from onnxcc.tools.quantize.layers import Layer
from onnxcc.tools.quantize.plan import Plan
from onnxcc.tools.quantize.recipe import Recipe
from onnxcc.tools.quantize.samples import progress, run
from onnxcc.tools.quantize.scale_groups import Group
from onnxcc.tools.quantize.statistics import PatchStatistics, TensorStatistics


@dataclass(frozen=True)
class Engine:
    """Compiles the models that are made on the way. Their files stay in `folder`."""

    label: str
    options: Options
    folder: Path

    def compile(self, model: ir.Model, outputs: Iterable[str]) -> Model:
        """A copy of the model that gives these tensors."""
        copy, path = model.clone(), Path(tempfile.mkdtemp(dir=self.folder), "model.onnx")
        cut_after(copy, list(dict.fromkeys(outputs)), None)
        graph.save(copy, path)
        return Model(Source(self.label, path), self.options)


class Calibration:
    """What has been seen of the groups' tensors and of the layers' inputs."""

    def __init__(self, groups: Sequence[Group], samples: int) -> None:
        self._groups, self.samples = groups, samples
        self.tensors = {
            name: TensorStatistics(group.axis, samples)
            for group in groups
            for name in group.sources
        }
        self.patches = {
            layer: PatchStatistics(layer, samples) for group in groups for layer in group.readers
        }

    def watched(self) -> list[str]:
        """The tensors that the model must give."""
        return [*self.tensors, *(layer.input for layer in self.patches)]

    def observe(self, model: Model, samples: Iterable[Sample]) -> None:
        for sample in samples:
            values = run(model, sample)
            for name, seen in self.tensors.items():
                seen.add(values[name])
            for layer, patches in self.patches.items():
                patches.add(values[layer.input])

    def plan(self, model: ir.Model, layers: Sequence[Layer], recipe: Recipe) -> Plan:
        """It leaves out the groups that were empty or not finite, and the layers that read them."""
        plan = Plan(layers, activations(model.graph))
        for group in self._groups:
            if all(self.tensors[name].usable for name in group.sources):
                plan.add_group(group, self.tensors, model.graph, recipe)
        able = [layer for layer in self.patches if layer.input in plan.codings]
        for layer in progress(able, "Rounding the weights", len(able)):
            plan.add_layer(layer, self.patches[layer], recipe)
        return plan
