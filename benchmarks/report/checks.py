"""Cases that pass or fail. The small models and their oracles are those of the tests."""

from __future__ import annotations

import copy
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import attention_forms as forms
import gpu_checks
import small_models
import torch
from eager_training import Formula, Twins, assert_close, normal, sgd
from torch import nn
from torch.nn.functional import cross_entropy

import pullback as pb
from benchmarks.report.worker import Skip
from pullback.backends import backend_for
from pullback.conformance import CHECKS

Maker = Callable[[], tuple[nn.Module, Callable[[int], torch.Tensor]]]
Check = Callable[[str], None]
"""It takes the target."""

SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")
# The repeated size is replayed as a graph, on tensors that have moved.
_BATCH_SIZES = (4, 4, 4, 7, 4)
_THE_END = "All results are right."
_PACKAGES = ("torch", "torchvision", "numpy", "apache-tvm", "cuda-bindings", "nvidia-cuda-nvrtc")


def machine(target: str) -> list[str]:
    installed = {x.name.lower().replace("_", "-"): x for x in importlib.metadata.distributions()}
    versions = [f"{name} {installed[name].version}" for name in _PACKAGES if name in installed]
    lines = [
        f"Python {platform.python_version()}, {', '.join(versions)}",
        f"{len(os.sched_getaffinity(0))} cores, {platform.platform()}",
    ]
    if target != "cuda":
        return [*lines, f"**A rehearsal on {target}, with small shapes. Its times mean nothing.**"]
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    return [*lines, *subprocess.check_output(query, text=True).splitlines()]


def conformance(name: str, target: str) -> None:
    try:
        CHECKS[name](target)
    except pb.VerificationError as error:
        raise AssertionError(str(error)) from error


def _on_the_device(make: Maker, target: str) -> tuple[nn.Module, list[list[torch.Tensor]]]:
    torch.manual_seed(0)
    device, (model, draw) = backend_for(target).device_type, make()
    batches = [[x.to(device) for x in small_models.batch_of(draw, n)] for n in _BATCH_SIZES]
    return model.to(device, torch.float64), batches


def _training(make: Maker, target: str, optimizer: Callable = sgd, **options: float) -> None:
    model, batches = _on_the_device(make, target)
    twins = Twins(model, cross_entropy, batches[0], optimizer, target, **options)
    for batch in batches:
        twins.check_step(*batch)


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), fused=True)


def _recurrent() -> tuple[nn.Module, Callable[[int], torch.Tensor]]:
    layers = {"lstm": nn.LSTM(5, 6, batch_first=True), "head": nn.Linear(6, small_models.CLASSES)}
    model = Formula(lambda self, x: self.head(self.lstm(x)[0][:, -1]), **layers)
    return model, lambda n: normal(n, 3, 5)


def _private(target: str) -> None:
    # Not at the top, since it needs SciPy.
    from private_training import check_private_step

    model, batches = _on_the_device(small_models.transformer, target)
    check_private_step(model, cross_entropy, batches[0], target)


def _torch_compile(target: str) -> None:
    model, batches = _on_the_device(small_models.cnn, target)
    compiled = torch.compile(copy.deepcopy(model), backend="pullback", options={"target": target})
    for x, y in batches[:3]:
        got, expected = (
            torch.autograd.grad(cross_entropy(side(x), y), list(side.parameters()))
            for side in (compiled, model)
        )
        assert_close(got, expected)


_MODEL_STEPS = {make.__name__: partial(_training, make) for make in small_models.MODELS}
STEPS: dict[str, Check] = _MODEL_STEPS | {
    "lstm": partial(_training, _recurrent),
    "adamw": partial(_training, small_models.embedding, optimizer=_adamw, clip_grad_norm=0.1),
    "private": _private,
    "torch.compile": _torch_compile,
}


def _check(check: Callable[..., object], *arguments: object, **options: object) -> Check:
    return partial(_discarding, partial(check, *arguments, **options))


def _discarding(check: Callable[[str], object], target: str) -> None:
    check(target)


