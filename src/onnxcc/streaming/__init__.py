"""Lowers a model for the least memory: orders its layers, streams them, and works in place."""

from onnxcc.streaming.steps import lower_for_memory

__all__ = ["lower_for_memory"]
