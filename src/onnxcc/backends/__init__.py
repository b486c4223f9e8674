"""Fallback engines for the nodes that onnxcc does not compile, used only when asked for.

model = onnxcc.compile("model.onnx", backends=["native", OnnxRuntime("CUDA")])
"""

from onnxcc.backends.engines import OnnxRuntime, OpenVINO
from onnxcc.backends.interface import Backend, Run
from onnxcc.backends.partitioning import Partition, partition
from onnxcc.backends.selection import NATIVE, choose

__all__ = [
    "NATIVE",
    "Backend",
    "OnnxRuntime",
    "OpenVINO",
    "Partition",
    "Run",
    "choose",
    "partition",
]
