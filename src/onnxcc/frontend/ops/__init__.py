"""Every operator, defined once as a function over lazy tensors. Importing a family registers it."""

from onnxcc.frontend.ops import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    blocks,
    control,
    convolution,
    creation,
    detection,
    einsum,
    gathering,
    legacy,
    linear,
    microsoft,
    movement,
    ngrams,
    normalization,
    packed,
    pooling,
    quantization,
    random,
    recurrent,
    reduction,
    refusals,
    resize,
    sampling,
    scanning,
    scattering,
    sequences,
    signal,
    sorting,
)
from onnxcc.frontend.ops.registry import BUILT_IN, Definition, Registry, Subgraph

__all__ = ["BUILT_IN", "Definition", "Registry", "Subgraph"]
