"""The records that describe how a core without float vectors multiplies bytes, and the plain way.

Each record is a tile of int32 sums that fits the core's registers. The kernels have a C form of
every tile, and a record may add assembly for the same function.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from onnxcc.targets.intrinsics import Intrinsic


@dataclass(frozen=True)
class ProductTile:
    """Some rows of activations by `columns` columns of weights, `depth` terms in each step.

    `layout` says how the rows are staged for it:

        bytes      as they are, `depth` of each row in turn; a single row is read in place
        halfwords  widened to 16 bits, for instructions that multiply two halves of a word at once
        pairs      two rows in each word, so that one 32-bit multiplication serves both

    With `overlaid`, the weights `a` and `b` of two columns are stored as the halfword `a + 256 * b`
    and multiplied as that. The sum for `b` is recovered at the end, if it fits in 24 bits.
    """

    layout: Literal["bytes", "halfwords", "pairs"]
    heights: tuple[int, ...]  # the tallest first; the others are for the last rows
    columns: int
    depth: int
    instructions: float  # for each multiply-add
    pitch: int = 32  # the columns of one call, which is the distance between its rows of sums
    overlaid: bool = False
    # Given the tile, one of its heights, and whether a row that is read in place is unsigned.
    assembly: Callable[[ProductTile, int, bool], Intrinsic] | None = field(default=None, repr=False)

    @property
    def rows(self) -> int:
        return self.heights[0]


@dataclass(frozen=True)
class DepthwiseTile:
    """One pixel of `lanes` channels. Weights of one byte must be above -128."""

    lanes: int
    weight_bytes: int
    instructions: float  # for each multiply-add
    assembly: Callable[[int], Intrinsic] | None = field(default=None, repr=False)  # given the taps


class Rounding(NamedTuple):
    """How a kernel's sums become bytes."""

    unsigned: bool
    saturates: bool  # whether the limits are the type's own
    ties: int | None  # the parity to which halves go; None where they are too rare to matter


@dataclass(frozen=True)
class IntegerUnit:
    """Among the tiles of each kind, one must take any weights."""

    products: tuple[ProductTile, ...]
    depthwise: tuple[DepthwiseTile, ...]
    # Given the distance between the copies of 16 bytes, and whether to flip their top bits.
    copy: Callable[[int, bool], Intrinsic] | None = None
    requantize: Callable[[Rounding], Intrinsic | None] = lambda rounding: None


# For a core with 16 registers or more, such as RISC-V and Xtensa.
PLAIN = IntegerUnit(
    (ProductTile("pairs", (4, 2), 2, 2, 2.4), ProductTile("bytes", (1,), 4, 4, 3.5)),
    (DepthwiseTile(4, 2, 4),),
)
