"""From an ONNX model to the IR."""
