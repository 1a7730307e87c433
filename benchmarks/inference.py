"""One example through an ONNX file: after `pullback compile`, and in onnxruntime."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

import numpy as np
import torch

import pullback as pb
from benchmarks.contest import Contest, Peers, Run, near, wrong
from benchmarks.networks import MobileNetV2, ResNet18

Feed = dict[str, np.ndarray]

# Of the largest output, from onnxruntime's without any of its optimisations.
TOLERANCE = 1e-4
# Longer than torch's threads, which are ours too, spin after a call.
LEAD_IN = 0.04


class Inference:
    """The file has dynamic axes, and is compiled with them."""

    def feed(self) -> Feed:
        raise NotImplementedError

    def file(self, folder: Path) -> Path:
        raise NotImplementedError

    def sizes(self) -> dict[str, int]:
        """Of the dynamic axes."""
        raise NotImplementedError

    def tuned_files(self, path: Path, folder: Path) -> dict[str, Path]:
        """What onnxruntime's offline tools make of the file."""
        return {}

    def contest(self, peers: Peers) -> Contest:
        torch.manual_seed(0)
        feed, sizes = self.feed(), self.sizes()
        with tempfile.TemporaryDirectory() as name:
            path = self.file(folder := Path(name))
            ours = {"pullback": _compiled(path, folder, feed, {})}
            fixed = {"pullback at fixed sizes": _compiled(path, folder, feed, sizes)}
            expected, rivals = _session(path, feed, {}, is_plain=True)(), {}
            if peers is not Peers.NONE:
                rivals["onnxruntime"] = _session(path, feed, {})
                rivals["onnxruntime at fixed sizes"] = _session(path, feed, sizes)
                for how, tuned in self.tuned_files(path, folder).items():
                    rivals[f"onnxruntime, {how}"] = _session(tuned, feed, sizes)

        def compare() -> None:
            for contestant, run in (ours | fixed | rivals).items():
                if not (error := abs(run() - expected).max() / abs(expected).max()) <= TOLERANCE:
                    raise wrong(contestant, f"{error:.1e} of the largest output")

        return Contest(ours, rivals, compare, None, fixed, LEAD_IN)


@dataclass(frozen=True)
class Image(Inference):
    """From torch's exporter, which folds batch norm."""

    network: ResNet18 | MobileNetV2

    def __str__(self) -> str:
        return f"1×{self.network}"

    @property
    def size(self) -> float:
        return self.network.size

    def varied(self, random: Random) -> Image:
        return Image(self.network.varied(random))

    def feed(self) -> Feed:
        return {"input": self.network.examples(1)[0].numpy()}

    def sizes(self) -> dict[str, int]:
        return {"batch": 1}

    def file(self, folder: Path) -> Path:
        model, (x, _) = self.network.model(), self.network.examples(2)
        # The statistics of one batch keep every layer's values of a trained network's size.
        torch.optim.swa_utils.update_bn([x], model)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                model.eval(),
                (x,),
                path := folder / "model.onnx",
                input_names=["input"],
                dynamic_axes={"input": {0: "batch"}},
                dynamo=False,
            )
        return path


@dataclass(frozen=True)
class MiniLm(Inference):
    """all-MiniLM-L6-v2's published file, which is downloaded."""

    tokens: int

    def __str__(self) -> str:
        return f"1×{self.tokens} tokens"

    @property
    def size(self) -> float:
        return self.tokens

    def varied(self, random: Random) -> MiniLm:
        return replace(self, tokens=near(random, self.tokens))

    def feed(self) -> Feed:
        tokens = torch.randint(1000, 30000, (1, self.tokens)).numpy()
        return {"input_ids": tokens, "attention_mask": tokens**0, "token_type_ids": tokens * 0}

    def sizes(self) -> dict[str, int]:
        return {"batch_size": 1, "sequence_length": self.tokens}

    def file(self, folder: Path) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))

    def tuned_files(self, path: Path, folder: Path) -> dict[str, Path]:
        from onnxruntime.transformers.fusion_options import FusionOptions
        from onnxruntime.transformers.optimizer import optimize_model

        fused = optimize_model(str(path), "bert", 12, 384, FusionOptions("bert"), opt_level=0)
        fused.save_model_to_file(str(tuned := folder / "fused.onnx"))
        return {"fused offline": tuned}


def _compiled(path: Path, folder: Path, feed: Feed, sizes: dict[str, int]) -> Run:
    options = [f"--size={axis}={size}" for axis, size in sizes.items()]
    command = "pullback", "compile", path, "-o", folder / "model.pbk", *options
    subprocess.run([sys.executable, "-m", *command], check=True, stdout=subprocess.DEVNULL)
    program = pb.load(folder / "model.pbk")
    return lambda: next(iter(program.run(feed).values()))


def _session(path: Path, feed: Feed, sizes: dict[str, int], is_plain: bool = False) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin all through a call, but not on into another contestant's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for axis, size in sizes.items():
        options.add_free_dimension_override_by_name(axis, size)
    if is_plain:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    types = {x.name: x.type for x in session.get_inputs()}
    given = {k: x.astype("int32") if types[k] == "tensor(int32)" else x for k, x in feed.items()}
    return lambda: session.run(None, given)[0]
