"""Shape and type inference, by tracing the operator definitions over a graph."""

from onnxcc.frontend.infer.facts import Facts, Specialize, infer

__all__ = ["Facts", "Specialize", "infer"]
