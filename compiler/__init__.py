"""From graphs to programs: transforms, passes, lowering, and the bridges to torch and ONNX."""
