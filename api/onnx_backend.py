"""ONNX's own Backend API, on pullback's kernels.

    outputs = pullback.onnx_backend.prepare(onnx.load("model.onnx")).run([x])

`target` chooses another of pullback's targets than the device's own.
"""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from pullback.compiler.frontends.onnx.reading import read
from pullback.ir.errors import PullbackError, UnsupportedError
from pullback.onnx.session import Session

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

Model = onnx.ModelProto | str | os.PathLike[str]


class PreparedModel(base.BackendRep):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._outputs = base.namedtupledict("Outputs", session.output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` are in the model's order, or by name. So are the results, in one tuple."""
        if isinstance(inputs, np.ndarray):
            inputs = [inputs]
        return self._outputs(*self._session.run(inputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU"

    @classmethod
    def prepare(
        cls, model: Model, device: str = "CPU", *, target: str = "cpu", **kwargs: Any
    ) -> PreparedModel:
        if not cls.supports_device(device):
            raise UnsupportedError(f"expected the device CPU, got {device!r}")
        return PreparedModel(Session(read(model), target))

    @classmethod
    def is_compatible(cls, model: Model, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except PullbackError:
            return False
        return True

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: object = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        feed = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        graph = helper.make_graph(
            [node],
            node.op_type,
            [
                helper.make_tensor_value_info(
                    name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
                )
                for name, x in feed.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opset = kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
        return cls.run_model(model, feed, device, **kwargs)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
