"""Limits on the models that onnxcc accepts. Each limit on size is far above any real model."""

FIRST_OPSET = 7
LAST_OPSET = 29
"""The versions of ONNX's operators that the definitions were written for."""

MAX_NODES = 1_000_000
"""Nodes in all graphs together, once local functions are inlined."""

MAX_NESTING = 24
"""Graphs within graphs, and function calls within function calls."""

MAX_RANK = 32
"""Axes of one tensor."""

MAX_TENSOR_BYTES = 16 * 2**30
"""Bytes of one stored tensor."""

MAX_FILE_BYTES = 2**31 - 1
"""Bytes of the model file itself, without external data. This is protobuf's own limit."""

MAX_SIZE = 2**31 - 1
"""Length of one axis."""
