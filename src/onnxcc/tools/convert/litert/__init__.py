"""Writes a model for LiteRT, with its built-in operators only."""

from onnxcc.tools.convert.litert.flatbuffer import serialize
from onnxcc.tools.convert.litert.lowering import lower

__all__ = ["lower", "serialize"]
