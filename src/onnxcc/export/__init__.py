"""Writes a model as a standalone C project, and builds and runs such a project."""

from onnxcc.export.exporting import export_c
from onnxcc.export.project import Project

__all__ = ["Project", "export_c"]
