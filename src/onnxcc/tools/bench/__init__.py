"""`onnxcc bench`: run time and peak memory, beside other engines."""
