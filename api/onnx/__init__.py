"""ONNX, in and out. The names here can be imported without onnx and onnxruntime."""

from pullback.compiler.export.standard import DEFAULT_OPSET
from pullback.onnx.export import export_graph
from pullback.onnx.self_check import Oracle

__all__ = ["DEFAULT_OPSET", "Oracle", "export_graph"]
