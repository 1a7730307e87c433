"""Write a CNN's whole training step as one ONNX file, with handwritten digits to train it on.

    python examples/onnx_training/export.py FOLDER
    python examples/onnx_training/train.py FOLDER

This half needs pullback, torch and scikit-learn. The other needs only onnxruntime and numpy.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import pullback as pb


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)

    digits = load_digits()
    images, labels = (digits.images[:, None] / 8 - 1).astype("float32"), digits.target
    np.savez(folder / "digits.npz", images=images, labels=labels)

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(512, 10),
    )
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.tensor(images[:8]), torch.tensor(labels[:8])
    pb.export_step(model, nn.functional.cross_entropy, optimizer, batch, folder / "step.onnx")

    # The same model for inference. Its weights can be overridden, by the same names.
    def is_wrong(logits, labels):
        return (logits.argmax(1) != labels).float().mean()

    pb.export_gradient(model.eval(), is_wrong, batch, folder / "error_rate.onnx")
    print(f"Wrote step.onnx, error_rate.onnx and digits.npz to {folder}")


if __name__ == "__main__":
    main()
