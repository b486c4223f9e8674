"""Kernels for bytes on cores without float vectors. They use no floating point.

A layer takes four stages, each a function that all the layers of a model share:

    gather      copies the input under some output pixels into a band, with its padding
    stage       puts a few rows into the layout that the multiplying instructions want
    multiply    makes a tile of int32 sums
    requantize  turns the sums into bytes, in fixed point
"""

from onnxcc.compiler.kernels.integer.kernels import IntegerKernel, for_convolution, for_matmul
from onnxcc.compiler.kernels.integer.scaling import Scaling

__all__ = ["IntegerKernel", "Scaling", "for_convolution", "for_matmul"]
