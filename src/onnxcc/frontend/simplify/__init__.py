"""Folds, simplifies and lowers a model for other runtimes: ONNX in, valid ONNX out."""

from onnxcc.frontend.simplify.driver import simplify

__all__ = ["simplify"]
