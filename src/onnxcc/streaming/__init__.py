"""Lowers a model with layers cut into bands: attention always, and for the least memory any."""

from onnxcc.streaming.attention import lower_for_speed
from onnxcc.streaming.steps import lower_for_memory

__all__ = ["lower_for_memory", "lower_for_speed"]