_WALKED = forms.fused_padded, forms.fused_grouped, forms.finite_fills, forms.differential
_HALVES = "bfloat16", "float16"
PATHS: dict[str, dict[str, Check]] = {
    "precision": {
        **{f"products.{x}": _check(gpu_checks.products, x) for x in gpu_checks.FORMATS},
        **{f"casts.{x}": _check(gpu_checks.casts, x) for x in _HALVES},
        **{f"autocast.{x}": _check(gpu_checks.autocast_step, x) for x in _HALVES},
        "loss_scaling": _check(gpu_checks.loss_scaling),
    },
    "blocks": {
        **{
            f"walks.{x}": _check(gpu_checks.narrow_attention, forms.fused_padded, x)
            for x in gpu_checks.FORMATS
        },
        **{f"walks.{x.__name__}": _check(gpu_checks.attention, x) for x in _WALKED},
        "walks.logits": _check(gpu_checks.logits, walks=True),
        "strips.fused_padded": _check(gpu_checks.attention, forms.fused_padded, walks=False),
        "strips.learned_bias": _check(gpu_checks.attention, forms.learned_bias, walks=False),
        "strips.logits": _check(gpu_checks.logits),
        "strips.bfloat16": _check(gpu_checks.narrow_strips),
        "strips.deformable": _check(gpu_checks.deformable),
    },
}


def gpu_tests() -> None:
    """Those of the test suite's that are not cases here already."""
    if importlib.util.find_spec("pytest") is None:
        raise Skip("pytest is missing")
    tests = Path(__file__).parents[2] / "tests" / "backends" / "cuda" / "test_on_gpu.py"
    others = "not test_conformance and not test_a_step_matches_eager_torch"
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", str(tests), "-k", others]
    status, lines = _run(command)
    if status:
        raise AssertionError(lines[-1].strip("= "))
    if "passed" not in lines[-1]:
        raise Skip("they need a GPU")


SANITIZED: dict[str, list[Check]] = {
    "steps": list(_MODEL_STEPS.values()),
    "operators": [check for name, check in CHECKS.items() if name.startswith("operator/")],
    **{part: list(found.values()) for part, found in PATHS.items()},
}


def run_to_the_end(subject: str, target: str) -> None:
    for check in SANITIZED[subject]:
        check(target)
    print(_THE_END, flush=True)


def under_the_sanitizer(tool: str, subject: str, target: str) -> None:
    """In a rehearsal, the checking simulator takes its place."""
    sanitizer, checked = (_sanitizer(tool), target) if target == "cuda" else ([], "cuda-sim:check")
    code = f"import {__name__} as checks; checks.run_to_the_end({subject!r}, {checked!r})"
    command = [*sanitizer, sys.executable, "-c", code]
    # An overrun shows only if each tensor is an allocation of its own.
    status, lines = _run(command, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    if any("Device not supported" in line for line in lines):
        raise Skip("compute-sanitizer refuses this device")
    # Its status can be zero for a program that it could not even start.
    if status or _THE_END not in lines:
        findings = [line.strip("= ") for line in lines if line.startswith("=====")][1:]
        raise AssertionError(f"status {status}: {' '.join(findings[:4] + lines[-2:])}")


def _sanitizer(tool: str) -> list[str]:
    folders = os.pathsep.join([*os.get_exec_path(), "/usr/local/cuda/bin"])
    if (path := shutil.which("compute-sanitizer", path=folders)) is None:
        raise Skip("compute-sanitizer is missing")
    options = {
        "tool": tool,
        "kernel-name": "kns=pullback_",
        "error-exitcode": "99",
        "print-limit": "10",
        "target-processes": "application-only",
        # By default it gives up after ten seconds, in which Python has not yet reached the GPU.
        "launch-timeout": "0",
        # torch asks the driver for things that it may lack, and pullback checks each call itself.
        "report-api-errors": "no",
    }
    return [path, *(f"--{name}={value}" for name, value in options.items())]


def _run(command: list[str], **environment: str) -> tuple[int, list[str]]:
    """The exit status and the output, which reaches the log even if the command hangs."""
    lines = []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    with subprocess.Popen(command, env=os.environ | environment, **pipes) as process:
        for line in process.stdout:
            lines.append(line.rstrip())
            print(lines[-1])
    return process.returncode, lines
