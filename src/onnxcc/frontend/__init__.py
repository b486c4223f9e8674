"""From an ONNX file to tensors with symbolic shapes: loading, operators, inference, simplifying."""
