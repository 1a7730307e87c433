"""`pullback demo`: train on scikit-learn's digits, then export and check the gradient graph."""

from __future__ import annotations

import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn.functional import cross_entropy

from pullback.backends.runtime.threads import thread_count
from pullback.export import export_gradient
from pullback.training import train_step

Batch: TypeAlias = tuple[torch.Tensor, torch.Tensor]
Step: TypeAlias = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

EPOCHS = 12
BATCH_SIZE = 64


def run(output: Path | None = None) -> None:
    console = Console(highlight=False, soft_wrap=True)
    torch.manual_seed(0)
    # Under a CPU quota, torch would otherwise race with more threads than it can use.
    torch.set_num_threads(thread_count())
    train, test = _digits()
    console.print(f"Handwritten digits: {len(train[0])} to train on, {len(test[0])} held out")
    model = _cnn()
    eager_model = copy.deepcopy(model)
    optimizer, eager_optimizer = _sgd(model), _sgd(eager_model)

    def eager_step(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        eager_optimizer.zero_grad()
        loss = cross_entropy(eager_model(x), y)
        torch.autograd.backward(loss)
        eager_optimizer.step()
        return loss.detach()

    start = time.perf_counter()
    with console.status("Compiling the training step"):
        example = train[0][:BATCH_SIZE], train[1][:BATCH_SIZE]
        step = train_step(model, cross_entropy, optimizer, example)
    console.print(f"Compiled forward, backward and update in {time.perf_counter() - start:.1f} s\n")

    ours = _train(console, "pullback", step, optimizer, train)
    theirs = _train(console, "eager torch", eager_step, eager_optimizer, train)
    console.print(
        f"\nTest accuracy: [bold]{_accuracy(model, test):.2%}[/] "
        f"(eager torch: {_accuracy(eager_model, test):.2%})"
    )
    console.print(
        f"Median step:   [bold]{ours * 1e3:.2f} ms[/] (eager torch: {theirs * 1e3:.2f} ms), "
        f"{theirs / ours:.2f}× its speed on {thread_count()} threads"
    )

    with tempfile.TemporaryDirectory() as scratch, console.status("Exporting the gradient graph"):
        # This raises unless the graph gives autograd's gradients for the held-out digits.
        export_gradient(model, cross_entropy, test, output or Path(scratch, "digits_grad.onnx"))
    saved = f"; saved as {output}" if output else ""
    console.print(f"ONNX gradient graph: matches autograd in onnxruntime{saved}", markup=False)


def _digits() -> tuple[Batch, Batch]:
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype("float32")
    parts = train_test_split(
        images, digits.target.astype("int64"), test_size=0.2, stratify=digits.target, random_state=0
    )
    train_x, test_x, train_y, test_y = map(torch.from_numpy, parts)
    return (train_x, train_y), (test_x, test_y)


def _cnn() -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(
        block(1, 32),
        block(32, 64),
        nn.MaxPool2d(2),
        block(64, 64),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )


def _sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)


def _train(
    console: Console, label: str, step: Step, optimizer: torch.optim.SGD, data: Batch
) -> float:
    """Returns the median seconds of a step. Every call sees the same batches."""
    x, y = data
    shuffle = torch.Generator().manual_seed(0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    seconds, starts = [], list(range(BATCH_SIZE, len(x), BATCH_SIZE))
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("epochs, loss {task.fields[loss]:.4f}")
    # Redrawing from a thread would take a core from the steps that are being timed.
    with Progress(f"{label:12}", *columns, console=console, auto_refresh=False) as progress:
        task = progress.add_task(label, total=EPOCHS, loss=float("nan"))
        for _ in range(EPOCHS):
            losses = []
            for chosen in torch.randperm(len(x), generator=shuffle).tensor_split(starts):
                batch = x[chosen], y[chosen]
                start = time.perf_counter()
                losses.append(step(*batch).item())
                seconds.append(time.perf_counter() - start)
            scheduler.step()
            progress.update(task, advance=1, loss=statistics.mean(losses), refresh=True)
    return statistics.median(seconds)


def _accuracy(model: nn.Module, data: Batch) -> float:
    with torch.no_grad():
        predictions = copy.deepcopy(model).eval()(data[0]).argmax(1)
    return float((predictions == data[1]).float().mean())
