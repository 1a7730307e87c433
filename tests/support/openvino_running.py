"""Run an ONNX file in OpenVINO, on the CPU and in float32."""

import sys

import onnx

# Without this package OpenVINO takes a stub that sends nothing, whichever its version.
sys.modules["openvino_telemetry"] = None

import openvino  # noqa: E402

CORE = openvino.Core()


def in_openvino(path, constant_weights=False):
    """A function from named inputs to named outputs. It feeds the file's defaults itself."""
    model = onnx.load(path)
    inputs = set() if constant_weights else {x.name for x in model.graph.input}
    defaults = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
    constants = [x for x in model.graph.initializer if x.name not in inputs]
    del model.graph.initializer[:]
    model.graph.initializer.extend(constants)
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 2}
    compiled = CORE.compile_model(CORE.read_model(model.SerializeToString()), "CPU", options)
    stored = {name: x.copy() for name, x in defaults.items() if name in inputs}

    def run(feed):
        results = compiled(stored | feed)
        return {y.name: results[i] for i, y in enumerate(model.graph.output)}

    return run
