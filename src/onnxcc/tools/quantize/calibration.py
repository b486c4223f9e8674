"""Calibration: runs the float model on the samples, collects statistics, and derives a plan."""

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
from onnxcc.tools.quantize.layers import LinearLayer
from onnxcc.tools.quantize.plan import Plan
from onnxcc.tools.quantize.recipe import Recipe
from onnxcc.tools.quantize.samples import progress, run
from onnxcc.tools.quantize.scale_groups import ScaleGroup
from onnxcc.tools.quantize.statistics import PatchStatistics, TensorStatistics


@dataclass(frozen=True)
class TempCompiler:
    """Compiles intermediate models, whose files stay in `folder`."""

    label: str
    options: Options
    folder: Path

    def compile(self, model: ir.Model, outputs: Iterable[str]) -> Model:
        """Compile a copy of the model that has these tensors as its outputs."""
        copy, path = model.clone(), Path(tempfile.mkdtemp(dir=self.folder), "model.onnx")
        cut_after(copy, list(dict.fromkeys(outputs)), None)
        graph.save(copy, path)
        return Model(Source(self.label, path), self.options)


class Calibration:
    """Statistics of the scale groups' tensors, and of the layers' input patches."""

    def __init__(self, groups: Sequence[ScaleGroup], samples: int) -> None:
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
        """The tensors that the observed model must have as outputs."""
        return [*self.tensors, *(layer.input for layer in self.patches)]

    def observe(self, model: Model, samples: Iterable[Sample]) -> None:
        for sample in samples:
            values = run(model, sample)
            for name, seen in self.tensors.items():
                seen.add(values[name])
            for layer, patches in self.patches.items():
                patches.add(values[layer.input])

    def plan(self, model: ir.Model, layers: Sequence[LinearLayer], recipe: Recipe) -> Plan:
        """The plan, without the groups that were empty or not finite, or their layers."""
        plan = Plan(layers, activations(model.graph), recipe.signed)
        for group in self._groups:
            if all(self.tensors[name].usable for name in group.sources):
                plan.add_group(group, self.tensors, model.graph, recipe)
        able = [layer for layer in self.patches if layer.input in plan.encodings]
        for layer in progress(able, "Rounding the weights", len(able)):
            plan.add_layer(layer, self.patches[layer], recipe)
        return plan
