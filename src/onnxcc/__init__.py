"""An ONNX compiler: symbolic shapes, planned memory and fast generated C."""
