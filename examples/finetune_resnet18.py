"""Fine-tune a pretrained ResNet-18's last block and a new head from an ONNX file, in C.

    python examples/finetune_resnet18.py FOLDER [--eager]

`pullback compile` makes a library of the file. c_training/train.c trains that on handwritten
digits, and then reads new ones. This needs cc, torchvision, onnxscript, huggingface_hub and
scikit-learn, and downloads 47 MB of weights once.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from torch.fx.experimental.optimization import fuse

SIDE, LR = 64, 0.002
TRAINED, BATCH, EPOCHS = 1500, 32, 3  # as in train.c


def pretrained_resnet18():
    model = torchvision.models.resnet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    model.fc = torch.nn.Linear(model.fc.in_features, 10)
    return model.eval()


def digits():
    data = load_digits()
    images = torch.tensor(data.images[:, None] / 8 - 1, dtype=torch.float32)
    return F.interpolate(images, SIDE, mode="bilinear").repeat(1, 3, 1, 1), torch.tensor(
        data.target
    )


def train_in_c(model, x, y, folder):
    def run(*command):
        subprocess.run(command, cwd=folder, check=True)

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "digits.data").write_bytes(x.numpy().tobytes() + y.numpy().tobytes())
    names = {"input_names": ["input"], "output_names": ["output"], "dynamic_shapes": [{0: "batch"}]}
    torch.onnx.export(model, (x[:2],), folder / "resnet18.onnx", verbose=False, **names)

    options = f"""-o . --emit c --name digits --entry-points predict
        --loss cross_entropy --optimizer momentum --lr {LR} --wrt layer4.1.* fc.*"""
    start = time.perf_counter()
    run(sys.executable, "-m", "pullback", "compile", "resnet18.onnx", *options.split())
    print(f"Compiled in {time.perf_counter() - start:.1f} s", flush=True)
    flags = f"-DCHANNELS=3 -DSIDE={SIDE} -I. -L. -ldigits -Wl,-rpath,$ORIGIN -o train"
    run("cc", Path(__file__).resolve().parent / "c_training" / "train.c", *flags.split())
    run("./train", "digits.data", "digits.safetensors", "trained.safetensors")


def train_in_torch(model, x, y):
    model = fuse(model)  # The exporter also folds batch norm into the convolutions.
    for name, weight in model.named_parameters():
        weight.requires_grad_(name.startswith(("layer4.1.", "fc.")))
    optimizer, times = torch.optim.SGD(model.parameters(), LR, momentum=0.9), []
    for _ in range(EPOCHS):
        for images, labels in zip(x[:TRAINED].split(BATCH), y[:TRAINED].split(BATCH), strict=True):
            start = time.perf_counter()
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(images), labels)).backward()
            optimizer.step()
            times.append(time.perf_counter() - start)
            if len(times) % 10 == 0:
                print(f"Step {len(times)}: loss {loss.item():.6f}")
        optimizer.param_groups[0]["lr"] /= 2
    print(f"Median step: {1000 * statistics.median(times):.1f} ms")
    with torch.no_grad():
        right = model(x[TRAINED:]).argmax(1) == y[TRAINED:]
    print(f"Read {right.sum()} of {len(right)} new digits")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the ONNX file, the library and the program")
    parser.add_argument("--eager", action="store_true", help="train in torch alone")
    options = parser.parse_args()

    torch.manual_seed(0)
    if options.eager:
        train_in_torch(pretrained_resnet18(), *digits())
    else:
        train_in_c(pretrained_resnet18(), *digits(), options.folder)


if __name__ == "__main__":
    main()
