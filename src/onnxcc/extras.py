"""Imports of the packages that only an extra installs."""

from __future__ import annotations

import importlib
from types import ModuleType

from onnxcc.errors import UsageError


def require_extra(module: str, extra: str) -> ModuleType:
    """Import a module, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"this needs the package {module}, which cannot be imported ({error}). "
            f'Install it with: pip install "onnxcc[{extra}]"'
        ) from error
