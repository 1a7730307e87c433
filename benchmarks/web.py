"""Modules for JavaScript in Node, against TensorFlow.js and onnxruntime-web. See web.mjs."""

from __future__ import annotations

import json
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

import pullback as pb
from benchmarks.tables import table

FOLDER = Path(__file__).parents[1] / "build" / "web"
PEERS = "@tensorflow/tfjs@4.22", "@tensorflow/tfjs-backend-wasm@4.22", "onnxruntime-web@1.31"
BATCH, CLASSES, LEARNING_RATE = 32, 10, 0.01


class Mean(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.mean(1)


def cnn() -> tuple[nn.Sequential, tuple[int, ...]]:
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, CLASSES)),
    )
    return model, (1, 28, 28)


def odd_cnn() -> tuple[nn.Sequential, tuple[int, ...]]:
    model = nn.Sequential(
        *(nn.Conv2d(3, 13, 5, stride=2), nn.ReLU(), nn.Conv2d(13, 27, 3), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Conv2d(27, 41, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(41 * 9 * 7, CLASSES)),
    )
    return model, (3, 45, 37)


def transformer() -> tuple[nn.Sequential, tuple[int, ...]]:
    layers = (nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True) for _ in range(2))
    return nn.Sequential(*layers, Mean(), nn.Linear(64, CLASSES)), (32, 64)


MODELS = [cnn, odd_cnn, transformer]


def report() -> Iterator[str]:
    prepare()
    return measure()


def prepare() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    options = "--prefix", FOLDER, "--no-package-lock", "--ignore-scripts", "--no-audit", "--silent"
    subprocess.run(["npm", "install", *options, *PEERS], check=True)
    # Node looks for packages beside the script.
    shutil.copy(Path(__file__).with_suffix(".mjs"), FOLDER)
    for make in MODELS:
        torch.manual_seed(0)
        (model, shape), name = make(), make.__name__
        x, y = torch.randn(BATCH, *shape), torch.randint(CLASSES, (BATCH,))
        optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
        pb.train_step(model, nn.functional.cross_entropy, optimizer, (x, y)).emit_js(FOLDER, name)
        names = {"input_names": ["input"], "output_names": ["output"], "dynamo": False}
        # With a fixed batch, onnxruntime folds all arithmetic on shapes.
        for count in (1, BATCH):
            torch.onnx.export(model.eval(), (x[:count],), FOLDER / f"{name}.{count}.onnx", **names)
        task = {
            "layers": [{"kind": type(x).__name__, **_geometry(x)} for x in model],
            "dims": x.shape,
            "x": x.flatten().tolist(),
            "y": y.tolist(),
            "output": model(x).tolist(),
            "losses": [[_eager_step(model, optimizer, x, y)] for _ in range(2)],
        }
        Path(FOLDER, f"{name}.json").write_text(json.dumps(task))


def measure() -> Iterator[str]:
    times = {
        make.__name__: json.loads(
            subprocess.check_output(["node", FOLDER / "web.mjs", make.__name__])
        )
        for make in MODELS
    }
    columns = "Step", "pullback, ms:", "TensorFlow.js cpu:", "wasm:", "wasm, completed:", "Ratio:"
    yield from table(columns, (_row(name, found["step"]) for name, found in times.items()))
    yield ""
    rows = (
        _row(f"{name}, batch {count}", found)
        for name in times
        for count, found in times[name]["predict"].items()
    )
    yield from table(("Prediction", "pullback, ms:", "onnxruntime-web:", "Ratio:"), rows)
    yield ""
    kilobytes = (
        f"{name} {sum((FOLDER / f'{name}.{x}').stat().st_size for x in ('mjs', 'wasm')) / 1e3:.0f}"
        for name in times
    )
    yield f"- Module and WebAssembly, with all four entry points, in KB: {', '.join(kilobytes)}."
    yield f"- Node {subprocess.check_output(['node', '--version'], text=True).strip()}, one thread."


def _geometry(layer: nn.Module) -> dict[str, int]:
    if isinstance(layer, nn.Conv2d):
        return {"stride": layer.stride[0], "pad": layer.padding[0]}
    is_encoder = isinstance(layer, nn.TransformerEncoderLayer)
    return {"heads": layer.self_attn.num_heads} if is_encoder else {}


def _eager_step(model, optimizer, x: torch.Tensor, y: torch.Tensor) -> float:
    optimizer.zero_grad()
    (loss := nn.functional.cross_entropy(model.train()(x), y)).backward()
    optimizer.step()
    return loss.item()


def _row(name: str, results: list[tuple[float | None, bool]]) -> list[str]:
    ours, *peers = (time for time, _ in results)
    cells = [
        "cannot" if time is None else f"{time:,.{0 if time > 100 else 2}f}" + " (wrong)" * is_wrong
        for time, is_wrong in results
    ]
    return [name, *cells, f"{min(filter(None, peers)) / ours:.1f}"]
