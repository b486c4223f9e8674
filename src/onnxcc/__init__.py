"""An ONNX compiler: symbolic shapes, planned memory and fast generated C."""

from onnxcc.api import bench, compile, inspect, run, verify
from onnxcc.errors import Error, InputError, ModelError, UnsupportedError, UsageError
from onnxcc.options import Options

__all__ = [
    "Error",
    "InputError",
    "ModelError",
    "Options",
    "UnsupportedError",
    "UsageError",
    "bench",
    "compile",
    "inspect",
    "run",
    "verify",
]
