"""Turns traced tensors into a Program: chooses kernels, fusion, layouts and order."""

from onnxcc.lower.program import Program
from onnxcc.lower.steps import lower

__all__ = ["Program", "lower"]
