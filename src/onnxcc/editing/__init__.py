"""A model as a graph to query, edit and save, which is what `onnxcc.load` gives."""

from onnxcc.editing.graph import Graph, Simplification, load, simplified
from onnxcc.editing.matching import Match

__all__ = ["Graph", "Match", "Simplification", "load", "simplified"]
