"""Small ONNX models from their text form."""

import numpy as np
import onnx
import onnx.parser


def model_of(text, opset=20, **initializers):
    """`text` is a graph's signature and body, and then any functions of the domain `local`."""
    imports = f'"": {opset}, "local": 1, "ai.onnx.preview.training": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> graph {text}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(value), name)
        for name, value in initializers.items()
    )
    return model
