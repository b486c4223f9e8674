"""Folds, simplifies and lowers a model for other runtimes: ONNX in, valid ONNX out."""

from onnxcc.frontend.simplify.simplifying import simplify

__all__ = ["simplify"]
