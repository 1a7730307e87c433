"""Running a program of `random_programs` through one of pullback's entries, and in eager torch."""

import tempfile
import warnings
from functools import partial
from unittest import mock

import torch
from onnx_running import OnnxFile
from random_programs import SIZES, loss_of, random_program
from torch.utils import _pytree as pytree

import pullback as pb
from pullback.compiler.frontends.torch.tracer import Tracer


def _loss_and_results(results, _):
    return loss_of(results), results


def _sgd(model):
    """With weight decay, a gradient of zero differs from no gradient."""
    return torch.optim.SGD(model.parameters(), lr=0.01, weight_decay=0.5)


def eager(model, forward=None):
    optimizer = _sgd(model)

    def call(*batch):
        optimizer.zero_grad()
        results = (model if forward is None else forward)(*batch)
        loss = loss_of(results)
        loss.backward()
        # A result may be a view of a weight.
        results = [y.detach().clone() for y in results]
        optimizer.step()
        return loss, results

    return call


def _nudged(dtype, model):
    with torch.no_grad():
        for x in model.parameters():
            x.mul_(1 + torch.finfo(dtype).eps)
    return eager(model)


def train_step(model, target="reference"):
    steps = []

    def call(*batch):
        if not steps:
            example = (*batch, None)
            steps.append(
                pb.train_step(model, _loss_and_results, _sgd(model), example, target=target)
            )
        return steps[0](*batch, None)

    return call


def fixed_step(model, target="reference"):
    """As for a model that fixes its sizes, which is traced in a third of the time."""
    return mock.patch.object(Tracer, "_guesses", lambda _: ())(train_step(model, target))


def torch_compile(model, target="reference", dynamic=None):
    torch.compiler.reset()
    options = {"target": target}
    return eager(model, torch.compile(model, backend="pullback", dynamic=dynamic, options=options))


def history(program, entry):
    """All that a caller can see after each call."""
    model, calls = program.start()
    call = entry(model)
    seen = []
    for batch in calls:
        held = {"b": model.b, "c": model.c, "plain": model.plain}
        loss, results = call(*batch)
        state = {name: getattr(model, name, None) for name in ("plain", "kept", "count", "rate")}
        state |= model.state_dict()
        now = {"results": results, "batch": batch, "state": state, "held": held, "loss": loss}
        seen.append(pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), now))
    return seen


class _Precision(torch.overrides.TorchFunctionMode):
    """The narrowest float that an eager run makes."""

    dtype = torch.float64

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.dtype == torch.float32:
            self.dtype = torch.float32
        return result


def check(program, entry):
    """Returns the reasons why a pass says less, such as what has run in torch."""
    with _Precision() as precision:
        try:
            expected = history(program, eager)
        except RuntimeError:
            return ["eager torch raises on a branch that only the updated weights take"]
    tolerance = 1e-9 if precision.dtype == torch.float64 else 1e-3
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "pullback cannot compile")
        got = history(program, entry)
    try:
        torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
    except AssertionError:
        pairs = zip(history(program, partial(_nudged, precision.dtype)), expected, strict=True)
        if all(abs(a["loss"] - b["loss"]) < tolerance * (1 + abs(b["loss"])) for a, b in pairs):
            raise
        return ["the weights' last bits move eager torch's own loss too far"]
    return [str(x.message) for x in caught if "run in torch" in str(x.message)]


def check_export(program):
    """The file holds the model as it starts. It may reject a batch, but not get one wrong."""
    batches = [[x.contiguous().clone() for x in batch] for batch in program.start()[1]]
    with tempfile.TemporaryDirectory() as folder:
        path, example = f"{folder}/grad.onnx", (*batches[0], None)
        pb.export_gradient(program.start()[0], _loss_and_results, example, path, check=False)
        file = OnnxFile(path)
    rejections = []
    for batch in batches:
        try:
            got = file(*(x.numpy() for x in batch))
        except Exception as error:
            if "expected" not in str(error).lower():
                raise
            rejections.append(str(error))
            continue
        loss, results = _loss_and_results((model := program.start()[0])(*batch), None)
        loss.backward()
        expected = {f"{name}_grad": x.grad for name, x in model.named_parameters()}
        expected = {name: x for name, x in expected.items() if x is not None} | {"loss": loss}
        expected |= dict(zip(list(got)[-len(results) :], results, strict=True))
        got = {name: torch.as_tensor(got[name]) for name in expected}
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)
    return rejections


def case_of(seed):
    """A program and its check. Most are of the kind that costs least."""
    target = "cpu" if seed % 37 == 1 else "reference"
    if seed % 100 == 7:
        return random_program(seed, SIZES[:-1]), check_export
    if seed % 20 == 0:
        sizes, entry = SIZES, partial(torch_compile, dynamic=seed % 40 == 0 or None)
    else:
        sizes, entry = (SIZES[:-1], train_step) if seed % 7 == 2 else (None, fixed_step)
    return random_program(seed, sizes), partial(check, entry=partial(entry, target=target))


def check_seed(seed):
    program, run = case_of(seed)
    try:
        return "in part" if run(program) else "same"
    except pb.UnsupportedError:
        return "refused"
    except Exception as error:
        error.add_note(f"check_seed({seed}), by {run}:\n\n{program}")
        raise
