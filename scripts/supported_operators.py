"""Run torch's op_db through the torch.compile backend, and write docs/supported-operators.md.

    python scripts/supported_operators.py [NAME…] [--target cpu] [--resume FILE]

Every float32 sample goes to the backend as a graph of one call, forward and backward, and is
compared with eager torch. Each entry's largest sample then goes through `torch.compile` itself,
to the cpu target. With names, it only prints. A wrong answer or a crash makes it fail.
"""

from __future__ import annotations

import argparse
import fnmatch
import json
import logging
import re
import sys
import textwrap
import traceback
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import pullback as pb

PAGE = Path(__file__).parents[1] / "docs" / "supported-operators.md"
TOLERANCE = 1e-4
"""Relative to the largest finite value of a tensor, or to 1 if that is less."""

Function = Callable[..., Any]


@dataclass
class Verdict:
    samples: int = 0
    matched: int = 0
    unspecified: int = 0
    """Random or uninitialised results, of which only the types can be compared."""
    is_compiled: bool = False
    """Whether a sample has passed through `torch.compile` too."""
    refusal: str = ""
    fault: str = ""

    @property
    def kind(self) -> str:
        if self.fault or not self.samples:
            return "wrong" if self.fault else "without samples"
        if self.refusal:
            return "partial" if self.matched or self.unspecified else "refused"
        return "random" if self.unspecified else "passing"


class Sample:
    """One call, as a function of the tensors among its arguments."""

    def __init__(self, entry: Any, sample: Any) -> None:
        self._entry = entry
        self._leaves, self._structure = pytree.tree_flatten(
            (sample.input, sample.args, sample.kwargs)
        )
        self.tensors = [x for x in self._leaves if isinstance(x, torch.Tensor)]

    def call(self, *tensors: torch.Tensor) -> Any:
        given = list(tensors)
        leaves = [given.pop(0) if isinstance(x, torch.Tensor) else x for x in self._leaves]
        first, args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        return pytree.tree_leaves(self._entry.op(first, *args, **kwargs))

    def outcome(self, function: Function) -> list[Any]:
        """The results, the inputs afterwards, and the gradients for fixed random cotangents."""
        inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in self.tensors]
        results = list(function(*inputs))
        ends = [y for y in results if isinstance(y, torch.Tensor) and y.requires_grad]
        leaves = [x for x in inputs if x.requires_grad]
        grads: Sequence[Any] = [None] * len(leaves)
        if ends and leaves:
            generator = torch.Generator().manual_seed(0)
            seeds = [torch.randn(y.shape, dtype=y.dtype, generator=generator) for y in ends]
            grads = torch.autograd.grad(ends, leaves, seeds, allow_unused=True)
        dense = [
            torch.zeros_like(x) if g is None else g for x, g in zip(leaves, grads, strict=True)
        ]
        return [*results, *inputs, *dense]


class RandomnessWatch(TorchDispatchMode):
    has_drawn = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in op.tags else None
        result = op(*args, **kwargs or {})
        self.has_drawn |= before is not None and not before.equal(torch.get_rng_state())
        return result


def through_backend(sample: Sample, target: str) -> Function:
    def run(*tensors: torch.Tensor) -> Any:
        graph = torch.fx.Graph()
        inputs = tuple(graph.placeholder(f"x{i}") for i in range(len(tensors)))
        graph.output(graph.call_function(lambda *given: sample.call(*given), inputs))
        module = torch.fx.GraphModule({}, graph)
        backend = torch._dynamo.lookup_backend("pullback")
        return backend(module, tensors, options={"target": target})(*tensors)

    return run


def through_torch_compile(sample: Sample) -> Function:
    torch.compiler.reset()
    return torch.compile(sample.call, backend="pullback", fullgraph=True)


def compare(got: Sequence[Any], expected: Sequence[Any], with_values: bool) -> None:
    for position, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs, f"result {position}: expected {theirs}, got {ours}"
        elif not with_values:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        else:
            scale = (
                max([1, *theirs.detach()[theirs.isfinite()].abs().tolist()])
                if theirs.is_floating_point() or theirs.is_complex()
                else 0
            )
            torch.testing.assert_close(ours, theirs, rtol=0, atol=TOLERANCE * scale, equal_nan=True)


