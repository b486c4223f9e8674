"""The ONNX-to-ONNX optimizer: constant folding, CSE, rewrite rules and legalization."""

from onnxcc.frontend.simplify.driver import simplify

__all__ = ["simplify"]
