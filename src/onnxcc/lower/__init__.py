"""Turns traced tensors into a Program: chooses kernels, fusion, layouts and order."""

from onnxcc.lower.program import Program

__all__ = ["Program"]
