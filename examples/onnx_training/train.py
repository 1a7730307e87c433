"""Train with the gradient graph that export.py wrote, with nothing but onnxruntime and numpy."""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import onnxruntime

BATCH, HELD_OUT, LR, MOMENTUM = 16, 256, 0.01, 0.9


class Trainer:
    def __init__(self, folder):
        onnxruntime.set_default_logger_severity(3)  # It warns of each initializer that is an input.
        self.session = onnxruntime.InferenceSession(folder / "grad.onnx")
        self.grads = [y.name for y in self.session.get_outputs() if y.name.endswith("_grad")]
        first = np.load(folder / "weights.npz")
        self.weights = {name: first[name] for name in (x.removesuffix("_grad") for x in self.grads)}
        self.velocities = list(map(np.zeros_like, self.weights.values()))

    def step(self, batch):
        loss, *grads = self.session.run(["loss", *self.grads], batch | self.weights)
        for weight, velocity, grad in zip(
            self.weights.values(), self.velocities, grads, strict=True
        ):
            velocity *= MOMENTUM
            velocity += grad
            weight -= np.multiply(velocity, LR, out=grad)
        return loss

    def scores(self, batch):
        return self.session.run(["scores"], batch | self.weights)[0]


def batches(folder):
    """Each is as long as its longest text."""
    texts = dict(np.load(folder / "texts.npz"))
    target = texts.pop("target")
    for first in range(0, len(target), BATCH):
        rows = slice(first, first + BATCH)
        length = texts["attention_mask"][rows].sum(1).max()
        yield {name: x[rows, :length] for name, x in texts.items()} | {"target": target[rows]}


def fit(trainer, folder):
    everything, times = list(batches(folder)), []
    test, training = everything[: HELD_OUT // BATCH], everything[HELD_OUT // BATCH :]
    for batch in training:
        start = time.perf_counter()
        loss = trainer.step(batch)
        times.append(time.perf_counter() - start)
        if len(times) % 5 == 0:
            print(f"Step {len(times)}: loss {loss:.6f}")
    print(f"Median step: {1000 * statistics.median(times):.1f} ms")
    right = sum((trainer.scores(batch).argmax(1) == batch["target"]).sum() for batch in test)
    print(f"Placed {right} of {HELD_OUT} new texts")


def given_folder():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="where export.py has written")
    return parser.parse_args().folder


if __name__ == "__main__":
    folder = given_folder()
    fit(trainer := Trainer(folder), folder)
    np.savez(folder / "trained.npz", **trainer.weights)
