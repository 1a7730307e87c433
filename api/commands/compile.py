"""Compile an ONNX or .pt2 model ahead of time: for inference, gradients or training."""

from __future__ import annotations

import argparse
import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

from pullback import saving
from pullback.backends import backend_for
from pullback.backends.runtime.files import require_writable
from pullback.commands import (
    add_class_axis_option,
    add_size_option,
    loss_of,
    naming,
    require_apart,
    require_extra,
)
from pullback.compiler.jit.module import Blueprint
from pullback.compiler.training import model_file
from pullback.compiler.training.losses import LOSSES
from pullback.compiler.training.privacy import Privacy, require_number
from pullback.ir.errors import ArgumentError
from pullback.ir.stage import Options

_PRIVACY = {
    "max_grad_norm": "clip each example's gradient to this norm",
    "noise_multiplier": "the noise's deviation, in units of that norm",
    "expected_batch_size": "divide the noisy sum by this",
    "sample_rate": "each example's chance to be in a batch, for the accountant",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="an ONNX file, or a .pt2 of torch.export.save")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="PATH")
    parser.add_argument("--target", default="cpu", help="such as cpu:aarch64 (default: cpu)")
    parser.add_argument(
        "--emit",
        choices=("pbk", "c"),
        default="pbk",
        help="one file, or a folder with a C library, its header and the weights (default: pbk)",
    )
    parser.add_argument("--name", default="model", help="of the C library (default: model)")
    parser.add_argument(
        "--precision",
        choices=("fast", "exact"),
        default="fast",
        help="exact rules out Winograd's algorithm (default: fast)",
    )
    parser.add_argument("--tune", action="store_true", help="time a few schedules for each kernel")
    add_size_option(parser)
    training = parser.add_argument_group("training")
    training.add_argument(
        "--loss", choices=LOSSES, help="of the first float output and a new input `target`"
    )
    add_class_axis_option(training)
    training.add_argument("--optimizer", choices=model_file.OPTIMIZERS, help="(default: sgd)")
    training.add_argument("--lr", type=float, help="(default: 0.001)")
    training.add_argument("--gradients", action="store_true", help="return them, and do not train")
    private = parser.add_argument_group("private training")
    for name, text in _PRIVACY.items():
        private.add_argument(_flag(name), type=float, metavar="X", help=text)


def run(options: argparse.Namespace) -> None:
    backend_for(options.target)
    outputs = _outputs(options)
    with naming(options.model):
        allowed = Options(options.precision, options.tune)
        blueprint = dataclasses.replace(_blueprint(options, outputs), options=allowed)
        if options.emit == "c":
            saving.emit_c(blueprint, options.output, options.name, options.target)
        else:
            saving.save(blueprint, options.output, options.target)
    print(f"Wrote {', '.join(map(str, outputs))}")


def _outputs(options: argparse.Namespace) -> list[Path]:
    """The files to write, if they can be written."""
    require_apart(options.output, [options.model])
    if options.emit == "pbk":
        require_writable(options.output)
        return [options.output]
    from pullback.backends.cpu.aot.c_folder import CFolder

    folder = CFolder(options.output, options.name)
    for path in folder.paths:
        require_apart(path, [options.model])
    folder.require_writable()
    return folder.paths


def _blueprint(options: argparse.Namespace, outputs: Sequence[Path]) -> Blueprint:
    given = [name for name in ("optimizer", "lr", *_PRIVACY) if vars(options)[name] is not None]
    loss = loss_of(options)
    if loss is None and (given or options.gradients):
        raise ArgumentError(f"{_flag([*given, 'gradients'][0])}: expected a --loss too, got none")
    if loss is None:
        return model_file.inference(_read(options, outputs))
    if options.gradients and given:
        raise ArgumentError(f"--gradients: expected no option of training, got {_flag(given[0])}")
    if options.gradients:
        return model_file.gradient_function(_read(options, outputs), loss)
    lr = 1e-3 if options.lr is None else options.lr
    require_number("--lr", lr, "a finite number, at least 0", lambda x: 0 <= x < math.inf)
    privacy = None
    if _PRIVACY.keys() & given:
        for name in (name for name in _PRIVACY if name not in (*given, "sample_rate")):
            raise ArgumentError(f"private training: expected {_flag(name)} too, got none")
        privacy = Privacy(**{name: vars(options)[name] for name in _PRIVACY})
    optimizer = options.optimizer or "sgd"
    return model_file.training_step(_read(options, outputs), loss, optimizer, lr, privacy)


def _read(options: argparse.Namespace, outputs: Sequence[Path]) -> model_file.FileModel:
    if options.model.suffix == ".pt2":
        require_extra("torch", "torch")
        from pullback.compiler.frontends.torch.model_file import exported_model, read_exported

        return exported_model(read_exported(options.model), dict(options.size))
    require_extra("onnx", "onnx")
    from pullback.compiler.frontends.onnx.model_file import onnx_model
    from pullback.compiler.frontends.onnx.reading import read

    source = read(options.model)
    external = source.external_files()
    for output in outputs:
        require_apart(output, external)
    return onnx_model(source, dict(options.size))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
