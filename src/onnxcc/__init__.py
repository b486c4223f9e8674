"""An ONNX compiler: symbolic shapes, planned memory and fast generated C."""

from onnxcc.api import (
    bench,
    compile,
    export,
    inspect,
    load,
    operators,
    quantize,
    run,
    simplify,
    verify,
)
from onnxcc.base.errors import Error, InputError, ModelError, UnsupportedError, UsageError
from onnxcc.base.options import Options
from onnxcc.session import (
    ExecutionMode,
    GraphOptimizationLevel,
    InferenceSession,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)

__all__ = [
    "Error",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InputError",
    "ModelError",
    "Options",
    "RunOptions",
    "SessionOptions",
    "UnsupportedError",
    "UsageError",
    "bench",
    "compile",
    "export",
    "get_available_providers",
    "get_device",
    "inspect",
    "load",
    "operators",
    "quantize",
    "run",
    "set_default_logger_severity",
    "simplify",
    "verify",
]
