"""From the IR to an ONNX model."""
