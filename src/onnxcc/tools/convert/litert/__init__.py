"""Writes a model for LiteRT, with its built-in operators only."""

from onnxcc.tools.convert.litert.driver import lower
from onnxcc.tools.convert.litert.flatbuffer import serialize

__all__ = ["lower", "serialize"]
