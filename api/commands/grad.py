"""Turn an ONNX model into the ONNX graph of its gradients."""

from __future__ import annotations

import argparse
from pathlib import Path

from pullback.backends.runtime.files import require_writable
from pullback.choosing import add_choice_options, print_choice
from pullback.commands import (
    add_class_axis_option,
    add_size_option,
    loss_of,
    naming,
    read_arrays,
    require_apart,
    require_extra,
)
from pullback.compiler.training.losses import LOSSES
from pullback.ir.errors import listed


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="the ONNX file to differentiate")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    add_choice_options(parser)
    parser.add_argument(
        "--loss",
        choices=LOSSES,
        help="of the first float output and a new input `target` "
        "(default: a new input `<output>_grad` for each float output)",
    )
    add_class_axis_option(parser)
    add_size_option(parser)
    parser.add_argument("--opset", type=int, default=20, help="of the result (default: 20)")
    checking = parser.add_mutually_exclusive_group()
    checking.add_argument(
        "--example", type=Path, metavar="NPZ", help="inputs for the self-check (default: made up)"
    )
    checking.add_argument("--no-check", action="store_true", help="skip the self-check")


def run(options: argparse.Namespace) -> None:
    require_extra("onnx", "onnx", *([] if options.no_check else ["onnxruntime"]))
    from pullback.compiler.export.serialize import data_file
    from pullback.compiler.frontends.onnx.reading import read
    from pullback.onnx.gradient import differentiate, export_gradient_model

    loss = loss_of(options)
    example = read_arrays(options.example) if options.example else None
    with naming(options.model):
        source = read(options.model)
    inputs = [options.model, options.example, *source.external_files()]
    for output in (options.output, data_file(options.output)):
        require_apart(output, inputs)
    require_writable(options.output)
    with naming(options.model):
        model = differentiate(source, options.wrt, loss, dict(options.size), options.freeze)
        passed = export_gradient_model(
            model, options.output, check=not options.no_check, example=example, opset=options.opset
        )
    backward, defaults = model.backward, model.backward.values
    fed = [name for name in backward.leaves if name not in defaults]
    print(f"Wrote {options.output}")
    print(f"  inputs:  {listed(fed, 6)}")
    print(f"  outputs: {listed(list(backward.outputs), 6)}")
    if loss is not None:
        *_, target = backward.inputs.values()
        print(f"  target:  {target.type}")
    print_choice(model.forward, model.variables)
    if model.unreached:
        print(f"  always zero: the gradients of {listed(model.unreached, 6)}")
    for comparison in passed:
        print(f"  checked: {comparison}")
