"""Runs the operator definitions over a graph, which gives its shapes, types and requirements."""

from onnxcc.frontend.infer.facts import Facts, Specialize, infer

__all__ = ["Facts", "Specialize", "infer"]
