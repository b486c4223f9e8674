"""Computes every scale, zero point and integer weight from the calibration statistics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxcc.base.dtypes import Array
from onnxcc.tools.quantize.equalization import Equalizer, aligned, equalize
from onnxcc.tools.quantize.gptq import InputStats, Int8Weights, round_layer
from onnxcc.tools.quantize.layers import LinearLayer, kind
from onnxcc.tools.quantize.ranges import Grid, choose_grid
from onnxcc.tools.quantize.recipe import Recipe
from onnxcc.tools.quantize.scale_groups import ScaleGroup
from onnxcc.tools.quantize.statistics import ChannelStats, PatchStatistics, TensorStatistics

# Integer runtimes such as LiteRT prescribe these.
_FIXED_GRIDS = {
    "Sigmoid": Grid(1 / 256, 0),
    "Softmax": Grid(1 / 256, 0),
    "Tanh": Grid(1 / 128, 128),
}
# Past these inputs the results do not change on those grids.
_SATURATED = {"Sigmoid": 6.3, "Tanh": 3.2}


@dataclass(frozen=True)
class Encoding:
    """How one activation is quantized to 8 bits."""

    group: ScaleGroup
    grid: Grid
    equalizer: Equalizer
    mean_error: Array
    """The mean error of each channel's rounding."""


@dataclass
class Plan:
    """All quantization parameters. A layer whose input was not finite is not in `rounded`."""

    layers: Sequence[LinearLayer]
    activations: set[str]
    signed: bool
    """Whether activations are stored as int8: 128 less than on their grid."""
    encodings: dict[str, Encoding] = field(default_factory=dict)
    rounded: dict[LinearLayer, Int8Weights] = field(default_factory=dict)
    scaled: dict[LinearLayer, Equalizer] = field(default_factory=dict)
    """The layers into whose weights their output's equalizer is folded."""
    floors: dict[str, float] = field(default_factory=dict)
    """For the input of each Softmax, a value below which all give it a result of 0."""
    fills: dict[str, float] = field(default_factory=dict)
    """The value that stands for a mask's fill, in each tensor that holds one."""
    by_position: dict[str, tuple[int, list[Grid]]] = field(default_factory=dict)
    """The outputs that have a grid for each position along an axis."""

    def add_group(
        self,
        group: ScaleGroup,
        seen: Mapping[str, TensorStatistics],
        values: Mapping[str, ir.Value],
        recipe: Recipe,
    ) -> None:
        sources = [(seen[name], group.channels[name]) for name in group.sources if seen[name].folds]
        summary = ChannelStats.of([each for each, _ in sources], as_one=group.axis is None)
        # One sample cannot show how much a channel's range varies between samples.
        allowed = not recipe.no_equalization and all(each.folds > 1 for each, _ in sources)
        equalizer, low, high = equalize(group, summary, allowed)
        grid = Grid.covering(low, high)
        if recipe.ranges != "auto":
            grid = _grid(sources, equalizer, recipe)
        if recipe.all_integer and group.axis is None:
            grid = _fixed_grid(group, values) or self._trimmed(grid, group, values)
        if not equalizer.is_neutral:
            equalizer = aligned(equalizer, grid, [each.pixels for each, _ in sources])
        mean_error = np.zeros(len(summary.means))
        for each, channels in sources:
            pixels = equalizer[channels](each.pixels)
            mean_error[channels] = (grid.rounded(pixels) - pixels).mean(0)
        for name, channels in group.channels.items():
            self.encodings[name] = Encoding(group, grid, equalizer[channels], mean_error[channels])
        if not equalizer.is_neutral:
            for name, layer in group.producers.items():
                self.scaled[layer] = self.encodings[name].equalizer

    def _trimmed(self, grid: Grid, group: ScaleGroup, values: Mapping[str, ir.Value]) -> Grid:
        """A grid that reaches any mask's fill, and spends no steps where its readers are flat."""
        ends = [*grid.limits, *(self.fills[name] for name in group.channels if name in self.fills)]
        members = [values[name] for name in group.channels]
        spans = [
            self._span(node, str(value.name))
            for value in members
            for node in value.consumers()
            if node not in group.moves and kind(node) != "Shape"
        ]
        if not spans or any(value.is_graph_output() for value in members):
            spans.append((-math.inf, math.inf))
        limits = max(min(ends), np.min(spans)), min(max(ends), np.max(spans))
        return grid if limits == grid.limits else Grid.covering(*limits)

    def _span(self, reader: ir.Node, name: str) -> tuple[float, float]:
        """The values of a tensor between which a reader's result can change."""
        if kind(reader) == "Softmax":
            return self.floors.get(name, -math.inf), math.inf
        limit = _SATURATED.get(kind(reader), math.inf)
        return -limit, limit

    def parameters(self, layer: LinearLayer, equalized: bool) -> tuple[Array, Array]:
        """A layer's float weights and bias, for an input that is `equalized` or is not."""
        weights, bias = layer.weights, layer.bias.astype(np.float64)
        if equalized and not (before := self.encodings[layer.input].equalizer).is_neutral:
            bias += (weights.sum(3, np.float64) @ layer.by_input(before.shifts)[:, 0])[..., 0]
            weights = weights * layer.by_input(before.factors).astype(np.float32)
        if after := self.scaled.get(layer):
            bias = after(bias.ravel()).reshape(bias.shape)
            weights = weights / after.factors.reshape(*bias.shape, 1, 1).astype(np.float32)
        return weights, bias

    def add_layer(self, layer: LinearLayer, seen: PatchStatistics, recipe: Recipe) -> None:
        """Quantize a layer's weights and bias. All groups must have been added."""
        encoding, (weights, bias) = self.encodings[layer.input], self.parameters(layer, True)
        groups, rows, channels, taps = weights.shape

        def by_column(values: Array) -> Array:
            return np.resize(values, (groups, channels)).repeat(taps, 1)

        inputs = None
        if not recipe.no_correction:
            factors = by_column(encoding.equalizer.factors)
            if (covariance := seen.covariance()) is not None:
                covariance /= factors[:, :, None]
                covariance /= factors[:, None]
            mean = (seen.mean - by_column(encoding.equalizer.shifts)) / factors
            inputs = InputStats(mean, by_column(encoding.mean_error), covariance, seen.count)
        matrix = weights.reshape(groups, rows, -1)
        self.rounded[layer] = round_layer(matrix, bias, encoding.grid.scale, inputs)


def _fixed_grid(group: ScaleGroup, values: Mapping[str, ir.Value]) -> Grid | None:
    producers = {kind(values[name].producer()) for name in group.sources}
    return _FIXED_GRIDS.get(producers.pop()) if len(producers) == 1 else None


def _grid(
    sources: Sequence[tuple[TensorStatistics, Array]],
    equalizer: Equalizer,
    recipe: Recipe,
) -> Grid:
    values, counts = [], []
    for each, channels in sources:
        pixels, extremes = each.pixels, each.extremes()[0]
        values += [equalizer[channels](x).ravel() for x in (pixels, extremes)]
        counts += [np.full(pixels.size, each.elements / pixels.size), np.ones(extremes.size)]
    return choose_grid(np.concatenate(values), np.concatenate(counts), recipe)
