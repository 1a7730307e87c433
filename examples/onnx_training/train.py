"""Train the model that export.py wrote, with nothing but onnxruntime and numpy."""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime

EPOCHS, BATCH, HELD_OUT = 10, 32, 360


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder

    onnxruntime.set_default_logger_severity(3)  # it warns of each initializer that is an input
    step = onnxruntime.InferenceSession(folder / "step.onnx")
    error_rate = onnxruntime.InferenceSession(folder / "error_rate.onnx")
    names = [output.name.removesuffix("_next") for output in step.get_outputs()[1:]]
    weights = [x.name for x in error_rate.get_overridable_initializers()]

    data, random = dict(np.load(folder / "digits.npz")), np.random.default_rng(0)
    test, training = np.split(random.permutation(len(data["labels"])), [HELD_OUT])

    def batch(rows):
        return {"input": data["images"][rows], "target": data["labels"][rows]}

    # Weights, batch-norm statistics and AdamW's moments. The file has their first values.
    state = {}
    for epoch in range(EPOCHS):
        schedule = {"group_0.lr": np.array(0.01 * (1 - epoch / EPOCHS))}
        for rows in np.array_split(random.permutation(training), len(training) // BATCH):
            key = {"random_key": np.array(random.integers(2**63))}
            loss, *new = step.run(None, batch(rows) | state | schedule | key)
            state = dict(zip(names, new, strict=True))
        (error,) = error_rate.run(["loss"], batch(test) | {name: state[name] for name in weights})
        print(f"Epoch {epoch + 1}: loss {loss:.3f}, test accuracy {1 - error:.1%}")
    np.savez(folder / "trained.npz", **state)


if __name__ == "__main__":
    main()
