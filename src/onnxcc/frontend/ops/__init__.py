"""Every operator, defined once as a function over lazy tensors. Importing a module registers it."""

from onnxcc.frontend.ops import (  # noqa: F401
    activations,
    arithmetic,
    convolution,
    creation,
    gathering,
    legacy,
    linear,
    movement,
    normalization,
    pooling,
    quantization,
    reduction,
    resize,
)
from onnxcc.frontend.ops.registry import BUILT_IN, Definition, Registry, Subgraph

# Most models need none of these, so they are imported on demand.
BUILT_IN.defer(
    f"{__name__}.{module}"
    for module in (
        *("attention", "blocks", "control", "detection", "einsum", "microsoft", "ngrams", "packed"),
        *("random", "recurrent", "refusals", "sampling", "scanning", "scattering", "sequences"),
        *("signal", "sorting", "ml", "mmdeploy", "qonnx", "tensorrt"),
    )
)

__all__ = ["BUILT_IN", "Definition", "Registry", "Subgraph"]
