"""Write the gradient graph of a published text model with a new head, and texts to train it on.

    python examples/onnx_training/export.py FOLDER
    python examples/onnx_training/train.py FOLDER    # needs only onnxruntime and numpy
    python examples/onnx_training/eager.py FOLDER    # the same loop in torch

The task is that of finetune_text.py: to tell which package of Python a docstring comes from.
This needs transformers, and downloads 90 MB of weights once.
"""

import argparse
import runpy
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import transformers
from huggingface_hub import hf_hub_download

MODEL = "Xenova/all-MiniLM-L6-v2"
# The mean over a text's tokens, and a linear layer. The file has opset 11.
HEAD = """head () => (float[batch_size, 5] scores) {
    mask = Cast<to = 1>(attention_mask)
    counts = ReduceSum<axes = [1]>(mask)
    shares = Div(mask, counts)
    rows = Unsqueeze<axes = [1]>(shares)
    means = MatMul(rows, last_hidden_state)
    embeddings = Flatten(means)
    scores = Gemm(embeddings, "head.weight", "head.bias")
}"""


def with_head(model):
    head = onnx.parser.parse_graph(HEAD)
    model.graph.node.extend(head.node)
    model.graph.output[0].CopyFrom(head.output[0])
    for name, shape in {"head.weight": (384, 5), "head.bias": (5,)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(shape, "f4"), name))
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)

    model = with_head(onnx.load(hf_hub_download(MODEL, "onnx/model.onnx")))
    onnx.save(model, folder / "model.onnx")
    command = "pullback grad model.onnx -o grad.onnx --loss cross_entropy --freeze embeddings.*"
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", *command.split()], cwd=folder, check=True)
    print(f"Compiled in {time.perf_counter() - start:.1f} s")
    # onnxruntime lets a caller override an initializer, but not read it.
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
    np.savez(folder / "weights.npz", **weights)

    tutorial = runpy.run_path(str(Path(__file__).resolve().parents[1] / "finetune_text.py"))
    texts, labels = zip(*tutorial["docstrings"](), strict=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(texts, padding=True, truncation=True, max_length=48, return_tensors="np")
    np.savez(folder / "texts.npz", target=labels, **tokens)


if __name__ == "__main__":
    main()
