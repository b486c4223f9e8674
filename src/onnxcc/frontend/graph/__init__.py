"""Load, repair, validate, edit and save onnx_ir models."""

from onnxcc.frontend.graph.extraction import Describe
from onnxcc.frontend.graph.model_options import Prepared, prepare
from onnxcc.frontend.graph.writer import save

__all__ = ["Describe", "Prepared", "prepare", "save"]
