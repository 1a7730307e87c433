"""ONNX, in and out. The names here can be imported without onnx and onnxruntime."""

from pullback.compiler.onnx.export import export_graph
from pullback.compiler.onnx.self_check import Oracle
from pullback.compiler.onnx.standard import DEFAULT_OPSET

__all__ = ["DEFAULT_OPSET", "Oracle", "export_graph"]
