"""Compile an ONNX or .pt2 model ahead of time: for inference, gradients or training."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from pullback import saving
from pullback.backends import backend_for
from pullback.backends.runtime.files import require_writable
from pullback.backends.runtime.folders import Folder
from pullback.backends.runtime.interface import ENTRY_POINTS
from pullback.choosing import add_choice_options, print_choice
from pullback.commands import (
    add_class_axis_option,
    add_size_option,
    loss_of,
    naming,
    require_apart,
    require_extra,
)
from pullback.compiler.training.choice import choose_variables
from pullback.compiler.training.losses import LOSSES, with_loss, with_loss_by_example
from pullback.compiler.training.model import Model
from pullback.compiler.training.optimizers import RULES, ByRules
from pullback.compiler.training.privacy import Privacy, require_number
from pullback.compiler.training.step import StepConfig, differentiated
from pullback.file_steps import FileStep
from pullback.ir import sizes
from pullback.ir.errors import ArgumentError
from pullback.ir.stage import Options

# Of an image, and of any other dynamic axis but a batch's.
_TYPICAL_SIDE, _TYPICAL_LENGTH = 224, 128
_TRAINING = ("optimizer", "lr", "entry_points", "micro_batches")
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
        choices=("pbk", "c", "js"),
        default="pbk",
        help="one file, or a folder with a library for C or a module for JavaScript (default: pbk)",
    )
    parser.add_argument("--name", default="model", help="of the library or module (default: model)")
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
    add_choice_options(training)
    training.add_argument("--optimizer", choices=RULES, help="(default: sgd)")
    training.add_argument("--lr", type=float, help="(default: 0.001)")
    training.add_argument("--gradients", action="store_true", help="return them, and do not train")
    training.add_argument(
        "--entry-points",
        nargs="+",
        choices=ENTRY_POINTS,
        metavar="NAME",
        help="run, and any of accumulate, evaluate and predict (default: all that it can have)",
    )
    training.add_argument(
        "--micro-batches",
        choices=("exact", "mean"),
        help="whether accumulate joins them into one batch, or averages them (default: exact)",
    )
    private = parser.add_argument_group("private training")
    for name, text in _PRIVACY.items():
        private.add_argument(_flag(name), type=float, metavar="X", help=text)


def run(options: argparse.Namespace) -> None:
    backend_for(options.target)
    if options.emit == "js" and options.target not in ("cpu", saving.WASM_TARGET):
        raise ArgumentError(f"--emit js: expected no --target, got {options.target}")
    outputs = _outputs(options)
    with naming(options.model):
        module = _module(options, outputs)
        if options.emit == "c":
            absent = saving.emit_c(module, options.output, options.name, options.target)
        elif options.emit == "js":
            absent = saving.emit_js(module, options.output, options.name)
        else:
            absent = saving.save(module, options.output, options.target)
    print(f"Wrote {', '.join(map(str, outputs))}")
    for name, reason in absent.items() if options.entry_points is None else ():
        print(f"  no {name}: {reason}")


def typical_sizes(model: Model) -> dict[str, int]:
    """For inference: one example must keep all threads busy, and then more will too."""
    typical: dict[str, int] = {}
    for shape in (x.shape for x in model.inputs.values()):
        for axis, size in enumerate(shape):
            length = _TYPICAL_SIDE if len(shape) == 4 and axis > 0 else _TYPICAL_LENGTH
            for name in sizes.names_in(size):
                typical.setdefault(name.text, 1 if axis == 0 and len(shape) > 1 else length)
    return typical


def _outputs(options: argparse.Namespace) -> list[Path]:
    """The files to write, if they can be written."""
    require_apart(options.output, [options.model])
    if options.emit == "pbk":
        require_writable(options.output)
        return [options.output]
    from pullback.backends.cpu.wasm.javascript import JsFolder

    folder: Folder
    if options.emit == "c":
        folder = saving.c_folder(options.output, options.name, options.target)
    else:
        folder = JsFolder(options.output, options.name)
    for path in folder.paths:
        require_apart(path, [options.model])
    folder.require_writable()
    return folder.paths


def _module(options: argparse.Namespace, outputs: Sequence[Path]) -> saving.Module:
    given = [name for name in (*_TRAINING, *_PRIVACY) if vars(options)[name] is not None]
    loss, settings = loss_of(options), Options(options.precision, options.tune)
    needing = given + [name for name in ("gradients", "wrt", "freeze") if vars(options)[name]]
    if loss is None and needing:
        raise ArgumentError(f"{_flag(needing[0])}: expected a --loss too, got none")
    if loss is None:
        model, _ = _read(options, outputs)
        return saving.Module(model, settings, typical_sizes(model))
    if options.gradients and given:
        raise ArgumentError(f"--gradients: expected no option of training, got {_flag(given[0])}")
    lr = 1e-3 if options.lr is None else options.lr
    require_number("--lr", lr, "a finite number, at least 0", lambda x: 0 <= x < math.inf)
    privacy = None
    if _PRIVACY.keys() & given:
        if missing := [name for name in _PRIVACY if name not in (*given, "sample_rate")]:
            raise ArgumentError(f"private training: expected {_flag(missing[0])} too, got none")
        privacy = Privacy(**{name: vars(options)[name] for name in _PRIVACY})
    plain, in_eval_mode = _read(options, outputs)
    add_loss = partial(with_loss_by_example if privacy else with_loss, loss=loss)
    weights = choose_variables(model := add_loss(plain), options.wrt, options.freeze)
    print_choice(model, weights)
    if options.gradients:
        return saving.Module(differentiated(model, weights), settings)
    rule = RULES[options.optimizer or "sgd"]
    rule = rule._replace(settings={**rule.settings, "lr": lr}, widens_slots=True)
    optimizer = ByRules([rule], weights, dict.fromkeys(weights, 0))
    config = StepConfig(privacy, micro_batches=options.micro_batches or "exact")
    step = FileStep(model, add_loss, in_eval_mode, optimizer, config)
    return step.module(settings, typical_sizes(plain), options.entry_points)


def _read(
    options: argparse.Namespace, outputs: Sequence[Path]
) -> tuple[Model, Callable[[], Model]]:
    """The model, and what gives it in eval mode."""
    fixed = dict(options.size)
    if options.model.suffix == ".pt2":
        require_extra("torch", "torch")
        from pullback.compiler.frontends.torch.eval_mode import set_eval_mode
        from pullback.compiler.frontends.torch.model_file import exported_model, read_exported

        program = read_exported(options.model)
        imported = partial(exported_model, program, fixed, options.wrt)
        model = imported()
        return model, lambda: imported() if set_eval_mode(program) else model
    require_extra("onnx", "onnx")
    from pullback.compiler.frontends.onnx.eval_mode import in_eval_mode
    from pullback.compiler.frontends.onnx.importer import import_model
    from pullback.compiler.frontends.onnx.reading import read
    from pullback.compiler.frontends.onnx.untying import untied

    source = read(options.model)
    if options.loss is not None or options.gradients:
        source = untied(source)
    external = source.external_files()
    for output in outputs:
        require_apart(output, external)
    is_step = options.loss is not None and not options.gradients
    load = partial(import_model, sizes=fixed, variables=options.wrt, keeps_statistics=is_step)
    model = load(source)
    return model, lambda: model if (other := in_eval_mode(source)) is source else load(other)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
