"""A way to cut a convolution into Winograd tiles and blocks of them, and what that would cost."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from onnxcc.kernels.arithmetic import Arithmetic
from onnxcc.kernels.interface import round_up, typical
from onnxcc.kernels.panels import Panels
from onnxcc.kernels.planar import Axis, Planar
from onnxcc.kernels.traffic import Traffic
from onnxcc.kernels.transforms import MOST_POINTS, Algorithm, algorithm

# Tiles in a block, when the weights come from the second-level cache, the third, and memory.
_FEW, _SOME, _MANY = 20, 30, 50
_NOISIEST = 1e5  # keeps a layer's largest rounding error under 1e-5 of its largest output
_STAGE = 2.5  # staging takes so much longer here, where its rows are not in the nearest cache


@dataclass(frozen=True)
class Tiling:
    traffic: Traffic
    arithmetic: Arithmetic
    conv: Planar
    down: Algorithm
    across: Algorithm

    def _tiles(self, scale: float) -> float:
        along = _along(self.conv.y, self.down, scale) * _along(self.conv.x, self.across, scale)
        return typical(self.conv.batch) * along

    @cached_property
    def tiles(self) -> int:
        """At the reference size."""
        return round(self._tiles(1))

    @property
    def points(self) -> int:
        return self.down.points * self.across.points

    @property
    def products(self) -> int:
        return self.down.products * self.across.products

    @property
    def noise(self) -> float:
        """The variance of rounding errors, which grows with the tile and the length of the sums."""
        return self.down.noise * self.across.noise * self.conv.channels

    @property
    def pitch(self) -> int:
        """The channels of one product, in whole vectors."""
        return round_up(self.conv.channels, self.traffic.target.lanes)

    @property
    def channels(self) -> int:
        """Products that add up lie in one row, so what pads each is multiplied too."""
        return self.conv.channels if self.points == self.products else self.pitch

    @cached_property
    def depths(self) -> list[int]:
        """Of each point's matrix product."""
        return [
            self.channels * (1 + (row < self.down.doubled)) * (1 + (column < self.across.doubled))
            for row in range(self.down.points)
            for column in range(self.across.points)
        ]

    @cached_property
    def panels(self) -> Panels:
        return Panels.best(self.arithmetic, self.conv.filters, min(self.tiles, 20), self.depths[0])

    @property
    def weight_bytes(self) -> int:
        return 4 * self.products * self.channels * self.panels.padded_columns

    @cached_property
    def most(self) -> int:
        """Tiles in a block: few while the weights stay close, else enough to pay for them."""
        target, rows = self.traffic.target, self.panels.rows
        tile_bytes = 4 * (self.products * self.pitch + self.points * self.panels.width)
        if self.weight_bytes <= target.l2 // 2:
            most = max(min(target.l2 // 4 // tile_bytes, _FEW), rows)
        elif self.weight_bytes < target.l3 // 4:
            most = max(target.l2 // 2 // tile_bytes, _SOME)
        else:
            most = max(target.l2 // 2 // tile_bytes, _MANY)
        blocks = max(round(self.tiles / most), 1)
        if all(isinstance(size, int) for size in self.conv.result.shape):
            return min(round_up(-(-self.tiles // blocks), rows), self.tiles)
        return round_up(max(most - rows // 2, self.tiles * (blocks == 1)), rows)

    @cached_property
    def together(self) -> int:
        """The panels that take each point's rows in turn, so that one staging serves them all."""
        panels = self.panels
        if not self.arithmetic.stages(self.channels):
            return 1
        room = self.traffic.target.l2 * 3 // 5 // (4 * self.most * self.points * panels.width)
        count = typical(panels.count)
        return -(-count // -(-count // max(room, 128 // panels.width)))

    @property
    def cycles(self) -> float:
        return self.cycles_at(1)

    def cycles_at(self, scale: float) -> float:
        """With each side that is not fixed at `scale` times its reference size."""
        tiles, panels = self._tiles(scale), self.panels
        passes = math.ceil(tiles / self.most)
        rows, depth = round(tiles / passes), round(self.products * self.channels / self.points)
        products = tiles * self.points * (panels.cycles(rows, depth) + 10) / rows
        stagings = self.points * -(-typical(panels.count) // self.together)
        transforms = (
            self._transform_cycles + stagings * self.arithmetic.stage_cycles(depth) * _STAGE
        )
        weighed = self.traffic.overlapped(products, self.weight_bytes, passes)
        return self.conv.groups * (weighed + tiles * transforms)

    @cached_property
    def _transform_cycles(self) -> float:
        """For one tile."""
        down, across, lanes = self.down, self.across, self.traffic.target.lanes
        stores = down.products * (across.inputs + across.products)
        forth = down.operations[0] * across.inputs + across.operations[0] * down.products
        loads = down.points * (across.points + across.outputs)
        back = across.operations[1] * down.points + down.operations[1] * across.outputs
        inputs, outputs = self.pitch / lanes, self.panels.padded_columns / lanes
        return inputs * (1.2 * stores + forth / 4) + outputs * (loads / 2 + back / 3 + 20) + 100


def _along(axis: Axis, way: Algorithm, scale: float) -> float:
    """The tiles along an axis. A size that is not fixed wastes half of one on average."""
    step = way.outputs * axis.dilation
    if isinstance(axis.count, int):
        return -(-axis.count // step) * axis.dilation
    waste = 0 if axis.count % step == 0 else (step - 1) / 2
    return max((typical(axis.count) * scale + waste) / step, 1) * axis.dilation


def _algorithms(axis: Axis) -> list[Algorithm]:
    if axis.stride > 2 or (axis.stride > 1 and axis.dilation > 1):
        return []
    found = (algorithm(outputs, axis.kernel, axis.stride) for outputs in range(1, MOST_POINTS))
    return [way for way in found if way]


def tilings(traffic: Traffic, arithmetics: Sequence[Arithmetic], conv: Planar) -> Iterator[Tiling]:
    for down in _algorithms(conv.y):
        for across in _algorithms(conv.x):
            if down.outputs == across.outputs or conv.y.kernel != conv.x.kernel:
                found = (Tiling(traffic, way, conv, down, across) for way in arithmetics)
                yield from (tiling for tiling in found if tiling.noise <= _NOISIEST)
