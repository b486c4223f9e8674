"""onnxruntime's exception types. A session's errors are of these as well as of onnxcc's."""

import sys
from functools import cache

from onnxcc.base.errors import Error

# Where onnxruntime keeps them.
MODULE = "onnxruntime.capi.onnxruntime_pybind11_state"
_NAMES = (
    "DeviceReset", "EPFail", "EngineError", "Fail", "InvalidArgument", "InvalidGraph",
    "InvalidProtobuf", "ModelLoadCanceled", "ModelLoaded", "ModelRequiresCompilation", "NoModel",
    "NoSuchFile", "NotFound", "NotImplemented", "RuntimeException",
)  # fmt: skip
TYPES: dict[str, type[Exception]] = {name: type(name, (Exception,), {}) for name in _NAMES}

type Kind = str | type[Exception]


def also(error: Error, *kinds: Kind) -> Error:
    """A copy of an error that is of further types too: Python's, or onnxruntime's by name."""
    base, earlier = getattr(error, "_parts", (type(error), ()))
    return _made(base, (*earlier, *kinds), error.args).with_traceback(error.__traceback__)


def _made(base: type[Error], kinds: tuple[Kind, ...], arguments: tuple[object, ...]) -> Error:
    real = sys.modules.get(MODULE)
    types = [TYPES[kind] if isinstance(kind, str) else kind for kind in kinds]
    types += [getattr(real, kind) for kind in kinds if isinstance(kind, str) and real]
    return _joined(base, kinds, tuple(dict.fromkeys(types)))(*arguments)  # type: ignore[arg-type]


@cache
def _joined(base: type[Error], kinds: tuple[Kind, ...], types: tuple[type, ...]) -> type[Error]:
    def reduce(error: Error) -> tuple[object, ...]:  # pickle cannot find the class by its name
        return _made, (base, kinds, error.args)

    members = {"__reduce__": reduce, "__module__": base.__module__, "_parts": (base, kinds)}
    return type(base.__name__, (base, *types), members)
