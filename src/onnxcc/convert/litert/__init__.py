"""Writes a model for LiteRT, with its built-in operators only."""

from onnxcc.convert.litert.flatbuffer import serialize
from onnxcc.convert.litert.lowering import lower

__all__ = ["lower", "serialize"]
