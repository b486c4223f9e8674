"""Imports of the packages that only an extra installs."""

from __future__ import annotations

import importlib
import os
import sys
from types import ModuleType
from typing import cast

from onnxcc.base.errors import UsageError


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
    """With its telemetry off."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return require_extra("onnxruntime", "onnxruntime")


def import_openvino() -> ModuleType:
    """With its telemetry off: a None among the modules bars that package's import."""
    sys.modules.setdefault("openvino_telemetry", cast(ModuleType, None))
    return require_extra("openvino", "openvino")
