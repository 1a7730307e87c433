"""ONNX export. Importing this package needs neither onnx nor onnxruntime; exporting does."""

from pullback.compiler.onnx.export import export_graph
from pullback.compiler.onnx.self_check import Oracle

__all__ = ["Oracle", "export_graph"]
