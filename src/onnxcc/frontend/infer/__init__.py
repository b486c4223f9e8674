"""Shape and type inference, by tracing the operator definitions over a graph."""

from onnxcc.frontend.infer.facts import Facts, Specialize
from onnxcc.frontend.infer.inference import infer

__all__ = ["Facts", "Specialize", "infer"]
