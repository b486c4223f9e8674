"""`onnxcc inspect`: a model's shapes, requirements, coverage, schedule and memory."""
