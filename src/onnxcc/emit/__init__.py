"""Writes C functions: loops over scalar expressions, vectorised for a target."""

from onnxcc.emit.buffers import Buffer, Space, View
from onnxcc.emit.function import Function
from onnxcc.emit.nest import Assignment, emit_nest

__all__ = ["Assignment", "Buffer", "Function", "Space", "View", "emit_nest"]
