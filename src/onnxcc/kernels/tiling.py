"""A way to cut a convolution into Winograd tiles and blocks of them, and what that would cost."""

from __future__ import annotations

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
_PTS = 8


@dataclass(frozen=True)
class Tiling:
    traffic: Traffic
    arithmetic: Arithmetic
    conv: Planar
    down: Algorithm
    across: Algorithm
    tiles: int  # at the reference size
    fixed: bool  # whether that is the only size

    @property
    def points(self) -> int:
        return self.down.points * self.across.points

    @property
    def products(self) -> int:
        return self.down.products * self.across.products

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
        most = round_up(most - rows // 2, rows)
        if self.tiles <= most and not self.fixed:
            return most
        blocks = max(round(self.tiles / most), 1)
        return (
            min(round_up(-(-self.tiles // blocks), rows), self.tiles)
            if self.fixed or blocks > 1
            else round_up(self.tiles, rows)
        )

    @cached_property
    def together(self) -> int:
        """The panels that take each point's rows in turn, so that one staging serves them all."""
        panels = self.panels
        if not self.arithmetic.stages(self.channels):
            return 1
        room = self.traffic.target.l2 * 3 // 5 // (4 * self.most * self.points * panels.width)
        count = typical(panels.count)
        return -(-count // -(-count // max(room, 128 // panels.width)))

    @cached_property
    def cycles(self) -> float:
        conv, down, across, panels = self.conv, self.down, self.across, self.panels
        rows, lanes = min(self.most, self.tiles), self.traffic.target.lanes
        tiles = self.tiles * _slack(conv.y, down) * _slack(conv.x, across)
        depth = round(self.products * self.channels / self.points)
        products = tiles * self.points * (panels.cycles(rows, depth) + 10) / rows
        stagings = self.points * -(-typical(panels.count) // self.together)
        stores = down.products * (across.inputs + across.products)
        forth = down.operations[0] * across.inputs + across.operations[0] * down.products
        loads = down.points * (across.points + across.outputs)
        back = across.operations[1] * down.points + down.operations[1] * across.outputs
        transforms = tiles * (
            self.pitch / lanes * (1.2 * stores + forth / 4)
            + stagings * self.arithmetic.stage_cycles(depth) * 1.3
            + panels.padded_columns / lanes * (loads / 2 + back / 3 + 20)
            + 100
        )
        passes = -(-self.tiles // self.most)
        weighed = self.traffic.overlapped(products, self.weight_bytes, passes)
        return conv.groups * (weighed + transforms)


def _along(axis: Axis, way: Algorithm) -> int:
    return -(-typical(axis.count) // (way.outputs * axis.dilation)) * axis.dilation


def _slack(axis: Axis, way: Algorithm) -> float:
    """A size that is not fixed wastes half a tile on average, whatever the reference size does."""
    step = way.outputs * axis.dilation
    if isinstance(axis.count, int) or axis.count % step == 0:
        return 1
    return 0.5 + (typical(axis.count) + (step - 1) / 2) / way.outputs / _along(axis, way) / 2


def _algorithms(axis: Axis) -> list[Algorithm]:
    if axis.stride > 2 or (axis.stride > 1 and axis.dilation > 1):
        return []
    found = (algorithm(outputs, axis.kernel, axis.stride) for outputs in range(1, MOST_POINTS))
    return [way for way in found if way and way.points <= _PTS]


def tilings(traffic: Traffic, arithmetics: Sequence[Arithmetic], conv: Planar) -> Iterator[Tiling]:
    images = typical(conv.batch)
    fixed = all(isinstance(size, int) for size in conv.result.shape)
    for down in _algorithms(conv.y):
        for across in _algorithms(conv.x):
            if down.outputs == across.outputs or conv.y.kernel != conv.x.kernel:
                tiles = images * _along(conv.y, down) * _along(conv.x, across)
                for arithmetic in arithmetics:
                    yield Tiling(traffic, arithmetic, conv, down, across, tiles, fixed)
