"""The operators that onnxruntime's optimizer and quantizer leave in the files that they save."""

from onnxcc.frontend.ops.microsoft import attention, fused, group_query, quantized  # noqa: F401
