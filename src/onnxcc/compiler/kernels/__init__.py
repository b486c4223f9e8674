"""Tuned code for matrix products and convolutions: candidates, their costs and their builders."""

from onnxcc.compiler.kernels.candidates import candidates
from onnxcc.compiler.kernels.kernel import Epilogue, Kernel, Operand

__all__ = ["Epilogue", "Kernel", "Operand", "candidates"]
