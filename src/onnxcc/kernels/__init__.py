"""Generators of tuned C for the tensors that take most of the time, and their weight packing."""

from onnxcc.kernels.choice import choose_kernel
from onnxcc.kernels.interface import Kernel, Operand, Output

__all__ = ["Kernel", "Operand", "Output", "choose_kernel"]
