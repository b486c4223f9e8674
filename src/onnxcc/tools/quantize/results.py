"""The results of quantizing, as plain data."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxcc.frontend.graph.port_scales import PortScale


@dataclass(frozen=True)
class LayerChoice:
    """The precision chosen for a convolution, matrix product, recurrent layer or attention."""

    name: str
    op_type: str
    work: float
    """Its share of the multiplications of all such layers."""
    snr: float | None
    """The signal to noise at the worst output, in dB, with this layer alone in int8."""
    kept: str | None
    """Why it stays in float, if it does."""


@dataclass(frozen=True)
class Quantization:
    """The file that was written, and how close it comes to the float model."""

    path: Path
    accuracy: dict[str, float]
    """Signal to noise in dB, for each output and each part of a concatenated one."""
    top1: dict[str, float]
    """For each output that looks like a classifier's, the share of equal top classes."""
    calibrated_on: int
    judged_on: int
    """The count of samples behind `accuracy`. If 0, it is from the calibration samples."""
    layers: list[LayerChoice]
    scales: dict[str, PortScale]
    """The scale and zero point of each input and output that `integer_io` made an integer."""

    @property
    def snr(self) -> float:
        """The worst figure in `accuracy`."""
        return min(self.accuracy.values())

    @property
    def integer_work(self) -> float:
        """The share of the layers' multiplications that are in int8."""
        return sum(layer.work for layer in self.layers if not layer.kept)
