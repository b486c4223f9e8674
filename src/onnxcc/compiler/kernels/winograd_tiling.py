"""A way to cut a convolution into Winograd tiles and blocks of them, and what that would cost."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from onnxcc.base.dtypes import FLOAT16, DType
from onnxcc.compiler.kernels.bandwidth import with_weight_traffic
from onnxcc.compiler.kernels.kernel import round_up
from onnxcc.compiler.kernels.packing import Panels
from onnxcc.compiler.kernels.problems import Conv2d, typical
from onnxcc.compiler.kernels.winograd_matrices import MOST_POINTS, Algorithm, algorithm
from onnxcc.loops import Window

# Tiles in a block, when the weights come from the second-level cache, the third, and memory.
_FEW, _SOME, _MANY = 20, 30, 50
_NOISIEST = 1e5  # keeps a layer's largest rounding error under 1e-5 of its largest output
_NOISIEST_HALF = 60  # times the variance of a plain sum's errors, in float16
_STAGE = 2.5  # staging takes so much longer here, where its rows are not in the nearest cache


@dataclass(frozen=True)
class Tiling:
    conv: Conv2d
    panels: Panels
    down: Algorithm
    across: Algorithm

    def _tiles(self, scale: float) -> float:
        along = _along(self.conv.y, self.down, scale) * _along(self.conv.x, self.across, scale)
        return typical(self.conv.batch) * along

    @property
    def points(self) -> int:
        return self.down.points * self.across.points

    @property
    def products(self) -> int:
        return self.down.products * self.across.products

    @property
    def pitch(self) -> int:
        """The channels of one product, in whole vectors."""
        return round_up(self.conv.channels, self.panels.spec.target.lanes)

    @property
    def narrows(self) -> bool:
        """Whether the input transform is in float16."""
        return self.panels.spec.source == FLOAT16

    @property
    def step(self) -> int:
        """The floats whose room one product takes."""
        return self.pitch // (1 + self.narrows)

    @property
    def channels(self) -> int:
        """Products that add up lie in one row, so what pads each is multiplied too."""
        whole = self.points == self.products and self.conv.channels % self.panels.spec.group == 0
        return self.conv.channels if whole else self.pitch

    @cached_property
    def depths(self) -> tuple[int, ...]:
        """Of each point's matrix product."""
        return tuple(
            self.channels * (1 + (row < self.down.doubled)) * (1 + (column < self.across.doubled))
            for row in range(self.down.points)
            for column in range(self.across.points)
        )

    @property
    def weight_bytes(self) -> int:
        """Of one group."""
        size = self.panels.spec.right.itemsize
        return size * self.products * self.channels * self.panels.padded_columns

    @cached_property
    def most(self) -> int:
        """Tiles in a block: few while the weights stay close, else enough to pay for them."""
        core, rows, tiles = self.panels.spec.target.core, self.panels.rows, round(self._tiles(1))
        tile_bytes = 4 * (self.products * self.step + self.points * self.panels.width)
        if self.weight_bytes <= core.l2 // 2:
            most = max(min(core.l2 // 4 // tile_bytes, _FEW), rows)
        else:
            most = max(
                core.l2 // 2 // tile_bytes, _SOME if self.weight_bytes < core.l3 // 4 else _MANY
            )
        blocks = max(round(tiles / most), 1)
        if isinstance(self.conv.pixels, int):
            return min(round_up(-(-tiles // blocks), rows), tiles)
        return round_up(max(most - rows // 2, tiles * (blocks == 1)), rows)

    @cached_property
    def together(self) -> int:
        """The panels that take each point's rows in turn, so that one staging serves them all."""
        panels = self.panels
        if not panels.spec.stages(self.channels):
            return 1
        room = panels.spec.target.core.l2 * 3 // 5 // (4 * self.most * self.points * panels.width)
        count = typical(panels.count)
        return -(-count // -(-count // max(room, 128 // panels.width)))

    def cycles(self, scale: float) -> float:
        """With each side that is not fixed at `scale` times its reference size."""
        tiles, panels, core = self._tiles(scale), self.panels, self.panels.spec.target.core
        passes = math.ceil(tiles / self.most)
        rows, depth = round(tiles / passes), round(self.products * self.channels / self.points)
        products = tiles * self.points * (panels.cycles(rows, depth) + 10) / rows
        stagings = self.points * -(-typical(panels.count) // self.together)
        transforms = self._transform_cycles + stagings * panels.spec.stage_cycles(depth) * _STAGE
        products = with_weight_traffic(core, self.conv.cached, products, self.weight_bytes, passes)
        return self.conv.groups * (products + tiles * transforms)

    @cached_property
    def _transform_cycles(self) -> float:
        """For one tile."""
        down, across, lanes = self.down, self.across, self.panels.spec.target.lanes
        stores = down.products * (across.inputs + across.products)
        before = down.input_program.additions * across.inputs
        before += across.input_program.additions * down.products
        loads = down.points * (across.points + across.outputs)
        after = across.output_program.additions * down.points
        after += down.output_program.additions * across.outputs
        inputs, outputs = (
            self.pitch / lanes * (0.75 if self.narrows else 1),
            self.panels.padded_columns / lanes,
        )
        return inputs * (1.2 * stores + before / 4) + outputs * (loads / 2 + after / 3 + 20) + 100


def _along(axis: Window, way: Algorithm, scale: float) -> float:
    """The tiles along an axis. A size that is not fixed wastes half of one on average."""
    step = way.outputs * axis.dilation
    if isinstance(axis.count, int):
        return -(-axis.count // step) * axis.dilation
    waste = 0 if axis.count % step == 0 else (step - 1) / 2
    return max((typical(axis.count) * scale + waste) / step, 1) * axis.dilation


def noise(conv: Conv2d, down: Algorithm, across: Algorithm) -> float:
    """The variance of rounding errors, which grows with the tile and the length of the sums."""
    return down.noise * across.noise * conv.channels


def tiles(conv: Conv2d, dtype: DType) -> Iterator[tuple[Algorithm, Algorithm]]:
    """The algorithms down and across that can do a convolution accurately enough."""

    def algorithms(axis: Window) -> list[Algorithm]:
        if axis.stride > 2 or (axis.stride > 1 and axis.dilation > 1):
            return []
        found = (algorithm(outputs, axis.kernel, axis.stride) for outputs in range(1, MOST_POINTS))
        return list(filter(None, found))

    for down in algorithms(conv.y):
        for across in algorithms(conv.x):
            square = down.outputs == across.outputs or conv.y.kernel != conv.x.kernel
            tolerable = dtype != FLOAT16 or down.noise * across.noise <= _NOISIEST_HALF
            if square and tolerable and noise(conv, down, across) <= _NOISIEST:
                yield down, across
