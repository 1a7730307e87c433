"""Fine-tune a pretrained ResNet-18 on handwritten digits, with a compiled training step.

    python examples/finetune_resnet18.py

It first checks one step against eager torch, and exits with an error if they disagree. It needs
torchvision, huggingface_hub, safetensors and scikit-learn, and downloads 47 MB of weights once.
"""

import argparse
import copy
import re
import sys

import torch
import torch.nn.functional as F
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import pullback as pb

FLOAT64_TOLERANCE = 1e-9
# In float32, rounding flips a few ReLUs, and each flip moves the gradient. So a step may be this
# many times as far from float64 as eager float32 is, or within the floor if eager was lucky.
FLOAT32_MULTIPLE = 4
FLOAT32_FLOORS = {"update": 1e-2, "batch-norm statistics": 1e-5}


def pretrained_resnet18():
    model = torchvision.models.resnet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    model.fc = torch.nn.Linear(model.fc.in_features, 10)
    return model


def digits(size):
    """Training images, test images, training labels and test labels."""
    data = load_digits()
    images = torch.tensor(data.images[:, None] / 8 - 1, dtype=torch.float32)
    images = F.interpolate(images, size, mode="bilinear").repeat(1, 3, 1, 1)
    return train_test_split(images, torch.tensor(data.target), test_size=0.2, random_state=0)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)


def one_step(original, x, y, dtype, compiled):
    """What one step changes in a copy of the model, and the torch operators that it runs."""
    model, x = copy.deepcopy(original).to(dtype), x.to(dtype)
    optimizer = sgd(model)
    step = pb.train_step(model, F.cross_entropy, optimizer, (x, y)) if compiled else None
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        if compiled:
            step(x, y)
        else:
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

    def change(new, old):
        pairs = zip(new, old, strict=True)
        return torch.cat([(a.double() - b.double()).detach().flatten() for a, b in pairs])

    changes = {
        "update": change(model.parameters(), original.parameters()),
        "batch-norm statistics": change(model.buffers(), original.buffers()),
    }
    return changes, [event.name for event in profile.events()]


def count_heavy(operators):
    return sum(bool(re.search(r"aten::.*(conv|mm$|matmul|linear)", name)) for name in operators)


def matches_eager(model, x, y):
    exact, _ = one_step(model, x, y, torch.float64, compiled=False)
    ours64, _ = one_step(model, x, y, torch.float64, compiled=True)
    eager32, eager_operators = one_step(model, x, y, torch.float32, compiled=False)
    ours32, our_operators = one_step(model, x, y, torch.float32, compiled=True)

    print("One step, as relative L2 distance from eager float64:")
    print(f"  {'':24}{'pullback float64':>18}{'pullback float32':>18}{'eager float32':>18}")
    agrees = True
    for name, floor in FLOAT32_FLOORS.items():
        in64, in32, eager = (
            ((side[name] - exact[name]).norm() / exact[name].norm()).item()
            for side in (ours64, ours32, eager32)
        )
        print(f"  {name:24}{in64:18.1e}{in32:18.1e}{eager:18.1e}")
        agrees &= in64 <= FLOAT64_TOLERANCE and in32 <= max(FLOAT32_MULTIPLE * eager, floor)
    ours, theirs = count_heavy(our_operators), count_heavy(eager_operators)
    print(f"torch's convolutions and matrix products in the step: {ours} (eager: {theirs})")
    return agrees and ours == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--size", type=int, default=64, help="the images' side, in pixels")
    parser.add_argument("--batch-size", type=int, default=32)
    options = parser.parse_args()

    torch.manual_seed(0)
    model = pretrained_resnet18()
    x, test_x, y, test_y = digits(options.size)
    example = x[: options.batch_size], y[: options.batch_size]
    if not matches_eager(model, *example):
        sys.exit("The compiled step does not match eager torch.")

    optimizer = sgd(model)
    step = pb.train_step(model, F.cross_entropy, optimizer, example)
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(x, y), options.batch_size, shuffle=True
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs * len(loader))
    for epoch in range(1, options.epochs + 1):
        model.train()
        losses = []
        for batch in loader:
            losses.append(step(*batch))
            scheduler.step()
        model.eval()
        with torch.no_grad():
            accuracy = (model(test_x).argmax(1) == test_y).float().mean()
        print(f"Epoch {epoch}: loss {torch.stack(losses).mean():.3f}, test accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
