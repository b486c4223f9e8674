"""Operators that users define: over lazy tensors, as ONNX functions, in C or in NumPy.

from onnxcc.custom import Operators

operators = Operators()

@operators.op("Double", domain="example")
def double(x):
    return x.map(lambda value: 2 * value)
"""

from onnxcc.custom.c import CCall, Result, c_calls, call_c
from onnxcc.custom.functions import standard
from onnxcc.custom.numpy_ops import PythonCall, connect, python_calls
from onnxcc.custom.operators import Extended, Operators
from onnxcc.custom.plugins import load_plugins, with_plugins_loaded
from onnxcc.loops import Tensor, require

__all__ = [
    "CCall",
    "Extended",
    "Operators",
    "PythonCall",
    "Result",
    "Tensor",
    "c_calls",
    "call_c",
    "connect",
    "load_plugins",
    "python_calls",
    "require",
    "standard",
    "with_plugins_loaded",
]
