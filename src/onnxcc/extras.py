"""Imports optional dependencies, and adapts their settings and errors."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, cast

from onnxcc.base.errors import Error, UnsupportedError, UsageError, printable

ORIGINAL = "_before_onnxcc"  # the attribute in which `install` leaves the unchanged onnxruntime


def require_extra(module: str, extra: str) -> ModuleType:
    """Import a module, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"this needs the package {module}, which cannot be imported ({error}). "
            f'Install it with: pip install "onnxcc[{extra}]"'
        ) from error


def import_onnxruntime() -> ModuleType:
    """Import onnxruntime with its telemetry off, as it was before `onnxcc.session.install`."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    module = require_extra("onnxruntime", "onnxruntime")
    original: ModuleType | None = getattr(module, ORIGINAL, module)
    if original is None or module.__name__ != "onnxruntime":
        raise UsageError(
            "this needs the real onnxruntime, and onnxcc.session stands in its place. "
            'Install it with pip install "onnxcc[onnxruntime]", and use onnxcc.session.install().'
        )
    return original


def import_openvino() -> ModuleType:
    """Import OpenVINO without telemetry: None in `sys.modules` blocks that package's import."""
    sys.modules.setdefault("openvino_telemetry", cast(ModuleType, None))
    return require_extra("openvino", "openvino")


def onnxruntime_options(threads: int) -> Any:
    """`SessionOptions` without logging, since every failure is raised as well."""
    options = import_onnxruntime().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return options


def cause_of(error: Exception) -> str:
    """Another engine's message, on one line."""
    return printable(" ".join(str(error).split())[:400]) or type(error).__name__


@contextmanager
def engine_errors(prefix: str, kind: type[Error] = UnsupportedError) -> Iterator[None]:
    """Turn whatever another engine raises into an error of ours. Also works as a decorator."""
    try:
        yield
    except Error:
        raise
    except Exception as error:  # Their bindings' exceptions share no other base.
        raise kind(f"{printable(prefix)}: {cause_of(error)}") from error
