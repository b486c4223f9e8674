"""An ONNX compiler: symbolic shapes, planned memory and fast generated C."""

import sys
from types import ModuleType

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
from onnxcc.errors import Error, InputError, ModelError, UnsupportedError, UsageError
from onnxcc.options import Options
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


class _Package(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        # Importing the subpackage `export` would put it in the place of the function.
        if not (name in __all__ and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
