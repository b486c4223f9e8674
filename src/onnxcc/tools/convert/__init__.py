"""Writes a model for other runtimes: a .tflite file for LiteRT or Arm NN, or IR for OpenVINO."""

from onnxcc.tools.convert.driver import SUFFIXES, Conversion, convert, litert_for

__all__ = ["SUFFIXES", "Conversion", "convert", "litert_for"]
