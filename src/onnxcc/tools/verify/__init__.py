"""`onnxcc verify`: differential testing of a compiled model against onnxruntime."""
