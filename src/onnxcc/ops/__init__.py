"""Every operator, defined once as a function over lazy tensors. Importing a family registers it."""

from onnxcc.ops import (  # noqa: F401
    activations,
    arithmetic,
    control,
    convolution,
    creation,
    detection,
    gathering,
    linear,
    movement,
    normalization,
    pooling,
    quantization,
    reduction,
    resize,
    sorting,
)
from onnxcc.ops.registry import BUILT_IN, Definition, Registry, Subgraph

__all__ = ["BUILT_IN", "Definition", "Registry", "Subgraph"]
