"""A model as a graph to query, edit and save, which is what `onnxcc.load` gives."""

from onnxcc.tools.editing.graph import Graph, Simplification, load, simplified
from onnxcc.tools.editing.patterns import Match

__all__ = ["Graph", "Match", "Simplification", "load", "simplified"]
