"""Forms of definition that kernel generators and the memory planner recognise.

A structure is a hint: the tensor that carries one keeps its plain definition, which is used when
no generator claims it and which the generators are tested against.
"""

from __future__ import annotations

from dataclasses import dataclass

from onnxcc.loops.tensor import Tensor
from onnxcc.symbolic import Dim


@dataclass(frozen=True, eq=False)
class Convolution:
    """`input` [N, C, ...] with `weights` [M, C/groups, ...] gives [N, M, ...]; no bias.

    An input of bytes gives int32 sums of its distances from `zero`, and has int32 weights.
    """

    input: Tensor
    weights: Tensor
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[Dim, ...]  # before each spatial axis
    groups: int
    zero: int = 0


@dataclass(frozen=True, eq=False)
class Product:
    """`left` [..., M, K] by `right`, which is [K, N] or has the same batch axes as `left`.

    `zero` is as for a convolution.
    """

    left: Tensor
    right: Tensor
    zero: int = 0


@dataclass(frozen=True, eq=False)
class Dequantized:
    """`(values - zero) * scale`, or without a scale the integer difference. Both broadcast."""

    values: Tensor
    zero: Tensor | None
    scale: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Quantized:
    """The nearest steps to `source`, for a single `scale` and a single `zero`."""

    source: Tensor
    zero: Tensor
    scale: Tensor


@dataclass(frozen=True, eq=False)
class Concatenation:
    parts: tuple[Tensor, ...]
    axis: int
