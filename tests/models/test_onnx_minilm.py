"""`pullback grad` on a published file, against finite differences in onnxruntime on 4 threads."""

import re

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx_running import OnnxFile, random_array

from pullback.cli import main

pytestmark = pytest.mark.models


def slope_by_differences(objective, point, direction, step):
    """Of `objective(values by name)`, by the five-point rule."""

    def at(distance):
        moved = {name: x + distance * step * direction[name] for name, x in point.items()}
        return objective({name: x.astype(point[name].dtype) for name, x in moved.items()})

    return (8 * (at(1) - at(-1)) - (at(2) - at(-2))) / (12 * step)


def test_minilm_matches_finite_differences(tmp_path):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    assert main(["grad", path, "-o", str(tmp_path / "grad.onnx")]) == 0
    file, random = OnnxFile(tmp_path / "grad.onnx"), np.random.default_rng(0)
    model = onnx.load(path)
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
    del weights["embeddings.position_ids"]
    # The original, with its weights as inputs so that they can be moved.
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape)
        for name, x in weights.items()
    )
    original = OnnxFile(model)
    # Every tensor lies in one group. Along the gradient's signs, no error can cancel.
    groups = ["word_embeddings", "position|token_type", "LayerNorm", "(?<!Norm).bias", "MatMul"]
    for batch, length in [(1, 3), (3, 17), (2, 40)]:
        tokens = random.integers(1000, 1020, (batch, length))  # with many repeats
        mask = (np.arange(length) < random.integers(2, length + 1, (batch, 1))).astype("int64")
        inputs, seed = (tokens, mask, tokens % 2), random_array(batch, length, 384)
        got = file(*inputs, seed)
        assert list(got) == ["last_hidden_state", *(f"{name}_grad" for name in weights)]

        def objective(moved, inputs=inputs, seed=seed):
            return np.vdot(original(*inputs, **moved)["last_hidden_state"], seed.astype(float))

        for group in groups:
            point = {name: x for name, x in weights.items() if re.search(group, name)}
            way = {name: np.sign(got[f"{name}_grad"]) for name in point}
            slope = sum(np.abs(got[f"{name}_grad"]).sum(dtype=float) for name in point)
            step = 2.0 ** -round(np.log2(slope))  # a power of two, which float32 adds exactly
            measured = slope_by_differences(objective, point, way, step)
            print(f"{batch}×{length} {group}: off by {abs(measured / slope - 1):.1e}")
            assert measured == pytest.approx(slope, rel=5e-4), group
