"""Writes a model as a standalone C project, and builds and runs such a project."""

from onnxcc.tools.export.c_project import export_c
from onnxcc.tools.export.project import Project

__all__ = ["Project", "export_c"]
