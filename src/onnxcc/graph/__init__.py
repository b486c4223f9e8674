"""Load, repair, validate, edit and save onnx_ir models."""

from onnxcc.graph.cutting import Describe
from onnxcc.graph.preparing import Prepared, prepare
from onnxcc.graph.saving import save

__all__ = ["Describe", "Prepared", "prepare", "save"]
