"""Code generation: builds the statements of a placed schedule, and prints them as C."""

from onnxcc.compiler.codegen.source import Generated, generate

__all__ = ["Generated", "generate"]