def judge(entry: Any, target: str, end_to_end: bool) -> Verdict:
    if torch.float32 not in entry.supported_dtypes("cpu"):
        return Verdict()
    has_gradient = entry.supports_autograd and torch.float32 in entry.supported_backward_dtypes(
        "cpu"
    )
    samples = [Sample(entry, s) for s in entry.sample_inputs("cpu", torch.float32, has_gradient)]
    verdict, matched = Verdict(len(samples)), []
    for number, sample in enumerate(samples):
        try:
            got = sample.outcome(through_backend(sample, target))
            with RandomnessWatch() as watch:
                expected = sample.outcome(sample.call)
            is_specified = not watch.has_drawn and "empty" not in entry.name
            compare(got, expected, is_specified)
            verdict.unspecified += not is_specified
            matched += [(sample, expected)] * is_specified
        except pb.PullbackError as error:
            verdict.refusal = verdict.refusal or reason_for(error)
        except Exception:
            verdict.fault = verdict.fault or f"sample {number}: {traceback.format_exc(-3)}"
    verdict.matched = len(matched)
    if matched and end_to_end:
        sample, expected = max(matched, key=lambda pair: sum(x.numel() for x in pair[0].tensors))
        try:
            compare(sample.outcome(through_torch_compile(sample)), expected, with_values=True)
            verdict.is_compiled = True
        except torch._dynamo.exc.Unsupported:
            pass  # Dynamo cannot make one graph of the entry's Python code.
        except pb.PullbackError as error:
            verdict.refusal = verdict.refusal or reason_for(error)
        except Exception:
            verdict.fault = verdict.fault or f"torch.compile: {traceback.format_exc(-3)}"
    return verdict


def reason_for(error: pb.PullbackError) -> str:
    lines = str(error).removeprefix("cannot compile this model. Unsupported:\n").splitlines()
    return re.split(r", in |; ", lines[0].strip())[0]


def page(verdicts: dict[str, Verdict], target: str) -> str:
    by_kind = defaultdict(dict)
    for name, verdict in sorted(verdicts.items(), key=lambda item: item[0].lower()):
        by_kind[verdict.kind][name] = verdict

    def listed(kind: str) -> str:
        names = ", ".join(f"`{name}`" for name in by_kind[kind])
        return textwrap.fill(names or "None.", 100, break_long_words=False)

    def count(kind: str) -> int:
        return len(by_kind[kind])

    version = torch.__version__.partition("+")[0]
    partial = "\n".join(
        f"| `{name}` | {v.matched + v.unspecified} of {v.samples} | {v.refusal} |"
        for name, v in by_kind["partial"].items()
    )
    return f"""\
# Supported torch operators

`make supported-operators` writes this page from the {len(verdicts)} entries of op_db,
which torch {version} tests its own operators with. `train_step`, `export_gradient` and
`torch.compile` share one importer, so it holds for all three. A size or a number from data, as of
`nonzero`, `unique` or `item`, counts as refused here, since it is the result. A step
[takes those](model-code.md#masks-and-item) on the way to its loss.

Every float32 sample of an entry goes through the `torch.compile` backend, forward and backward,
on the `{target}` target. The largest also goes through `torch.compile` itself, on `cpu`.
Results and gradients must be within {TOLERANCE:.0e} of eager torch's, relative to the largest value
or to 1.

| Entries | Count |
|---|--:|
| Pass on every sample | {count("passing")} |
| Run on every sample, with random or uninitialised values | {count("random")} |
| Pass on some samples, and refuse the others | {count("partial")} |
| Refused | {count("refused")} |
| Wrong answer or crash | {count("wrong")} |
| Without float32 samples on a CPU | {count("without samples")} |

{sum(v.matched for v in verdicts.values()):,} samples match in all. Dynamo
captures {sum(v.is_compiled for v in verdicts.values())} of the entries as one graph.

## Pass on every sample

{listed("passing")}

## Random or uninitialised

pullback draws from the same distributions as torch, but not the same numbers. For such samples
only shapes and dtypes are compared here.

{listed("random")}

## Partly supported

| Entry | Samples that run | First refusal |
|---|--:|---|
{partial}

## Refused

Each raises a `pullback.PullbackError` that names the operator or the cause.

{listed("refused")}
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help="entries, or patterns such as 'linalg.*'")
    parser.add_argument("--target", default="reference", help="for every sample")
    parser.add_argument("--quick", action="store_true", help="leave out torch.compile and the page")
    parser.add_argument("--resume", type=Path, help="keep verdicts here, and skip those it has")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)

    kept = (
        json.loads(options.resume.read_text()) if options.resume and options.resume.exists() else {}
    )
    verdicts = {name: Verdict(**fields) for name, fields in kept.items()}
    for entry in op_db:
        name = ".".join(filter(None, (entry.name, entry.variant_test_name)))
        if name in kept or not any(fnmatch.fnmatch(name, p) for p in options.names or ["*"]):
            continue
        verdict = verdicts[name] = judge(entry, options.target, not options.quick)
        print(f"{name}: {verdict.kind} {verdict.refusal} {verdict.fault}".strip(), flush=True)
        if options.resume:
            options.resume.write_text(json.dumps({n: asdict(v) for n, v in verdicts.items()}))
    kinds = Counter(verdict.kind for verdict in verdicts.values())
    print(dict(kinds))
    if not options.names and not options.quick:
        PAGE.write_text(page(verdicts, options.target))
    return int("wrong" in kinds)


if __name__ == "__main__":
    sys.exit(main())
