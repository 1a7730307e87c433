"""Gradient graphs in onnxruntime: against their forward graphs, and against those of onnx-ad."""

from __future__ import annotations

import copy
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx_ad
import onnxruntime
import torch
import torchvision
from huggingface_hub import hf_hub_download
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference
from torch import nn

import pullback as pb
from benchmarks.contest import Run, median_seconds
from benchmarks.tables import table

Feed = Mapping[str, np.ndarray]

# In relative L2 norm over all gradients. In float32, ResNet-18 differs from itself by up to 0.6%.
AGREEMENT = 1e-2
SECONDS = 6

COLUMNS = (
    "Forward, ms",
    "Gradient, ms",
    "Ratio",
    "Frozen forward, ms",
    "Ratio",
    "Nodes",
    "onnx-ad, ms",
    "Nodes",
)


def _from_torch(model: nn.Module, x: torch.Tensor, folder: Path) -> tuple[Path, Feed]:
    path = folder / "model.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model.eval(), (x,), path, input_names=["input"], dynamo=False)
    return path, {"input": x.numpy()}


def _mlp(folder: Path) -> tuple[Path, Feed]:
    layers = nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    return _from_torch(nn.Sequential(*layers), torch.randn(256, 784), folder)


def _resnet18(folder: Path) -> tuple[Path, Feed]:
    model = torchvision.models.resnet18()
    # For running statistics, so that no two biases are equal.
    model(x := torch.randn(8, 3, 224, 224))
    return _from_torch(model, x, folder)


def _minilm(folder: Path) -> tuple[Path, Feed]:
    tokens = torch.randint(1000, 30000, (8, 128)).numpy()
    feed = {"input_ids": tokens, "attention_mask": tokens**0, "token_type_ids": tokens * 0}
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), feed


def _from_onnx(build: Callable[[Path], tuple[Path, Feed]]) -> Callable[[Path], list[str]]:
    def row(folder: Path) -> list[str]:
        path, feed = build(folder)
        command = "pullback", "grad", path, "-o", folder / "grad.onnx", "--no-check"
        subprocess.run([sys.executable, "-m", *command], check=True, stdout=subprocess.DEVNULL)
        frozen, gradient = onnx.load(path), onnx.load(folder / "grad.onnx")
        output, *gradients = (x.name for x in gradient.graph.output)
        names = [name.removesuffix("_grad") for name in gradients]
        forward = _with_inputs(frozen, names)
        seed = torch.randn(_runner(frozen, feed)()[0].shape).numpy()
        ours = _runner(gradient, {**feed, f"{output}_grad": seed})
        runs = {"forward": _runner(forward, feed), "frozen": _runner(frozen, feed), "ours": ours}
        try:
            rival = _onnx_ad(forward, names)
            stored = {x.name: x for x in frozen.graph.initializer}
            weights = {name: onnx.numpy_helper.to_array(stored[name]) for name in names}
            rivals_feed = {**feed, **weights, f"adj_{output}": seed[..., None]}
            runs["rival"] = _runner(rival, rivals_feed)
            # Its embeddings' gradients are ScatterND, whose threads race in onnxruntime.
            theirs = _runner(rival, rivals_feed, threads=1)()
        except Exception as error:  # neither it nor onnxruntime has one class of error
            runs.pop("rival", None)
            return [*_cells(runs, gradient), f"fails: {str(error)[:80]}", "–"]
        a, b = (np.concatenate([y.ravel() for y in ys[1:]]) for ys in (ours(), theirs))
        if not np.linalg.norm(a - b) <= AGREEMENT * np.linalg.norm(a):
            raise AssertionError(f"the gradients differ by {np.linalg.norm(a - b):.3g}")
        return [*_cells(runs, gradient), str(len(rival.graph.node))]

    return row


def _resnet18_in_training_mode(folder: Path) -> list[str]:
    """From torch, with its loss. onnx-ad refuses batch norm in this mode."""
    batch = torch.randn(8, 3, 224, 224), torch.randint(1000, (8,))
    path = folder / "grad.onnx"
    pb.export_gradient(torchvision.models.resnet18(), nn.functional.cross_entropy, batch, path)
    gradient, feed = onnx.load(path), {"input": batch[0].numpy(), "target": batch[1].numpy()}
    frozen = onnx.utils.Extractor(gradient).extract_model(list(feed), ["loss"])
    forward = _with_inputs(frozen, [x.name for x in gradient.graph.input if x.name not in feed])
    models = {"forward": forward, "frozen": frozen, "ours": gradient}
    runs = {name: _runner(model, feed) for name, model in models.items()}
    return [*_cells(runs, gradient), "–", "–"]


MODELS = {
    "mlp": _from_onnx(_mlp),
    "resnet18": _from_onnx(_resnet18),
    "resnet18.train": _resnet18_in_training_mode,
    "minilm": _from_onnx(_minilm),
}


def _with_inputs(model: onnx.ModelProto, weights: list[str]) -> onnx.ModelProto:
    """As in training: weights that can change, which onnxruntime may neither fold nor repack."""
    model = copy.deepcopy(model)
    stored = {x.name: x for x in model.graph.initializer}
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(name, stored[name].data_type, stored[name].dims)
        for name in weights
    )
    return model


def _onnx_ad(forward: onnx.ModelProto, weights: list[str]) -> onnx.ModelProto:
    """It differentiates by inputs without an initializer, and needs a new opset and all shapes."""
    recent = onnx.version_converter.convert_version(forward, 20)
    model = SymbolicShapeInference.infer_shapes(recent, auto_merge=True)
    others = [x for x in forward.graph.initializer if x.name not in weights]
    del model.graph.initializer[:]
    model.graph.initializer.extend(others)
    return onnx_ad.reverse(model, inputs=weights, layout="onnx")


def _runner(model: onnx.ModelProto, feed: Feed, threads: int | None = None) -> Run:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads or torch.get_num_threads()
    # Each session has its own threads, which must not spin while another is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, feed)


def _cells(runs: Mapping[str, Run], gradient: onnx.ModelProto) -> list[str]:
    ms = {name: 1e3 * time for name, time in median_seconds(runs, SECONDS).items()}
    return [
        f"{ms['forward']:.1f}",
        f"{ms['ours']:.1f}",
        f"{ms['ours'] / ms['forward']:.2f}×",
        f"{ms['frozen']:.1f}",
        f"{ms['ours'] / ms['frozen']:.2f}×",
        str(len(gradient.graph.node)),
        *([f"{ms['rival']:.1f}"] if "rival" in ms else []),
    ]


def report() -> Iterator[str]:
    yield f"onnxruntime {onnxruntime.__version__}.\n"
    yield from table(["Model", *(f"{name}:" for name in COLUMNS)], map(_row, MODELS))


def _row(name: str) -> list[str]:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        return [name, *MODELS[name](Path(folder))]
