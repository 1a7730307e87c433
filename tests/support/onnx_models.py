"""Small ONNX models from their text form, and finite differences in onnxruntime."""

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


def slope_by_differences(objective, point, direction, step):
    """Of `objective(values by name)`, by the five-point rule."""

    def at(distance):
        moved = {name: x + distance * step * direction[name] for name, x in point.items()}
        return objective({name: x.astype(point[name].dtype) for name, x in moved.items()})

    return (8 * (at(1) - at(-1)) - (at(2) - at(-2))) / (12 * step)
