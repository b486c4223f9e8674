"""The quantizer's options, declared once for the command line and for Python."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from onnxcc.base.errors import UsageError, quote

type Ranges = Literal["auto", "minmax", "percentile", "mse"]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to quantize. Bad values are refused on construction."""

    min_snr: float | None = None
    """The least signal to noise at every output, in dB. Layers stay in float until it is met."""

    all_integer: bool = False
    """Quantize every operator that can be, for processors that have only integers."""

    integer_io: bool = False
    """Make the inputs and outputs 8-bit integers too, each with a scale and a zero point."""

    io_type: Literal["int8", "uint8"] | None = None
    """The type of those integers, and of the activations. The default is int8."""

    keep_float: Sequence[str] = ()
    """Keep this layer in float. * matches any text."""

    ranges: Ranges = "auto"
    """How to choose each activation's range. auto is minmax with room for new data."""

    percentile: float = 99.999
    """The share of values that --ranges percentile leaves unclipped at each end."""

    no_equalization: bool = False
    """Do not even out the ranges of a tensor's channels."""

    no_correction: bool = False
    """Do not make up for rounding in the other weights and in the bias."""

    def __post_init__(self) -> None:
        if isinstance(self.keep_float, str):
            object.__setattr__(self, "keep_float", [self.keep_float])
        if self.ranges not in get_args(Ranges.__value__):
            raise UsageError(
                f"--ranges is {quote(self.ranges)}. Give auto, minmax, percentile or mse."
            )
        if not (isinstance(self.percentile, int | float) and 50 < self.percentile <= 100):
            raise UsageError(
                f"--percentile is {quote(self.percentile)}. Give a number above 50, up to 100."
            )
        floor = self.min_snr
        if not (floor is None or (isinstance(floor, int | float) and math.isfinite(floor))):
            raise UsageError(f"--min-snr is {quote(floor)}. Give a number of decibels, such as 30.")
        if self.all_integer and self.keep_float:
            raise UsageError("--all-integer keeps nothing in float. Leave out --keep-float.")
        if self.io_type not in (None, "int8", "uint8"):
            raise UsageError(f"--io-type is {quote(self.io_type)}. Give int8 or uint8.")
        if self.io_type and not self.integer_io:
            raise UsageError("--io-type is the type for --integer-io. Give that too.")

    @property
    def signed(self) -> bool:
        """Whether the activations are int8, and not uint8."""
        return self.integer_io and self.io_type != "uint8"
