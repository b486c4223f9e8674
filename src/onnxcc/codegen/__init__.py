"""Turns a Program into C text and a blob of weights."""

from onnxcc.codegen.source import Generated, generate

__all__ = ["Generated", "generate"]
