"""Folds, simplifies and lowers a model for other runtimes: ONNX in, valid ONNX out."""

from onnxcc.rewrite.simplifying import simplify

__all__ = ["simplify"]
