"""Load, repair, validate, edit and save onnx_ir models."""

from onnxcc.frontend.graph.cutting import Describe
from onnxcc.frontend.graph.preparing import Prepared, prepare
from onnxcc.frontend.graph.saving import save

__all__ = ["Describe", "Prepared", "prepare", "save"]
